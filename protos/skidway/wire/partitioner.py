"""The default partitioner: a key goes to the same partition as it does with Kafka's Java client."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Final

from skidway.wire.kernel import COMPILED

_SEED: Final = 0x9747B28C
_M: Final = 0x5BD1E995
_MASK: Final = 0xFFFFFFFF


def pure_murmur2(key: bytes) -> int:
    """32-bit MurmurHash2 with Kafka's seed, unsigned."""
    whole = len(key) & ~3
    state = _SEED ^ len(key)
    for at in range(0, whole, 4):
        word = int.from_bytes(key[at : at + 4], "little") * _M & _MASK
        state = (state * _M ^ (word ^ word >> 24) * _M) & _MASK
    if whole < len(key):
        state = (state ^ int.from_bytes(key[whole:], "little")) * _M & _MASK
    state = (state ^ state >> 13) * _M & _MASK
    return state ^ state >> 15


def _fastest_hash() -> Callable[[bytes], int]:
    if COMPILED:
        from skidway.wire._kernel import murmur2

        return murmur2
    if find_spec("murmurhash2") is None:  # Some platforms have no wheel of it.
        return pure_murmur2
    from murmurhash2 import murmurhash2

    return lambda key: int(murmurhash2(key, _SEED))


_hash: Final = _fastest_hash()


def crc32_partition(key: bytes, count: int) -> int:
    """As librdkafka's default, `consistent_random`, which takes an empty key for none."""
    return zlib.crc32(key) % count


def partition_for_key(key: bytes, count: int) -> int:
    return (_hash(key) & 0x7FFFFFFF) % count
