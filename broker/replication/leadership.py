"""One partition's leader in one epoch: how far each follower is, the high watermark, and who should be in sync.

The high watermark never passes a replica that the controller might elect. So a replica counts from the moment that it
is proposed for the in-sync set, and until its removal is committed; and below min.insync.replicas the watermark stands.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from skidway.broker.replication.positions import WINDOW
from skidway.coordinator.metadata.image import Partition

MAX_LAG_SECONDS = 10.0
_STALL_SECONDS = 1.0


@dataclass(slots=True)
class Progress:
    """What the leader knows of one follower."""

    caught_up_at: float
    end_offset: int = -1
    """-1 until its first fetch in this epoch."""
    broker_epoch: int = -1
    fetched_at: float = -math.inf
    goals: list[tuple[int, float]] = field(default_factory=list)
    """Where the leader's log ended at each of its last few fetches, and when. It has reached none of them yet."""
    saved_start: float = 0
    """The log start that it has stored durably. Infinite for one of the first release, which does not say."""

    def keeps_up(self, leader_end: int, now: float) -> bool:
        return self.end_offset == leader_end or now - self.caught_up_at <= MAX_LAG_SECONDS


@dataclass(frozen=True, slots=True)
class Proposal:
    """Open until the partition epoch moves, which the controller sees to whether it agrees or not."""

    partition_epoch: int
    isr: tuple[int, ...]
    joiner_epochs: Mapping[int, int]


class Leadership:
    def __init__(
        self,
        partition: Partition,
        min_isr: int,
        live_epochs: Mapping[int, int],
        epoch_start: int,
        now: float,
        log_start: int = 0,
    ) -> None:
        self.partition = partition
        self.min_isr = min_isr
        self.epoch_start = epoch_start
        self.proposal: Proposal | None = None
        self._required_start = log_start
        """Records below this may have been deleted on request, so no replica that could still hold them may join."""
        self._deleting = False
        self._live_epochs = live_epochs
        self._followers = {
            node: Progress(caught_up_at=now if node in partition.isr else -math.inf)
            for node in partition.replicas
            if node != partition.leader
        }

    @property
    def has_min_isr(self) -> bool:
        return len(self.partition.isr) >= self.min_isr

    def on_metadata(self, partition: Partition, min_isr: int, live_epochs: Mapping[int, int]) -> None:
        """New metadata for the same leader epoch."""
        if self.proposal is not None and partition.partition_epoch > self.proposal.partition_epoch:
            self.proposal = None
        self.partition, self.min_isr, self._live_epochs = partition, min_isr, live_epochs
        for node in partition.replicas:
            if node != partition.leader and node not in self._followers:
                self._followers[node] = Progress(caught_up_at=-math.inf)

    def on_append(self, previous_end: int, now: float) -> None:
        """A follower that had everything starts to lag now, not at its last fetch, which may be long ago."""
        for progress in self._followers.values():
            if progress.end_offset == previous_end:
                progress.caught_up_at = now

    def on_fetch(
        self, node: int, broker_epoch: int, offset: int, leader_end: int, now: float, saved_start: int | None = None
    ) -> None:
        """A follower, whose log agrees with ours, has everything below `offset`."""
        progress = self._followers[node]
        if offset >= leader_end:
            progress.caught_up_at = now
            progress.goals.clear()
        else:
            # With several replies in flight, a fetch answers for what the leader had as many fetches ago.
            while progress.goals and offset >= progress.goals[0][0]:
                progress.caught_up_at = max(progress.caught_up_at, progress.goals.pop(0)[1])
            progress.goals.append((leader_end, now))
            del progress.goals[:-WINDOW]
        progress.end_offset, progress.broker_epoch, progress.fetched_at = offset, broker_epoch, now
        progress.saved_start = math.inf if saved_start is None else saved_start

    def require_start(self, offset: int) -> None:
        """The records below the offset are being deleted on request."""
        self._required_start, self._deleting = max(self._required_start, offset), True

    def awaits_start(self, node: int) -> bool:
        """Whether a deletion, or the follower's own return to the in-sync set, waits for it to store the start."""
        behind = self._followers[node].saved_start < self._required_start
        return behind and (self._deleting or node not in self.partition.isr)

    def awaits_any_start(self) -> bool:
        return any(map(self.awaits_start, self._followers))

    def start_is_replicated(self, offset: int) -> bool:
        """Whether every replica that the controller might elect has stored a start of at least the offset."""
        members = self.partition.isr + (self.proposal.isr if self.proposal else ())
        return self.has_min_isr and all(p.saved_start >= offset for n, p in self._followers.items() if n in members)

    def stalled(self, leader_end: int, now: float) -> list[int]:
        """The followers in the in-sync set that lack records, and have stopped asking for them."""
        return [
            node
            for node, p in self._followers.items()
            if node in self.partition.isr and p.end_offset != leader_end
            if now - max(p.caught_up_at, p.fetched_at) > _STALL_SECONDS
        ]

    def give_up_on(self, node: int) -> None:
        """Count a follower as lagging already."""
        self._followers[node].caught_up_at = -math.inf

    def watermark(self, current: int, own_progress: int, leader_end: int, now: float) -> int:
        if not self.has_min_isr:
            return current
        lowest = own_progress
        proposed = self.proposal.isr if self.proposal else ()
        for node, progress in self._followers.items():
            # Waiting for an outsider that keeps up lets it reach the watermark, which it must do to join.
            if node in self.partition.isr or node in proposed or self._is_candidate(node, leader_end, now):
                lowest = min(lowest, progress.end_offset)
        return max(current, lowest)

    def review(self, watermark: int, leader_end: int, now: float, *, damaged: bool = False) -> bool:
        """Open a proposal if the in-sync set is not what it should be. Returns whether one was opened.

        Nobody can keep up with a `damaged` log, so having all that is committed is then enough to join and take over.
        """
        if self.proposal is not None:
            return False
        isr = self.partition.isr
        laggards = [n for n, p in self._followers.items() if n in isr and not p.keeps_up(leader_end, now)]
        # A new leader's watermark may be behind what is committed; the start of its epoch is not.
        needed = max(watermark, self.epoch_start)
        joiners = {
            node: progress.broker_epoch
            for node, progress in self._followers.items()
            if node not in isr and progress.end_offset >= needed and not self.awaits_start(node)
            if self._live_epochs.get(node) == progress.broker_epoch and (damaged or progress.keeps_up(leader_end, now))
        }
        if not laggards and not joiners:
            return False
        members = (*(node for node in isr if node not in laggards), *joiners)
        self.proposal = Proposal(self.partition.partition_epoch, members, joiners)
        return True

    def excuse_followers(self, now: float) -> None:
        """While the leader cannot read its log, it is not the followers' fault if they get nothing."""
        for node in self.partition.isr:
            if node in self._followers:
                self._followers[node].caught_up_at = now

    def all_hold(self, leader_end: int) -> bool:
        """Whether every follower is in the in-sync set and has the whole log, so that none can lag or join."""
        isr = self.partition.isr
        return all(p.end_offset == leader_end and node in isr for node, p in self._followers.items())

    def follower_ends(self) -> dict[int, int]:
        return {node: progress.end_offset for node, progress in self._followers.items() if progress.end_offset >= 0}

    def is_copying(self, node: int, leader_end: int, now: float) -> bool:
        """Whether a move is adding this replica, and nothing waits for it yet."""
        partition = self.partition
        added = bool(partition.target) and node not in partition.origin and node not in partition.isr
        return added and not self._followers[node].keeps_up(leader_end, now)

    def slowest_follower(self, now: float) -> int | None:
        """The lowest log end among the followers that are fetching."""
        fetching = [p.end_offset for p in self._followers.values() if now - p.fetched_at <= MAX_LAG_SECONDS]
        return min(fetching, default=None)

    def _is_candidate(self, node: int, leader_end: int, now: float) -> bool:
        progress = self._followers[node]
        return self._live_epochs.get(node) == progress.broker_epoch and progress.keeps_up(leader_end, now)
