"""Writes batches to mirrored topics at their own offsets, with many requests in flight, until each is acknowledged.

    writer = MirrorWriter(bootstrap, credentials, timeout=30)
    topic = await writer.start("orders", source, partitions=6, config=settings)
    partition = topic.partitions[0]                  # Go on from partition.next_offset.
    await writer.wait_for_room()
    partition.write([batches], next_offset)
    await writer.flush()
    await writer.commit("billing", [Commit(topic, 0, 1200)])
    await writer.close()

A broker skips what it has, and refuses what would leave a hole. So after any doubt, a partition simply sends again all
that has not been acknowledged. What no retry can cure becomes the `error` of the topic, which then takes nothing more.
"""

from __future__ import annotations

import asyncio
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from skidway.client._connection.backoff import HEDGE_DELAY, RETRY_PAUSE
from skidway.client._connection.cluster import Cluster, Route
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import Scheduler
from skidway.client._credentials import Credentials
from skidway.client._errors import SkidwayError, UnavailableError, fresh, from_fault, worth_retrying
from skidway.client._mirror.streams import Answer, LeaderStreams
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import mirror_pb2
from skidway.wire.batch import Bytes
from skidway.wire.errors import Code, Fault
from skidway.wire.waiting import Signal

BUFFER_BYTES = 48 * 1024 * 1024
PARTITION_BYTES = 8 * 1024 * 1024

_REQUEST_BYTES = 2 * 1024 * 1024
_REQUEST_RANGES = 1000
_IN_FLIGHT = 6
_RANGE_OVERHEAD_BYTES = 256
_REPLICATION_SECONDS = 10.0
_REPLY_SECONDS = 15.0
_TICK = 0.25


class Commit(NamedTuple):
    topic: MirroredTopic
    partition: int
    offset: int
    metadata: str = ""
    rewind: bool = False
    """Otherwise a group that is further here stays where it is."""


class _Range(NamedTuple):
    span: pb.MirrorRange
    pieces: Sequence[Bytes]
    size: int


class _Sent(NamedTuple):
    partition: PartitionWriter
    span: pb.MirrorRange
    attempt: int
    follows_acknowledged: bool
    """Whether all before it had been acknowledged, so that the log cannot rightly end earlier."""


class MirroredTopic:
    def __init__(self, reply: mirror_pb2.MirrorTopicResponse, source: pb.MirrorSource) -> None:
        self.name, self.id, self.epoch, self.source = reply.topic.name, reply.topic.topic_id, reply.epoch, source
        self.ignored_config = dict(reply.ignored_config)
        """The settings that the cluster did not take, with the reasons."""
        self.partitions: list[PartitionWriter] = []
        self.error: SkidwayError | None = None


class PartitionWriter:
    def __init__(self, writer: MirrorWriter, topic: MirroredTopic, index: int, offsets: pb.PartitionOffsets) -> None:
        self.topic, self.index = topic, index
        self.next_offset = offsets.high_watermark
        """Where the next write begins."""
        self.acknowledged = offsets.high_watermark
        self.source_epoch = offsets.mirror.source_epoch if offsets.mirror.HasField("source_epoch") else None
        """The source's leader epoch at the offset before `next_offset`, if that is known."""
        self.pending_bytes = 0
        self.failing_since: float | None = None
        self.trouble = ""
        self._writer = writer
        self._pending: deque[_Range] = deque()
        self._sent = 0
        self._attempt = 0
        self._leader_epoch = -1
        self._retry_at = 0.0

    def __str__(self) -> str:
        return f"partition {self.index} of {self.topic.name!r}"

    @property
    def has_room(self) -> bool:
        return self.pending_bytes < PARTITION_BYTES

    def write(
        self,
        pieces: Sequence[Bytes],
        next_offset: int,
        *,
        source_epoch: int | None = None,
        source_start: int = 0,
        source_end: int | None = None,
    ) -> None:
        """Queues all that the source holds from `self.next_offset` up to `next_offset`. It never waits.

        Joined, the pieces are whole batches within those offsets, with at most 32 MiB beside the largest. There may be
        gaps between them, or no batch at all. The log's start follows `source_start`.
        """
        if self.topic.error is not None:
            return
        if source_epoch is not None or next_offset > self.next_offset:
            self.source_epoch = source_epoch
        span = pb.MirrorRange(
            topic_id=self.topic.id,
            epoch=self.topic.epoch,
            first_offset=self.next_offset,
            next_offset=next_offset,
            source_epoch=self.source_epoch,
            source_start_offset=source_start,
            source_end_offset=source_end,
        )
        self.next_offset = next_offset
        self._pending.append(_Range(span, pieces, _RANGE_OVERHEAD_BYTES + sum(map(len, pieces))))
        self._count(self._pending[-1].size)
        self._writer._busy[self] = None
        self._writer._scheduler.poke()

    def _acknowledge(self, span: pb.MirrorRange) -> None:
        """The log has no holes, so this covers the ranges before it too, whatever became of their own requests."""
        self.acknowledged = max(self.acknowledged, span.next_offset)
        self.failing_since = None
        if any(pending.span is span for pending in self._pending):
            while self._forget_first() is not span:
                pass

    def _forget_first(self) -> pb.MirrorRange:
        first = self._pending.popleft()
        self._sent = max(0, self._sent - 1)
        self._count(-first.size)
        return first.span

    def _count(self, size: int) -> None:
        self.pending_bytes += size
        self._writer.pending_bytes += size

    def _start_again(self) -> None:
        self._sent, self._attempt = 0, self._attempt + 1

    def _note_trouble(self, trouble: str, now: float) -> float:
        """Returns how long there has been trouble."""
        self.failing_since, self.trouble = self.failing_since or now, trouble
        return now - self.failing_since


class MirrorWriter:
    """`timeout` is how long a call may take, and how long `flush` and `wait_for_room` bear with a partition."""

    def __init__(self, bootstrap: Sequence[str], credentials: Credentials | None, timeout: float) -> None:
        self.pending_bytes = 0
        self.changed = Signal()
        """Notified when something has been acknowledged, or a topic has failed."""
        self._timeout = timeout
        self._scheduler = Scheduler(self._pump)
        self.cluster = Cluster(bootstrap, credentials, self._scheduler.poke)
        self._streams = LeaderStreams(self.cluster, pb.ProduceStreamRequest, pb.ProduceStreamResponse)
        self._busy: dict[PartitionWriter, None] = {}
        """Those with something pending, the one that has waited longest for its turn first."""
        self._topics: dict[str, MirroredTopic] = {}

    async def close(self) -> None:
        """Drops what has not been acknowledged."""
        self._scheduler.stop()
        self._streams.close()
        await self.cluster.close()

    # Topics and groups

    async def start(
        self,
        name: str,
        source: pb.MirrorSource,
        partitions: int,
        config: Mapping[str, str | None],
        replicas: int | None = None,
    ) -> MirroredTopic:
        """Creates the topic, or takes it over from an earlier mirror of the same source, and finds where it ends.

        A setting of None returns to its default. Raises TopicExistsError for any other topic of the name, and an error
        with the code NOT_MIRRORED for one that has been promoted.
        """
        reply = await self._mirror_topic(
            mirror_pb2.MirrorTopicRequest(replicas=replicas), name, source, partitions, config
        )
        topic = MirroredTopic(reply, source)
        await self._open_partitions(topic, partitions)
        self._topics[name] = topic
        return topic

    async def alter(self, topic: MirroredTopic, partitions: int, config: Mapping[str, str | None]) -> None:
        """Adds partitions and changes settings."""
        request = mirror_pb2.MirrorTopicRequest(epoch=topic.epoch, topic_id=topic.id)
        reply = await self._mirror_topic(request, topic.name, topic.source, partitions, config)
        topic.ignored_config = dict(reply.ignored_config)
        await self._open_partitions(topic, partitions)

    async def commit(self, group: str, commits: Iterable[Commit]) -> list[int | Fault]:
        """Where the group now is in each partition, which is never beyond the records. Raises GroupInUseError."""
        request = mirror_pb2.MirrorCommitsRequest(group=group)
        for topic, partition, offset, metadata, rewind in commits:
            request.commits.add(
                topic=topic.name,
                topic_id=topic.id,
                epoch=topic.epoch,
                partition=partition,
                offset=offset,
                metadata=metadata,
                rewind=rewind,
            )
        reply = await self.cluster.call(request, mirror_pb2.MirrorCommitsResponse, self._timeout, writes=True)
        return [Fault.from_proto(r.error) if r.HasField("error") else r.offset for r in reply.results]

    async def _mirror_topic(
        self,
        request: mirror_pb2.MirrorTopicRequest,
        name: str,
        source: pb.MirrorSource,
        partitions: int,
        config: Mapping[str, str | None],
    ) -> mirror_pb2.MirrorTopicResponse:
        request.name, request.partitions, request.request_id = name, partitions, uuid.uuid4().hex
        request.source.CopyFrom(source)
        request.config.update({setting: value for setting, value in config.items() if value is not None})
        request.reset_config.extend(setting for setting, value in config.items() if value is None)
        return await self.cluster.call(request, mirror_pb2.MirrorTopicResponse, self._timeout, writes=True)

    async def _open_partitions(self, topic: MirroredTopic, count: int) -> None:
        """It waits until all that an earlier mirror wrote is committed, since only that is certain to stay."""
        await self.cluster.watch([topic.name], self._timeout)
        deadline = monotonic() + self._timeout
        while indexes := range(len(topic.partitions), count):
            request = pb.ListOffsetsRequest(queries=[pb.OffsetQuery(topic=topic.name, partition=i) for i in indexes])
            reply = await self.cluster.call(request, pb.ListOffsetsResponse, self._timeout)
            for index, offsets in zip(indexes, reply.results, strict=True):
                if offsets.HasField("error") or offsets.high_watermark < offsets.log_end_offset:
                    if monotonic() > deadline:
                        cause = offsets.error.message or "too few of its replicas are in sync"
                        raise UnavailableError(f"Cannot find where partition {index} of {topic.name!r} ends: {cause}.")
                    await asyncio.sleep(RETRY_PAUSE)
                    break
                topic.partitions.append(PartitionWriter(self, topic, index, offsets))

    # Waiting

    @property
    def has_room(self) -> bool:
        return self.pending_bytes < BUFFER_BYTES

    async def wait_for_room(self) -> None:
        """Raises the error of any topic, or UnavailableError."""
        await self._until(lambda: self.has_room)

    async def flush(self) -> None:
        """Until all that is queued has been acknowledged. Raises as `wait_for_room` does."""
        await self._until(lambda: not self.pending_bytes)

    async def _until(self, is_done: Callable[[], bool]) -> None:
        self._check()
        while not is_done():
            await self.changed.wait_for(_TICK)
            self._check()

    def forget(self, topic: MirroredTopic) -> None:
        """So that its error, if it has one, is no longer raised."""
        self._topics.pop(topic.name, None)
        self.cluster.topics.pop(topic.name, None)
        self._drop_pending(topic)

    def stall(self) -> tuple[float, str]:
        """For how many seconds the worst partition has been failing, and why."""
        failing = [partition for partition in self._busy if partition.failing_since is not None]
        worst = min(failing, key=lambda partition: partition.failing_since or math.inf, default=None)
        if worst is None or worst.failing_since is None:
            return 0.0, ""
        causes = "; ".join(filter(None, dict.fromkeys([worst.trouble, self.cluster.trouble()])))
        return monotonic() - worst.failing_since, f"cannot write to {worst} ({causes})"

    def _check(self) -> None:
        for topic in self._topics.values():
            if topic.error is not None:
                raise fresh(topic.error)
        seconds, cause = self.stall()
        if seconds > self._timeout:
            raise UnavailableError(f"Gave up after {self._timeout:g} s: {cause}.", outcome_unknown=True)

    # Sending

    def _pump(self) -> None:
        now, pause = monotonic(), _TICK
        ready: dict[int, list[PartitionWriter]] = {}
        refusal = self.cluster.refusal()
        for partition in list(self._busy):
            leader, leader_epoch = self.cluster.leader(partition.topic.name, partition.index)
            if not partition._pending:
                del self._busy[partition]
            elif (fault := refusal or self._deletion(partition.topic)) is not None:
                self._fail(partition.topic, from_fault(fault))
            elif leader is None:
                partition._note_trouble("it has no leader", now)
                self.cluster.refresh_soon()
            elif partition._retry_at > now:
                pause = min(pause, partition._retry_at - now)
            else:
                if leader_epoch != partition._leader_epoch:  # The one before may be frozen, and never answer.
                    partition._leader_epoch = leader_epoch
                    partition._start_again()
                if partition._sent < len(partition._pending):
                    ready.setdefault(leader, []).append(partition)
        if self._busy:
            self._scheduler.run_in(pause)
        for leader, partitions in ready.items():
            if (route := self.cluster.route(leader)) is None:
                for partition in partitions:
                    partition._note_trouble("no broker can be reached", now)
                continue
            waiting = deque(partitions)
            while waiting and self._streams.unanswered(leader, route) < _IN_FLIGHT:
                self._send(leader, route, waiting)

    def _send(self, leader: int, route: Route, waiting: deque[PartitionWriter]) -> None:
        """One request, for which the partitions take turns."""
        request = pb.ProduceStreamRequest(timeout_ms=round(_REPLICATION_SECONDS * 1000))
        sent: list[_Sent] = []
        batches, size = [], 0
        while waiting and len(sent) < _REQUEST_RANGES:
            partition = waiting[0]
            span, pieces, length = partition._pending[partition._sent]
            if sent and size + length > _REQUEST_BYTES:
                break
            request.batches.add(topic=partition.topic.name, partition=partition.index)
            request.mirror_ranges.append(span)
            batches.append(pieces)
            sent.append(_Sent(partition, span, partition._attempt, not partition._sent))
            size, partition._sent = size + length, partition._sent + 1
            self._busy[partition] = self._busy.pop(partition)
            waiting.popleft()
            if partition._sent < len(partition._pending):
                waiting.append(partition)
        answer = self._streams.ask(leader, route, request, _REPLY_SECONDS, batches)
        answer.add_done_callback(partial(self._on_answer, sent))

    def _on_answer(self, sent: list[_Sent], done: asyncio.Future[Answer[pb.ProduceStreamResponse]]) -> None:
        if done.cancelled():
            return
        answer = done.result()
        if isinstance(answer, Fault):
            faults: list[Fault | None] = [answer] * len(sent)
        else:
            faults = [Fault.from_proto(r.error) if r.HasField("error") else None for r in answer[0].results]
        for part, fault in zip(sent, faults, strict=True):
            if fault is None:
                part.partition._acknowledge(part.span)
            elif part.attempt == part.partition._attempt:
                self._on_fault(part, fault)
        self.changed.notify()
        self._scheduler.poke()

    def _on_fault(self, part: _Sent, fault: Fault) -> None:
        partition, now = part.partition, monotonic()
        out_of_step = fault.code is Code.MIRROR_OUT_OF_STEP
        if out_of_step and part.follows_acknowledged:
            message = f"The copy has lost records, as after a forced election: {fault}. Start again to copy them anew."
            self._fail(partition.topic, from_fault(fault, message))
        elif out_of_step or worth_retrying(fault) or fault.code is Code.LIMIT_EXCEEDED:
            failing_for = partition._note_trouble(fault.message, now)
            partition._retry_at = now + min(HEDGE_DELAY, RETRY_PAUSE + failing_for / 10)
            partition._start_again()
            self.cluster.refresh_soon()
        else:
            self._fail(partition.topic, from_fault(fault, f"Cannot write to {partition}: {fault}."))

    def _deletion(self, topic: MirroredTopic) -> Fault | None:
        metadata = self.cluster.topics.get(topic.name)
        if metadata is None or metadata.topic_id == topic.id:
            return None
        return Fault(Code.UNKNOWN_TOPIC, f"The copy of topic {topic.name!r} was deleted while it was being written.")

    def _fail(self, topic: MirroredTopic, error: SkidwayError) -> None:
        topic.error = topic.error or error
        self._drop_pending(topic)

    def _drop_pending(self, topic: MirroredTopic) -> None:
        for partition in topic.partitions:
            while partition._pending:
                partition._forget_first()
        self.changed.notify()
