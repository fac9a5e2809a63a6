"""A consumer's half on the I/O thread: which partitions it holds, and where each begins.

A partition is fetched only once its start is known and, if the next owner could not work that start out again,
committed.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence
from datetime import datetime

from skidway.client import _checks as check
from skidway.client._connection import io_thread
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.cluster import Cluster
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import spawn
from skidway.client._consumer.fetcher import Fetcher, report_stall
from skidway.client._consumer.membership import Membership
from skidway.client._consumer.settings import Settings
from skidway.client._consumer.subscription import PartitionId, PartitionState, Subscription
from skidway.client._consumer.topics import Topics
from skidway.client._errors import ClosedError, SkidwayError, UnknownTopicError, from_fault
from skidway.client._types import TopicPartition
from skidway.v1 import broker_pb2 as pb
from skidway.v1.group_pb2 import AssignedPartition
from skidway.wire.errors import Code, Fault

_EXIT_TIMEOUT = 5.0
_Query = tuple[TopicPartition, check.Place]


class Session:
    def __init__(self, settings: Settings, subscription: Subscription) -> None:
        self._settings = settings
        self._subscription = subscription
        self._cluster = Cluster(settings.bootstrap, settings.credentials, self._on_metadata)
        self.fetcher = Fetcher(settings, subscription, self._cluster)
        self._topics = Topics(settings, self._cluster)
        self.member = None
        if settings.group is not None:
            self.member = Membership(
                settings, subscription, self._cluster, self._topics, self._assign, self.fetcher.poke
            )
        self._topic_ids: dict[str, str] = {}
        self._first_ends: dict[PartitionId, int] = {}  # Where each partition ended when the consumer opened.
        self._opening: asyncio.Task[None] | None = None
        self._locating: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._reading = False
        self._closed = False
        self._closing: asyncio.Task[None] | None = None

    # Opening and closing

    async def open(self, wait: float | None) -> None:
        """Checks the topics. If that takes longer than `wait`, it goes on and the next call sees how it ended."""
        if self._closed:
            raise ClosedError("This consumer is closed. Make a new one.")
        io_thread.state.residents.add(self)
        opening = self._opening = self._opening or spawn(self._open())
        if (await asyncio.wait([opening], timeout=wait))[0]:
            self._opening = None
            if opening.cancelled():
                raise ClosedError("The consumer was closed while it was connecting.")
            opening.result()
            self._subscription.opened = True

    async def _open(self) -> None:
        settings = self._settings
        await self._topics.open()
        topic_ids = {name: self._cluster.topics[name].topic_id for name in settings.selection.names}
        if settings.to_end or settings.start == "latest":
            ids = {TopicPartition(t.name, number): (t.topic_id, number) for t, number in self._topics.partitions()}
            ends = await self.locate([(name, "latest") for name in ids])
            self._first_ends = dict(zip(ids.values(), ends, strict=True))
        self._topic_ids = topic_ids

    def start_reading(self) -> None:
        if self._closed:
            return
        self._reading = True
        if self.member is not None:
            self.member.start()
        if self._settings.selection.pattern is not None and not self._settings.to_end:
            self._following = spawn(self._topics.follow())
        self._on_metadata()

    async def close(self, timeout: float) -> None:
        """A second call, as from an exit that has interrupted the first, waits for the same work."""
        if self._closing is None:
            self._closed, self._closing = True, spawn(self._close(timeout))
        if not self._closing.done():
            await asyncio.shield(self._closing)

    async def _close(self, timeout: float) -> None:
        self.fetcher.stop()
        for task in (self._opening, self._locating, self._following):
            if task is not None and not task.cancel() and not task.cancelled():
                task.exception()  # Marks it as seen.
        try:
            if self.member is not None and self._reading:
                await self.member.close(timeout)
        finally:
            io_thread.state.residents.discard(self)
            for state in self._subscription.all():
                self._subscription.remove(state)
            self._subscription.tell(attention=True)
            await self._cluster.close()

    async def at_exit(self) -> None:
        try:
            async with asyncio.timeout(2 * _EXIT_TIMEOUT):
                await self.close(_EXIT_TIMEOUT)
        except TimeoutError:
            io_thread.report(f"Closed without the last commit for group {self._settings.group!r}.")
        except SkidwayError as error:
            io_thread.report(error)

    async def pause(self) -> None:
        """Everything that a consumer sends can be sent again, so a fork need wait for nothing."""

    def resume(self) -> None:
        if self._reading:
            self.fetcher.poke()

    # Which partitions

    def _on_metadata(self) -> None:
        if not self._reading or self._closed:
            return
        # A pattern asks for whatever topics there are, so only a named one can be missed.
        for topic in (self._cluster.topics[name] for name in self._settings.selection.names):
            known, self._topic_ids[topic.name] = self._topic_ids[topic.name], topic.topic_id
            if known and known != topic.topic_id:
                message = f"Topic {topic.name!r} was deleted. Polling again reads any new topic of that name afresh."
                self._subscription.fail(UnknownTopicError(message, code=Code.UNKNOWN_TOPIC.name))
        if self.member is None:
            ids = self._topics.partitions()
            if self._subscription.held.keys() != {(topic.topic_id, partition) for topic, partition in ids}:
                self._assign(AssignedPartition(topic=t.name, topic_id=t.topic_id, partition=p) for t, p in ids)
            self._subscription.settled = True
        self.fetcher.poke()

    def _assign(self, assignment: Iterable[AssignedPartition]) -> None:
        if self._closed:
            return
        subscription = self._subscription
        assigned = {(partition.topic_id, partition.partition): partition for partition in assignment}
        changed = False
        for state in subscription.all():
            if state.id not in assigned and state.live:
                state.revoking = changed = True
                if state.first_to("revoke"):  # No need to wait for an application that never saw it.
                    state.released = True
                    self.release([state])
        for partition_id, partition in assigned.items():
            if partition_id not in subscription.held:
                self._add(partition)
                changed = True
        if changed:
            subscription.tell(attention=True)
            self._after_new_partitions()

    def _add(self, assigned: AssignedPartition) -> None:
        state, start = PartitionState(assigned.topic, assigned.topic_id, assigned.partition), self._settings.start
        if self._settings.to_end:
            state.end = self._first_ends.get(state.id, 0)
        if assigned.HasField("committed_offset"):
            state.start = state.committed = assigned.committed_offset
        else:
            # All that is in a partition which came after the consumer opened is later than "latest".
            state.start = self._first_ends.get(state.id, "earliest") if start == "latest" else start
            state.must_commit_origin = self.member is not None and (start == "latest" or isinstance(start, datetime))
        if isinstance(state.start, int):
            self._subscription.begin(state, state.start)
        self._subscription.add(state)

    def _after_new_partitions(self) -> None:
        if self._locating is None and any(state.position is None for state in self._subscription.all()):
            self._locating = spawn(self._locate_starts())
        if self.member is not None:
            self.member.commit_soon()
        self.fetcher.poke()

    def release(self, released: list[PartitionState]) -> None:
        if self.member is not None:
            spawn(self.member.release(released))
        else:
            for state in released:
                self._subscription.remove(state)
            self._subscription.tell()

    # Where they begin

    async def begin_at(self, state: PartitionState, offset: int) -> None:
        """For a seek that comes before the partition's start has been found."""
        if state.position is None:
            self._subscription.begin(state, offset)
            self._after_new_partitions()

    async def _locate_starts(self) -> None:
        """A partition without a leader does not hold up the others."""
        started = monotonic()
        while waiting := [state for state in self._subscription.all() if state.position is None and state.live]:
            trouble = ""
            try:
                results = await self._list_offsets(
                    [(state.name, state.start) for state in waiting], self._settings.timeout
                )
            except SkidwayError as error:
                trouble, results = str(error), []
            for state, result in zip(waiting, results, strict=False):
                if isinstance(result, Fault):
                    trouble = result.message
                    if result.code is Code.PERMISSION_DENIED:
                        self._subscription.fail_once(from_fault(result))
                else:
                    self._subscription.begin(state, result)
            self._subscription.tell()
            self._after_new_partitions()
            if trouble:
                self._cluster.refresh_soon()
                if monotonic() - started >= self._settings.timeout:
                    report_stall(self._settings, self._subscription, self._cluster, "find where to start", trouble)
                    started = monotonic()
                await asyncio.sleep(2 * RETRY_PAUSE)
        self._locating = None

    async def locate(self, queries: Sequence[_Query]) -> list[int]:
        """The offsets of some places. Raises unless all are found in time."""
        deadline = monotonic() + self._settings.timeout
        while True:
            results = await self._list_offsets(queries, max(deadline - monotonic(), RETRY_PAUSE))
            fault = next((result for result in results if isinstance(result, Fault)), None)
            if fault is None:
                return [result for result in results if isinstance(result, int)]
            if not fault.code.retriable or monotonic() + 4 * RETRY_PAUSE >= deadline:
                raise from_fault(fault)
            await asyncio.sleep(2 * RETRY_PAUSE)

    async def _list_offsets(self, queries: Sequence[_Query], timeout: float) -> list[int | Fault]:
        request = pb.ListOffsetsRequest(isolation=self._settings.isolation)
        for (topic, partition), place in queries:
            moment = check.timestamp_ms(place) if isinstance(place, datetime) else None
            request.queries.add(topic=topic, partition=partition, timestamp_ms=moment)
        reply = await self._cluster.call(request, pb.ListOffsetsResponse, timeout)
        return [_offset_of(place, result) for (_, place), result in zip(queries, reply.results, strict=True)]


def _offset_of(place: check.Place, result: pb.PartitionOffsets) -> int | Fault:
    if result.HasField("error"):
        fault = Fault.from_proto(result.error)
        if place != "earliest" or fault.code is not Code.OFFSET_NOT_AVAILABLE:
            return fault
    if place == "earliest":
        return result.log_start_offset
    return result.offset if result.HasField("offset") else result.high_watermark
