"""One queue: its settings, its partitions, and the order in which its parts get their turn."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from skidway.coordinator.queues import verdicts
from skidway.coordinator.queues.backlog import Backlog, Has, Moment, TopicInfo
from skidway.coordinator.queues.budgets import Usage
from skidway.coordinator.queues.dead_letters import DeadLetterWriter, Letters
from skidway.coordinator.queues.grants import Allowance, Demand, Grant, Granter
from skidway.coordinator.queues.limits import MAX_WAITING_WORKERS
from skidway.coordinator.queues.partition import QueuePartition
from skidway.coordinator.queues.reads import Appetite, PartitionReader, Read
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

Place = tuple[str, int]
"""A topic's name and a partition's number."""

_TIMERS_AT_ONCE = 500
_PAGE_TIMERS_AT_ONCE = 50
_SATURATED_PARTITIONS = 8
_REVIEW_SECONDS = 1.0
"""For what can change without an event: the wall clock, and what the broker's other queues use."""
_NOTICE_SECONDS = 60.0
_SEARCH_SECONDS = 0.25
"""Between reads that look past many blocked records for other keys, while records are being finished."""


@dataclass(slots=True)
class Orders:
    """What a shard asks of its dispatcher. Reads may begin at once; the rest must wait for replication."""

    reads: list[Read] = field(default_factory=list)
    grants: list[Grant] = field(default_factory=list)
    letters: list[Letters] = field(default_factory=list)
    ended: list[tuple[Demand, Fault]] = field(default_factory=list)


class Queue:
    def __init__(
        self, name: str, queue_id: int, settings: pb.QueueSettings, usage: Usage, new_id: Callable[[], int]
    ) -> None:
        self.name = name
        self.id = queue_id
        self.paused = False
        self.request_id = ""
        self.dead = 0
        """Dead letters written since the last redrive."""
        self.removed = 0
        self.is_changed = False
        """Its own record must be stored again."""
        self.is_deleted = False
        self.is_forgotten = False
        """Its tombstone is stored, so the key may now be that of a new queue with its name."""
        self.backlog = Backlog(name, settings, usage, new_id)
        self.readers: dict[Place, PartitionReader] = {}
        self.partitions: list[QueuePartition] = []
        self.closing: list[QueuePartition] = []
        self.demands: dict[Demand, None] = {}
        self.granter = Granter(self.backlog, lambda: self.partitions)
        self.letters = DeadLetterWriter(self.backlog)
        self._ended: list[tuple[Demand, Fault]] = []
        self._noticed_stop_at = -math.inf
        self._search_at = -math.inf
        self._acknowledged_at_search = 0

    @property
    def settings(self) -> pb.QueueSettings:
        return self.backlog.settings

    def partition(self, place: Place) -> QueuePartition | None:
        reader = self.readers.get(place)
        return None if reader is None else reader.partition

    # Topics.

    def add_partition(self, place: Place, info: TopicInfo, cursor: int, progress_id: int = 0) -> QueuePartition:
        """`progress_id` is given for one that is stored already."""
        partition = QueuePartition(self.backlog, progress_id or self.backlog.new_id(), place[0], info, place[1], cursor)
        self.readers[place] = PartitionReader(partition)
        self.partitions.append(partition)
        if not progress_id:
            self.backlog.changed_cursors[partition] = None
        return partition

    def follow(self, topics: Mapping[str, TopicInfo], starts: Mapping[Place, int] | None = None) -> None:
        """A partition that is new, and not in `starts`, is read from its beginning."""
        names = () if self.is_deleted else (*self.settings.topics, self.settings.dead_letters)
        mine = {name: topics[name] for name in names if name in topics}
        for partition in self.partitions:
            info = mine.get(partition.topic)
            if info is not None and info.id == partition.info.id:
                partition.info = info
                continue
            if partition.topic in names and partition.tally.unfinished:
                self.backlog.note("a queue's topic was deleted", place=str(partition), lost=partition.tally.unfinished)
            if partition.redriven and self.dead:
                self.dead, self.is_changed = 0, True
            partition.close()
            self.closing.append(partition)
            del self.readers[partition.topic, partition.number]
        self.partitions = [partition for partition in self.partitions if not partition.closed]
        for name, info in mine.items():
            for number in range(info.partitions):
                if (name, number) not in self.readers:
                    self.add_partition((name, number), info, (starts or {}).get((name, number), 0))
        self.letters.follow(mine.get(self.settings.dead_letters))

    # Workers.

    def open(self, demand: Demand) -> None:
        if len(self.demands) >= MAX_WAITING_WORKERS:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"queue {self.name!r} has {MAX_WAITING_WORKERS:,} streams and calls asking for records, which is the "
                "limit: use fewer, each with more credit",
            )
        self.demands[demand] = None
        self.granter.review(demand)

    def review(self, demand: Demand) -> None:
        """After a change to its credit."""
        if demand in self.demands:
            self.granter.review(demand)

    def close(self, demand: Demand) -> None:
        self.demands.pop(demand, None)
        self.granter.waiting.pop(demand, None)

    def end_demands(self, fault: Fault) -> None:
        for demand in list(self.demands):
            self.close(demand)
            self._ended.append((demand, fault))

    def settle(self, given: Iterable[pb.Verdict], worker_id: str, now: Moment) -> list[pb.StaleVerdict]:
        results = (
            verdicts.settle(self.backlog, self.partition((v.topic, v.partition)), v, worker_id, now) for v in given
        )
        return [stale for stale in results if stale is not None]

    def extend(self, lease_ids: Iterable[int], now: float) -> list[int]:
        """Returns those that are over."""
        ended = []
        for lease_id in lease_ids:
            if (lease := self.backlog.leases.get(lease_id)) is None:
                ended.append(lease_id)
            else:
                verdicts.extend(self.backlog, lease, now)
        return ended

    def release(self, lease_ids: Iterable[int]) -> None:
        for lease_id in lease_ids:
            if (lease := self.backlog.leases.get(lease_id)) is not None:
                verdicts.release(self.backlog, lease, lease.mask)

    def abandon(self, lease_ids: Iterable[int], now: Moment) -> None:
        for lease in [self.backlog.leases[lease_id] for lease_id in lease_ids]:
            verdicts.abandon(self.backlog, lease, f"worker {lease.worker_id} left without a verdict", now)

    def leases_of(self, demand: Demand) -> list[int]:
        """Those that its worker holds in the partitions that it accepts."""
        holder = self.backlog.holders.get(demand.worker_id)
        return [lease.lease_id for lease in (holder.leases if holder else ()) if demand.accepts(lease.page.partition)]

    # Dead letters.

    def letters_written(self, letters: Letters) -> None:
        dead, removed = self.letters.written(letters)
        self.backlog.events.update(dead=dead, removed=removed)
        self.dead, self.removed, self.is_changed = self.dead + dead, self.removed + removed, True

    def redrive(self, topic_id: str, ends: Sequence[int], counted: int) -> int:
        """`ends` is by partition of the dead-letter topic, and was found after `counted` letters had been written."""
        for partition in self.partitions:
            if partition.redriven and partition.info.id == topic_id and partition.number < len(ends):
                partition.redrive_end = max(partition.redrive_end, ends[partition.number])
                self.backlog.changed_cursors[partition] = None
        counted = min(counted, self.dead)
        self.dead, self.is_changed = self.dead - counted, True
        return counted

    # Time.

    def advance(self, now: Moment, allowance: Allowance | None, orders: Orders) -> float:
        """Does what is due. Returns when there will be more to do without an event, by the steady clock."""
        backlog, seconds = self.backlog, now.seconds
        orders.ended += self._ended
        self._ended = []
        has_chores = self._do_chores(now)
        backlog.refresh_unblocked()
        if not self.paused and allowance is not None:
            orders.grants += self.granter.grant(seconds, allowance)
        skipping = [partition for partition in self.partitions if partition.skipped.offsets]
        if (letters := self.letters.next_letters(skipping, seconds)) is not None:
            orders.letters.append(letters)
        backlog.cache.evict(seconds)
        is_hungry = bool(self.granter.waiting) and not self.paused
        if has_chores or (is_hungry and allowance is not None and allowance.is_spent and self.granter.has_offers):
            self._plan_reads(seconds, False, orders)
            return seconds
        next_at = min(self._plan_reads(seconds, is_hungry, orders), backlog.run_timers.earliest())
        for at in (self.letters.retry_at, *((backlog.cache.hungry_load_at, self._search_at) if is_hungry else ())):
            next_at = min(next_at, at) if at > seconds else next_at
        if (due_ms := backlog.page_timers.earliest()) < math.inf:
            next_at = min(next_at, seconds + min(_REVIEW_SECONDS, (due_ms - now.wall_ms) / 1000))
        if self._is_at_a_budget(seconds) or (is_hungry and self.granter.has_offers):
            next_at = min(next_at, seconds + min(_REVIEW_SECONDS, self.settings.lease_ms / 4000))
        return next_at

    def _do_chores(self, now: Moment) -> bool:
        """Returns whether some are left."""
        backlog = self.backlog
        for run in backlog.run_timers.pop_due(min(now.seconds, now.heard_until), _TIMERS_AT_ONCE):
            verdicts.time_out(backlog, run, now)
        for page in backlog.page_timers.pop_due(now.wall_ms, _PAGE_TIMERS_AT_ONCE):
            page.end_delays(now.wall_ms, backlog.usage.due_times)
            backlog.page_timers.set(page, page.due_ms)
            backlog.refresh(page)
        if self.closing:
            self.closing[-1].clear_some()
            while self.closing and not self.closing[-1].pages:
                self.closing.pop()
        trimming = [partition for partition in self.partitions if partition.trimmed_below < partition.log_start]
        for partition in trimming:
            has_pages = bool(partition.pages)
            partition.trim()
            if has_pages:
                return True
        return bool(self.closing)

    def _plan_reads(self, now: float, is_hungry: bool, orders: Orders) -> float:
        """Returns when a read that failed may be tried again."""
        backlog, retry_at = self.backlog, math.inf
        may_load, appetite = backlog.cache.may_load(now, is_hungry), self._appetite(now, is_hungry)
        needs_letters = self.letters.is_free(now) and not backlog.lists[Has.LETTERS]
        for reader in self.readers.values():
            for read in reader.plan(now, appetite, may_load, needs_letters):
                orders.reads.append(read)
                if read.at_cursor and reader.is_far_ahead(appetite):
                    self._search_at, self._acknowledged_at_search = (
                        now + _SEARCH_SECONDS,
                        backlog.events["acknowledged"],
                    )
            retry_at = min(retry_at, reader.retry_at(now))
        return retry_at

    def is_behind(self, marks: Mapping[Place, tuple[int, int]], now: float) -> bool:
        """Whether it is about to learn more of partitions that start and end at these offsets."""
        is_behind, appetite = False, self._appetite(now, is_hungry=False)
        for place, (start, end) in marks.items():
            reader = self.readers.get(place)
            if reader is None or reader.trouble:
                continue
            partition = reader.partition
            if partition.redriven and not partition.pages and partition.cursor >= partition.redrive_end:
                continue
            if partition.log_start < start:
                reader.check_log()
                is_behind = True
            if partition.cursor < (min(end, partition.redrive_end) if partition.redriven else end):
                is_behind |= reader.moves_on(appetite) and not partition.budget_stop()
        return is_behind

    def _appetite(self, now: float, is_hungry: bool) -> Appetite:
        backlog = self.backlog
        fresh = sum(partition.tally.fresh for partition in self.partitions)
        has_plenty = fresh >= _SATURATED_PARTITIONS * backlog.budgets.read_ahead
        is_at_a_standstill = backlog.events["acknowledged"] == self._acknowledged_at_search
        return Appetite(
            is_saturated=has_plenty or not backlog.cache.may_load(now, is_hungry=False),
            share_bytes=backlog.budgets.cache_bytes // max(1, len(self.partitions) - 1),
            passes_blocked=is_hungry and (is_at_a_standstill or now >= self._search_at),
        )

    def _is_at_a_budget(self, now: float) -> bool:
        usage = self.backlog.usage
        full = [name for name in ("pages", "tried", "keys") if getattr(usage, name).room() <= 0]
        if full and now >= self._noticed_stop_at + _NOTICE_SECONDS:
            self._noticed_stop_at = now
            self.backlog.note(
                "a queue is at a limit, and new records may wait; see `skidway queue describe`", limit=full[0]
            )
        return bool(full)
