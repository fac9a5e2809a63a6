"""Deadlines that are set, moved and cancelled far more often than they pass."""

from __future__ import annotations

import heapq
import math
from collections.abc import Hashable
from itertools import count
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)
_SPARE_ENTRIES = 1000


class Timers(Generic[_Item]):
    """One deadline for each item. Items with the same deadline come due in the order in which it was set."""

    def __init__(self) -> None:
        self._entries: dict[_Item, tuple[float, int, _Item]] = {}
        self._heap: list[tuple[float, int, _Item]] = []
        self._serials = count()

    def at(self, item: _Item) -> float:
        entry = self._entries.get(item)
        return math.inf if entry is None else entry[0]

    def set(self, item: _Item, at: float) -> None:
        """Infinity cancels it."""
        if at == math.inf:
            self.cancel(item)
        elif at != self.at(item):
            entry = self._entries[item] = (at, next(self._serials), item)
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries) + _SPARE_ENTRIES:
                self._heap = list(self._entries.values())
                heapq.heapify(self._heap)

    def cancel(self, item: _Item) -> None:
        self._entries.pop(item, None)

    def earliest(self) -> float:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def pop_due(self, now: float, most: int) -> list[_Item]:
        due: list[_Item] = []
        while len(due) < most and self.earliest() <= now:
            due.append(heapq.heappop(self._heap)[2])
            del self._entries[due[-1]]
        return due
