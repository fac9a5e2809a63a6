"""Work queues, through any broker: a call is checked here, and then goes to the queue's dispatcher.

A worker needs read on the queue and on each of its topics. The dispatcher acts for whoever created the queue, so
creating one takes read on its topics and write on its dead-letter topic. Replies leave out the topics that the caller
may not see.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

from skidway.broker.gateway import Gateway
from skidway.broker.node.node import Node
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.parts import keep_only
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.queues import limits
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

_ASK_SECONDS = 30.0


class QueueOperations:
    def __init__(self, node: Node, gateway: Gateway, authorizer: Authorizer, audit: AuditLog) -> None:
        self._node = node
        self._gateway = gateway
        self._authorizer = authorizer
        self._audit = audit

    # Workers.

    async def take(self, caller: Caller, request: pb.TakeRequest, deadline: float) -> pb.TakeResponse:
        request = copy.copy(request)
        check = await self._admit(caller, request.worker, deadline)
        await self._check_verdicts(caller, request.worker, request.verdicts, deadline)
        with self._authorizer.enforcing(check):
            return await self._gateway.queues.take(request, deadline)

    async def settle(self, caller: Caller, request: pb.SettleRequest, deadline: float) -> pb.SettleResponse:
        self._authorizer.check(caller, Action.READ, Resource.QUEUE, request.queue)
        await self._check_verdicts(caller, pb.Worker(queue=request.queue), request.verdicts, deadline)
        if request.release_all:
            check = await self._admit(caller, pb.Worker(queue=request.queue, only=request.only), deadline)
            check()
        return await self._gateway.queues.settle(request, deadline)

    async def work(
        self,
        caller: Caller,
        first: pb.WorkRequest,
        requests: AsyncIterator[pb.WorkRequest],
        write: Callable[[pb.WorkResponse], Awaitable[None]],
        deadline: float,
        on_start: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Runs until the stream ends, or the caller loses one of the permissions."""
        first = copy.copy(first)
        check = await self._admit(caller, first.worker, deadline)
        await self._check_verdicts(caller, first.worker, first.verdicts, deadline)

        async def checked() -> AsyncIterator[pb.WorkRequest]:
            async for request in requests:
                await self._check_verdicts(caller, first.worker, request.verdicts, self._node.env.now() + _ASK_SECONDS)
                yield request

        with self._authorizer.enforcing(check):
            await self._gateway.queues.work(first, checked(), write, deadline, on_start)

    async def _admit(self, caller: Caller, worker: pb.Worker, deadline: float) -> Callable[[], None]:
        """Returns the check. It confines the worker to the topics that were checked, as the queue may gain others."""
        authorizer, topics = self._authorizer, list[str]()
        is_unconfined = not worker.only and authorizer.allows(caller, Action.ADMIN, Resource.CLUSTER)

        def check() -> None:
            authorizer.check(caller, Action.READ, Resource.QUEUE, worker.queue)
            if is_unconfined:
                authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
            for topic in topics:
                authorizer.check(caller, Action.READ, Resource.TOPIC, topic)

        check()
        limits.check_worker(worker)
        if worker.only:
            topics += dict.fromkeys(source.topic for source in worker.only)
        elif not is_unconfined:
            settings = await self._settings(worker.queue, deadline)
            topics += settings.topics
            worker.only.extend(pb.QueueSource(topic=topic) for topic in (*topics, settings.dead_letters))
        return check

    async def _check_verdicts(
        self, caller: Caller, admitted: pb.Worker, verdicts: Sequence[pb.Verdict], deadline: float
    ) -> None:
        """A verdict takes read on its topic. One on a redriven dead letter takes read on all the queue's topics."""
        if self._authorizer.allows(caller, Action.ADMIN, Resource.CLUSTER):
            return
        limits.check_verdicts(verdicts, (), "any")
        for topic in sorted({verdict.topic for verdict in verdicts} - {source.topic for source in admitted.only}):
            if not self._authorizer.allows(caller, Action.READ, Resource.TOPIC, topic):
                settings = await self._settings(admitted.queue, deadline)
                needed = settings.topics if topic == settings.dead_letters else [topic]
                await self._authorizer.check_topics(caller, Action.READ, needed)

    async def _settings(self, name: str, deadline: float) -> pb.QueueSettings:
        asked = pb.DescribeQueueRequest(name=name, settings_only=True)
        return (await self._gateway.queues.describe(asked, deadline)).queue.settings

    # Operators.

    async def create(self, caller: Caller, request: pb.CreateQueueRequest, deadline: float) -> pb.CreateQueueResponse:
        """With `if_missing`, whoever may see the queue is told that it exists, so that a worker can ask for it."""
        check = partial(self._authorizer.check, caller)
        sees = self._authorizer.allows(caller, Action.DESCRIBE, Resource.QUEUE, request.name)
        if request.if_missing and sees and not request.leader_only:
            limits.new_settings(request.name, request.settings)
            try:
                response = pb.CreateQueueResponse(settings=await self._settings(request.name, deadline))
            except Fault as fault:
                if fault.code is not Code.UNKNOWN_QUEUE:
                    raise
            else:
                self._hide_topics(caller, response.settings)
                return response
        check(Action.ADMIN, Resource.QUEUE, request.name)
        settings = limits.new_settings(request.name, request.settings)
        await self._authorizer.check_topics(caller, Action.READ, settings.topics)
        check(Action.WRITE, Resource.TOPIC, settings.dead_letters)
        if any(part.topic == settings.dead_letters for part in request.progress.partitions):
            check(Action.READ, Resource.TOPIC, settings.dead_letters)  # It could redrive an earlier queue's letters.
        await self._node.admin.joined(deadline)
        if settings.dead_letters not in self._node.image.topics:
            check(Action.CREATE, Resource.TOPIC, settings.dead_letters)
        details = {"queue": request.name, "topics": settings.topics, "dead_letters": settings.dead_letters}
        with self._audit.change(caller, "create queue", dry_run=False, **details) as change:
            response = await self._gateway.queues.create(request, deadline)
            change.is_real = response.created
        self._hide_topics(caller, response.settings)
        return response

    async def alter(self, caller: Caller, request: pb.AlterQueueRequest, deadline: float) -> pb.AlterQueueResponse:
        """Also pauses and resumes."""
        self._authorizer.check(caller, Action.ADMIN, Resource.QUEUE, request.name)
        await self._authorizer.check_topics(caller, Action.READ, request.add_topics)
        if request.add_topics:
            dead_letters = (await self._settings(request.name, deadline)).dead_letters
            self._authorizer.check(caller, Action.WRITE, Resource.TOPIC, dead_letters)
        with self._audit.change(
            caller,
            "alter queue",
            queue=request.name,
            settings={field.name: value for field, value in request.settings.ListFields()} or None,
            paused=request.paused if request.HasField("paused") else None,
            add_topics=request.add_topics or None,
            remove_topics=request.remove_topics or None,
        ):
            response = await self._gateway.queues.alter(request, deadline)
        self._hide_topics(caller, response.settings)
        return response

    async def redrive(
        self, caller: Caller, request: pb.RedriveQueueRequest, deadline: float
    ) -> pb.RedriveQueueResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.QUEUE, request.name)
        with self._audit.change(caller, "redrive queue", queue=request.name) as change:
            response = await self._gateway.queues.redrive(request, deadline)
            change.details["records"] = response.records
        return response

    async def delete(self, caller: Caller, request: pb.DeleteQueueRequest, deadline: float) -> pb.DeleteQueueResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.QUEUE, request.name)
        with self._audit.change(caller, "delete queue", queue=request.name):
            return await self._gateway.queues.delete(request, deadline)

    async def list_queues(
        self, caller: Caller, request: pb.ListQueuesRequest, deadline: float
    ) -> pb.ListQueuesResponse:
        """Every user may ask, and gets the queues that it may see."""
        response = await self._gateway.queues.list_queues(request, deadline)
        keep_only(response.queues, lambda q: self._authorizer.allows(caller, Action.DESCRIBE, Resource.QUEUE, q.name))
        for queue in response.queues:
            self._hide_summary(caller, queue)
        return response

    async def describe(
        self, caller: Caller, request: pb.DescribeQueueRequest, deadline: float
    ) -> pb.DescribeQueueResponse:
        """Keys and errors can hold what records do, so they are shown only to those who may read the topic."""
        self._authorizer.check(caller, Action.DESCRIBE, Resource.QUEUE, request.name)
        response = await self._gateway.queues.describe(request, deadline)
        reads = partial(self._authorizer.allows, caller, Action.READ, Resource.TOPIC)
        keep_only(response.partitions, lambda partition: self._authorizer.sees_topic(caller, partition.topic))
        keep_only(response.stuck_keys, lambda stuck: reads(stuck.topic))
        for partition in response.partitions:
            if partition.HasField("oldest") and not reads(partition.topic):
                partition.oldest.error = ""
        self._hide_summary(caller, response.queue)
        return response

    async def export(self, caller: Caller, request: pb.ExportQueueRequest, deadline: float) -> pb.ExportQueueResponse:
        """It fails rather than leave a topic out, since the result would pass for a whole backup."""
        self._authorizer.check(caller, Action.DESCRIBE, Resource.QUEUE, request.name)
        response = await self._gateway.queues.export(request, deadline)
        for topic in (*response.settings.topics, response.settings.dead_letters):
            self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, topic)
        return response

    def _hide_topics(self, caller: Caller, settings: pb.QueueSettings) -> bool:
        """Returns whether there were any to hide."""
        sees, before = partial(self._authorizer.sees_topic, caller), len(settings.topics)
        keep_only(settings.topics, sees)
        if not sees(settings.dead_letters):
            settings.dead_letters = ""
        return len(settings.topics) < before or not settings.dead_letters

    def _hide_summary(self, caller: Caller, summary: pb.QueueSummary) -> None:
        if self._hide_topics(caller, summary.settings):
            if summary.dead_letter_trouble:
                summary.dead_letter_trouble = "the reason names a topic that you may not see"
            if summary.HasField("error"):
                summary.error.CopyFrom(
                    Fault(Code.UNAVAILABLE, "one of the queue's partitions does not answer").to_proto()
                )
