"""A checked walk through a segment file, which steps over damage and finds where good batches resume.

A batch is good if its checksum matches, it begins at the offset where the last one ended, and its epoch is the one
expected there. Together these cover every byte. The walk only reads, and holds one chunk or one batch in memory.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from skidway.broker.storage.disk import Readable
from skidway.broker.storage.files import read_if_present
from skidway.broker.storage.segment import Mark, Segment
from skidway.wire.batch import HEADER_BYTES, LENGTH_PREFIX_BYTES, BatchHeader, checksum_matches, read_header
from skidway.wire.errors import Fault

MAX_STORED_BATCH_BYTES = 64 * 1024 * 1024

_FIRST_CHUNK_BYTES = 32 * 1024
_CHUNK_BYTES = 1024 * 1024
_FRAME = struct.Struct(">qi11xi")  # Base offset, length, last offset delta.
# Where a header could begin: a length and an epoch in range, the magic byte, and no unknown attribute.
_LIKE_A_HEADER = re.compile(rb"(?=[\x00-\x7f].{7}[\x00-\x03].{3}[\x00-\x7f].{3}\x02.{4}\x00)", re.DOTALL)

EpochCheck = Callable[[int, int], bool]


class Batch(NamedTuple):
    position: int
    header: BatchHeader
    data: bytes


class Hole(NamedTuple):
    """Bytes that are not good batches."""

    position: int
    end_position: int
    offset: int
    end_offset: int | None  # None if no good batch follows in this file.
    cut_short: bool = False  # The file ends inside the batch.


class Scanner:
    def __init__(
        self, disk: Readable, segment: Segment, size: int, epoch_fits: EpochCheck, end_offset: int | None = None
    ) -> None:
        self._disk = disk
        self._segment = segment
        self._size = size
        self._epoch_fits = epoch_fits
        self._end_offset = end_offset
        self._buffer = b""
        self._buffer_position = 0
        self._chunk_bytes = _FIRST_CHUNK_BYTES

    def walk(self, start: Mark) -> Iterator[Batch | Hole]:
        offset, position, _ = start
        while position < self._size:
            batch = self._batch_at(position)
            if batch and batch.header.base_offset == offset:
                yield batch
                offset, position = batch.header.next_offset, position + batch.header.size
                continue
            hole = self._measure_hole(position, offset)
            yield hole
            if hole.end_offset is None:
                return
            offset, position = hole.end_offset, hole.end_position

    def _read(self, position: int, size: int) -> bytes:
        size = min(size, self._size - position)
        start = position - self._buffer_position
        if start < 0 or start + size > len(self._buffer):
            wanted = min(max(size, self._chunk_bytes), self._size - position)
            self._buffer = read_if_present(self._disk, self._segment.path, position, wanted) if wanted > 0 else b""
            self._buffer_position, start = position, 0
            self._chunk_bytes = min(2 * self._chunk_bytes, _CHUNK_BYTES)
        return self._buffer[start : start + size]

    def _batch_at(self, position: int) -> Batch | None:
        """The batch there, if all but its base offset can be vouched for."""
        try:
            header = read_header(self._read(position, HEADER_BYTES))
        except Fault:
            return None
        if header.size > min(MAX_STORED_BATCH_BYTES, self._size - position) or header.last_offset_delta < 0:
            return None
        if not self._epoch_fits(header.base_offset, header.leader_epoch):
            return None
        data = self._read(position, header.size)
        whole = len(data) == header.size and checksum_matches(data, 0, header.size)
        return Batch(position, header, data) if whole else None

    def _measure_hole(self, position: int, offset: int) -> Hole:
        """Trusts the bad batch's own framing as far as it can: a record's value may itself hold batches."""
        frame = self._read(position, HEADER_BYTES)
        if len(frame) < HEADER_BYTES:
            return Hole(position, self._size, offset, None, cut_short=True)
        base_offset, length, delta = _FRAME.unpack_from(frame)
        claimed_end, claimed_next = position + LENGTH_PREFIX_BYTES + length, offset + delta + 1
        framed = position + HEADER_BYTES <= claimed_end < self._size
        following = self._batch_at(claimed_end) if framed else None
        if following and following.header.base_offset == claimed_next > offset:
            return Hole(position, claimed_end, offset, claimed_next)
        if end := self._end_by_checksum(position, claimed_next):
            return Hole(position, end, offset, claimed_next if end < self._size else None)
        if following and self._can_resume_at(following, offset):
            return Hole(position, claimed_end, offset, following.header.base_offset)
        if base_offset == offset and claimed_end >= self._size and length < MAX_STORED_BATCH_BYTES:
            return Hole(position, self._size, offset, None, cut_short=claimed_end > self._size)
        if following := self._search(position + 1, offset):
            return Hole(position, following.position, offset, following.header.base_offset)
        return Hole(position, self._size, offset, None)

    def _end_by_checksum(self, position: int, next_offset: int) -> int | None:
        """Where the batch really ends, if only its length is wrong."""
        data = self._read(position, MAX_STORED_BATCH_BYTES)
        successor = (next_offset % 2**64).to_bytes(8)
        end = HEADER_BYTES - 1
        for _ in range(16):
            found = re.compile(re.escape(successor) + rb".{8}\x02", re.DOTALL).search(data, end + 1)
            end = found.start() if found else len(data)
            if checksum_matches(data, 0, end):
                return position + end
            if not found:
                break
        return None

    def _search(self, position: int, offset: int) -> Batch | None:
        while chunk := self._read(position, _CHUNK_BYTES + HEADER_BYTES):
            for match in _LIKE_A_HEADER.finditer(chunk):
                batch = self._batch_at(position + match.start())
                if batch and self._can_resume_at(batch, offset):
                    return batch
            position += _CHUNK_BYTES
        return None

    def _can_resume_at(self, batch: Batch, offset: int) -> bool:
        """Nothing before this batch vouches for its base offset, so what comes after it must."""
        header = batch.header
        if header.base_offset <= offset or (self._end_offset is not None and header.next_offset > self._end_offset):
            return False
        end = batch.position + header.size
        if end == self._size:
            return self._end_offset in (None, header.next_offset)
        return int.from_bytes(self._read(end, 8)) == header.next_offset


def replay(segment: Segment, item: Batch | Hole) -> None:
    """Accounts for something found at the end of a segment that is being measured again."""
    if isinstance(item, Batch):
        segment.note(item.header.size, item.header.next_offset, item.header.max_timestamp)
    else:
        segment.size, segment.next_offset = item.end_position, item.end_offset or item.offset


def walk_segment(disk: Readable, segment: Segment, epoch_fits: EpochCheck, start: Mark) -> Iterator[Batch | Hole]:
    """Walks what the segment is known to hold now. Every hole has an end offset."""
    end_offset = segment.next_offset
    items = Scanner(disk, segment, segment.size, epoch_fits, end_offset).walk(start)

    def closed() -> Iterator[Batch | Hole]:
        reached = start.offset, start.position
        for item in items:
            if isinstance(item, Batch):
                reached = item.header.next_offset, item.position + item.header.size
                yield item
            else:
                reached = end_offset if item.end_offset is None else item.end_offset, item.end_position
                yield item._replace(end_offset=reached[0])
        if reached[0] < end_offset:
            yield Hole(reached[1], reached[1], reached[0], end_offset, cut_short=True)

    return closed()
