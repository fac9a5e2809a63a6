"""`Work`: joins a worker's stream to its queue's dispatcher, on this node or another.

The stream waits for a dispatcher only when it opens. If the dispatcher changes later, the stream fails and the worker
opens another, because only the worker knows which leases reached it and how much room it has.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from skidway.broker.gateway.forwarding.coordinators import CoordinatorRouter
from skidway.broker.gateway.queues.dispatchers import Dispatchers
from skidway.broker.gateway.queues.workers import LocalStream
from skidway.broker.node import rpc
from skidway.broker.node.environment import Stream
from skidway.broker.node.node import Node
from skidway.broker.node.waiting import StreamTasks
from skidway.broker.storage.decoding import iter_records
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

_DECODED_ON_THE_LOOP = 3000
"""Records, each 64 of whose bytes count as one more, since they may be headers."""
_CONTACT_SECONDS = 1.0

_Stream = Stream[pb.WorkRequest, pb.WorkResponse]


async def decode_leases(node: Node, leases: Sequence[pb.Lease]) -> None:
    """Turns their batches into records."""
    if sum(len(lease.offsets) + lease.size_bytes // 64 for lease in leases) > _DECODED_ON_THE_LOOP:
        await node.compute(partial(_decode, leases))
    else:
        _decode(leases)


def _decode(leases: Sequence[pb.Lease]) -> None:
    for lease in leases:
        add = lease.records.add
        for _, _, offset, timestamp_ms, key, value, headers in iter_records(lease.batches):
            record = add(offset=offset, key=key, value=value, timestamp_ms=timestamp_ms)
            for name, text in headers:
                record.headers.add(name=name, value=text)
        lease.ClearField("batches")


class WorkStream:
    def __init__(self, node: Node, dispatchers: Dispatchers, router: CoordinatorRouter, first: pb.WorkRequest) -> None:
        self._node = node
        self._dispatchers = dispatchers
        self._router = router
        self._first = first
        self._name = first.worker.queue
        self._dispatcher_id = node.node_id

    async def run(
        self,
        requests: AsyncIterator[pb.WorkRequest],
        write: Callable[[pb.WorkResponse], Awaitable[None]],
        deadline: float,
        on_start: Callable[[], Awaitable[None]] | None,
    ) -> None:
        attempt = partial(self._open, deadline)
        stream, reply = await (attempt() if self._first.leader_only else self._router.retry(attempt, deadline))
        with closing(stream):
            if on_start is not None:
                await on_start()
            async with StreamTasks() as tasks:
                helpers = [] if self._first.last else [tasks.create_task(self._pass_requests(requests, stream))]
                if self._dispatcher_id != self._node.node_id:
                    helpers.append(tasks.create_task(self._watch_dispatcher()))
                while True:
                    if not self._first.worker.batches:
                        await decode_leases(self._node, reply.leases)
                    await write(reply)
                    if reply.last:
                        break
                    del reply  # It may be long until the next.
                    reply = await self._receive(stream)
                for helper in helpers:
                    helper.cancel()

    async def _open(self, deadline: float) -> tuple[_Stream, pb.WorkResponse]:
        node, first = self._node, self._first
        self._dispatcher_id = node.node_id if first.leader_only else await self._dispatchers.find(self._name, deadline)
        stream: _Stream | None = None
        try:
            async with asyncio.timeout_at(deadline), StreamTasks() as tasks:
                if self._dispatcher_id == node.node_id:
                    stream = LocalStream(self._dispatchers.of(self._name), first.worker)
                    await stream.send(first)
                    return stream, await stream.receive()
                watcher = tasks.create_task(self._watch_dispatcher())
                stream = await node.env.network.open_stream(
                    node.membership.peers.address_of(self._dispatcher_id), rpc.WORK
                )
                forwarded = pb.WorkRequest()
                forwarded.CopyFrom(first)
                forwarded.leader_only = forwarded.worker.batches = True
                with suppress(ConnectionError):  # Receiving tells why.
                    await stream.send(forwarded)
                reply = await self._receive(stream)
                watcher.cancel()
                return stream, reply
        except BaseException as error:
            if stream is not None:
                stream.close()
            if isinstance(error, ConnectionError | TimeoutError):
                raise self._lost() from None
            raise

    async def _receive(self, stream: _Stream) -> pb.WorkResponse:
        try:
            return await stream.receive()
        except ConnectionError:
            raise self._lost() from None

    async def _pass_requests(self, requests: AsyncIterator[pb.WorkRequest], stream: _Stream) -> None:
        with suppress(ConnectionError):
            async for request in requests:
                await stream.send(request)
                if request.last:
                    return
            await stream.send(pb.WorkRequest(last=True))

    async def _watch_dispatcher(self) -> None:
        """One that is frozen or cut off would never end the stream."""
        now, dispatcher_id = self._node.env.now, self._dispatcher_id
        with suppress(Fault):
            while await self._dispatchers.find(self._name, now()) == dispatcher_id:
                if self._router.is_out_of_reach(dispatcher_id):
                    break
                await self._dispatchers.image_changed.wait(now() + _CONTACT_SECONDS)
        raise self._lost()

    def _lost(self) -> Fault:
        return Fault(
            Code.OUTCOME_UNKNOWN,
            f"the dispatcher of queue {self._name!r}, node {self._dispatcher_id}, was replaced or does not answer: "
            "open the stream again, and repeat the verdicts that were not confirmed",
        )
