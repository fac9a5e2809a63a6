"""Sets of record numbers, each with an offset, kept as runs.

Runs are sorted and disjoint, and neighbours that continue each other are one run, so a healthy partition costs one run
however many records it has.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterator


class Runs:
    """Number `n` of a run is at offset `n + shift`. A plain set leaves every shift at 0."""

    def __init__(self) -> None:
        self._starts = array("q")
        self._stops = array("q")
        self._shifts = array("q")

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Each run's start, stop and shift."""
        return zip(self._starts, self._stops, self._shifts, strict=True)

    def total(self) -> int:
        return sum(self._stops) - sum(self._starts)

    def shift_of(self, number: int) -> int | None:
        index = bisect_right(self._stops, number)
        return self._shifts[index] if index < len(self._stops) and self._starts[index] <= number else None

    def add(self, start: int, stop: int, shift: int = 0) -> None:
        """Numbers that are already present keep their shift."""
        if self._stops and self._stops[-1] == start and self._shifts[-1] == shift and stop > start:
            self._stops[-1] = stop
            return
        for low, high in list(self.gaps(start, stop)):
            index = bisect_right(self._starts, low)
            self._starts.insert(index, low)
            self._stops.insert(index, high)
            self._shifts.insert(index, shift)
            self._join(index + 1)
            self._join(index)

    def within(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The parts of the runs that lie in a range."""
        index = bisect_right(self._stops, start)
        while start < stop and index < len(self._starts) and self._starts[index] < stop:
            yield max(start, self._starts[index]), min(stop, self._stops[index]), self._shifts[index]
            index += 1

    def gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The parts of a range that lie in no run."""
        position = start
        for low, high, _ in self.within(start, stop):
            if position < low:
                yield position, low
            position = high
        if position < stop:
            yield position, stop

    def _join(self, index: int) -> None:
        if not 0 < index < len(self._starts):
            return
        if self._stops[index - 1] == self._starts[index] and self._shifts[index - 1] == self._shifts[index]:
            self._stops[index - 1] = self._stops[index]
            del self._starts[index], self._stops[index], self._shifts[index]
