"""Each request about a queue: checked, and then answered here if this node dispatches the queue, or else forwarded."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from skidway.broker.gateway.forwarding.coordinators import CoordinatorRouter
from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.limits import check_not_negative
from skidway.broker.gateway.queues import workers
from skidway.broker.gateway.queues.dispatcher import Dispatcher
from skidway.broker.gateway.queues.dispatchers import Dispatchers
from skidway.broker.gateway.queues.management import Management
from skidway.broker.gateway.queues.work_stream import WorkStream, decode_leases
from skidway.broker.node import rpc
from skidway.broker.node.node import Node
from skidway.broker.node.rpc import Method, Reply
from skidway.coordinator.metadata.internal_topics import QUEUES_TOPIC
from skidway.coordinator.queues import limits
from skidway.coordinator.queues.views import QueueView
from skidway.v1 import queue_pb2 as pb
from skidway.v1.group_pb2 import EDGE_LATEST
from skidway.wire.errors import Code, Fault


class QueueRequests:
    def __init__(self, node: Node, partitions: PartitionRouter) -> None:
        self._node = node
        self.dispatchers = Dispatchers(node, partitions)
        self._management = Management(node, partitions)
        self._router = CoordinatorRouter(node, QUEUES_TOPIC, "queue", self.dispatchers.find)

    # Workers.

    async def take(self, request: pb.TakeRequest, deadline: float) -> pb.TakeResponse:
        check_not_negative(request, "max_records", "max_bytes", "max_wait_ms")
        limits.check_worker(request.worker)
        limits.check_verdicts(request.verdicts, (), request.worker.id)
        asked = copy.copy(request)
        asked.worker.id, asked.worker.batches = request.worker.id or self._node.env.random_id(), True
        response = await self._route(asked.worker.queue, rpc.TAKE, asked, deadline, workers.take)
        if not request.worker.batches:
            await decode_leases(self._node, response.leases)
        return response

    async def settle(self, request: pb.SettleRequest, deadline: float) -> pb.SettleResponse:
        limits.check_worker(pb.Worker(queue=request.queue, id=request.worker_id, only=request.only))
        limits.check_verdicts(request.verdicts, request.extend, request.worker_id)
        if request.release_all and not request.worker_id:
            raise Fault(Code.INVALID_ARGUMENT, "release_all needs a worker_id: give the id under which it took records")
        return await self._route(request.queue, rpc.SETTLE, request, deadline, workers.settle)

    async def work(
        self,
        first: pb.WorkRequest,
        requests: AsyncIterator[pb.WorkRequest],
        write: Callable[[pb.WorkResponse], Awaitable[None]],
        deadline: float,
        on_start: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Until the worker ends the stream, or it fails. `deadline` bounds only finding the dispatcher.

        `on_start` is called once the stream is accepted, before the first reply is written.
        """
        limits.check_worker(first.worker)
        first = copy.copy(first)
        first.worker.id = first.worker.id or self._node.env.random_id()
        await WorkStream(self._node, self.dispatchers, self._router, first).run(requests, write, deadline, on_start)

    # Operators.

    async def create(self, request: pb.CreateQueueRequest, deadline: float) -> pb.CreateQueueResponse:
        node = self._node
        limits.new_settings(request.name, request.settings)
        limits.check_id("request id", request.request_id)
        limits.check_progress(request.progress)
        _check_start(request.start)
        check_not_negative(request, "start_timestamp_ms")
        if request.start and request.HasField("start_timestamp_ms"):
            raise Fault(Code.INVALID_ARGUMENT, "both start and start_timestamp_ms are set: give one of them")
        if QUEUES_TOPIC not in node.image.topics:
            await node.admin.ensure_internal_topic(QUEUES_TOPIC, deadline)
            # Or another broker could say that there are no queues.
            await node.membership.changed.until(partial(node.membership.is_spread, node.image.version), deadline)
        asked = copy.copy(request)
        asked.request_id = request.request_id or node.env.random_id()
        return await self._route(asked.name, rpc.CREATE_QUEUE, asked, deadline, self._management.create)

    async def alter(self, request: pb.AlterQueueRequest, deadline: float) -> pb.AlterQueueResponse:
        _check_start(request.start)
        return await self._route(request.name, rpc.ALTER_QUEUE, request, deadline, self._management.alter)

    async def describe(self, request: pb.DescribeQueueRequest, deadline: float) -> pb.DescribeQueueResponse:
        return await self._route(request.name, rpc.DESCRIBE_QUEUE, request, deadline, self._management.describe)

    async def redrive(self, request: pb.RedriveQueueRequest, deadline: float) -> pb.RedriveQueueResponse:
        return await self._route(request.name, rpc.REDRIVE_QUEUE, request, deadline, self._management.redrive)

    async def export(self, request: pb.ExportQueueRequest, deadline: float) -> pb.ExportQueueResponse:
        return await self._route(request.name, rpc.EXPORT_QUEUE, request, deadline, self._management.export)

    async def delete(self, request: pb.DeleteQueueRequest, deadline: float) -> pb.DeleteQueueResponse:
        # A repeat could find the queue gone and say that it never was there.
        return await self._route(
            request.name, rpc.DELETE_QUEUE, request, deadline, self._management.delete, repeatable=False
        )

    async def list_queues(self, request: pb.ListQueuesRequest, deadline: float) -> pb.ListQueuesResponse:
        async def here() -> pb.ListQueuesResponse:
            own = self.dispatchers.all()
            found = await self._management.view_all(list(own.values()), deadline)
            return pb.ListQueuesResponse(queues=[view.summary for view in found], state_partitions=list(own))

        await self._node.admin.joined(deadline)
        if request.leader_only:
            return await here()
        replies = await self._router.ask_all(rpc.LIST_QUEUES, request, deadline, here, lambda r: r.state_partitions)
        queues = {queue.name: queue for reply in replies for queue in reply.queues}
        return pb.ListQueuesResponse(queues=[queues[name] for name in sorted(queues)])

    async def own_views(self, deadline: float) -> list[QueueView]:
        """Of the queues that this node dispatches."""
        busy = [dispatcher for dispatcher in self.dispatchers.all().values() if dispatcher.shard.queues]
        return await self._management.view_all(busy, deadline)

    async def _route(
        self,
        name: str,
        method: Method[Any, Reply],
        request: Any,
        deadline: float,
        answer: Callable[[Dispatcher, Any, float], Awaitable[Reply]],
        *,
        repeatable: bool = True,
    ) -> Reply:
        def here() -> Awaitable[Reply]:
            return answer(self.dispatchers.of(name), request, deadline)

        limits.check_queue_name(name)
        return await self._router.route(name, method, request, deadline, here, repeatable=repeatable)


def _check_start(edge: int) -> None:
    if not 0 <= edge <= EDGE_LATEST:
        raise Fault(Code.INVALID_ARGUMENT, f"start is {edge}: use EDGE_EARLIEST or EDGE_LATEST")
