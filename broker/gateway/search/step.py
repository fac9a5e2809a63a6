"""One step of a search. All its state comes in the request's ranges and leaves in the reply's.

A range shrinks only by offsets that do not match or that are in the reply. So the steps of a search, on whichever
brokers, give each matching record once. Matches that were read and did not fit are read again by a later step.
"""

from __future__ import annotations

import asyncio
import heapq
import math
from collections import deque
from functools import partial

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.gateway.records.decoding import MAX_REPLY_BYTES, RECORD_FRAME_BYTES
from skidway.broker.gateway.search.matching import Matcher
from skidway.broker.gateway.search.reader import Deleted, RangeReader
from skidway.broker.node.memory import Reservation
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer, paced
from skidway.broker.node.partitions import Offsets
from skidway.coordinator.metadata.image import Topic
from skidway.v1 import search_pb2 as pb
from skidway.wire.errors import Code, Fault

STEP_BYTES = 16 * 1024 * 1024
STEP_SECONDS = 1.0
STEP_FETCHES = 256

_DEFAULT_RECORDS = 1000
_READS_AT_ONCE = 4
_RANGE_BYTES = 64
_RECORDS_PER_TURN = 2000


class _Cursor:
    """A range, and the matches that have been read at its near end."""

    def __init__(self, span: pb.SearchRange, reader: RangeReader, backward: bool) -> None:
        self.span = span
        self.reader = reader
        self.found: deque[pb.FoundRecord] = deque()
        self.reached = 0
        self._backward = backward

    @property
    def offsets(self) -> range:
        return range(self.span.start_offset, self.span.end_offset)

    def shrink(self) -> None:
        """Up to the next match, or else as far as has been read."""
        edge = self.reached
        if self.found:
            record = self.found[0].record
            edge, self.span.timestamp_ms = record.offset + self._backward, record.timestamp_ms
        if self._backward:
            self.span.end_offset = edge
        else:
            self.span.start_offset = edge


class SearchStep:
    def __init__(
        self, node: Node, router: PartitionRouter, topic: Topic, request: pb.SearchRequest, held: Reservation
    ) -> None:
        self._node = node
        self._router = router
        self._topic = topic
        self._request = request
        self._held = held
        self._matcher = Matcher(request)
        self._response = pb.SearchResponse(topic_id=topic.id)
        self._max_records = request.max_records or _DEFAULT_RECORDS
        self._fetches = 0

    async def run(self) -> pb.SearchResponse:
        request, response, topic = self._request, self._response, self._topic
        given = {span.partition: span async for span in paced(request.ranges)}
        async for number in paced(sorted(set(request.partitions)) or range(len(topic.partitions))):
            span = response.ranges.add(partition=topic.partition(number).index)
            if number in given:
                span.CopyFrom(given[number])
        await self._resolve([span async for span in paced(response.ranges) if _is_unresolved(span)])
        cursors = [
            _Cursor(span, RangeReader(self._router, topic.name, topic.id, span.partition), request.backward)
            async for span in paced(response.ranges)
            if self._is_open(span)
        ]
        before = sum([len(cursor.offsets) async for cursor in paced(cursors)])
        await self._advance(cursors)
        async for cursor in paced(cursors):
            before -= len(cursor.offsets)
            response.remaining_offsets += len(cursor.offsets) if self._is_open(cursor.span) else 0
        response.searched_offsets, response.done = before, not response.remaining_offsets
        return response

    def _is_open(self, span: pb.SearchRange) -> bool:
        has_enough = 0 < self._request.max_per_partition <= span.found
        return span.start_offset < span.end_offset and not has_enough and not span.HasField("error")

    async def _resolve(self, spans: list[pb.SearchRange]) -> None:
        """Gives the ranges the offsets that they lack."""
        request = self._request
        starts = ends = await self._look_up(spans, request.start)
        if request.until.HasField("timestamp_ms"):
            ends = await self._look_up(spans, request.until)
        # Offsets are asked for by name, so they may be those of a topic that has taken this one's place.
        self._node.partitions.locate(self._topic.name, 0, self._topic.id)
        async for span, at_start, at_end in paced(zip(spans, starts, ends, strict=True)):
            last = at_end.high_watermark
            fault = at_start.fault or at_end.fault
            if fault is None and span.start_offset > last:
                fault = self._beyond_the_end(span, at_end)
            if fault is not None:
                self._give_up(span, fault)
                continue
            if not span.HasField("end_offset"):
                span.end_offset = _offset_of(request.until, at_end, last)
            if not span.HasField("start_offset"):
                span.start_offset = _offset_of(request.start, at_start, at_start.log_start_offset)
            span.start_offset = max(span.start_offset, min(request.start.offset, last))
            span.end_offset = max(span.start_offset, min(span.end_offset, last))
            if not span.HasField("first_offset"):
                span.first_offset = span.end_offset if request.backward else span.start_offset

    async def _look_up(self, spans: list[pb.SearchRange], bound: pb.SearchBound) -> list[Offsets]:
        time = bound.timestamp_ms if bound.HasField("timestamp_ms") else None
        queries = [OffsetQuery(self._topic.name, span.partition, time) async for span in paced(spans)]
        return await self._router.list_offsets(queries)

    def _beyond_the_end(self, span: pb.SearchRange, offsets: Offsets) -> Fault:
        return Fault(
            Code.OFFSET_OUT_OF_RANGE if span.start_offset > offsets.log_end_offset else Code.OFFSET_NOT_AVAILABLE,
            f"partition {span.partition} of {self._topic.name!r} ends at offset {offsets.high_watermark}, before "
            f"{span.start_offset}: start the search again",
        )

    async def _advance(self, cursors: list[_Cursor]) -> None:
        """Always takes from the cursor that is first in the order of the search, reading for it if it has nothing."""
        response, now, pacer = self._response, self._node.env.now, Pacer(_RECORDS_PER_TURN)
        waiting = [self._entry(cursor) async for cursor in paced(cursors)]
        heapq.heapify(waiting)
        room, stop_at = MAX_REPLY_BYTES - _RANGE_BYTES * len(response.ranges), now() + STEP_SECONDS
        while waiting and len(response.records) < self._max_records:
            if pacer.spend():
                await pacer.give_way()
            taken = [cursor := heapq.heappop(waiting)[2]]
            if cursor.found:
                room -= cursor.found[0].ByteSize() + RECORD_FRAME_BYTES
                if room < 0 and response.records:
                    return
                response.records.append(cursor.found.popleft())
                cursor.span.found += 1
                cursor.shrink()
            elif self._fetches and self._is_spent(stop_at):
                return
            else:
                # A merge can give nothing before it has looked at every partition, so it looks at several at once.
                while waiting and waiting[0][0] == -math.inf and len(taken) < _READS_AT_ONCE:
                    taken.append(heapq.heappop(waiting)[2])
                for outcome in await asyncio.gather(*map(self._read, taken), return_exceptions=True):
                    if outcome is not None:
                        raise outcome
            for cursor in taken:
                if self._is_open(cursor.span):
                    heapq.heappush(waiting, self._entry(cursor))

    def _is_spent(self, stop_at: float) -> bool:
        scanned = self._response.scanned_bytes
        return scanned >= STEP_BYTES or self._fetches >= STEP_FETCHES or self._node.env.now() >= stop_at

    def _entry(self, cursor: _Cursor) -> tuple[float, int, _Cursor]:
        span, sign = cursor.span, -1 if self._request.backward else 1
        if not self._request.merge:
            return 0, span.partition, cursor
        is_known = span.HasField("timestamp_ms")
        return sign * span.timestamp_ms if is_known else -math.inf, sign * span.partition, cursor

    async def _read(self, cursor: _Cursor) -> None:
        request, response, span, reader = self._request, self._response, cursor.span, cursor.reader
        limit = self._max_records - len(response.records)
        if request.max_per_partition:
            limit = min(limit, request.max_per_partition - span.found)
        fetches = reader.fetches
        try:
            batches, offsets = await (reader.read_last if request.backward else reader.read_first)(cursor.offsets)
            with self._held.pool.reserve(len(batches)):
                scan = await self._node.compute(partial(self._matcher.scan, batches, span.partition, offsets, limit))
        except Deleted as deleted:
            start = min(deleted.log_start_offset, span.end_offset)
            response.deleted_offsets += start - span.start_offset
            span.start_offset = start
            return
        except Fault as fault:
            self._give_up(span, fault)
            return
        finally:
            self._fetches += reader.fetches - fetches
        response.scanned_bytes += scan.scanned_bytes
        if scan.found:
            self._held.resize(self._held.size + scan.scanned_bytes)
        if scan.timestamp_ms is not None:
            span.timestamp_ms = scan.timestamp_ms
        cursor.found, cursor.reached = scan.found, scan.reached
        cursor.shrink()

    def _give_up(self, span: pb.SearchRange, fault: Fault) -> None:
        if not self._request.skip_failed or fault.code is Code.UNKNOWN_TOPIC:
            raise fault
        span.error.CopyFrom(fault.to_proto())


def _is_unresolved(span: pb.SearchRange) -> bool:
    return not (span.HasField("error") or (span.HasField("start_offset") and span.HasField("end_offset")))


def _offset_of(bound: pb.SearchBound, offsets: Offsets, default: int) -> int:
    if bound.HasField("timestamp_ms"):
        return offsets.high_watermark if offsets.found is None else offsets.found[0]
    if bound.HasField("offset"):
        return min(max(bound.offset, offsets.log_start_offset), offsets.high_watermark)
    return default
