"""Finds and reads a log's batches. Nothing leaves here unchecked, and nothing rests on the index being right."""

from __future__ import annotations

import errno
import struct
from collections.abc import Callable, Iterator
from itertools import chain

import structlog

from skidway.broker.storage.abort_index import AbortedBatches
from skidway.broker.storage.cold_reads import CachedOnly
from skidway.broker.storage.decoding import first_at_time
from skidway.broker.storage.disk import NotCached, Readable
from skidway.broker.storage.files import read_if_present
from skidway.broker.storage.scan import MAX_STORED_BATCH_BYTES, Batch, Hole, replay, walk_segment
from skidway.broker.storage.segment import NO_TIMESTAMP, BadIndex, Mark, Segment
from skidway.broker.storage.state import CutPoint, LogState
from skidway.wire.batch import (
    CHECKED_FROM,
    CONTROL,
    HEADER_BYTES,
    LENGTH_PREFIX_BYTES,
    MAGIC,
    MAX_BATCHES_PER_READ,
    crc32c,
)
from skidway.wire.errors import Code, Fault

logger = structlog.get_logger()

_FRAME = struct.Struct(">qiibI2xi")  # Base offset, length, epoch, magic, checksum, last offset delta.
_REMEMBERED_POSITIONS = 24


def rebuild_index(disk: Readable, state: LogState, segment: Segment) -> None:
    logger.warning("rebuilding a missing or wrong index", file=segment.index_path)
    fresh = Segment(segment.directory, segment.base_offset, segment.base_offset)
    for item in walk_segment(disk, segment, state.epochs.agrees, segment.start):
        replay(fresh, item)
    state.replace_index(segment, fresh)


class Reader:
    """Raises OSError if the disk fails, and LOG_DAMAGED for offsets that it cannot vouch for."""

    def __init__(self, disk: Readable, state: LogState, on_damage: Callable[[], None]) -> None:
        self.rebuilt_index = False
        self._disk = disk
        self._state = state
        self._on_damage = on_damage
        self._batches_left = 0
        # Where recent reads ended and recent appends began, which is where nearly every read starts. They are kept
        # apart so that a busy writer does not push out the place of a slow reader.
        self._read_ends: dict[int, int] = {}
        self._appends: dict[int, int] = {}

    @property
    def end_offset(self) -> int:
        return self._state.end_offset

    def segment_of(self, offset: int) -> Segment:
        return self._state.segments[self._state.segment_number(offset)]

    def note_append(self, offset: int, position: int) -> None:
        _remember(self._appends, offset, position)

    def forget_positions(self) -> None:
        self._read_ends.clear()
        self._appends.clear()

    def copy_for(self, disk: Readable, view: LogState) -> Reader:
        """A reader for another thread. What it learns stays with it and with the `view`."""
        reader = Reader(disk, view, lambda: None)
        reader._read_ends, reader._appends = dict(self._read_ends), dict(self._appends)
        return reader

    def adopt_position(self, copy: Reader) -> None:
        if copy._read_ends:
            _remember(self._read_ends, *copy._read_ends.popitem())

    def read(self, offset: int, max_bytes: int, limit_offset: int, at_least_one: bool) -> bytes:
        state = self._state
        offset, limit_offset = max(offset, state.start_offset), min(limit_offset, state.end_offset)
        if offset >= limit_offset:
            return b""
        if state.damage:
            self._raise_if_damaged(offset)
            limit_offset = min([limit_offset, *(start for start, _ in state.damage if start > offset)])
        number = state.segment_number(offset)
        reached, position = self._locate(state.segments[number], offset)
        parts: list[bytes] = []
        self._batches_left = MAX_BATCHES_PER_READ
        while True:
            segment = state.segments[number]
            data, reached, bad = self._read_from(
                segment, position, reached, max_bytes, limit_offset, at_least_one and not parts
            )
            if data:
                parts.append(data)
                max_bytes -= len(data)
            if bad:
                self.examine(reached)
                if not parts:
                    self._raise_if_damaged(offset)
                    raise OSError(errno.EIO, "two reads of the same bytes differed")
            if bad or reached < segment.next_offset or reached >= limit_offset or not self._batches_left:
                _remember(self._read_ends, reached, position + len(data))
                return b"".join(parts)
            number, position = number + 1, 0

    def _read_from(
        self, segment: Segment, position: int, offset: int, max_bytes: int, limit_offset: int, at_least_one: bool
    ) -> tuple[bytes, int, bool]:
        """Good batches from one segment, the offset after them, and whether a bad one comes next."""
        available = segment.size - position
        if limit_offset < segment.next_offset and limit_offset in self._appends:
            available = self._appends[limit_offset] - position
        wanted = min(available, max(max_bytes, HEADER_BYTES))
        data = read_if_present(self._disk, segment.path, position, wanted)
        limit_offset = min(limit_offset, segment.next_offset)
        epoch, epoch_end = self._state.epochs.span_at(offset)
        unpack, at, bad = _FRAME.unpack_from, 0, False
        left = self._batches_left
        while offset < limit_offset and left:
            if at + HEADER_BYTES > len(data):
                bad = len(data) < wanted or wanted == available
                break
            base_offset, length, stamped, magic, checksum, delta = unpack(data, at)
            size = length + LENGTH_PREFIX_BYTES
            end = at + size
            if offset >= epoch_end:
                epoch, epoch_end = self._state.epochs.span_at(offset)
            if (
                base_offset != offset
                or magic != MAGIC
                or (stamped != epoch and epoch is not None)
                or not HEADER_BYTES <= size <= MAX_STORED_BATCH_BYTES
                or end > available
            ):
                bad = True
                break
            if end > max_bytes:
                if at or not at_least_one:
                    break
                data = read_if_present(self._disk, segment.path, position, size)
            if end > len(data) or crc32c(memoryview(data)[at + CHECKED_FROM : end]) != checksum:
                bad = True
                break
            if offset + delta >= limit_offset:
                break
            offset, at, left = offset + delta + 1, end, left - 1
        self._batches_left = left
        return data[:at], offset, bad

    def _locate(self, segment: Segment, offset: int) -> tuple[int, int]:
        """The base offset and position of the batch that holds `offset`."""
        if offset == segment.base_offset:
            return offset, 0
        position = self._appends.get(offset) or self._read_ends.get(offset)
        if position:
            return offset, position
        batch = self.examine(offset)
        if batch is None:
            self._raise_if_damaged(offset)
            raise RuntimeError(f"offset {offset} is neither in {segment.path} nor known to be damaged")
        return batch.header.base_offset, batch.position

    def examine(self, offset: int) -> Batch | None:
        """The batch that holds `offset`, if it is good. Damage met on the way is recorded."""
        segment = self.segment_of(offset)
        for item in self.walk_from(segment, lambda mark: mark.offset <= offset)[2]:
            if isinstance(item, Hole):
                self.note_hole(item)
                if offset < (item.end_offset or 0):
                    return None
            elif offset < item.header.next_offset:
                return item
        return None

    def find_cut(self, offset: int) -> CutPoint:
        """Where the log would end without the batch that holds `offset` and all after it."""
        segment = self.segment_of(offset)
        marks, mark, items = self.walk_from(segment, lambda mark: mark.offset < offset)
        kept: list[Batch | Hole] = []
        for item in items:
            if offset < (item.header.next_offset if isinstance(item, Batch) else item.end_offset or 0):
                break
            kept.append(item)
        return CutPoint(segment.base_offset, marks, mark, kept)

    def check_from(self, offset: int) -> int:
        """Records the damage from `offset` to the end of its segment, and returns that end."""
        segment = self.segment_of(offset)
        for item in self.walk_from(segment, lambda mark: mark.offset <= offset)[2]:
            if isinstance(item, Hole):
                self.note_hole(item)
        return segment.next_offset

    def note_hole(self, hole: Hole) -> None:
        if self._state.note_damage(hole.offset, hole.end_offset or 0):
            self._on_damage()

    def walk_from(self, segment: Segment, fits: Callable[[Mark], bool]) -> tuple[int, Mark, Iterator[Batch | Hole]]:
        """A walk from the last index entry that fits, with that entry and the number of entries up to it."""
        agrees = self._state.epochs.agrees
        try:
            marks, mark = segment.last_mark(self._disk, fits)
            items = walk_segment(self._disk, segment, agrees, mark)
            if not marks:
                return marks, mark, items
            first = next(items, None)
            if first is not None and (isinstance(first, Batch) or self._is_known(first)):
                return marks, mark, chain([first], items)
            # The entry or the batch is wrong. If it is the batch, a walk from the entry before meets it too.
            marks, earlier = segment.last_mark(self._disk, lambda other: other.position < mark.position)
            for item in walk_segment(self._disk, segment, agrees, earlier):
                if isinstance(item, Hole) and earlier.position < item.position <= mark.position < item.end_position:
                    return marks, earlier, walk_segment(self._disk, segment, agrees, earlier)
                if item.position >= mark.position:
                    break
        except BadIndex:
            pass
        if isinstance(self._disk, CachedOnly):  # A whole segment is too much for the loop, cached or not.
            raise NotCached
        rebuild_index(self._disk, self._state, segment)
        self.rebuilt_index = True
        try:
            marks, mark = segment.last_mark(self._disk, fits)
        except BadIndex:
            marks, mark = 0, segment.start
        return marks, mark, walk_segment(self._disk, segment, agrees, mark)

    def _is_known(self, hole: Hole) -> bool:
        return any(start <= hole.offset < end for start, end in self._state.damage)

    def offset_for_time(self, timestamp_ms: int, limit_offset: int, aborted: AbortedBatches) -> tuple[int, int] | None:
        state = self._state
        start_offset = state.start_offset
        timestamp_ms = max(timestamp_ms, NO_TIMESTAMP)
        for segment in state.segments[state.segment_number(start_offset) :]:
            if segment.base_offset >= limit_offset:
                break
            if segment.max_timestamp < timestamp_ms:
                continue
            _, _, items = self.walk_from(
                segment, lambda mark: mark.max_timestamp < timestamp_ms or mark.offset <= start_offset
            )
            for item in items:
                if isinstance(item, Hole):
                    self.note_hole(item)
                    if (item.end_offset or 0) > start_offset and item.offset < limit_offset:
                        # The answer may lie in there, and a later one would skip it silently.
                        self._raise_if_damaged(max(item.offset, start_offset))
                elif item.header.base_offset >= limit_offset:
                    return None
                elif item.header.max_timestamp >= timestamp_ms:
                    if item.header.attributes & CONTROL or aborted.find(item.header):
                        continue
                    found = first_at_time(item.data, start_offset, timestamp_ms)
                    if found is not None:
                        return found if found[0] < limit_offset else None
        return None

    def _raise_if_damaged(self, offset: int) -> None:
        for start, end in self._state.damage:
            if start <= offset < end:
                raise Fault(
                    Code.LOG_DAMAGED,
                    f"offsets {start} to {end - 1} of {self._state.name} are damaged on this broker's disk; "
                    f"good records resume at offset {end}: wait for repair from a replica, or seek there",
                )


def _remember(positions: dict[int, int], offset: int, position: int) -> None:
    positions.pop(offset, None)
    positions[offset] = position
    if len(positions) > _REMEMBERED_POSITIONS:
        del positions[next(iter(positions))]
