"""Reads a partition's range a piece at a time, from either end.

Pieces start small and grow, so that a search that soon has enough reads little. A log can only be read forward. So
going backward, the reader guesses where a piece begins, and corrects the guess by the size of what it gets.
"""

from __future__ import annotations

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.node.partitions import FetchDeadline, Position
from skidway.wire.batch import offset_after, read_header
from skidway.wire.errors import Code, Fault

MAX_PIECE_BYTES = 1024 * 1024

_FIRST_PIECE_BYTES = 16 * 1024
_FIRST_OFFSETS = 16
_GROWTH = 4


class Deleted(Exception):
    """The log now starts after the offset that was asked for."""

    def __init__(self, log_start_offset: int) -> None:
        self.log_start_offset = log_start_offset


class RangeReader:
    """A read returns batches, and the offsets of the range that they account for. There is at least one."""

    def __init__(self, router: PartitionRouter, topic: str, topic_id: str, partition: int) -> None:
        self.fetches = 0
        self._router = router
        self._position = Position(topic, partition, 0, topic_id=topic_id)
        self._piece_bytes = _FIRST_PIECE_BYTES
        self._piece_offsets = _FIRST_OFFSETS

    async def read_first(self, offsets: range) -> tuple[bytes, range]:
        batches = await self._fetch(offsets.start)
        self._grow()
        return batches, range(offsets.start, min(offsets.stop, offset_after(batches, offsets.start)))

    async def read_last(self, offsets: range) -> tuple[bytes, range]:
        first = reached = max(offsets.start, offsets.stop - self._piece_offsets)
        parts: list[bytes] = []
        while reached < offsets.stop:
            if sum(map(len, parts)) >= 2 * MAX_PIECE_BYTES:  # The records are larger than was guessed.
                first = reached = max(reached, offsets.stop - max(1, (reached - first) // 2))
                parts.clear()
            parts.append(await self._fetch(reached))
            reached = offset_after(parts[-1], reached)
            if reached < offsets.stop:
                self._grow()
        batches = b"".join(parts)
        first = max(offsets.start, min(first, read_header(batches).base_offset))
        self._grow()
        fitting = (reached - first) * self._piece_bytes // len(batches) * 7 // 8
        self._piece_offsets = max(1, min(fitting, _GROWTH * (offsets.stop - first)))
        return batches, range(first, offsets.stop)

    def _grow(self) -> None:
        self._piece_bytes = min(MAX_PIECE_BYTES, _GROWTH * self._piece_bytes)

    async def _fetch(self, offset: int) -> bytes:
        self.fetches += 1
        position = self._position._replace(offset=offset, max_bytes=self._piece_bytes)
        (fetched,) = await self._router.fetch([position], 1, position.max_bytes, FetchDeadline(0.0))
        if fetched.fault is not None:
            if fetched.fault.code is Code.OFFSET_OUT_OF_RANGE and offset < fetched.log_start_offset:
                raise Deleted(fetched.log_start_offset)
            raise fetched.fault
        if not fetched.batches:  # A new leader may not know yet how far the old one had got.
            raise Fault(
                Code.OFFSET_NOT_AVAILABLE,
                f"offset {offset} of partition {position.partition} of {position.topic!r} is not there yet: try again",
            )
        return fetched.batches
