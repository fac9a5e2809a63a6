"""The leader epochs of what a consumer has fetched from one partition. Only the I/O thread adds to them.

The last one goes with each fetch, so that a leader can tell if its log was cut beneath the consumer. The earlier ones
then show where. They describe one unbroken run of offsets, and are forgotten after a seek or a skip.
"""

from __future__ import annotations

from collections.abc import Iterable


class FetchedEpochs:
    def __init__(self) -> None:
        self._starts: list[tuple[int, int]] = []  # Each epoch, and the first offset that is known to be in it.
        self._end = -1  # The offset after the run.

    def last(self, offset: int) -> int | None:
        """The epoch of the record before `offset`, if that is where the run ends."""
        return self._starts[-1][0] if self._starts and self._end == offset else None

    def extend(self, offset: int, starts: Iterable[tuple[int, int]], next_offset: int) -> None:
        if self._end != offset:
            self._starts.clear()
        for epoch, start in starts:
            if not self._starts or epoch > self._starts[-1][0]:
                self._starts.append((epoch, max(start, offset - 1)))
        self._end = next_offset

    def before(self, offset: int) -> FetchedEpochs:
        """The run up to `offset`, for when the rest is dropped unread. The application's thread may call this."""
        kept = FetchedEpochs()
        if offset <= self._end:
            kept._starts, kept._end = [entry for entry in self._starts if entry[1] < offset], offset
        return kept

    def divergence(self, epoch: int, end_offset: int) -> int:
        """Where the run parts from a log in which `epoch`, the last that it may share, ends at `end_offset`."""
        return min([end_offset, *(start for later, start in self._starts if later > epoch)])
