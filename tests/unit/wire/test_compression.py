"""Each codec's framing, and its refusal of bombs and broken streams."""

import random
import tracemalloc
import zlib
from functools import partial

import cramjam
import lz4.frame
import pytest
import zstandard

from skidway.wire.compression import Codec, compress, decompress
from skidway.wire.errors import Code, Fault

TEXT = b" ".join(b"%d" % random.Random(n % 500).randrange(10**6) for n in range(2000)) * 30


def zstd_stream(data):
    stream = zstandard.ZstdCompressor().compressobj()
    return stream.compress(data) + stream.flush()


FRAMINGS = {
    **{codec.name: (codec, lambda data, codec=codec: compress(codec, data)) for codec in list(Codec)[1:]},
    "one bare snappy block": (Codec.SNAPPY, lambda data: bytes(cramjam.snappy.compress_raw(data))),
    "lz4 as librdkafka frames it": (Codec.LZ4, partial(lz4.frame.compress, block_linked=False, store_size=False)),
    "lz4 with every option": (
        Codec.LZ4,
        partial(lz4.frame.compress, block_linked=False, block_checksum=True, content_checksum=True, block_size=6),
    ),
    "zstd without a size": (Codec.ZSTD, zstd_stream),
}
framings = pytest.mark.parametrize(("codec", "pack"), FRAMINGS.values(), ids=FRAMINGS)


def refusal(codec, data, limit=1 << 20):
    with pytest.raises(Fault) as raised:
        decompress(codec, data, limit)
    return raised.value.code


@framings
def test_data_comes_back_up_to_exactly_the_limit(codec, pack):
    packed = pack(TEXT)
    assert len(packed) < len(TEXT) // 2
    assert decompress(codec, packed, len(TEXT)) == TEXT
    assert refusal(codec, packed, len(TEXT) - 1) == Code.RECORD_TOO_LARGE


@framings
def test_a_bomb_is_refused_in_bounded_memory(codec, pack):
    bomb = pack(bytes(16 << 20))
    tracemalloc.start()
    try:
        assert refusal(codec, bomb, 100_000) == Code.RECORD_TOO_LARGE
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()


@framings
def test_a_cut_or_extended_stream_is_refused(codec, pack):
    packed = pack(TEXT)
    for data in (packed[:-1], packed[:-4], packed[: len(packed) // 2], packed + b"x", packed + packed, b"junk"):
        assert refusal(codec, data) == Code.CORRUPT_BATCH


def test_framing_is_what_java_reads():
    assert compress(Codec.GZIP, TEXT)[:2] == b"\x1f\x8b"
    assert refusal(Codec.GZIP, zlib.compress(TEXT)) == Code.CORRUPT_BATCH
    snappy = compress(Codec.SNAPPY, TEXT)
    assert snappy[:16] == bytes.fromhex("82534e4150505900 00000001 00000001")
    assert bytes(cramjam.snappy.decompress_raw(snappy[20 : 20 + int.from_bytes(snappy[16:20])])) == TEXT[:32768]
    assert not lz4.frame.get_frame_info(compress(Codec.LZ4, TEXT))["block_linked"]
    assert refusal(Codec.LZ4, lz4.frame.compress(TEXT, block_linked=True)) == Code.CORRUPT_BATCH


@pytest.mark.parametrize("size", [1, 12, 65_535, 65_536, 65_537, 1_000_000])
def test_lz4_agrees_with_another_library_on_data_that_shrinks_most_and_least(size):
    for data in (bytes(size), random.Random(size).randbytes(size)):
        assert lz4.frame.decompress(compress(Codec.LZ4, data)) == data
        assert decompress(Codec.LZ4, lz4.frame.compress(data, block_linked=False), size) == data


def test_a_damaged_lz4_frame_is_refused_exactly_when_another_library_refuses_it():
    frame = lz4.frame.compress(TEXT[:3000], block_linked=False, store_size=False)
    for position in range(len(frame)):
        damaged = frame[:position] + bytes([frame[position] ^ 1 << position % 8]) + frame[position + 1 :]
        try:
            expected = lz4.frame.decompress(damaged)
        except RuntimeError:
            assert refusal(Codec.LZ4, damaged) == Code.CORRUPT_BATCH
        else:
            assert decompress(Codec.LZ4, damaged, 1 << 20) == expected
