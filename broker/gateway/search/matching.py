"""Looks through stored batches for the records that a search asks for. It runs in a thread, and touches no node.

A batch is decoded only if its bytes hold every text that the search needs, which makes a rare match cheap to find.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from skidway.broker.storage.decoding import iter_records
from skidway.v1 import search_pb2 as pb
from skidway.wire.batch import BatchHeader, iter_batches, read_body
from skidway.wire.records import Record

MAX_SCAN_BYTES = 4 * 1024 * 1024
"""Uncompressed. One scan stops at the first batch that takes it past this."""

_FOLD_BYTES = 256 * 1024  # Folding holds the interpreter's lock, so long texts are folded in slices.
_MAX_CHARACTER_BYTES = 4
_PREVIEW_HEADERS = 16


class RecordFilter:
    def __init__(self, request: pb.SearchRequest) -> None:
        self._key = request.key if request.HasField("key") else None
        self._headers = [(h.name, h.value if h.HasField("value") else None) for h in request.headers]
        self._contains = request.contains
        self._folded = _fold(request.contains) if request.ignore_case else None
        texts = (self._key, *(part for name, value in self._headers for part in (name.encode(), value)))
        self._texts = [text for text in texts if text]

    def may_match(self, body: bytes) -> bool:
        """False only if no record among these encoded ones matches."""
        return all(text in body for text in self._texts) and self._has_text(body)

    def matches(self, record: Record) -> bool:
        if (self._key is not None and record.key != self._key) or not self._has_text(record.value or b""):
            return False
        for name, value in self._headers:
            if not any(has == name and value in (None, its) for has, its in record.headers):
                return False
        return True

    def _has_text(self, data: bytes) -> bool:
        if not self._folded:
            return self._contains in data
        overlap = _MAX_CHARACTER_BYTES * len(self._folded)
        return any(
            self._folded in _fold(data[at : at + _FOLD_BYTES + overlap]) for at in range(0, len(data), _FOLD_BYTES)
        )


def _fold(data: bytes) -> str:
    return data.decode(errors="surrogateescape").casefold()


@dataclass(slots=True)
class Scan:
    reached: int
    """Every offset between where the scan began and this one has been looked at."""
    found: deque[pb.FoundRecord] = field(default_factory=deque)
    """In the direction of the search."""
    timestamp_ms: int | None = None
    """That of the last batch looked at."""
    scanned_bytes: int = 0


class Matcher:
    def __init__(self, request: pb.SearchRequest) -> None:
        self._filter = RecordFilter(request)
        self._backward = request.backward
        self._preview_bytes = request.preview_bytes

    def scan(self, batches: bytes, partition: int, offsets: range, limit: int) -> Scan:
        """The batches hold all that exists of `offsets`. The scan may stop early, but deals with at least one."""
        backward = self._backward
        scan = Scan(offsets.start if backward else offsets.stop)
        within = [(at, h) for at, h in iter_batches(batches) if h.count and _overlaps(h, offsets)]
        for position, header in reversed(within) if backward else within:
            if scan.scanned_bytes >= MAX_SCAN_BYTES:
                scan.reached = header.next_offset if backward else header.base_offset
                break
            body = read_body(batches, position, header)
            scan.scanned_bytes += len(body)
            scan.timestamp_ms = header.max_timestamp
            if not self._filter.may_match(body):
                continue
            del body
            records: Iterable[Record] = self._matches(batches[position : position + header.size], offsets)
            for record in reversed(deque(records, limit)) if backward else records:
                scan.found.append(self._message(partition, record))
                if len(scan.found) == limit:
                    scan.reached = record.offset if backward else record.offset + 1
                    return scan
        return scan

    def _matches(self, batch: bytes, offsets: range) -> Iterator[Record]:
        for record in iter_records(batch, offsets.start):
            if record.offset >= offsets.stop:
                return
            if self._filter.matches(record):
                yield record

    def _message(self, partition: int, whole: Record) -> pb.FoundRecord:
        record = _preview(whole, self._preview_bytes) if self._preview_bytes else whole
        found = pb.FoundRecord(partition=partition, value_bytes=len(whole.value or b""), cut=record != whole)
        message = found.record
        message.offset, message.timestamp_ms = record.offset, record.timestamp_ms
        if record.key is not None:
            message.key = record.key
        if record.value is not None:
            message.value = record.value
        for name, value in record.headers:
            message.headers.add(name=name, value=value)
        return found


def _overlaps(header: BatchHeader, offsets: range) -> bool:
    return header.base_offset < offsets.stop and header.next_offset > offsets.start


def _preview(record: Record, size: int) -> Record:
    headers, room = [], size
    for name, value in record.headers[:_PREVIEW_HEADERS]:
        if (room := room - len(name)) < 0:
            break
        headers.append((name, value and value[:room]))
        room -= len(value or b"")
    key, value = record.key and record.key[:size], record.value and record.value[:size]
    return record._replace(key=key, value=value, headers=tuple(headers))
