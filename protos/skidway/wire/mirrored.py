"""Batches that come from another log: how they are checked, cut to a range of offsets, and stored.

Such a batch may be anything that a broker keeps: thinned by compaction, stamped with its append time, or part of a
committed transaction. Its records stay as they are. What belongs to the other cluster goes, above all the producer id,
which this cluster may give to someone else whose first batches would then pass for retries.

Without a producer id the sequence number means nothing, so that field keeps the source's leader epoch instead. A mirror
that starts again shows that epoch to the source, which can then tell whether its log was cut back in the meantime.
"""

from __future__ import annotations

from collections.abc import Iterator

from skidway.wire.batch import (
    CODEC_MASK,
    DELETE_HORIZON,
    HEADER_BYTES,
    LOG_APPEND_TIME,
    TRANSACTIONAL,
    BatchHeader,
    Bytes,
    assemble,
    iter_batches,
    locate_body,
    read_header,
    verify_checksum,
)
from skidway.wire.compression import compress
from skidway.wire.errors import Code, Fault
from skidway.wire.kernel import COMPILED
from skidway.wire.records import decode_headers
from skidway.wire.timestamps import LATEST_TIMESTAMP
from skidway.wire.validation import MAX_RECORDS_PER_BATCH
from skidway.wire.varint import encode_varint, read_varint

if COMPILED:
    from skidway.wire import _kernel

NO_EPOCH = -1

_KEPT = CODEC_MASK | LOG_APPEND_TIME
# Without its horizon, a batch's tombstones stay for the whole of delete.retention.ms here too.
_DROPPED = TRANSACTIONAL | DELETE_HORIZON

Stored = tuple[bytes, BatchHeader]


def adopt(batches: bytes, first_offset: int, next_offset: int, max_batch_bytes: int) -> list[Stored]:
    """Each batch as a mirrored topic stores it, or raises a Fault. It may take long, on any thread."""
    adopted, offset = [], first_offset
    for position, header in iter_batches(batches):
        if not offset <= header.base_offset < header.next_offset <= next_offset:
            raise _invalid(header, f"it does not lie between offsets {offset} and {next_offset}")
        if header.size > max_batch_bytes:
            raise Fault(
                Code.RECORD_TOO_LARGE,
                f"the batch at offset {header.base_offset} is {header.size} bytes, and no topic takes more than "
                f"{max_batch_bytes}",
            )
        verify_checksum(batches, position, header)
        data, at = batches, position
        if header.attributes & DELETE_HORIZON and abs(header.base_timestamp) > LATEST_TIMESTAMP // 2:
            data, at = _without_horizon(batches, position, header), 0
            header = read_header(data)
        _check(data, at, header)
        if header.count:
            own = _as_own(header)
            adopted.append((assemble(own, data[at + HEADER_BYTES : at + header.size]), own))
        offset = header.next_offset
    return adopted


def filler(base_offset: int, next_offset: int, source_epoch: int) -> Stored:
    """A batch without records that takes up these offsets, which must be fewer than 2**31."""
    header = BatchHeader(
        base_offset, HEADER_BYTES, 0, 0, next_offset - base_offset - 1, -1, -1, -1, -1, source_epoch, 0
    )
    return assemble(header, b""), header


def source_epoch_of(header: BatchHeader) -> int:
    """Of a batch in a mirrored topic. NO_EPOCH if that is not known, as for a filler that compaction has made."""
    return header.base_sequence


def within(batch: Bytes, first_offset: int, next_offset: int) -> bytes:
    """One batch, rewritten to cover only those of its offsets that are in the range. It may then have no records."""
    data = bytes(batch)
    header = read_header(data)
    verify_checksum(data, 0, header)
    base, end = max(header.base_offset, first_offset), min(header.next_offset, next_offset)
    body, at, _ = locate_body(data, 0, header)
    records = []
    try:
        for delta, start, before_delta, after_delta, stop in _records(body, at, header.count):
            if base <= (offset := header.base_offset + delta) < end:
                record = body[start:before_delta] + encode_varint(offset - base) + body[after_delta:stop]
                records.append(encode_varint(len(record)) + record)
    except (IndexError, ValueError) as error:
        raise _malformed(header, error) from None
    header = header._replace(base_offset=base, last_offset_delta=end - base - 1, count=len(records))
    return assemble(header, compress(header.codec, b"".join(records)))


def _without_horizon(batches: bytes, position: int, header: BatchHeader) -> bytes:
    """With delete.retention.ms at its largest, the base timestamp is no date at all, and in Kafka it overflows."""
    body, at, stop = locate_body(batches, position, header)
    records: list[bytes] = []
    try:
        while at < stop:
            length, start = read_varint(body, at)
            delta, after_delta = read_varint(body, start + 1, 10)
            if (at := start + length) < after_delta or len(records) >= MAX_RECORDS_PER_BATCH:
                raise ValueError("the length of a record does not match its fields")
            rebased = (header.base_timestamp + delta - header.max_timestamp + 2**63) % 2**64 - 2**63
            record = body[start : start + 1] + encode_varint(rebased) + body[after_delta:at]
            records.append(encode_varint(len(record)) + record)
    except (IndexError, ValueError) as error:
        raise _malformed(header, error) from None
    return assemble(header._replace(base_timestamp=header.max_timestamp), compress(header.codec, b"".join(records)))


def _as_own(header: BatchHeader) -> BatchHeader:
    base_offset, size, epoch, attributes, delta, base_timestamp, max_timestamp, _, _, _, count = header
    source_epoch = max(epoch, NO_EPOCH)
    return BatchHeader(
        base_offset, size, 0, attributes & _KEPT, delta, base_timestamp, max_timestamp, -1, -1, source_epoch, count
    )


def _check(batches: bytes, position: int, header: BatchHeader) -> None:
    """A stored batch that cannot be decoded would block every consumer, so each record is walked."""
    if header.attributes & ~(_KEPT | _DROPPED):
        raise _invalid(header, f"its attributes are {header.attributes & 0xFFFF:#06x}; leave out control batches")
    if not 0 <= header.count <= MAX_RECORDS_PER_BATCH:
        raise _invalid(header, f"it claims {header.count} records, and the limit is {MAX_RECORDS_PER_BATCH}")
    if not header.count:
        return
    if max(abs(header.base_timestamp), abs(header.max_timestamp)) > LATEST_TIMESTAMP:
        raise _invalid(header, "its timestamps are too large to be milliseconds since 1970")
    body, at, stop = locate_body(batches, position, header)
    left, previous = header.count, -1
    if COMPILED:
        at, passed, previous = _kernel.scan(body, at, stop, left, 0, header.last_offset_delta + 1)
        left -= passed
    try:
        for delta, _, _, _, at in _records(body, at, left):  # noqa: B020  # The position goes on from record to record.
            if not previous < delta <= header.last_offset_delta or at > stop:
                raise ValueError("a record lies outside it, or out of order")
            previous = delta
    except (IndexError, ValueError) as error:
        raise _malformed(header, error) from None
    if at != stop:
        raise _invalid(header, f"it holds more data than the {header.count} records that it claims")


def _records(body: bytes, at: int, count: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each record's offset delta, where its fields start, where that delta starts and ends, and where it ends."""
    for _ in range(count):
        length, start = read_varint(body, at)
        timestamp_delta, before_delta = read_varint(body, start + 1, 10)
        delta, after_delta = read_varint(body, before_delta)
        key_length, at = read_varint(body, after_delta)
        value_length, at = read_varint(body, at + max(key_length, 0))
        at += max(value_length, 0)
        at = decode_headers(body, at)[1] if body[at] else at + 1
        if at != start + length or key_length < -1 or value_length < -1:
            raise ValueError("the length of a record does not match its fields")
        if abs(timestamp_delta) > LATEST_TIMESTAMP:
            raise ValueError("a record's timestamp is too large to be milliseconds since 1970")
        yield delta, start, before_delta, after_delta, at


def _malformed(header: BatchHeader, error: Exception) -> Fault:
    short = f"its data ends before the {header.count} records that it claims"
    return _invalid(header, short if isinstance(error, IndexError) else str(error))


def _invalid(header: BatchHeader, reason: str) -> Fault:
    return Fault(Code.INVALID_RECORD, f"the batch at offset {header.base_offset} was refused: {reason}")
