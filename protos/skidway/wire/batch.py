"""The 61-byte header of Kafka's record batch v2, the one format on disk, between brokers and on the fast path.

The checksum covers everything from the attributes on. Base offset, length and leader epoch lie before it, so a
broker stamps a batch without touching its records.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastcrc import crc32

from skidway.wire.compression import Codec, compress, decompress
from skidway.wire.errors import Code, Fault

HEADER_BYTES = 61
MAX_BATCHES_PER_READ = 10_000  # Checking tiny batches costs time that their bytes do not show.
MAX_DECOMPRESSED_BYTES = 48 * 1024 * 1024

MAGIC = 2
MAGIC_AT = 16
CHECKED_FROM = 21
LENGTH_PREFIX_BYTES = 12  # The stored length counts what follows the base offset and itself.

CODEC_MASK = 0x07
LOG_APPEND_TIME = 0x08
TRANSACTIONAL = 0x10
CONTROL = 0x20
DELETE_HORIZON = 0x40  # Set by compaction: the base timestamp is then the time at which tombstones may go.

Bytes = bytes | memoryview

crc32c: Callable[[Bytes], int] = crc32.iscsi  # The catalogue's name for CRC-32C.

_HEADER = struct.Struct(">qiib4xhiqqqhii")
_UNCHECKED = struct.Struct(">qiibI")
_CHECKED = struct.Struct(">hiqqqhii")
_EXTENT = struct.Struct(">qi11xi")
_STAMP = struct.Struct(">qii")


class BatchHeader(NamedTuple):
    base_offset: int
    size: int  # Of the whole batch, header included.
    leader_epoch: int
    attributes: int
    last_offset_delta: int
    base_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    count: int  # type: ignore[assignment]  # Shadows tuple.count, which nobody needs here.

    @property
    def next_offset(self) -> int:
        return self.base_offset + self.last_offset_delta + 1

    @property
    def codec(self) -> Codec:
        try:
            return Codec(self.attributes & CODEC_MASK)
        except ValueError:
            raise Fault(
                Code.CORRUPT_BATCH,
                f"the batch names compression codec {self.attributes & CODEC_MASK}; use gzip, snappy, lz4 or zstd",
            ) from None


def read_header(data: Bytes, position: int = 0) -> BatchHeader:
    """Parses the header at `position`, or raises CORRUPT_BATCH. The records need not be present."""
    try:
        offset, length, epoch, magic, attributes, delta, first, last, producer, generation, sequence, count = (
            _HEADER.unpack_from(data, position)
        )
    except struct.error:
        raise Fault(
            Code.CORRUPT_BATCH, f"a batch is cut short: {len(data) - position} bytes cannot hold its header"
        ) from None
    size = length + LENGTH_PREFIX_BYTES
    if magic != MAGIC:
        raise Fault(Code.CORRUPT_BATCH, f"a batch has format version {magic}; only record batch v2 is supported")
    if size < HEADER_BYTES:
        raise Fault(Code.CORRUPT_BATCH, f"a batch claims {size} bytes, which is less than its header")
    return tuple.__new__(
        BatchHeader, (offset, size, epoch, attributes, delta, first, last, producer, generation, sequence, count)
    )


def iter_batches(data: Bytes) -> Iterator[tuple[int, BatchHeader]]:
    """Yields each batch's position and header. Raises CORRUPT_BATCH on reaching one that is not whole."""
    position, end = 0, len(data)
    while position < end:
        header = read_header(data, position)
        if position + header.size > end:
            raise Fault(Code.CORRUPT_BATCH, f"a batch is cut short: {end - position} of its {header.size} bytes came")
        yield position, header
        position += header.size


def offset_after(batches: Bytes, offset: int) -> int:
    """Where whole batches that have been checked end, or `offset` if there are none."""
    position = 0
    while position < len(batches):
        base_offset, length, last_offset_delta = _EXTENT.unpack_from(batches, position)
        position, offset = position + LENGTH_PREFIX_BYTES + length, base_offset + last_offset_delta + 1
    return offset


def checksum_matches(data: Bytes, position: int, size: int) -> bool:
    start = position + CHECKED_FROM
    return crc32c(memoryview(data)[start : position + size]) == int.from_bytes(data[start - 4 : start])


def verify_checksum(data: Bytes, position: int, header: BatchHeader) -> None:
    if not checksum_matches(data, position, header.size):
        raise Fault(
            Code.CORRUPT_BATCH,
            f"the batch at offset {header.base_offset} fails its CRC-32C: it was damaged on the way or built wrongly",
        )


def read_body(data: bytes, position: int, header: BatchHeader) -> bytes:
    """The batch's encoded records, decompressed."""
    payload = data[position + HEADER_BYTES : position + header.size]
    if header.attributes & CODEC_MASK:
        return decompress(header.codec, payload, MAX_DECOMPRESSED_BYTES)
    return payload


def locate_body(data: bytes, position: int, header: BatchHeader) -> tuple[bytes, int, int]:
    """As `read_body`, with no copy unless they are compressed: bytes that hold the records, and where they lie."""
    if header.attributes & CODEC_MASK:
        body = read_body(data, position, header)
        return body, 0, len(body)
    return data, position + HEADER_BYTES, position + header.size


def encode_header(header: BatchHeader, payload: bytes) -> bytes:
    """What goes before an already compressed payload. Size and checksum are computed."""
    checked = _CHECKED.pack(*header[3:])
    length = HEADER_BYTES - LENGTH_PREFIX_BYTES + len(payload)
    checksum = crc32.iscsi(payload, crc32c(checked))
    return _UNCHECKED.pack(header.base_offset, length, header.leader_epoch, MAGIC, checksum) + checked


def assemble(header: BatchHeader, payload: bytes) -> bytes:
    return encode_header(header, payload) + payload


def producer_header(
    payload: bytes, count: int, base_timestamp: int, max_timestamp: int, attributes: int, identity: tuple[int, int, int]
) -> bytes:
    """The header that a producer puts before a compressed payload. `identity` is its id, epoch and first sequence."""
    header = BatchHeader(0, 0, 0, attributes, count - 1, base_timestamp, max_timestamp, *identity, count)
    return encode_header(header, payload)


def seal_batch(
    body: bytes,
    count: int,
    base_timestamp: int,
    max_timestamp: int,
    *,
    codec: Codec = Codec.NONE,
    producer_id: int = -1,
    producer_epoch: int = -1,
    base_sequence: int = -1,
) -> bytes:
    """A batch as a producer sends it. `body` is `count` encoded records with offset deltas from 0."""
    payload, identity = compress(codec, body), (producer_id, producer_epoch, base_sequence)
    return producer_header(payload, count, base_timestamp, max_timestamp, codec, identity) + payload


def stamp(batch: bytes, base_offset: int, leader_epoch: int) -> bytes:
    """The batch as a leader stores it."""
    prefix = _STAMP.pack(base_offset, len(batch) - LENGTH_PREFIX_BYTES, leader_epoch)
    return b"".join((prefix, memoryview(batch)[MAGIC_AT:]))
