"""The records inside a batch. Null and empty stay distinct, and headers keep their order and repeats.

These loops run once per record, so they trade tidiness for speed: varints come from a table, a batch is built by
one join, and decoding is inlined. A wheel holds this module compiled, where the build found a compiler.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple, cast

from skidway.wire.batch import LOG_APPEND_TIME, BatchHeader, iter_batches, let_threads_run, locate_body, verify_checksum
from skidway.wire.errors import Code, Fault
from skidway.wire.varint import encode_varint, read_varint, read_zigzag

Headers = tuple[tuple[str, bytes | None], ...]


class Record(NamedTuple):
    """One record, as read from a partition. A `value` of None is a tombstone."""

    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    headers: Headers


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
            count = min(self._left, limit - len(records))
            try:
                decoded, at = _decode(self._body, self._at, count, header, self._topic, self._partition)
                self.consumed += at - self._at
                self._at, self._left = at, self._left - count
                if self._at > self._stop or (self._at < self._stop and not self._left):
                    raise ValueError("the record count is wrong")
            except (IndexError, ValueError) as error:
                raise Fault(
                    Code.CORRUPT_BATCH, f"the batch at offset {header.base_offset} holds malformed records ({error})"
                ) from None
            if header.attributes & LOG_APPEND_TIME:
                decoded = [record._replace(timestamp_ms=header.max_timestamp) for record in decoded]
            if header.base_offset < self._from_offset:
                decoded = [record for record in decoded if record.offset >= self._from_offset]
            records.extend(decoded)
        return records

    def _begin_batch(self) -> BatchHeader | None:
        for position, header in self._coming:
            verify_checksum(self._batches, position, header)
            if header.count and header.next_offset > self._from_offset:
                self._body, self._at, self._stop = locate_body(self._batches, position, header)
                self._header, self._left = header, header.count
                return header
        return None


def _decode(
    body: bytes, at: int, count: int, header: BatchHeader, topic: str, partition: int
) -> tuple[list[Record], int]:
    if count < 0:
        raise ValueError("the record count is negative")
    records: list[Record] = []
    base_offset: int = header.base_offset
    base_timestamp: int = header.base_timestamp
    # Typed loosely, so that compiled code keeps one object for each and does not make another for every record.
    new, kind, number = _new_tuple, cast(Any, Record), cast(object, partition)
    timestamp: object = base_timestamp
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
        records.append(new(kind, (topic, number, offset, timestamp, key, value, headers)))
    return records, at


def decode_headers(body: bytes, at: int) -> tuple[Headers, int]:
    """The headers whose count is at `at`, and the position after them. Raises IndexError or ValueError."""
    count, at = read_varint(body, at)
    if count < 0:
        raise ValueError("a header count is negative")
    let_threads_run()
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
