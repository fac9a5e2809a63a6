"""The default partitioner: a key goes to the same partition as it does with Kafka's Java client."""

from __future__ import annotations

import struct
from collections.abc import Callable

_SEED = 0x9747B28C
_M = 0x5BD1E995
_MASK = 0xFFFFFFFF


def pure_murmur2(key: bytes, seed: int = _SEED) -> int:
    """For platforms where the compiled hash has no wheel."""
    words, rest = divmod(len(key), 4)
    h = (seed ^ len(key)) & _MASK
    for k in struct.unpack_from(f"<{words}I", key):
        k = k * _M & _MASK
        h = (h * _M ^ (k ^ k >> 24) * _M) & _MASK
    if rest:
        h = (h ^ int.from_bytes(key[-rest:], "little")) * _M & _MASK
    h = (h ^ h >> 13) * _M & _MASK
    return h ^ h >> 15


def _best_hash() -> Callable[[bytes, int], int]:
    try:
        from murmurhash2 import murmurhash2
    except ImportError:
        return pure_murmur2
    compiled: Callable[[bytes, int], int] = murmurhash2
    return compiled


_hash = _best_hash()


def murmur2(key: bytes) -> int:
    """32-bit MurmurHash2 with Kafka's seed, unsigned."""
    return _hash(key, _SEED)


def partition_for_key(key: bytes, count: int) -> int:
    return (_hash(key, _SEED) & 0x7FFFFFFF) % count
