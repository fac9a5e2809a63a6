"""What the partitions of one queue share: its leases, its timers, and lists of the pages that have something to offer.

The lists spare the queue from ever searching its pages. After any change to a page, `refresh` must see it.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from skidway.coordinator.queues.budgets import Usage
from skidway.coordinator.queues.cache import ChunkCache
from skidway.coordinator.queues.pages import Page, Run, State, Tally
from skidway.coordinator.queues.timers import Timers
from skidway.coordinator.state_machine import Notice
from skidway.v1 import queue_pb2 as pb

if TYPE_CHECKING:
    from skidway.coordinator.queues.partition import QueuePartition

EVENTS = ("leased", "acknowledged", "retried", "rejected", "released", "expired", "dead", "removed")


class Moment(NamedTuple):
    seconds: float
    """By the steady clock, which times leases and retries."""
    wall_ms: int
    """The date, which ends delays."""
    heard_until: float = math.inf
    """Requests that came from then on still wait. They may extend or settle a lease, so none runs out after it."""


class TopicInfo(NamedTuple):
    id: str
    partitions: int
    retention_ms: int = -1
    """Negative if age deletes nothing."""
    max_message_bytes: int = 1_048_588
    compacts: bool = False


class Has(IntEnum):
    """What a page can have."""

    FRESH = 0
    DUE = 1
    DUE_ALONE = 2
    LETTERS = 3
    FRESH_TO_READ = 4
    DUE_TO_READ = 5
    DEAD_TO_READ = 6


@dataclass(slots=True, eq=False)
class Holder:
    """A worker, while it holds a lease."""

    leases: dict[Run, None] = field(default_factory=dict)
    records: int = 0
    most_records: int = 0
    suspects: int = 0
    """Its records whose last lease ran out."""
    isolation: int = 0
    """The most of those that it may hold."""
    alone_until: float = 0.0


class Backlog:
    def __init__(self, name: str, settings: pb.QueueSettings, usage: Usage, new_id: Callable[[], int]) -> None:
        self.name = name
        self.settings = settings
        self.usage = usage
        self.budgets = usage.budgets
        self.new_id = new_id
        self.cache = ChunkCache(usage, self.refresh)
        self.lists: list[OrderedDict[QueuePartition, OrderedDict[Page, None]]] = [OrderedDict() for _ in Has]
        self.leases: dict[int, Run] = {}
        self.fatal_leases: dict[int, int] = {}
        """The records that died as the last few leases ran out, to tell a late acknowledgement from a repeat."""
        self.holders: dict[str, Holder] = {}
        self.run_timers = Timers[Run]()
        """When a lease runs out or a retry is due, by the steady clock."""
        self.page_timers = Timers[Page]()
        """When a page's first delay ends, by the wall clock."""
        self.changed_pages: dict[tuple[QueuePartition, int], None] = {}
        self.changed_cursors: dict[QueuePartition, None] = {}
        self.unblocked: dict[Page, None] = {}
        """Pages in which a key's turn has come. Many verdicts reach the same few, so they are refreshed together."""
        self.events = Counter(dict.fromkeys(EVENTS, 0))
        """Records, by what has happened to them under this dispatcher."""
        self.notices: list[Notice] = []

    def note(self, event: str, **fields: object) -> None:
        self.notices.append(Notice(event, {"queue": self.name, **fields}))

    def changed(self, page: Page) -> None:
        """For a change that must be stored."""
        self.changed_pages[page.partition, page.base] = None
        self.refresh(page)

    def refresh_unblocked(self) -> None:
        for page in self.unblocked:
            self.refresh(page)
        self.unblocked.clear()

    def refresh(self, page: Page) -> None:
        leased, backing_off, due, alone, dead, removed = page.masks
        fresh, grantable, partition = page.fresh, page.grantable, page.partition
        tally = tuple.__new__(
            Tally,
            (
                page.unfinished.bit_count(),
                (fresh & ~page.unchecked).bit_count(),
                (fresh & grantable).bit_count(),
                ((due | alone) & grantable).bit_count(),
                (leased | backing_off | due | alone | dead).bit_count(),
                leased.bit_count(),
                backing_off.bit_count(),
                page.delayed.bit_count(),
                (page.blocked & ~(leased | backing_off | dead | page.delayed)).bit_count(),
                dead.bit_count(),
                removed.bit_count(),
            ),
        )
        if tally != page.tally:
            self.usage.tried.add(tally.tried - page.tally.tried)
            partition.tally = tuple.__new__(
                Tally, map(operator.add, partition.tally, map(operator.sub, tally, page.tally))
            )
            page.tally = tally
        standing = 0
        if not partition.closed:
            dead &= ~page.unwritable
            standing = (
                bool(fresh & grantable)
                | bool(due & grantable) << Has.DUE
                | bool(alone & grantable) << Has.DUE_ALONE
                | bool(removed or dead & page.loaded) << Has.LETTERS
                | bool(fresh & ~grantable) << Has.FRESH_TO_READ
                | bool((due | alone) & ~(page.blocked | page.loaded)) << Has.DUE_TO_READ
                | bool(dead & ~page.loaded) << Has.DEAD_TO_READ
            )
        if standing != page.standing:
            self._relist(page, standing)

    def _relist(self, page: Page, standing: int) -> None:
        partition, changed, page.standing = page.partition, page.standing ^ standing, standing
        for kind, partitions in enumerate(self.lists):
            if not changed >> kind & 1:
                continue
            if standing >> kind & 1:
                if partition not in partitions:
                    partitions[partition] = OrderedDict()
                partitions[partition][page] = None
            elif (pages := partitions.get(partition)) is not None:
                del pages[page]
                if not pages:
                    del partitions[partition]

    def hold(self, lease: Run, until: float) -> Holder:
        """Adds a leased run to its page."""
        lease.page.add(lease)
        self.leases[lease.lease_id] = lease
        self.run_timers.set(lease, until)
        holder = self.holders.get(lease.worker_id) or self.holders.setdefault(lease.worker_id, Holder())
        count = lease.mask.bit_count()
        holder.leases[lease] = None
        holder.records += count
        holder.most_records = max(holder.most_records, holder.records)
        if lease.isolation:
            holder.isolation = min(holder.isolation, lease.isolation) if holder.suspects else lease.isolation
            holder.suspects += count
        return holder

    def take(self, run: Run, mask: int) -> None:
        """Takes records out of a run. They are fresh until they are put in another, or finished."""
        run.page.take(run, mask)
        if not run.mask:
            self.run_timers.cancel(run)
        if run.state is State.LEASED:
            holder, count = self.holders[run.worker_id], mask.bit_count()
            holder.records -= count
            holder.suspects -= count if run.isolation else 0
            if not run.mask:
                del self.leases[run.lease_id], holder.leases[run]
            if not holder.records:
                del self.holders[run.worker_id]
            run.page.missing &= ~mask

    def take_from_runs(self, page: Page, mask: int) -> None:
        for run in [run for run in page.runs if run.mask & mask]:
            self.take(run, run.mask & mask)

    def make_due(self, run: Run) -> None:
        is_last = run.isolation and run.attempts + 1 >= self.settings.attempts
        run.page.change(run, State.DUE_ALONE if is_last else State.DUE)
