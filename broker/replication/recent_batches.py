"""The batches that a leader has just stored, so that its followers and waiting readers need not read them back.

They are kept until they are committed, and for a second at most. So an older record always comes from the disk, and is
checked on the way.
"""

from __future__ import annotations

from skidway.wire.batch import MAX_BATCHES_PER_READ

MAX_RECENT_BYTES = 16 * 1024 * 1024
_ENTRY_BYTES = 200  # Roughly what it costs to keep even an empty batch.


class RecentAllowance:
    """Shared by all that one node leads. A batch that does not fit is simply read from the page cache."""

    __slots__ = ("free_bytes",)

    def __init__(self) -> None:
        self.free_bytes = MAX_RECENT_BYTES


class RecentBatches:
    __slots__ = ("_allowance", "_batches")

    def __init__(self, allowance: RecentAllowance) -> None:
        self._allowance = allowance
        self._batches: dict[int, tuple[bytes, int]] = {}
        """By base offset, in rising order, each with the offset after it."""

    def add(self, batch: bytes, base_offset: int, next_offset: int) -> None:
        if (size := len(batch) + _ENTRY_BYTES) <= self._allowance.free_bytes:
            self._allowance.free_bytes -= size
            self._batches[base_offset] = (batch, next_offset)

    def read(self, offset: int, max_bytes: int, limit_offset: int, at_least_one: bool) -> tuple[bytes, int]:
        """Whole batches below `limit_offset` from one that begins at `offset`, if any are here, and where they end."""
        found: list[bytes] = []
        while offset in self._batches and len(found) < MAX_BATCHES_PER_READ:
            batch, next_offset = self._batches[offset]
            max_bytes -= len(batch)
            if next_offset > limit_offset or (max_bytes < 0 and (found or not at_least_one)):
                break
            found.append(batch)
            offset = next_offset
        return b"".join(found), offset

    def drop_below(self, offset: float) -> None:
        dropped = []
        for base_offset in self._batches:
            if base_offset >= offset:
                break
            dropped.append(base_offset)
        for base_offset in dropped:
            self._allowance.free_bytes += len(self._batches.pop(base_offset)[0]) + _ENTRY_BYTES
