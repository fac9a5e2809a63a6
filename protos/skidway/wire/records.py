"""The records inside a batch. Null and empty stay distinct, and headers keep their order and repeats.

These loops run once per record, so they trade tidiness for speed: varints come from a table, a batch is built by
one join, and decoding is inlined.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from skidway.wire.batch import LOG_APPEND_TIME, BatchHeader, iter_batches, read_body, verify_checksum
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


# Filled on demand, so that importing costs nothing. A dict subclass with __missing__ is slower to look up.
_VARINTS: dict[int, bytes] = {}
_known = _VARINTS.get
_NULL = b"\x01"
_ZERO = b"\x00"


def _varint(value: int) -> bytes:
    encoded = _known(value) or encode_varint(value)
    if -1024 <= value < 32768:
        _VARINTS[value] = encoded
    return encoded


def encode_record(
    offset_delta: int,
    timestamp_delta: int,
    key: bytes | None,
    value: bytes | None,
    headers: Sequence[tuple[str, bytes | None]] = (),
) -> bytes:
    rest = b"".join(
        (
            _ZERO,
            _known(timestamp_delta) or _varint(timestamp_delta),
            _known(offset_delta) or _varint(offset_delta),
            _NULL if key is None else _known(len(key)) or _varint(len(key)),
            key or b"",
            _NULL if value is None else _known(len(value)) or _varint(len(value)),
            value or b"",
            _encode_headers(headers) if headers else _ZERO,
        )
    )
    return (_known(len(rest)) or _varint(len(rest))) + rest


def _encode_headers(headers: Sequence[tuple[str, bytes | None]]) -> bytes:
    parts = [_varint(len(headers))]
    for name, value in headers:
        encoded = name.encode()
        parts += (_varint(len(encoded)), encoded, _NULL if value is None else _varint(len(value)), value or b"")
    return b"".join(parts)


def encode_records(
    first_offset_delta: int,
    timestamp_delta: int,
    keys: Sequence[bytes | None] | None,
    values: Sequence[bytes | None],
) -> bytes:
    """Consecutive records that share a timestamp and have no headers."""
    lead = _ZERO + _varint(timestamp_delta)
    fixed = len(lead) + 1
    parts: list[bytes] = []
    pairs = zip(repeat(None, len(values)) if keys is None else keys, values, strict=True)
    for offset_delta, (key, value) in enumerate(pairs, first_offset_delta):
        delta = _known(offset_delta) or _varint(offset_delta)
        if value is None:
            value, value_length, size = b"", _NULL, 0
        else:
            size = len(value)
            value_length = _known(size) or _varint(size)
        size += fixed + len(delta) + len(value_length)
        if key is None:
            parts += (_known(size + 1) or _varint(size + 1), lead, delta, _NULL, value_length, value, _ZERO)
        else:
            key_length = _known(len(key)) or _varint(len(key))
            size += len(key_length) + len(key)
            parts += (_known(size) or _varint(size), lead, delta, key_length, key, value_length, value, _ZERO)
    return b"".join(parts)


def decode_records(batches: bytes, topic: str = "", partition: int = 0, from_offset: int = 0) -> list[Record]:
    """The records at or after `from_offset` in whole batches. Raises CORRUPT_BATCH if one is damaged."""
    records: list[Record] = []
    for position, header in iter_batches(batches):
        verify_checksum(batches, position, header)
        if header.count == 0 or header.next_offset <= from_offset:
            continue
        try:
            decoded = _decode_body(read_body(batches, position, header), header, topic, partition)
        except (IndexError, ValueError) as error:
            raise Fault(
                Code.CORRUPT_BATCH, f"the batch at offset {header.base_offset} holds malformed records ({error})"
            ) from None
        if header.attributes & LOG_APPEND_TIME:
            decoded = [record._replace(timestamp_ms=header.max_timestamp) for record in decoded]
        if header.base_offset < from_offset:
            decoded = [record for record in decoded if record.offset >= from_offset]
        records += decoded
    return records


def _decode_body(body: bytes, header: BatchHeader, topic: str, partition: int) -> list[Record]:
    records: list[Record] = []
    append, new = records.append, tuple.__new__
    base_offset, base_timestamp = header.base_offset, header.base_timestamp
    key: bytes | None
    value: bytes | None
    headers: Headers
    at = 0
    # Each `n` is a number in zigzag form: twice a length, or 1 for null.
    for _ in range(header.count):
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
        if n == 0:
            timestamp = base_timestamp
            at += 2
        else:
            if n < 128:
                at += 2
            else:
                n, at = read_zigzag(body, at + 1, 10)
            timestamp = base_timestamp + ((n >> 1) ^ -(n & 1))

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
        append(new(Record, (topic, partition, offset, timestamp, key, value, headers)))
    if at != len(body):
        raise ValueError("the record count is wrong")
    return records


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
