"""What compaction does to one batch. Pure: bytes in, bytes out.

A batch keeps its base offset, last offset delta, epoch and producer, and each surviving record its offset, timestamp
and bytes. A tombstone's deadline is set by the first compaction that sees it, and is stored as the base timestamp.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from skidway.broker.storage.scan import Batch
from skidway.coordinator.metadata.topic_config import MAX_BATCH_BYTES
from skidway.wire.batch import DELETE_HORIZON, HEADER_BYTES, MAX_DECOMPRESSED_BYTES, BatchHeader, assemble, read_body
from skidway.wire.compression import compress
from skidway.wire.varint import encode_varint, read_varint

RECORDS_PER_PAUSE = 500
_LONGEST_PLAIN_KEY = 31
_LATEST_HORIZON_MS = 2**62


class Entry(NamedTuple):
    """A record, parsed as far as compaction needs."""

    offset: int
    timestamp_ms: int
    key: bytes | None  # A long key is replaced by a digest, which is longer than any key that is not.
    is_tombstone: bool
    start: int
    after_timestamp: int
    end: int


def entries(body: bytes, header: BatchHeader) -> Iterator[Entry]:
    end = 0
    for _ in range(header.count):
        start = end
        length, at = read_varint(body, start)
        end = at + length
        timestamp_delta, after_timestamp = read_varint(body, at + 1, 10)
        offset_delta, at = read_varint(body, after_timestamp)
        length, at = read_varint(body, at)
        key = None
        if length >= 0:
            key = body[at : at + length]
            at += length
            if length > _LONGEST_PLAIN_KEY:
                key = blake2b(key, digest_size=_LONGEST_PLAIN_KEY + 1).digest()
        is_tombstone = key is not None and read_varint(body, at)[0] < 0
        offset, timestamp_ms = header.base_offset + offset_delta, header.base_timestamp + timestamp_delta
        yield tuple.__new__(Entry, (offset, timestamp_ms, key, is_tombstone, start, after_timestamp, end))


@dataclass(slots=True)
class Tombstones:
    """What became of the tombstones in some batches."""

    purged_below: int = 0
    next_due_ms: int | None = None
    first_held: int | None = None


@dataclass(slots=True)
class RecordFilter:
    now_ms: int
    expiry_ms: int
    delete_retention_ms: int
    keep_tombstones_from: int | None
    newest: dict[bytes, int] = field(default_factory=dict)  # The last offset of each key below `mapped_below`.
    mapped_below: int = 0

    def apply(self, batch: Batch, tombstones: Tombstones) -> Generator[int, None, bytes | None]:
        """Returns the batch as it should be, or None if no record survives. Yields the work done along the way."""
        header = batch.header
        if not header.count:
            return None
        if header.base_offset >= self.mapped_below:
            return batch.data
        body = read_body(batch.data, 0, header)
        has_horizon = bool(header.attributes & DELETE_HORIZON)
        overdue = has_horizon and header.base_timestamp <= self.expiry_ms
        kept: list[Entry] = []
        waiting = False
        for number, entry in enumerate(entries(body, header), 1):
            if not number % RECORDS_PER_PAUSE:
                yield RECORDS_PER_PAUSE
            if entry.key is not None and entry.offset < self.mapped_below:
                if self.newest.get(entry.key, -1) > entry.offset:
                    continue
                if entry.is_tombstone:
                    if not overdue:
                        waiting = True
                    elif self.keep_tombstones_from is None or entry.offset < self.keep_tombstones_from:
                        tombstones.purged_below = entry.offset + 1
                        continue
                    elif tombstones.first_held is None:
                        tombstones.first_held = entry.offset
            kept.append(entry)
        yield header.count % RECORDS_PER_PAUSE
        if not kept:
            return None
        if waiting:
            horizon = header.base_timestamp
            if not has_horizon:
                horizon = min(self.now_ms + self.delete_retention_ms, _LATEST_HORIZON_MS)
            stamped = None if has_horizon else _with_horizon(header, body, kept, horizon)
            if has_horizon or stamped:
                due_ms = tombstones.next_due_ms
                tombstones.next_due_ms = horizon if due_ms is None else min(due_ms, horizon)
            if stamped:
                return stamped
        if len(kept) == header.count:
            return batch.data
        return _rebuild(header, kept, b"".join(body[entry.start : entry.end] for entry in kept))


def emptied(header: BatchHeader) -> bytes:
    return assemble(header._replace(attributes=0, base_timestamp=header.max_timestamp, count=0), b"")


def _rebuild(header: BatchHeader, kept: list[Entry], body: bytes) -> bytes:
    max_timestamp = max(entry.timestamp_ms for entry in kept)
    return assemble(header._replace(count=len(kept), max_timestamp=max_timestamp), compress(header.codec, body))


def _with_horizon(header: BatchHeader, body: bytes, kept: list[Entry], horizon: int) -> bytes | None:
    """None if the longer timestamp deltas would make the batch too large to read; its tombstones then stay."""
    rebased = bytearray()
    for entry in kept:
        record = b"\x00" + encode_varint(entry.timestamp_ms - horizon) + body[entry.after_timestamp : entry.end]
        rebased += encode_varint(len(record)) + record
    if len(rebased) > MAX_DECOMPRESSED_BYTES:
        return None
    header = header._replace(attributes=header.attributes | DELETE_HORIZON, base_timestamp=horizon)
    batch = _rebuild(header, kept, bytes(rebased))
    return batch if len(batch) <= MAX_BATCH_BYTES + HEADER_BYTES else None
