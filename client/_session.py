"""A consumer's half on the I/O thread: which partitions it holds, and where each begins.

A slot is fetched only once its start is known and, if the next owner could not work that start out again, committed.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Sequence
from datetime import datetime

from skidway.client import _checks as check
from skidway.client import _runtime
from skidway.client._cluster import Cluster
from skidway.client._errors import SkidwayError, UnknownTopicError, from_fault
from skidway.client._fetcher import Fetcher, report_stall
from skidway.client._member import Member
from skidway.client._pace import RETRY_PAUSE
from skidway.client._slots import Options, Slot, SlotId, Slots
from skidway.client._tasks import spawn
from skidway.client._types import TopicPartition
from skidway.v1 import broker_pb2 as pb
from skidway.v1.group_pb2 import AssignedPartition
from skidway.wire.errors import Code, Fault

_EXIT_TIMEOUT = 5.0
_Query = tuple[TopicPartition, check.Place]


class Session:
    def __init__(self, options: Options, slots: Slots) -> None:
        self._options = options
        self._slots = slots
        self._cluster = Cluster(options.bootstrap, options.credentials, self._on_metadata)
        self.fetcher = Fetcher(options, slots, self._cluster)
        self.member = None
        if options.group is not None:
            self.member = Member(options, slots, self._cluster, self._assign, self.fetcher.poke)
        self._topic_ids: dict[str, str] = {}
        self._first_ends: dict[SlotId, int] = {}  # Where each partition ended when the consumer opened.
        self._opening: asyncio.Task[None] | None = None
        self._locating: asyncio.Task[None] | None = None
        self._reading = False
        self._closed = False

    # Opening and closing

    async def open(self, patience: float | None) -> None:
        """Checks the topics. If that takes longer than `patience`, it goes on and the next call sees how it ended."""
        _runtime.residents().add(self)
        opening = self._opening = self._opening or spawn(self._open())
        if (await asyncio.wait([opening], timeout=patience))[0]:
            self._opening = None
            opening.result()
            self._slots.opened = True

    async def _open(self) -> None:
        options = self._options
        topics = await self._cluster.describe(options.topics, options.timeout)
        if options.to_end or options.start == "latest":
            ids = {TopicPartition(t.name, p.partition): (t.topic_id, p.partition) for t in topics for p in t.partitions}
            ends = await self.locate([(name, "latest") for name in ids])
            self._first_ends = dict(zip(ids.values(), ends, strict=True))
        self._topic_ids = {topic.name: topic.topic_id for topic in topics}

    def start_reading(self) -> None:
        if self._closed:
            return
        self._reading = True
        if self.member is not None:
            self.member.start()
        self._on_metadata()

    async def close(self, timeout: float) -> None:
        if self._closed:
            return
        self._closed = True
        self.fetcher.stop()
        for task in (self._opening, self._locating):
            if task is not None and not task.cancel() and not task.cancelled():
                task.exception()  # Marks it as seen.
        try:
            if self.member is not None and self._reading:
                await self.member.close(timeout)
        finally:
            _runtime.residents().discard(self)
            self._slots.tell(attention=True)
            await self._cluster.close()

    async def at_exit(self) -> None:
        try:
            await self.close(_EXIT_TIMEOUT)
        except SkidwayError as error:
            _runtime.report(error)

    async def pause(self) -> None:
        """Everything that a consumer sends can be sent again, so a fork need wait for nothing."""

    def resume(self) -> None:
        if self._reading:
            self.fetcher.poke()

    # Which partitions

    def _on_metadata(self) -> None:
        if not self._reading or self._closed:
            return
        topics = [self._cluster.topics[name] for name in self._options.topics]
        for topic in topics:
            known, self._topic_ids[topic.name] = self._topic_ids[topic.name], topic.topic_id
            if known and known != topic.topic_id:
                message = f"Topic {topic.name!r} was deleted. Polling again reads any new topic of that name afresh."
                self._slots.fail(UnknownTopicError(message, code=Code.UNKNOWN_TOPIC.name))
        if self.member is None:
            ids = [(topic, partition.partition) for topic in topics for partition in topic.partitions]
            if self._slots.held.keys() != {(topic.topic_id, partition) for topic, partition in ids}:
                self._assign(AssignedPartition(topic=t.name, topic_id=t.topic_id, partition=p) for t, p in ids)
            self._slots.settled = True
        self.fetcher.poke()

    def _assign(self, assignment: Iterable[AssignedPartition]) -> None:
        if self._closed:
            return
        slots = self._slots
        assigned = {(partition.topic_id, partition.partition): partition for partition in assignment}
        changed = False
        with slots.lock:
            for slot in slots.all():
                if slot.id not in assigned and slot.live:
                    slot.revoking = changed = True
                    if not slot.announced:  # No need to wait for an application that never saw it.
                        slot.released = True
                        self.release([slot])
            for slot_id, partition in assigned.items():
                if slot_id not in slots.held:
                    self._add(partition)
                    changed = True
        if changed:
            slots.tell(attention=True)
            self._after_new_slots()

    def _add(self, assigned: AssignedPartition) -> None:
        slot, start = Slot(assigned.topic, assigned.topic_id, assigned.partition), self._options.start
        if self._options.to_end:
            slot.end = self._first_ends.get(slot.id, 0)
        if assigned.HasField("committed_offset"):
            slot.start = slot.committed = assigned.committed_offset
        else:
            # All that is in a partition which came after the consumer opened is later than "latest".
            slot.start = self._first_ends.get(slot.id, "earliest") if start == "latest" else start
            slot.must_commit_origin = self.member is not None and (start == "latest" or isinstance(start, datetime))
            slot.floating = slot.start == "earliest"
        if isinstance(slot.start, int):
            self._slots.begin(slot, slot.start)
        self._slots.add(slot)

    def _after_new_slots(self) -> None:
        if self._locating is None and any(slot.position is None for slot in self._slots.all()):
            self._locating = spawn(self._locate_starts())
        if self.member is not None:
            self.member.commit_soon()
        self.fetcher.poke()

    def release(self, released: list[Slot]) -> None:
        if self.member is not None:
            spawn(self.member.release(released))
        else:
            for slot in released:
                self._slots.remove(slot)
            self._slots.tell()

    # Where they begin

    async def _locate_starts(self) -> None:
        """A partition without a leader does not hold up the others."""
        started = time.monotonic()
        while waiting := [slot for slot in self._slots.all() if slot.position is None and slot.live]:
            trouble = ""
            try:
                results = await self._list_offsets([(slot.name, slot.start) for slot in waiting], self._options.timeout)
            except SkidwayError as error:
                trouble, results = str(error), []
            for slot, result in zip(waiting, results, strict=False):
                if isinstance(result, Fault):
                    trouble = result.message
                    if result.code is Code.PERMISSION_DENIED:
                        self._slots.fail_once(from_fault(result))
                else:
                    self._slots.begin(slot, result)
            self._slots.tell()
            self._after_new_slots()
            if trouble:
                self._cluster.refresh_soon()
                if time.monotonic() - started >= self._options.timeout:
                    report_stall(self._options, self._slots, self._cluster, "find where to start", trouble)
                    started = time.monotonic()
                await asyncio.sleep(2 * RETRY_PAUSE)
        self._locating = None

    async def locate(self, queries: Sequence[_Query]) -> list[int]:
        """The offsets of some places. Raises unless all are found in time."""
        deadline = time.monotonic() + self._options.timeout
        while True:
            results = await self._list_offsets(queries, max(deadline - time.monotonic(), RETRY_PAUSE))
            fault = next((result for result in results if isinstance(result, Fault)), None)
            if fault is None:
                return [result for result in results if isinstance(result, int)]
            if not fault.code.retriable or time.monotonic() + 4 * RETRY_PAUSE >= deadline:
                raise from_fault(fault)
            await asyncio.sleep(2 * RETRY_PAUSE)

    async def _list_offsets(self, queries: Sequence[_Query], timeout: float) -> list[int | Fault]:
        request = pb.ListOffsetsRequest()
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
