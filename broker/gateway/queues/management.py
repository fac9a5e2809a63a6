"""An operator's calls, on the node that dispatches the queue. They add what only the partitions' leaders know."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.gateway.groups.lag import measure_lag
from skidway.broker.gateway.queues.dispatcher import ROUND_COST, Dispatcher
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.coordinator.groups import PartitionView
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.metadata.topic_settings import MAX_BATCH_BYTES
from skidway.coordinator.queues import Moment, Place, limits, progress, views
from skidway.v1 import queue_pb2 as pb
from skidway.v1.group_pb2 import EDGE_LATEST
from skidway.wire.errors import Code, Fault

_LETTER_ROOM_BYTES = 64 * 1024
_VIEW_COST = ROUND_COST // 10
_CATCH_UP_SECONDS = 1.0
_LETTERS_SECONDS = 5.0
_FIRST_PAUSE = 0.002
_COUNTS = [field.name for field in pb.QueueCounts.DESCRIPTOR.fields]


class _Bounds(NamedTuple):
    starts: dict[Place, int]
    ends: dict[Place, int]


class Management:
    def __init__(self, node: Node, router: PartitionRouter) -> None:
        self._node = node
        self._router = router

    async def create(
        self, dispatcher: Dispatcher, request: pb.CreateQueueRequest, deadline: float
    ) -> pb.CreateQueueResponse:
        shard = dispatcher.shard
        if (answer := await dispatcher.ask(lambda now: shard.existing(request), deadline)) is not None:
            return answer
        settings = limits.new_settings(request.name, request.settings)
        topics = await self._find_topics(settings.topics, deadline)
        dead = await self._dead_letter_topic(settings.dead_letters, topics, deadline)
        timestamp_ms = request.start_timestamp_ms if request.HasField("start_timestamp_ms") else None
        starts, ends = await self._bounds(topics, request.start, timestamp_ms)
        # Letters that are there already are those of another queue, even if it had this name.
        dead_ends = (await self._bounds([dead], EDGE_LATEST)).ends
        ids = {topic.name: topic.id for topic in (*topics, dead)}
        create = partial(shard.create, request, ids, starts | dead_ends, ends | dead_ends)
        return await dispatcher.ask(lambda now: create(), deadline, ROUND_COST if request.progress.partitions else 0)

    async def alter(
        self, dispatcher: Dispatcher, request: pb.AlterQueueRequest, deadline: float
    ) -> pb.AlterQueueResponse:
        shard = dispatcher.shard
        ids: dict[str, str] = {}
        starts: dict[Place, int] = {}
        if request.add_topics:
            before = await dispatcher.ask(lambda now: shard.find(request.name).settings, deadline)
            after = limits.altered_settings(before, request)
            known = self._node.image.topics
            wanted = [name for name in after.topics if name in known or name in request.add_topics]
            added = [topic for topic in await self._find_topics(wanted, deadline) if topic.name in request.add_topics]
            ids, starts = {topic.name: topic.id for topic in added}, (await self._bounds(added, request.start)).starts
        return await dispatcher.ask(lambda now: shard.alter(request, ids, starts), deadline)

    async def redrive(
        self, dispatcher: Dispatcher, request: pb.RedriveQueueRequest, deadline: float
    ) -> pb.RedriveQueueResponse:
        shard, name, now = dispatcher.shard, request.name, self._node.env.now

        def look(now: Moment) -> tuple[int, str, int, bool]:
            queue = shard.find(name)
            is_writing = any(partition.tally.dead for partition in queue.partitions) and not queue.letters.trouble
            return queue.id, queue.settings.dead_letters, queue.dead, is_writing

        # A record that was rejected just now should be part of it.
        give_up_at, pause = now() + min(_LETTERS_SECONDS, (deadline - now()) / 3), _FIRST_PAUSE
        queue_id, topic_name, counted, is_writing = await dispatcher.ask(look, deadline)
        while is_writing and now() < give_up_at:
            await asyncio.sleep(pause := 2 * pause)
            queue_id, topic_name, counted, is_writing = await dispatcher.ask(look, deadline)
        topic = await self._node.admin.find_topic(topic_name, deadline)
        ends = list((await self._bounds([topic], EDGE_LATEST)).ends.values())

        def redrive(now: Moment) -> int:
            queue = shard.find(name)
            return shard.touch(queue).redrive(topic.id, ends, counted) if queue.id == queue_id else 0

        return pb.RedriveQueueResponse(records=await dispatcher.ask(redrive, deadline))

    async def export(
        self, dispatcher: Dispatcher, request: pb.ExportQueueRequest, deadline: float
    ) -> pb.ExportQueueResponse:
        find = dispatcher.shard.find
        return await dispatcher.ask(lambda now: progress.export(find(request.name)), deadline, ROUND_COST, newest=True)

    async def delete(
        self, dispatcher: Dispatcher, request: pb.DeleteQueueRequest, deadline: float
    ) -> pb.DeleteQueueResponse:
        await dispatcher.ask(lambda now: dispatcher.shard.delete(request.name), deadline)
        return pb.DeleteQueueResponse()

    async def describe(
        self, dispatcher: Dispatcher, request: pb.DescribeQueueRequest, deadline: float
    ) -> pb.DescribeQueueResponse:
        shard, name = dispatcher.shard, request.name
        if request.settings_only:
            summary = await dispatcher.ask(lambda now: views.settings_of(shard.find(name)), deadline)
            summary.dispatcher = self._node.node_id
            return pb.DescribeQueueResponse(queue=summary)
        await self._catch_up(dispatcher, name, deadline)
        view, stuck = await dispatcher.ask(
            lambda now: (views.view(shard.find(name), now), views.stuck_keys(shard.find(name), now)),
            deadline,
            _VIEW_COST,
        )
        await self._measure([view], deadline)
        return pb.DescribeQueueResponse(
            queue=view.summary, partitions=[partition.message for partition in view.partitions], stuck_keys=stuck
        )

    async def view_all(self, dispatchers: Sequence[Dispatcher], deadline: float) -> list[views.QueueView]:
        def view(dispatcher: Dispatcher, name: str, now: Moment) -> views.QueueView | None:
            queue = dispatcher.shard.queues.get(name)
            return None if queue is None else views.view(queue, now)

        listings = [(each, each.submit(partial(_names, each))) for each in dispatchers]
        asked = []
        for dispatcher, listing in listings:
            for name in await dispatcher.answer_to(listing, deadline):
                asked.append((dispatcher, dispatcher.submit(partial(view, dispatcher, name), _VIEW_COST)))
        answers = [await dispatcher.answer_to(answer, deadline) for dispatcher, answer in asked]
        found = [answer for answer in answers if answer is not None]
        await self._measure(found, deadline)
        return found

    async def _catch_up(self, dispatcher: Dispatcher, name: str, deadline: float) -> None:
        """Gives the dispatcher a moment to read what was written before the call, so that it is counted rightly."""
        shard, now = dispatcher.shard, self._node.env.now
        places = await dispatcher.ask(lambda now: list(shard.find(name).readers), deadline)
        found = await self._router.list_offsets([OffsetQuery(*place) for place in places])
        marks = {p: (o.log_start_offset, o.high_watermark) for p, o in zip(places, found, strict=True) if not o.fault}
        give_up_at, pause = now() + min(_CATCH_UP_SECONDS, (deadline - now()) / 3), _FIRST_PAUSE
        while await dispatcher.ask(lambda now: shard.touch(shard.find(name)).is_behind(marks, now.seconds), deadline):
            if now() >= give_up_at:
                return
            await asyncio.sleep(min(pause := 2 * pause, give_up_at - now()))

    async def _measure(self, queues: Sequence[views.QueueView], deadline: float) -> None:
        """Adds the records beyond each cursor, the ages, and the sums."""
        partitions = [(queue.summary, each) async for queue in paced(queues) for each in queue.partitions]
        asked = [
            PartitionView(p.message.topic, p.topic_id, p.message.partition, None, None, p.oldest_due)
            async for _, p in paced(partitions)
        ]
        lags = await measure_lag(self._node, self._router, asked, deadline)
        for queue in queues:
            queue.summary.dispatcher, queue.summary.oldest_age_seconds = self._node.node_id, 0
            queue.summary.counts.SetInParent()
        async for (summary, view), lag in paced(zip(partitions, lags, strict=True)):
            message = view.message
            if lag.HasField("high_watermark"):
                end = lag.high_watermark if view.redrive_end is None else min(lag.high_watermark, view.redrive_end)
                message.end_offset = max(end, message.cursor)
                message.counts.ready += max(0, end - max(message.cursor, lag.log_start_offset))
            else:
                summary.error.CopyFrom(lag.error)
            if lag.HasField("lag_seconds"):
                message.oldest_age_seconds = lag.lag_seconds
                if summary.HasField("oldest_age_seconds"):
                    summary.oldest_age_seconds = max(summary.oldest_age_seconds, lag.lag_seconds)
            else:
                message.error.CopyFrom(lag.error)
                summary.ClearField("oldest_age_seconds")
            summary.stopped_partitions += bool(message.stop_reason)
            for count in _COUNTS:
                setattr(summary.counts, count, getattr(summary.counts, count) + getattr(message.counts, count))

    async def _find_topics(self, names: Sequence[str], deadline: float) -> list[Topic]:
        topics = [await self._node.admin.find_topic(name, deadline) for name in names]
        if (count := sum(len(topic.partitions) for topic in topics)) > limits.MAX_QUEUE_PARTITIONS:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"the queue's topics have {count} partitions, and the limit is {limits.MAX_QUEUE_PARTITIONS}: "
                "use several queues",
            )
        return topics

    async def _dead_letter_topic(self, name: str, topics: Sequence[Topic], deadline: float) -> Topic:
        admin = self._node.admin
        if name not in self._node.image.topics:
            largest = max(topic.config.max_message_bytes for topic in topics) + _LETTER_ROOM_BYTES
            settings = {"retention.ms": "-1", "max.message.bytes": str(min(largest, MAX_BATCH_BYTES))}
            await admin.create_topic(name, 1, max(t.replica_count for t in topics), settings, deadline, if_missing=True)
        topic = await admin.find_topic(name, deadline)
        if topic.config.compacts:
            raise Fault(
                Code.INVALID_ARGUMENT,
                f"topic {name!r} is compacted, so one dead letter could replace another: choose another topic for them",
            )
        return topic

    async def _bounds(self, topics: Sequence[Topic], edge: int, timestamp_ms: int | None = None) -> _Bounds:
        places = [(topic.name, partition.index) for topic in topics for partition in topic.partitions]
        found = await self._router.list_offsets([OffsetQuery(*place, timestamp_ms) for place in places])
        bounds = _Bounds({}, {})
        for place, offsets in zip(places, found, strict=True):
            if offsets.fault is not None:
                raise offsets.fault
            start = (
                offsets.high_watermark if edge == EDGE_LATEST or timestamp_ms is not None else offsets.log_start_offset
            )
            bounds.starts[place] = start if offsets.found is None else offsets.found[0]
            bounds.ends[place] = offsets.high_watermark
        return bounds


def _names(dispatcher: Dispatcher, now: Moment) -> list[str]:
    return list(dispatcher.shard.queues)
