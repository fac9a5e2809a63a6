"""The newest offset of each key, for one pass of compaction, in bounded memory.

Keys are compared whole. A long one is stood in for by its 512-bit BLAKE2 digest, which is longer than any key that is
kept as it is, and so equal to none.
"""

from __future__ import annotations

from hashlib import blake2b

from skidway.wire.kernel import COMPILED

if COMPILED:
    from skidway.broker.storage import _kernel

LONGEST_PLAIN_KEY = 63
MAX_KEYS = 3_000_000 if COMPILED else 250_000
"""Compiled, their slots take 32 MiB. In Python they take about 45 MiB in all."""
MAX_ENTRY_BYTES = 64 * 1024 * 1024
"""For the compiled map's entries, each of 9 bytes and its key."""


def digest(key: bytes) -> bytes:
    return blake2b(key, digest_size=LONGEST_PLAIN_KEY + 1).digest()


class PureKeyMap:
    def __init__(self, max_keys: int) -> None:
        self._max_keys = max_keys
        self._offsets: dict[bytes, int] = {}

    def put(self, key: bytes, offset: int) -> bool:
        """False, with nothing changed, if the key is new and the map is full."""
        if len(self._offsets) >= self._max_keys and key not in self._offsets:
            return False
        self._offsets[key] = offset
        return True

    def get(self, key: bytes) -> int:
        """-1 for a key that is not here."""
        return self._offsets.get(key, -1)


def new_key_map() -> PureKeyMap | _kernel.KeyMap:
    return _kernel.KeyMap(MAX_KEYS, MAX_ENTRY_BYTES, digest) if COMPILED else PureKeyMap(MAX_KEYS)
