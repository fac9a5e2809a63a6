"""How long each group has been idle, without members and without a new commit, and whose commits expire for it.

The time is counted on the coordinator's steady clock, and the count is stored, not a date. So it is never too high,
whatever the brokers' clocks say: a new coordinator counts on from the last stored, and what came after that is lost.

The count is deleted in the log before the record that ends the idleness. A coordinator with no retention does that too,
as the next one may have one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from skidway.coordinator.groups.journal import Journal
from skidway.coordinator.groups.records import idle_record

_COUNTS_PER_RETENTION = 20
_LONGEST_INTERVAL = 900.0


class Retention:
    def __init__(self, journal: Journal, seconds: float | None) -> None:
        self._journal = journal
        self._seconds = seconds
        self._stored_ms: dict[str, int] = {}
        self._idle_since: dict[str, float] = {}
        self._count_at: float | None = None

    def replay(self, group: str, idle_ms: int | None) -> None:
        if idle_ms is None:
            self._stored_ms.pop(group, None)
        else:
            self._stored_ms[group] = idle_ms

    def reset(self, group: str) -> None:
        self._idle_since.pop(group, None)
        if self._stored_ms.pop(group, None) is not None:
            self._journal.ready.records.append(idle_record(group, None))

    def deadlines(self) -> Iterator[float]:
        if self._count_at is not None:
            yield self._count_at

    def is_due(self, now: float) -> bool:
        return self._count_at is not None and self._count_at <= now

    def count(self, memberless: Collection[str], now: float) -> list[str]:
        """Returns those of the groups that have been idle for the whole retention."""
        for group in sorted({*self._stored_ms, *self._idle_since}.difference(memberless)):
            self.reset(group)
        if self._seconds is None:
            return []
        self._count_at = now + min(self._seconds / _COUNTS_PER_RETENTION, _LONGEST_INTERVAL)
        expired = []
        for group in memberless:
            stored_ms = self._stored_ms.get(group, 0)
            idle = now - self._idle_since.setdefault(group, now - stored_ms / 1000)
            if idle >= self._seconds:
                expired.append(group)
            elif (idle_ms := int(idle * 1000)) > stored_ms:
                self._stored_ms[group] = idle_ms
                self._journal.ready.records.append(idle_record(group, idle_ms))
        return expired
