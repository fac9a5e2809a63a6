"""The default partitioner: a key goes to the same partition as it does with Kafka's Java client."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from mypy_extensions import i64

_SEED: Final = 0x9747B28C
_M: Final = 0x5BD1E995
_MASK: Final = 0xFFFFFFFF


def pure_murmur2(key: bytes) -> int:
    """32-bit MurmurHash2 with Kafka's seed, unsigned.

    Every product is of a 32-bit and a 31-bit number, so compiled code cannot overflow its 64.
    """
    size: i64 = len(key)
    h: i64 = (_SEED ^ size) & _MASK
    at: i64 = 0
    k: i64
    while at + 4 <= size:
        k = key[at] | key[at + 1] << 8 | key[at + 2] << 16 | key[at + 3] << 24
        k = k * _M & _MASK
        h = (h * _M ^ (k ^ k >> 24) * _M) & _MASK
        at += 4
    if at < size:
        k = 0
        while at < size:
            size -= 1
            k = k << 8 | key[size]
        h = (h ^ k) * _M & _MASK
    h = (h ^ h >> 13) * _M & _MASK
    return h ^ h >> 15


def _faster_hash() -> Callable[[bytes, int], int] | None:
    """The library's hash, which beats ours when that is interpreted. Some platforms have no wheel of it."""
    ours: object = pure_murmur2
    if not isinstance(ours, FunctionType):
        return None
    try:
        library: Callable[[bytes, int], int] = import_module("murmurhash2").murmurhash2
    except ImportError:
        return None
    return library


_library_hash: Final = _faster_hash()


def partition_for_key(key: bytes, count: int) -> int:
    return ((pure_murmur2(key) if _library_hash is None else _library_hash(key, _SEED)) & 0x7FFFFFFF) % count
