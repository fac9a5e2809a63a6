"""Which leader epoch wrote which offsets.

The stored list holds only epochs that have a batch, so it can always be derived from the log and needs no sync of
its own. An epoch that this replica leads but has not yet written in is kept beside it, in memory only.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

UNDEFINED = (-1, -1)
_FOREVER = 2**63
_EPOCH, _FIRST_OFFSET = itemgetter(0), itemgetter(1)


class Epochs:
    def __init__(self, entries: Iterable[tuple[int, int]] = ()) -> None:
        self.entries = [(epoch, first_offset) for epoch, first_offset in entries]
        self._unwritten: tuple[int, int] | None = None

    @property
    def last(self) -> int:
        return self.entries[-1][0] if self.entries else -1

    def begin(self, epoch: int, end_offset: int) -> int:
        if epoch < self.last:
            raise ValueError(f"leader epoch {epoch} cannot begin after a batch of epoch {self.last}")
        if self.entries and epoch == self.last:
            self._unwritten = None
            return self.entries[-1][1]
        self._unwritten = (epoch, end_offset)
        return end_offset

    def note_batch(self, epoch: int, base_offset: int) -> None:
        self._unwritten = None
        if not self.entries or epoch > self.entries[-1][0]:
            self.entries.append((epoch, base_offset))

    def end_of(self, epoch: int, start_offset: int, end_offset: int) -> tuple[int, int]:
        """The largest known epoch that is at most `epoch`, and the offset at which it ends."""
        known = [*self.entries, self._unwritten] if self._unwritten else self.entries
        if epoch < 0 or not known or epoch > known[-1][0]:
            return UNDEFINED
        if epoch == known[-1][0]:
            return epoch, end_offset
        following = bisect_right(known, epoch, key=_EPOCH)
        return known[following - 1][0] if following else epoch, max(known[following][1], start_offset)

    def span_at(self, offset: int) -> tuple[int | None, int]:
        """The epoch of `offset`, if the list reaches back that far, and the offset at which the next begins."""
        entries = self.entries
        following = bisect_right(entries, offset, key=_FIRST_OFFSET)
        until = entries[following][1] if following < len(entries) else _FOREVER
        return entries[following - 1][0] if following else None, until

    def agrees(self, offset: int, epoch: int) -> bool:
        return self.span_at(offset)[0] in (epoch, None)

    def cut_from(self, offset: int) -> None:
        self._unwritten = None
        self.entries = [entry for entry in self.entries if entry[1] < offset]

    def drop_before(self, start_offset: int) -> None:
        """Keeps the epoch of the last dropped batch, so that a log emptied by retention still knows it."""
        self.entries = self.entries[max(0, bisect_right(self.entries, start_offset - 1, key=_FIRST_OFFSET) - 1) :]
