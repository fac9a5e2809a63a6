"""Who gets which records. Workers ask with credit, and workers and partitions are served in turn.

Retries get at most half of a grant while fresh records wait. Records whose lease ran out may have crashed their worker,
so each worker holds only a few of those, and their last attempt is made by a worker that holds nothing else.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skidway.coordinator.queues.backlog import Backlog, Has, Holder
from skidway.coordinator.queues.bitmaps import BIT, offsets_of
from skidway.coordinator.queues.limits import MAX_REPLY_BYTES, MAX_REPLY_RECORDS
from skidway.coordinator.queues.pages import Page, Run, State
from skidway.coordinator.queues.partition import QueuePartition
from skidway.v1 import queue_pb2 as pb

_FRUITLESS_PAGES = 32
_LEASE_BYTES = 512
"""What a lease is taken to add to a reply, besides its records."""


@dataclass(slots=True, eq=False)
class Demand:
    """One stream's or one call's wish for records."""

    worker_id: str
    only: frozenset[tuple[str, int | None]] = frozenset()
    once: bool = False
    """It ends with the first records that it gets."""
    records: int = 0
    bytes: float = math.inf
    reply_records: int = MAX_REPLY_RECORDS
    reply_bytes: int = MAX_REPLY_BYTES
    """These two are the room that is left in its next reply."""
    is_full: bool = False
    """The next record does not fit in that reply."""
    prefers_retries: bool = True

    @staticmethod
    def of(worker: pb.Worker, *, once: bool = False) -> Demand:
        only = ((each.topic, each.partition if each.HasField("partition") else None) for each in worker.only)
        return Demand(worker.id, frozenset(only), once)

    @property
    def room(self) -> int:
        return (
            min(self.records, self.reply_records) if min(self.bytes, self.reply_bytes) > 0 and not self.is_full else 0
        )

    def accepts(self, partition: QueuePartition) -> bool:
        only = self.only
        return not only or (partition.topic, None) in only or (partition.topic, partition.number) in only

    def sent(self, grants: Sequence[Grant]) -> None:
        """These have gone into a reply, and leave their room to others."""
        self.reply_records += sum(len(grant.offsets) for grant in grants)
        self.reply_bytes += sum(grant.reply_bytes for grant in grants)
        self.is_full = False


class Grant(NamedTuple):
    demand: Demand
    partition: QueuePartition
    lease_id: int
    attempt: int
    offsets: Sequence[int]
    batches: bytes
    size: int
    duration_ms: int

    @property
    def reply_bytes(self) -> int:
        return max(self.size, len(self.batches)) + _LEASE_BYTES


@dataclass(slots=True)
class Allowance:
    """What may still be granted before the event loop must have a turn."""

    records: int = 20_000
    bytes: int = 4 * 1024 * 1024
    leases: int = 300

    @property
    def is_spent(self) -> bool:
        return min(self.records, self.bytes, self.leases) <= 0


class Granter:
    def __init__(self, backlog: Backlog, partitions: Callable[[], Sequence[QueuePartition]]) -> None:
        self.waiting: OrderedDict[Demand, None] = OrderedDict()
        """Those with room, the one that has waited longest first."""
        self._backlog = backlog
        self._partitions = partitions
        self._draining: Holder | None = None
        """A worker that gets nothing more, so that it can make a last attempt alone."""
        self._drained_by = 0.0
        self._owes_a_turn = False
        """A last attempt was granted since fresh records last were."""
        self._is_redriving = False
        self._allowance = Allowance()
        self._grants: list[Grant] = []
        self._now = 0.0

    @property
    def has_offers(self) -> bool:
        lists = self._backlog.lists
        return bool(lists[Has.FRESH] or lists[Has.DUE] or lists[Has.DUE_ALONE])

    def review(self, demand: Demand) -> None:
        """After a change to its credit."""
        if demand.room > 0:
            self.waiting.setdefault(demand)
        else:
            self.waiting.pop(demand, None)

    def grant(self, now: float, allowance: Allowance) -> list[Grant]:
        if not self._backlog.lists[Has.DUE_ALONE]:
            self._draining = None
        if not (self.waiting and self.has_offers):
            return []
        self._now, self._allowance, self._grants = now, allowance, []
        partitions = self._partitions()
        self._is_redriving = self._backlog.settings.key_order and any(p.redriven and p.pages for p in partitions)
        on_offer = sum(p.tally.fresh_loaded + p.tally.due_loaded for p in partitions)
        # First each gets an equal share, or the first would take slow tasks that the others could have started.
        for share in (-(-on_offer // len(self.waiting)), MAX_REPLY_RECORDS):
            for demand in list(self.waiting):
                if allowance.is_spent or not self.has_offers:
                    break
                before = len(self._grants)
                self._serve(demand, min(share, demand.room, allowance.records))
                if len(self._grants) > before:
                    self.waiting.move_to_end(demand)
                self.review(demand)
        for grant in self._grants:
            if grant.demand.once:
                grant.demand.records = 0
                self.review(grant.demand)
        return self._grants

    def _serve(self, demand: Demand, count: int) -> None:
        if self._is_set_aside(demand):
            return
        lists = self._backlog.lists
        if lists[Has.DUE] and lists[Has.FRESH]:
            demand.prefers_retries = not demand.prefers_retries  # Or a worker with one slot would get only one kind.
            count -= self._lease_from(Has.DUE, demand, (count + demand.prefers_retries) // 2)
        count -= self._lease_from(Has.FRESH, demand, min(count, self._backlog.usage.tried.room()))
        self._lease_from(Has.DUE, demand, count)

    def _is_set_aside(self, demand: Demand) -> bool:
        """Whether the worker is making a last attempt, or is being emptied for one.

        Neither lasts longer than one lease, so that a slow record cannot keep a worker idle.
        """
        backlog, now = self._backlog, self._now
        holder, seconds = backlog.holders.get(demand.worker_id), backlog.settings.lease_ms / 1000
        if holder is not None and holder.suspects and now < holder.alone_until:
            return True
        if not any(map(demand.accepts, backlog.lists[Has.DUE_ALONE])):
            return False
        if self._owes_a_turn and any(map(demand.accepts, backlog.lists[Has.FRESH])):
            self._owes_a_turn = False
            return False
        if holder is None or (holder is self._draining and now >= self._drained_by and not holder.suspects):
            if not self._lease_from(Has.DUE_ALONE, demand, 1):
                return False
            backlog.holders[demand.worker_id].alone_until, self._owes_a_turn = now + seconds, True
            if holder is self._draining:
                self._draining = None
            return True
        if self._draining is None or not self._draining.records or now >= self._drained_by + seconds:
            self._draining, self._drained_by = holder, now + seconds
        return holder is self._draining and now < self._drained_by

    def _lease_from(self, kind: Has, demand: Demand, count: int) -> int:
        """Returns how many records were leased."""
        left = count
        for page in self._pages(kind, demand) if count > 0 and demand.room > 0 else ():
            allowed = page.grantable
            if self._is_redriving:
                allowed = self._without_leased_keys(page, allowed)
            if kind is Has.FRESH:
                left -= self._lease(demand, page, page.fresh & allowed, left, 0, 0)
            else:
                left -= self._lease_due(demand, page, State[kind.name], allowed, left)
            if left <= 0 or demand.room <= 0 or self._allowance.is_spent:
                break
        return count - left

    def _pages(self, kind: Has, demand: Demand) -> Iterator[Page]:
        partitions = self._backlog.lists[kind]
        for partition in [partition for partition in partitions if demand.accepts(partition)]:
            if (pages := partitions.get(partition)) is None:
                continue
            partitions.move_to_end(partition)
            fruitless = 0
            while pages and fruitless < min(len(pages), _FRUITLESS_PAGES):
                page, before = next(iter(pages)), len(self._grants)
                yield page
                if len(self._grants) == before and page in pages:
                    pages.move_to_end(page)
                    fruitless += 1

    def _lease_due(self, demand: Demand, page: Page, state: State, allowed: int, count: int) -> int:
        """From the runs that are like the first which this worker may have."""
        backlog = self._backlog
        holder = backlog.holders.get(demand.worker_id)
        first, mask = None, 0
        for run in [run for run in page.runs if run.state is state and run.mask & allowed]:
            if run.attempts >= backlog.settings.attempts:  # The limit was lowered.
                backlog.take(run, dead := run.mask)
                page.kill(dead, State.DEAD, run.attempts, run.error or "it has no attempts left")
                backlog.changed(page)
            elif first is None and (room := _room_for(holder, run, count)) > 0:
                first, mask, count = run, run.mask, room
            elif first is not None and (run.attempts, run.isolation) == (first.attempts, first.isolation):
                mask |= run.mask
        return 0 if first is None else self._lease(demand, page, mask & allowed, count, first.attempts, first.isolation)

    def _lease(self, demand: Demand, page: Page, mask: int, count: int, attempts: int, isolation: int) -> int:
        if not mask:
            return 0
        backlog, allowance = self._backlog, self._allowance
        is_first = demand.reply_bytes == MAX_REPLY_BYTES
        mask, batches, size = page.cut(mask, count, int(min(demand.bytes, demand.reply_bytes)), is_first)
        if not mask:
            demand.is_full = True
            return 0
        if attempts or isolation:
            backlog.take_from_runs(page, mask)
        lease_ms = backlog.settings.lease_ms
        lease = Run(
            page, mask, State.LEASED, attempts + 1, isolation, "", backlog.new_id(), demand.worker_id, self._now
        )
        lease.wait_ms = lease_ms
        backlog.hold(lease, self._now + lease_ms / 1000)
        backlog.cache.used(page, size)
        backlog.changed(page)
        offsets = offsets_of(mask, page.base)
        backlog.events["leased"] += len(offsets)
        demand.records -= len(offsets)
        demand.reply_records -= len(offsets)
        demand.bytes -= size
        allowance.records -= len(offsets)
        allowance.bytes -= size
        allowance.leases -= 1
        grant = Grant(demand, page.partition, lease.lease_id, lease.attempts, offsets, batches, size, lease_ms)
        demand.reply_bytes -= grant.reply_bytes
        self._grants.append(grant)
        return len(offsets)

    def _without_leased_keys(self, page: Page, mask: int) -> int:
        """A redriven record cannot keep its key's order, but it never runs beside another of that key."""
        partition = page.partition
        others = [p for p in self._partitions() if p.redriven != partition.redriven and p.tally.leased]
        orders = [other.keys for other in others if other.keys is not None]
        if not orders or partition.keys is None:
            return mask
        if any(order.next_to_scan() is not None for order in orders):
            return 0
        for offset in offsets_of(mask & page.unfinished, page.base):
            key = partition.keys.keys.get(offset)
            if key is not None and any(order.is_leased(key) for order in orders):
                mask ^= BIT[offset - page.base]
        return mask


def _room_for(holder: Holder | None, run: Run, count: int) -> int:
    if not run.isolation or run.state is State.DUE_ALONE:
        return count
    if holder is None or not holder.suspects:
        return min(count, run.isolation)
    return min(count, min(run.isolation, holder.isolation) - holder.suspects)
