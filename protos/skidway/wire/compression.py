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
_LZ4_INDEPENDENT_BLOCKS = 0x20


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
        import lz4.frame

        # Java refuses linked blocks, which are the library's default.
        return bytes(lz4.frame.compress(data, block_linked=False, store_size=False))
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
    import lz4.frame

    stream = lz4.frame.LZ4FrameDecompressor()
    try:
        result: bytes = stream.decompress(data, limit + 1)
    except RuntimeError as error:
        raise _malformed(Codec.LZ4, error) from None
    if len(result) > limit:
        return result
    if not stream.eof or stream.unused_data:
        raise _malformed(Codec.LZ4, "not exactly one whole frame")
    if not data[4] & _LZ4_INDEPENDENT_BLOCKS:
        raise _malformed(Codec.LZ4, "its blocks are linked, and Java clients read only independent ones")
    return result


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
