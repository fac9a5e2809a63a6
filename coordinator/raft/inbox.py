"""The bounded queue between a voter's callers, on any thread, and its next tick."""

import threading
from typing import Generic, TypeVar

_MAX_ITEMS = 16_384
_MAX_BYTES = 64 * 1024 * 1024

_T = TypeVar("_T")


class Inbox(Generic[_T]):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: list[_T] = []
        self._bytes = 0

    def put(self, item: _T, size: int) -> None:
        """Drops the item if the queue is full: every sender already has to cope with loss."""
        with self._lock:
            if len(self._items) < _MAX_ITEMS and self._bytes + size <= _MAX_BYTES:
                self._items.append(item)
                self._bytes += size

    def take(self) -> list[_T]:
        with self._lock:
            items, self._items, self._bytes = self._items, [], 0
        return items
