"""The records inside a batch. Null and empty stay distinct, and headers keep their order and repeats.

These loops run once per record, so they trade tidiness for speed: varints come from a table, a batch is built by
one join, and decoding is inlined. The compiled build has its own loops: see `kernel.py`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Final, Generic, NamedTuple, TypeVar

from skidway.wire.batch import LOG_APPEND_TIME, BatchHeader, iter_batches, locate_body, verify_checksum
from skidway.wire.errors import Code, Fault
from skidway.wire.kernel import COMPILED
from skidway.wire.varint import encode_varint, read_varint, read_zigzag

if COMPILED:
    from skidway.wire import _kernel

if TYPE_CHECKING:  # Python has defaults for type variables from 3.13 on, and only checkers need this one.
    import typing_extensions

    Value = typing_extensions.TypeVar("Value", covariant=True, default=bytes)
else:
    Value = TypeVar("Value", covariant=True)

Headers = tuple[tuple[str, bytes | None], ...]


class Record(NamedTuple, Generic[Value]):
    """One record, as read from a partition. Its `value` is bytes or what `decode` made of them. None is a tombstone."""

    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: Value | None
    headers: Headers


class Run(NamedTuple):
    """Consecutive records of one batch, which the kernel has found well formed and left encoded."""

    topic: str
    partition: int
    body: bytes
    start: int
    stop: int
    length: int
    last_offset: int
    base_offset: int
    base_timestamp: int
    one_timestamp: bool  # The broker's, which stands for those of all the records.

    def records(self) -> list[Record]:
        topic, partition, body, start, stop, length, _, offset, timestamp, one_timestamp = self
        records = _kernel.decode(Record, body, start, stop, length, topic, partition, offset, timestamp)[0]
        return [record._replace(timestamp_ms=timestamp) for record in records] if one_timestamp else records


_MODERATE: Final = 1 << 62
_TABLED: Final = 8192
# The varints of one and two bytes, by value.
_VARINTS: Final = [bytes((n << 1,) if n < 64 else (n << 1 & 0x7F | 0x80, n >> 6)) for n in range(_TABLED)]
_NULL: Final = b"\x01"
_ZERO: Final = b"\x00"
_new_tuple: Final[Any] = tuple.__new__


def _varint(value: int) -> bytes:
    if 0 <= value < _TABLED:
        return _VARINTS[value]
    if 0 < value < 1 << 20:
        return bytes((value << 1 & 0x7F | 0x80, value >> 6 & 0x7F | 0x80, value >> 13))
    return encode_varint(value)


def encode_record(
    offset_delta: int,
    timestamp_delta: int,
    key: bytes | None,
    value: bytes | None,
    headers: Iterable[tuple[str, bytes | None]] = (),
) -> bytes:
    return b"".join(record_parts(offset_delta, timestamp_delta, key, value, tuple(headers))[1])


def record_parts(
    offset_delta: int, timestamp_delta: int, key: bytes | None, value: bytes | None, headers: Headers
) -> tuple[int, tuple[bytes, ...]]:
    """The size of an encoded record, and its bytes in parts, among which are the key and the value uncopied."""
    stamp = _VARINTS[timestamp_delta] if 0 <= timestamp_delta < _TABLED else _varint(timestamp_delta)
    delta = _VARINTS[offset_delta] if 0 <= offset_delta < _TABLED else _varint(offset_delta)
    tail = _encode_headers(headers) if headers else _ZERO
    size = 1 + len(stamp) + len(delta) + len(tail)
    if key is None:
        key, key_length = b"", _NULL
    else:
        n = len(key)
        key_length = _VARINTS[n] if n < _TABLED else _varint(n)
        size += n
    if value is None:
        value, value_length = b"", _NULL
    else:
        n = len(value)
        value_length = _VARINTS[n] if n < _TABLED else _varint(n)
        size += n
    size += len(key_length) + len(value_length)
    length = _VARINTS[size] if size < _TABLED else _varint(size)
    return size + len(length), (length, _ZERO, stamp, delta, key_length, key, value_length, value, tail)


def _encode_headers(headers: Headers) -> bytes:
    parts = [_varint(len(headers))]
    for name, value in headers:
        encoded = name.encode()
        parts += (_varint(len(encoded)), encoded, _NULL if value is None else _varint(len(value)), value or b"")
    return b"".join(parts)


def decode_records(batches: bytes, topic: str = "", partition: int = 0, from_offset: int = 0) -> list[Record]:
    """The records at or after `from_offset` in whole batches. Raises CORRUPT_BATCH if one is damaged."""
    return Decoder(batches, topic, partition, from_offset).take(sys.maxsize)


class Decoder:
    """As `decode_records`, a few at a time, so that they are gone again before the garbage collector walks them."""

    def __init__(self, batches: bytes, topic: str, partition: int, from_offset: int) -> None:
        self.consumed = 0  # Bytes of records, uncompressed.
        self._batches = batches
        self._topic = topic
        self._partition = partition
        self._from_offset = from_offset
        self._coming: Iterator[tuple[int, BatchHeader]] = iter_batches(batches)
        self._header: BatchHeader | None = None
        self._body = b""
        self._at = self._stop = self._left = 0

    def take(self, limit: int) -> list[Record]:
        """Fewer than `limit` only at the end. After an exception it must not be called again."""
        records: list[Record] = []
        while len(records) < limit and (header := self._header if self._left else self._begin_batch()) is not None:
            records += self._take_from_batch(header, min(self._left, limit - len(records)))
        return records

    def take_part(self, limit: int, end_offset: int) -> Run | list[Record] | None:
        """At most `limit` records of one batch: as a run below `end_offset` if it can, and otherwise decoded.

        A list may be empty, or pass `end_offset`. None marks the end.
        """
        if (header := self._header if self._left else self._begin_batch()) is None:
            return None
        count, base = min(self._left, limit), header.base_offset
        one_timestamp = bool(header.attributes & LOG_APPEND_TIME)
        timestamp = header.max_timestamp if one_timestamp else header.base_timestamp
        if COMPILED and 0 <= base < _MODERATE and abs(timestamp) < _MODERATE:
            body, start, first = self._body, self._at, self._from_offset - base
            if first > 0:
                at, skipped, _ = _kernel.scan(body, start, self._stop, self._left, 0, first)
                if skipped:
                    self._move(header, at, skipped)
                    return []
            at, length, last = _kernel.scan(body, start, self._stop, count, first, end_offset - base)
            if length:
                self._move(header, at, length)
                where = (self._topic, self._partition, body, start, at)
                return Run(*where, length, base + last, base, timestamp, one_timestamp)
        return self._take_from_batch(header, count)

    def _take_from_batch(self, header: BatchHeader, count: int) -> list[Record]:
        body, at, topic, partition = self._body, self._at, self._topic, self._partition
        records: list[Record] = []
        if COMPILED:
            base = header.base_offset, header.base_timestamp
            records, at = _kernel.decode(Record, body, at, self._stop, count, topic, partition, *base)
        if len(records) != count:
            try:
                at = _decode(body, at, count - len(records), header, topic, partition, records)
            except (IndexError, ValueError) as error:
                raise _malformed(header, error) from None
        self._move(header, at, count)
        if header.attributes & LOG_APPEND_TIME:
            records = [record._replace(timestamp_ms=header.max_timestamp) for record in records]
        if header.base_offset < self._from_offset:
            records = [record for record in records if record.offset >= self._from_offset]
        return records

    def _move(self, header: BatchHeader, at: int, count: int) -> None:
        self.consumed += at - self._at
        self._at, self._left = at, self._left - count
        if at > self._stop or (at < self._stop and not self._left):
            raise _malformed(header, "the record count is wrong")

    def _begin_batch(self) -> BatchHeader | None:
        for position, header in self._coming:
            verify_checksum(self._batches, position, header)
            if header.count and header.next_offset > self._from_offset:
                self._body, self._at, self._stop = locate_body(self._batches, position, header)
                self._header, self._left = header, header.count
                return header
        return None


def _malformed(header: BatchHeader, reason: object) -> Fault:
    return Fault(Code.CORRUPT_BATCH, f"the batch at offset {header.base_offset} holds malformed records ({reason})")


def _decode(
    body: bytes, at: int, count: int, header: BatchHeader, topic: str, partition: int, records: list[Record]
) -> int:
    if count < 0:
        raise ValueError("the record count is negative")
    base_offset, new = header.base_offset, _new_tuple
    timestamp = base_timestamp = header.base_timestamp
    previous = 0
    key: bytes | None
    value: bytes | None
    headers: Headers
    # Each `n` is a number in zigzag form: twice a length, or 1 for null.
    for _ in range(count):
        n = body[at]
        if n < 128:
            at += 1
        elif (high := body[at + 1]) < 128:
            n += (high << 7) - 128
            at += 2
        else:
            n, at = read_zigzag(body, at)
        end = at + (n >> 1)

        n = body[at + 1]
        if n < 128:
            at += 2
        else:
            n, at = read_zigzag(body, at + 1, 10)
        if n != previous:
            timestamp, previous = base_timestamp + ((n >> 1) ^ -(n & 1)), n

        n = body[at]
        if n < 128:
            at += 1
        elif (high := body[at + 1]) < 128:
            n += (high << 7) - 128
            at += 2
        else:
            n, at = read_zigzag(body, at)
        offset = base_offset + (n >> 1)

        n = body[at]
        if n == 1:
            key = None
            at += 1
        else:
            if n < 128:
                start = at + 1
            else:
                n, start = read_zigzag(body, at)
            at = start + (n >> 1)
            key = body[start:at]

        n = body[at]
        if n < 128:
            start = at + 1
        elif (high := body[at + 1]) < 128:
            n += (high << 7) - 128
            start = at + 2
        else:
            n, start = read_zigzag(body, at)
        at = start + (n >> 1)
        value = None if n == 1 else body[start:at]

        if body[at]:
            headers, at = decode_headers(body, at)
        else:
            headers = ()
            at += 1
        if at != end:
            raise ValueError("a record's length is wrong")
        records.append(new(Record, (topic, partition, offset, timestamp, key, value, headers)))
    return at


def decode_headers(body: bytes, at: int) -> tuple[Headers, int]:
    """The headers whose count is at `at`, and the position after them. Raises IndexError or ValueError."""
    count, at = read_varint(body, at)
    if count < 0:
        raise ValueError("a header count is negative")
    headers: list[tuple[str, bytes | None]] = []
    for _ in range(count):
        length, start = read_varint(body, at)
        if length < 0:
            raise ValueError("a header has no name")
        try:
            name = body[start : start + length].decode()
        except UnicodeDecodeError:
            raise ValueError("a header's name is not UTF-8") from None
        length, start = read_varint(body, start + length)
        if length < -1:
            raise ValueError("a header's length is negative")
        at = start + max(length, 0)
        headers.append((name, None if length < 0 else body[start:at]))
    return tuple(headers), at
