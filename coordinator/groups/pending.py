"""Offsets that were committed inside a transaction, and wait for its outcome.

Of two commits for one partition the one written later wins, whichever takes effect first. On a commit the offsets are
journalled as ordinary ones before they are cleared, so after a crash in between the repeated outcome finishes the job.

A transaction's number is kept for a while after it has ended. That refuses a late request, which would otherwise leave
offsets pending that no coordinator knows of.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, KeysView, Mapping
from itertools import islice

from skidway.coordinator.groups.commits import Commits
from skidway.coordinator.groups.journal import Journal
from skidway.coordinator.groups.model import Commit, OpenInGroup, Partition, Pending, Verification
from skidway.coordinator.groups.records import pending_record
from skidway.wire.errors import Code, Fault
from skidway.wire.markers import is_later

MAX_PENDING_BYTES = 700_000
"""Of one transaction in one group, since they are stored as one record."""
ENDED_SECONDS = 3600.0

_BYTES_PER_COMMIT = 80
_EXPIRIES_AT_ONCE = 500


class AlreadyEnded(Fault):
    """Trying again helps only after verifying again, which may find the producer's next transaction."""

    def __init__(self, group: str) -> None:
        super().__init__(Code.TRANSACTION_BUSY, f"the transaction ended while its offsets went to group {group!r}")


def stability_key(group: str) -> tuple[str, str]:
    """Reported as changed when some of the group's commits may have become stable. No member has this id."""
    return group, ""


class PendingCommits:
    def __init__(self, journal: Journal, commits: Commits) -> None:
        self._journal = journal
        self._commits = commits
        self._open: dict[str, dict[int, Pending]] = {}
        self._ended: dict[tuple[str, int], tuple[int, float]] = {}  # The number and its expiry, the soonest first.

    @property
    def groups(self) -> KeysView[str]:
        """Those that wait for an outcome."""
        return self._open.keys()

    def replay(self, group: str, producer_id: int, pending: Pending | None) -> None:
        self._forget(group, producer_id)
        if pending is not None and pending.ended:
            self._ended[group, producer_id] = pending.number, 0.0
        elif pending is not None:
            self._open.setdefault(group, {})[producer_id] = pending

    def start(self, now: float) -> None:
        self._ended = {key: (number, now + ENDED_SECONDS) for key, (number, _) in self._ended.items()}

    def is_unstable(self, group: str, partition: Partition) -> bool:
        return group in self._open and any(partition in pending.commits for pending in self._open[group].values())

    def unstable(self, group: str) -> set[Partition]:
        return {partition for pending in self._open.get(group, {}).values() for partition in pending.commits}

    def open_transactions(self) -> list[OpenInGroup]:
        return [
            OpenInGroup(group, Verification(producer_id, pending.epoch, pending.number), pending.opened_ms)
            for group, producers in self._open.items()
            for producer_id, pending in producers.items()
        ]

    def add(self, group: str, transaction: Verification, commits: Mapping[Partition, Commit], wall_ms: int) -> None:
        producer_id, epoch, number = transaction
        pending, ended = self._open.get(group, {}).get(producer_id), self._ended.get((group, producer_id))
        if (ended and not is_later(number, ended[0])) or (pending and is_later(pending.number, number)):
            raise AlreadyEnded(group)
        if pending is None or pending.number != number:  # One with an earlier number hangs, and is given up.
            pending = Pending(epoch, number, opened_ms=wall_ms)
        together = {**{partition: commit for partition, (commit, _) in pending.commits.items()}, **commits}
        size = sum(_BYTES_PER_COMMIT + len(commit.metadata.encode()) for commit in together.values())
        if size > MAX_PENDING_BYTES:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"the transaction's offsets for group {group!r} take {size:,} bytes, and the limit is "
                f"{MAX_PENDING_BYTES:,}: commit fewer partitions, or less metadata",
            )
        order = self._journal.next_epoch()
        pending.commits.update((partition, (commit, order)) for partition, commit in commits.items())
        self.replay(group, producer_id, pending)
        self._store(group, producer_id, pending)

    def end(self, group: str, transaction: Verification, commit: bool, topic_ids: Container[str], now: float) -> None:
        """Does nothing for an outcome that is late or repeated."""
        producer_id, epoch, number = transaction
        pending, ended = self._open.get(group, {}).get(producer_id), self._ended.get((group, producer_id))
        if (ended and not is_later(number, ended[0])) or (pending and is_later(pending.number, number)):
            return
        if commit and pending is not None and pending.number == number:
            commits = {key: each for key, each in pending.commits.items() if key.topic_id in topic_ids}
            # First, or after a crash an earlier one could be left to overwrite these.
            self._drop(group, {partition: order for partition, (_, order) in commits.items()})
            for partition, (stored, _) in commits.items():
                self._commits.put(group, partition, stored)
        self._forget(group, producer_id)
        self._ended[group, producer_id] = number, now + ENDED_SECONDS
        self._store(group, producer_id, Pending(epoch, number, ended=True))

    def supersede(self, group: str, partitions: Collection[Partition]) -> None:
        """After plain commits to these."""
        if group in self._open:
            self._drop(group, dict.fromkeys(partitions, self._journal.epoch + 1))

    def deadlines(self) -> Iterator[float]:
        return (expires_at for _, expires_at in islice(self._ended.values(), 1))

    def expire(self, now: float) -> None:
        for key in [key for key, (_, at) in islice(self._ended.items(), _EXPIRIES_AT_ONCE) if at <= now]:
            del self._ended[key]
            self._journal.ready.records.append(pending_record(*key, None))

    def _drop(self, group: str, written_before: Mapping[Partition, int]) -> None:
        for producer_id, pending in self._open[group].items():
            kept = {key: each for key, each in pending.commits.items() if each[1] >= written_before.get(key, 0)}
            if len(kept) < len(pending.commits):
                pending.commits = kept
                self._store(group, producer_id, pending)

    def _forget(self, group: str, producer_id: int) -> None:
        self._ended.pop((group, producer_id), None)
        if self._open.get(group, {}).pop(producer_id, None) is not None and not self._open[group]:
            del self._open[group]

    def _store(self, group: str, producer_id: int, pending: Pending) -> None:
        self._journal.ready.records.append(pending_record(group, producer_id, pending))
        self._journal.ready.changed.append(stability_key(group))
