"""Decides what to read from one partition, and takes in how each read ended.

A partition has at most two reads under way. One is at the cursor, and waits there for new records. The other is below
the cursor, for records whose bytes, delays or keys are needed again.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from skidway.coordinator.queues.backlog import Has, Moment
from skidway.coordinator.queues.bitmaps import lowest
from skidway.coordinator.queues.chunks import Chunk, Reading
from skidway.coordinator.queues.pages import Page, State
from skidway.coordinator.queues.partition import QueuePartition
from skidway.wire.errors import Code, Fault

MAX_READ_BYTES = 1024 * 1024

_END_OF_LOG = 2**63 - 1
_READ_AHEAD_BYTES = 4 * 1024 * 1024
_PAGES_PER_READ = 16
_SPARE_BYTES = 4096
_LEAST_READ_BYTES = 64 * 1024
_INDEX_BYTES = 12
"""What the cache takes for a record, besides its bytes."""
_RETRY_SECONDS = 0.1
_RETRY_UNREADABLE_SECONDS = 2.0
_CHECK_SECONDS = 60.0
"""How often a cursor that stands still finds out whether its log has lost records at either end."""
_PURPOSES = 5


@dataclass(frozen=True, slots=True, eq=False)
class Read:
    reader: PartitionReader
    at_cursor: bool
    offset: int
    end: int
    max_bytes: int
    reading: Reading
    rewinds: int
    last_epoch: int | None = None
    needs_answer: bool = False
    """For a read at the cursor: say how it ended even if that is with no records."""

    @property
    def partition(self) -> QueuePartition:
        return self.reader.partition


class ReadEnd(NamedTuple):
    has_batches: bool
    log_start: int = 0
    high_watermark: int = 0
    last_epoch: int | None = None
    """Of the record before the offset, if the read did not say."""
    fault: Fault | None = None
    truncation: tuple[int, int] | None = None
    """With LOG_TRUNCATED: the offset and the leader epoch up to which the log may agree with what was read."""


class Appetite(NamedTuple):
    """How much the queue as a whole wants to read at its cursors."""

    is_saturated: bool
    """It has plenty of ready records in its other partitions."""
    share_bytes: int
    """Each partition's part of the cache."""
    passes_blocked: bool
    """Read on even if blocked records fill that part."""


@dataclass(slots=True)
class _Direction:
    is_busy: bool = False
    retry_at: float = -math.inf
    trouble: str = ""


class PartitionReader:
    def __init__(self, partition: QueuePartition) -> None:
        self.partition = partition
        self._backlog = partition.backlog
        self._ahead = _Direction()
        self._behind = _Direction()
        self._check_at = -math.inf
        self._turn = 0

    @property
    def trouble(self) -> str:
        return self._ahead.trouble or self._behind.trouble

    def retry_at(self, now: float) -> float:
        earliest = math.inf
        for at in (self._ahead.retry_at, self._behind.retry_at, math.inf if self._ahead.is_busy else self._check_at):
            if now < at < earliest:
                earliest = at
        return earliest

    def check_log(self) -> None:
        self._check_at = -math.inf

    def is_far_ahead(self, appetite: Appetite) -> bool:
        """Whether further records would have to be read again before their keys' turns came."""
        partition = self.partition
        return 2 * partition.tally.blocked * (partition.record_bytes + _INDEX_BYTES) >= appetite.share_bytes

    def moves_on(self, appetite: Appetite) -> bool:
        return self._wants_more(appetite.is_saturated) and (appetite.passes_blocked or not self.is_far_ahead(appetite))

    def _wants_more(self, is_saturated: bool) -> bool:
        partition = self.partition
        fresh = partition.tally.fresh
        enough = is_saturated or fresh >= self._backlog.budgets.read_ahead
        return not fresh or not (enough or fresh * partition.record_bytes >= _READ_AHEAD_BYTES)

    def plan(self, now: float, appetite: Appetite, may_load: bool, needs_letters: bool) -> Iterable[Read]:
        reads = []
        if not self._ahead.is_busy and self._ahead.retry_at <= now and (read := self._plan_ahead(now, appetite)):
            self._ahead.is_busy = True
            reads.append(read)
        if self.partition.pages and not self._behind.is_busy and self._behind.retry_at <= now:
            for _ in range(_PURPOSES):  # In turn, so that none keeps the others waiting.
                self._turn = (self._turn + 1) % _PURPOSES
                if read := self._plan_behind(appetite.is_saturated, may_load, needs_letters):
                    self._behind.is_busy = True
                    reads.append(read)
                    break
        return reads

    def _plan_ahead(self, now: float, appetite: Appetite) -> Read | None:
        partition, keys = self.partition, self.partition.keys
        end = partition.redrive_end if partition.redriven else _END_OF_LOG
        is_stopped = partition.cursor >= end or partition.budget_stop() or (keys and keys.next_to_scan() is not None)
        if is_stopped or not self.moves_on(appetite):
            if now < self._check_at or (partition.redriven and not partition.pages):
                return None
            end = partition.cursor
        last_epoch = partition.epochs[-1][0] if partition.epochs else None
        max_bytes = (
            min(MAX_READ_BYTES, max(_LEAST_READ_BYTES, appetite.share_bytes // 4)) if end > partition.cursor else 1
        )
        reading = self._reading(delays=True, keys=True)
        return Read(
            self, True, partition.cursor, end, max_bytes, reading, partition.rewinds, last_epoch, now >= self._check_at
        )

    def _plan_behind(self, is_saturated: bool, may_load: bool, needs_letters: bool) -> Read | None:
        partition, keys, backlog = self.partition, self.partition.keys, self._backlog
        tally, enough = partition.tally, backlog.budgets.read_ahead
        if partition.trimmed_below < partition.log_start:
            return None
        match self._turn:
            case 0 if needs_letters:
                return self._load(Has.DEAD_TO_READ)
            case 1 if may_load and tally.due_loaded < enough:
                return self._load(Has.DUE_TO_READ)
            case 2 if may_load and tally.fresh_loaded < enough and backlog.usage.tried.room() > 0:
                return self._load(Has.FRESH_TO_READ)
            case 3 if keys is not None and (offset := keys.next_to_refill()) is not None:
                return self._read_behind(offset, partition.cursor, MAX_READ_BYTES, keys=True)
            case 4 if keys is not None and (offset := keys.next_to_scan()) is not None:
                if self._wants_more(is_saturated) and backlog.usage.keys.room() > 0 and not keys.waits_for_lease():
                    return self._read_behind(offset, partition.cursor, MAX_READ_BYTES, keys=True)
        return None

    def _load(self, kind: Has) -> Read | None:
        """From the page that has waited longest, and on through those after it that need reading too."""
        partition, size = self.partition, self._backlog.budgets.page_offsets
        if not (pages := self._backlog.lists[kind].get(partition)):
            return None
        page = last = next(iter(pages))
        pages.move_to_end(page)
        offset = page.base + lowest(_to_read(page, kind))
        for _ in range(_PAGES_PER_READ - 1):
            following = partition.pages.get(last.base + size)
            if following is None or not (following in pages or following.blocked & ~following.loaded):
                break
            last = following
        end = min(partition.cursor, last.base + (_to_read(last, kind) | last.blocked).bit_length())
        max_bytes = min(MAX_READ_BYTES, (end - offset) * partition.record_bytes + _SPARE_BYTES)
        return self._read_behind(offset, end, max_bytes, keys=False)

    def _read_behind(self, offset: int, end: int, max_bytes: int, *, keys: bool) -> Read:
        delays = any(page.unchecked for page in self.partition.pages_between(offset, end, _PAGES_PER_READ))
        return Read(
            self, False, offset, end, max_bytes, self._reading(delays=delays, keys=keys), self.partition.rewinds
        )

    def _reading(self, *, delays: bool, keys: bool) -> Reading:
        backlog, keys = self._backlog, keys and self.partition.keys is not None
        if not self.partition.redriven:
            return Reading(delays, keys)
        return Reading(delays, keys, backlog.name, frozenset(topic.encode() for topic in backlog.settings.topics))

    def absorb(self, read: Read, chunks: Iterable[Chunk], now: Moment) -> bool:
        """Returns whether the chunks after these are of any use."""
        partition = self.partition
        for chunk in chunks:
            if partition.closed or partition.rewinds != read.rewinds:
                return False
            if not read.at_cursor:
                partition.reread(chunk, now)
                continue
            partition.pass_over(chunk, now)
            if partition.cursor != chunk.end:
                return False
        return True

    def end(self, read: Read, end: ReadEnd, now: float) -> None:
        """After its chunks."""
        partition, fault = self.partition, end.fault
        direction = self._ahead if read.at_cursor else self._behind
        direction.is_busy, direction.trouble = False, ""
        if partition.closed:
            return
        is_out_of_range = fault is not None and fault.code is Code.OFFSET_OUT_OF_RANGE
        if fault is None or is_out_of_range:
            partition.saw_log_start(end.log_start)
        if is_out_of_range and read.offset < end.log_start:
            partition.trimmed_below = min(partition.trimmed_below, read.offset)
        elif read.at_cursor and fault is None:
            self._check_at = now + _CHECK_SECONDS
            if end.last_epoch is not None and not partition.epochs and partition.cursor == read.offset:
                partition.note_epoch(end.last_epoch, read.offset - 1)
        elif read.at_cursor and (is_out_of_range or end.truncation):
            partition.rewind(*end.truncation or (end.high_watermark, None))
            self.check_log()
        elif fault is not None or not end.has_batches:
            # Records below the cursor that cannot be found may have been lost, which a read at the cursor finds out.
            self.check_log()
            is_passing = fault is None or fault.code.retriable or is_out_of_range
            direction.retry_at = now + (_RETRY_SECONDS if is_passing else _RETRY_UNREADABLE_SECONDS)
            direction.trouble = "" if fault is None else fault.message


def _to_read(page: Page, kind: Has) -> int:
    if kind is Has.FRESH_TO_READ:
        return page.fresh & ~page.grantable
    if kind is Has.DUE_TO_READ:
        return (page.masks[State.DUE] | page.masks[State.DUE_ALONE]) & ~(page.blocked | page.loaded)
    return page.masks[State.DEAD] & ~(page.unwritable | page.loaded)
