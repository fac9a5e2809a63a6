"""What compaction does to one batch. Pure: bytes in, bytes out.

A batch keeps its base offset, last offset delta, epoch and producer, and each surviving record its offset, timestamp
and bytes. A tombstone's deadline is set by the first compaction that sees it, and is stored as the base timestamp.

Transactions are decided by the time that compaction reaches them. So the batches of a committed one become plain ones,
its marker then says nothing that a new reader needs, and the marker goes as a tombstone does.

In a compiled build, the kernel takes each run of ordinary records, and the Python code the record after it.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

from skidway.broker.storage.key_map import LONGEST_PLAIN_KEY, PureKeyMap, digest, new_key_map
from skidway.broker.storage.scan import Batch
from skidway.coordinator.metadata.topic_settings import MAX_BATCH_BYTES
from skidway.wire.batch import (
    CONTROL,
    DELETE_HORIZON,
    HEADER_BYTES,
    LOG_APPEND_TIME,
    MAX_DECOMPRESSED_BYTES,
    TRANSACTIONAL,
    BatchHeader,
    assemble,
    read_body,
    read_header,
)
from skidway.wire.compression import compress
from skidway.wire.varint import encode_varint, read_varint

_WORK_PER_PAUSE = 500  # The unit is a record that Python reads.
_COMPILED_RECORDS_PER_WORK = 16
_COMPILED_RECORDS_AT_ONCE = 4096
_LATEST_HORIZON_MS = 2**62


class Entry(NamedTuple):
    """A record, parsed as far as compaction needs."""

    offset: int
    timestamp_ms: int
    key: bytes | None  # Or the digest of a long one.
    is_tombstone: bool
    after_timestamp: int
    end: int


def _read_entry(body: bytes, start: int, header: BatchHeader) -> Entry:
    length, at = read_varint(body, start)
    end = at + length
    timestamp_delta, after_timestamp = read_varint(body, at + 1, 10)
    offset_delta, at = read_varint(body, after_timestamp)
    length, at = read_varint(body, at)
    key = None
    if length >= 0:
        key = body[at : at + length]
        at += length
        if length > LONGEST_PLAIN_KEY:
            key = digest(key)
    is_tombstone = key is not None and read_varint(body, at)[0] < 0
    offset, timestamp_ms = header.base_offset + offset_delta, header.base_timestamp + timestamp_delta
    return tuple.__new__(Entry, (offset, timestamp_ms, key, is_tombstone, after_timestamp, end))


class _Survivors(NamedTuple):
    body: bytes
    records: int
    max_timestamp: int
    has_waiting_tombstone: bool


@dataclass(slots=True)
class Tombstones:
    """What became of the tombstones in some batches."""

    purged_below: int = 0
    next_due_ms: int | None = None
    first_held: int | None = None


class RecordFilter:
    def __init__(self, now_ms: int, expiry_ms: int, delete_retention_ms: int, keep_tombstones_from: int | None) -> None:
        self.mapped_below = 0
        self._now_ms = now_ms
        self._expiry_ms = expiry_ms
        self._delete_retention_ms = delete_retention_ms
        self._keep_tombstones_from = keep_tombstones_from
        self._newest = new_key_map()  # The last offset of each key below `mapped_below`.

    def map_keys(self, batch: Batch, from_offset: int) -> Generator[int, None, int | None]:
        """Returns the offset of the first record for which the map has no room, if any. Yields the work done."""
        header, newest = batch.header, self._newest
        body = read_body(batch.data, 0, header)
        position, left, work = 0, header.count, 0
        while left > 0:
            if not isinstance(newest, PureKeyMap):
                limit = min(left - 1, _COMPILED_RECORDS_AT_ONCE)
                position, passed = newest.put_records(body, position, limit, header.base_offset, from_offset)
                left, work = left - passed, work + passed // _COMPILED_RECORDS_PER_WORK
            entry = _read_entry(body, position, header)
            if entry.key is not None and entry.offset >= from_offset and not newest.put(entry.key, entry.offset):
                return entry.offset
            position, left, work = entry.end, left - 1, work + 1
            if work >= _WORK_PER_PAUSE or not left:
                yield work
                work = 0
        return None

    def apply(self, batch: Batch, tombstones: Tombstones) -> Generator[int, None, bytes | None]:
        """Returns the batch as it should be, or None if no record survives. Yields the work done along the way."""
        header = batch.header
        if not header.count:
            return None
        if header.base_offset >= self.mapped_below:
            return batch.data
        body = read_body(batch.data, 0, header)
        if header.attributes & CONTROL:
            is_due = self._is_overdue(header)
            stays = not (is_due and self._purge(header.base_offset, tombstones))
            kept = _Survivors(body, int(stays), header.max_timestamp, not is_due)
        else:
            kept = yield from self._sift(body, header, tombstones)
        if not kept.records:
            return None
        if kept.has_waiting_tombstone:
            has_horizon, horizon = bool(header.attributes & DELETE_HORIZON), header.base_timestamp
            if not has_horizon:
                horizon = min(self._now_ms + self._delete_retention_ms, _LATEST_HORIZON_MS)
            stamped = None if has_horizon else (yield from _with_horizon(header, kept, horizon))
            if has_horizon or stamped:
                due_ms = tombstones.next_due_ms
                tombstones.next_due_ms = horizon if due_ms is None else min(due_ms, horizon)
            if stamped:
                return stamped
        return batch.data if kept.records == header.count else _rebuild(header, kept)

    def _is_overdue(self, header: BatchHeader) -> bool:
        return bool(header.attributes & DELETE_HORIZON) and header.base_timestamp <= self._expiry_ms

    def _purge(self, offset: int, tombstones: Tombstones) -> bool:
        """Whether an overdue tombstone may go, or is held for a replica that is behind."""
        if self._keep_tombstones_from is None or offset < self._keep_tombstones_from:
            tombstones.purged_below = offset + 1
            return True
        if tombstones.first_held is None:
            tombstones.first_held = offset
        return False

    def _sift(self, body: bytes, header: BatchHeader, tombstones: Tombstones) -> Generator[int, None, _Survivors]:
        newest, base, mapped_below = self._newest, header.base_offset, self.mapped_below
        overdue = self._is_overdue(header)
        pieces: list[bytes] = []
        timestamps: list[int] = []
        position, left, work, records, waiting = 0, header.count, 0, 0, False
        while left > 0:
            if not isinstance(newest, PureKeyMap):
                limit = min(left - 1, _COMPILED_RECORDS_AT_ONCE)
                position, passed, piece, kept, latest = newest.sift(body, position, limit, base, mapped_below)
                left, work = left - passed, work + passed // _COMPILED_RECORDS_PER_WORK
                if kept:
                    pieces.append(piece)
                    timestamps.append(header.base_timestamp + latest)
                    records += kept
            entry, survives = _read_entry(body, position, header), True
            if entry.key is not None and entry.offset < mapped_below:
                survives = newest.get(entry.key) <= entry.offset
                if survives and entry.is_tombstone:
                    if not overdue:
                        waiting = True
                    elif self._purge(entry.offset, tombstones):
                        survives = False
            if survives:
                pieces.append(body[position : entry.end])
                timestamps.append(entry.timestamp_ms)
                records += 1
            position, left, work = entry.end, left - 1, work + 1
            if work >= _WORK_PER_PAUSE or not left:
                yield work
                work = 0
        return _Survivors(b"".join(pieces), records, max(timestamps, default=0), waiting)


def emptied(header: BatchHeader) -> bytes:
    attributes = header.attributes & LOG_APPEND_TIME  # A replica that copies it needs the time for a retry's answer.
    return assemble(header._replace(attributes=attributes, base_timestamp=header.max_timestamp, count=0), b"")


def made_plain(batch: bytes) -> bytes:
    header = read_header(batch)
    return assemble(header._replace(attributes=header.attributes & ~TRANSACTIONAL), batch[HEADER_BYTES:])


def _rebuild(header: BatchHeader, kept: _Survivors) -> bytes:
    latest = header.max_timestamp if header.attributes & LOG_APPEND_TIME else kept.max_timestamp
    header = header._replace(count=kept.records, max_timestamp=latest)
    return assemble(header, compress(header.codec, kept.body))


def _with_horizon(header: BatchHeader, kept: _Survivors, horizon: int) -> Generator[int, None, bytes | None]:
    """None if the longer timestamp deltas would make the batch too large to read; its tombstones then stay."""
    rebased, position = bytearray(), 0
    for number in range(1, kept.records + 1):
        entry = _read_entry(kept.body, position, header)
        record = b"\x00" + encode_varint(entry.timestamp_ms - horizon) + kept.body[entry.after_timestamp : entry.end]
        rebased += encode_varint(len(record)) + record
        position = entry.end
        if not number % _WORK_PER_PAUSE:
            yield _WORK_PER_PAUSE
    yield kept.records % _WORK_PER_PAUSE
    if len(rebased) > MAX_DECOMPRESSED_BYTES:
        return None
    header = header._replace(attributes=header.attributes | DELETE_HORIZON, base_timestamp=horizon)
    batch = _rebuild(header, kept._replace(body=bytes(rebased)))
    return batch if len(batch) <= MAX_BATCH_BYTES + HEADER_BYTES else None
