"""The four codecs of batch v2, framed so that every Kafka client reads them.

Decompression never produces more than its limit, and accepts only one whole stream with nothing after it: what
one client's library tolerates, another's refuses, and a stored batch must be readable by all of them.
Codec libraries are imported on first use, to keep start-up quick.
"""

from __future__ import annotations

import struct
import zlib
from enum import IntEnum

from skidway.wire.errors import Code, Fault


class Codec(IntEnum):
    """The low three bits of a batch's attributes."""

    NONE = 0
    GZIP = 1
    SNAPPY = 2
    LZ4 = 3
    ZSTD = 4


_GZIP_WBITS = 31
_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER = _XERIAL_MAGIC + struct.pack(">ii", 1, 1)
_XERIAL_BLOCK_BYTES = 32 * 1024
_LZ4_MAGIC = b"\x04\x22\x4d\x18"
_LZ4_INDEPENDENT_BLOCKS = 0x20
_LZ4_BLOCK_CHECKSUMS = 0x10
_LZ4_CONTENT_SIZE = 0x08
_LZ4_CONTENT_CHECKSUM = 0x04
_LZ4_DICTIONARY_ID = 0x01
_LZ4_MAX_RATIO = 255


def compress(codec: Codec, data: bytes) -> bytes:
    if codec == Codec.NONE:
        return data
    if codec == Codec.GZIP:
        return zlib.compress(data, 6, _GZIP_WBITS)
    if codec == Codec.SNAPPY:
        import cramjam

        parts = [_XERIAL_HEADER]
        for start in range(0, len(data), _XERIAL_BLOCK_BYTES):
            block = bytes(cramjam.snappy.compress_raw(data[start : start + _XERIAL_BLOCK_BYTES]))
            parts += (len(block).to_bytes(4), block)
        return b"".join(parts)
    if codec == Codec.LZ4:
        import cramjam

        # Java refuses linked blocks, which are the library's default.
        frame = cramjam.lz4.Compressor(level=0, content_checksum=False, block_linked=False)
        frame.compress(data)
        return bytes(frame.finish())
    if codec == Codec.ZSTD:
        import zstandard

        return zstandard.ZstdCompressor().compress(data)
    raise ValueError(f"unknown codec {codec}")


def decompress(codec: Codec, data: bytes, limit: int) -> bytes:
    """Raises RECORD_TOO_LARGE if the result would pass `limit` bytes, and CORRUPT_BATCH if it is malformed."""
    result = data if codec == Codec.NONE else _DECODERS[codec](data, limit)
    if len(result) > limit:
        raise _too_large(limit)
    return result


def _too_large(limit: int) -> Fault:
    return Fault(
        Code.RECORD_TOO_LARGE, f"the batch expands to more than the limit of {limit} bytes; send smaller batches"
    )


def _malformed(codec: Codec, reason: object) -> Fault:
    return Fault(
        Code.CORRUPT_BATCH,
        f"the batch's {codec.name.lower()} data is malformed ({reason}); check the producer's compression",
    )


def _gunzip(data: bytes, limit: int) -> bytes:
    stream = zlib.decompressobj(_GZIP_WBITS)
    try:
        result = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise _malformed(Codec.GZIP, error) from None
    if len(result) <= limit and (not stream.eof or stream.unused_data):
        raise _malformed(Codec.GZIP, "not exactly one whole stream")
    return result


def _unsnappy(data: bytes, limit: int) -> bytes:
    import cramjam

    result = bytearray()

    def expand(block: bytes) -> None:
        try:
            if len(result) + cramjam.snappy.decompress_raw_len(block) > limit:
                raise _too_large(limit)
            result.extend(bytes(cramjam.snappy.decompress_raw(block)))
        except cramjam.DecompressionError as error:
            raise _malformed(Codec.SNAPPY, error) from None

    if not data.startswith(_XERIAL_MAGIC):  # librdkafka sends one bare block.
        expand(data)
        return bytes(result)
    position = len(_XERIAL_HEADER)
    while position < len(data):
        start = position + 4
        position = start + int.from_bytes(data[position:start])
        if position <= len(data):
            expand(data[start:position])
    if position != len(data):
        raise _malformed(Codec.SNAPPY, "cut short")
    return bytes(result)


def _unlz4(data: bytes, limit: int) -> bytes:
    import cramjam

    result = bytearray(min(_lz4_size_bound(data), limit + 1))
    try:
        size = cramjam.lz4.decompress_into(data, result)
    except cramjam.DecompressionError as error:
        if len(result) > limit and "whole buffer" in str(error):
            raise _too_large(limit) from None
        raise _malformed(Codec.LZ4, error) from None
    return bytes(memoryview(result)[:size])


def _lz4_size_bound(data: bytes) -> int:
    """The most that the frame can expand to, from its blocks' headers. The library would go on to a second frame."""
    if len(data) < 7 or not data.startswith(_LZ4_MAGIC):
        raise _malformed(Codec.LZ4, "not a frame")
    flags, max_block_bytes = data[4], 256 << 2 * (data[5] >> 4 & 7)
    if not flags & _LZ4_INDEPENDENT_BLOCKS:
        raise _malformed(Codec.LZ4, "its blocks are linked, and Java clients read only independent ones")
    position = 7 + (8 if flags & _LZ4_CONTENT_SIZE else 0) + (4 if flags & _LZ4_DICTIONARY_ID else 0)
    block_overhead = 8 if flags & _LZ4_BLOCK_CHECKSUMS else 4
    bound = 0
    while header := int.from_bytes(data[position : position + 4], "little"):
        size = header & 0x7FFFFFFF
        bound += min(size * _LZ4_MAX_RATIO, max_block_bytes)
        position += block_overhead + size
    if position + (8 if flags & _LZ4_CONTENT_CHECKSUM else 4) != len(data):
        raise _malformed(Codec.LZ4, "not exactly one whole frame")
    return bound


def _unzstd(data: bytes, limit: int) -> bytes:
    import zstandard

    try:
        declared = zstandard.frame_content_size(data)
        if declared > limit:
            raise _too_large(limit)
        if declared > 0:
            return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
        # With no size declared, only the reader can bound its output, and only the decompression object can tell a
        # whole frame from a cut one. So measure with the first, then decode with the second.
        reader = zstandard.ZstdDecompressor().stream_reader(data)
        size = 0
        while chunk := reader.read(256 * 1024):
            size += len(chunk)
            if size > limit:
                raise _too_large(limit)
        stream = zstandard.ZstdDecompressor().decompressobj()
        result = stream.decompress(data)
    except zstandard.ZstdError as error:
        raise _malformed(Codec.ZSTD, error) from None
    if not stream.eof or stream.unused_data:
        raise _malformed(Codec.ZSTD, "not exactly one whole frame")
    return result


_DECODERS = {Codec.GZIP: _gunzip, Codec.SNAPPY: _unsnappy, Codec.LZ4: _unlz4, Codec.ZSTD: _unzstd}
