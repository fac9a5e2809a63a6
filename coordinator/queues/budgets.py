"""How much a queue may keep in memory, and how much all the queues of one broker may keep together.

At a budget a queue stops looking at new records. It never drops what it knows of old ones.
"""

from __future__ import annotations

from dataclasses import dataclass

from skidway.coordinator.queues.bitmaps import MAX_PAGE_OFFSETS

_QUEUES_PER_BROKER = 2
"""A broker's budget is that of so many full queues."""
_FLOOR_SHARE = 2000
"""A queue may use one part in so many of its budget whatever the others do, so that they cannot stop it."""


@dataclass(frozen=True)
class Budgets:
    """For one queue. Only tests choose other values, and `page_offsets` is part of the stored format."""

    page_offsets: int = MAX_PAGE_OFFSETS
    pages: int = 50_000
    tried: int = 250_000
    """Records that are leased, wait for another attempt, or are dead."""
    keys: int = 250_000
    """With key order, the keys that have an unfinished record."""
    read_ahead: int = 4096
    """The ready records to know of in each partition."""

    # Past the rest, records are only read again.
    followers: int = 2_000_000
    """The remembered offsets of records that wait behind their key."""
    followers_per_key: int = 1024
    due_times: int = 2_000_000
    cache_bytes: int = 16 * 1024 * 1024


class Gauge:
    __slots__ = ("_floor", "limit", "shared", "used")

    def __init__(self, limit: int, shared: Gauge | None = None) -> None:
        self.used = 0
        self.limit = limit
        self.shared = shared
        self._floor = max(1, limit // _FLOOR_SHARE)

    def add(self, amount: int) -> None:
        self.used += amount
        if self.shared is not None:
            self.shared.used += amount

    def room(self) -> int:
        room, shared = self.limit - self.used, self.shared
        return room if shared is None else min(room, max(shared.limit - shared.used, self._floor - self.used))

    def close(self) -> None:
        self.add(-self.used)
        self.shared = None

    def __str__(self) -> str:
        if self.shared is not None and self.used < self.limit:
            return f"the limit of {self.shared.limit:,} for all the queues of a broker"
        return f"the limit of {self.limit:,} for a queue"


class Usage:
    """That of a broker or, given the broker's, that of one of its queues."""

    def __init__(self, budgets: Budgets, broker: Usage | None = None) -> None:
        self.budgets = budgets
        self.broker = broker
        self.queues = 0

        def gauge(name: str) -> Gauge:
            limit: int = getattr(budgets, name)
            return Gauge(limit * _QUEUES_PER_BROKER) if broker is None else Gauge(limit, getattr(broker, name))

        self.pages = gauge("pages")
        self.tried = gauge("tried")
        self.keys = gauge("keys")
        self.followers = gauge("followers")
        self.due_times = gauge("due_times")
        self.cache_bytes = gauge("cache_bytes")
        if broker is not None:
            broker.queues += 1

    def cache_limit(self) -> int:
        """While the broker's cache is full, each queue gets an equal share of it."""
        broker = self.broker
        if broker is None or broker.cache_bytes.room() >= 0:
            return self.cache_bytes.limit
        return min(self.cache_bytes.limit, broker.cache_bytes.limit // broker.queues)

    def close(self) -> None:
        if self.broker is not None:
            self.broker.queues -= 1
            self.broker = None
        for gauge in (self.pages, self.tried, self.keys, self.followers, self.due_times, self.cache_bytes):
            gauge.close()
