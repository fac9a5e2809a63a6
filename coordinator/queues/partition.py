"""One queue's progress in one partition: a cursor, and a page for each stretch below it that has unfinished records.

The cursor is the first offset that was never looked at. Everything below it is finished unless a page says otherwise,
so a record that is stuck costs one page and keeps no other waiting.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import NamedTuple

from skidway.coordinator.queues.backlog import Backlog, Has, Moment, TopicInfo
from skidway.coordinator.queues.bitmaps import BIT, MAX_PAGE_OFFSETS, lowest, offsets_of, span
from skidway.coordinator.queues.chunks import MALFORMED, Chunk
from skidway.coordinator.queues.key_order import KeyOrder
from skidway.coordinator.queues.pages import Page, State, Tally
from skidway.v1 import queue_pb2 as pb
from skidway.wire.queue_headers import DELAY_HEADER

REMOVED_ERROR = "it was deleted from its topic before it was finished"

_EPOCHS_KEPT = 8
_PAGES_AT_ONCE = 200
_MALFORMED_ERROR = f"its header {DELAY_HEADER} is not a time: write milliseconds since 1970 in decimal digits"
_TOO_LATE_ERROR = "it is due after its topic's retention ends: raise the topic's retention.ms, or use a shorter delay"


class Skipped(NamedTuple):
    """Offsets that were deleted before the cursor reached them."""

    first: int = 0
    end: int = 0
    offsets: int = 0


class QueuePartition:
    def __init__(
        self, backlog: Backlog, progress_id: int, topic: str, info: TopicInfo, number: int, cursor: int
    ) -> None:
        self.backlog = backlog
        self.id = progress_id
        self.topic = topic
        self.info = info
        self.number = number
        self.cursor = cursor
        self.redriven = topic == backlog.settings.dead_letters
        self.redrive_end = 0
        self.epochs: list[tuple[int, int]] = []
        """The last few leader epochs below the cursor, each with the first offset that is known to be of it."""
        self.skipped = Skipped()
        self.pages: dict[int, Page] = {}
        self.bases: list[int] = []
        """Of the pages, sorted."""
        self.tally = Tally()
        self.closed = False
        self.rewinds = 0
        self.log_start = 0
        self.trimmed_below = 0
        """Below it, the records that retention removed have been dealt with."""
        self.record_bytes = 100
        """As in the last chunk."""
        self._size = backlog.budgets.page_offsets
        self.keys = KeyOrder(self) if backlog.settings.key_order else None

    def __str__(self) -> str:
        return f"partition {self.number} of {self.topic!r}"

    # Looking things up.

    def page_at(self, offset: int) -> Page:
        return self.pages[offset - offset % self._size]

    def has(self, offset: int, state: State) -> bool:
        return bool(self.page_at(offset).masks[state] & BIT[offset % self._size])

    def pages_between(self, first: int, end: int, most: int | None = None) -> list[Page]:
        low, high = bisect_left(self.bases, first - first % self._size), bisect_left(self.bases, end)
        return [self.pages[base] for base in self.bases[low : high if most is None else min(high, low + most)]]

    def next_blocked(self, offset: int) -> int | None:
        for index in range(bisect_left(self.bases, offset - offset % self._size), len(self.bases)):
            page = self.pages[self.bases[index]]
            if page.blocked and (later := page.blocked & span(offset - page.base, self._size)):
                return page.base + lowest(later)
        return None

    def budget_stop(self) -> pb.StopReason.ValueType:
        usage = self.backlog.usage
        if usage.pages.room() <= 0 and self.cursor - self.cursor % self._size not in self.pages:
            return pb.STOP_REASON_PAGES
        if usage.tried.room() <= 0:
            return pb.STOP_REASON_ATTEMPTS
        if self.keys is not None and usage.keys.room() <= 0:
            return pb.STOP_REASON_KEYS
        return pb.STOP_REASON_UNSPECIFIED

    # Records that were read.

    def add_page(self, base: int) -> Page:
        page = self.pages[base] = Page(self, base)
        insort(self.bases, base)
        self.backlog.usage.pages.add(1)
        return page

    def pass_over(self, chunk: Chunk, now: Moment) -> None:
        """Moves the cursor over a chunk, if that is next and the budgets allow."""
        if chunk.start != self.cursor or self.budget_stop() or (self.keys and self.keys.next_to_scan() is not None):
            return
        page = self.pages.get(chunk.base)
        if page is None and chunk.mask:
            if self.backlog.usage.pages.room() <= 0:  # The chunk begins with a gap, and only that can be passed.
                self.cursor = max(self.cursor, chunk.base)
                self.backlog.changed_cursors[self] = None
                return
            page = self.add_page(chunk.base)
        if chunk.mask:  # A batch without records may stand for several, of other epochs.
            self.note_epoch(chunk.header.leader_epoch, chunk.start)
        else:
            self.note_epoch(max(chunk.header.leader_epoch, self.epochs[-1][0] if self.epochs else 0), chunk.start)
        self.cursor = chunk.end
        self.backlog.changed_cursors[self] = None
        if page is not None and chunk.mask:
            page.unfinished |= chunk.mask
            page.unchecked |= chunk.mask
            page.blocked |= chunk.mask if self.keys else 0
            self.backlog.changed_pages[self, page.base] = None
            self._learn(page, chunk, now)

    def note_epoch(self, epoch: int, offset: int) -> None:
        if not self.epochs or self.epochs[-1][0] != epoch:
            self.epochs = [*self.epochs[1 - _EPOCHS_KEPT :], (epoch, offset)]
            self.backlog.changed_cursors[self] = None

    def reread(self, chunk: Chunk, now: Moment) -> None:
        """Takes a chunk from below the cursor."""
        for page in self.pages_between(chunk.start, chunk.end):
            present = chunk.mask if page.base == chunk.base else 0
            if absent := page.unfinished & span(chunk.start - page.base, chunk.end - page.base) & ~present:
                self._lose(page, absent, by_retention=False)
        if chunk.mask and chunk.base in self.pages:
            self._learn(self.pages[chunk.base], chunk, now)

    def _learn(self, page: Page, chunk: Chunk, now: Moment) -> None:
        self.record_bytes = len(chunk.body) // len(chunk.offsets)
        if chunk.delays is not None and (unchecked := page.unchecked & chunk.mask):
            page.unchecked ^= unchecked
            if chunk.delays:
                self._delay(page, chunk, unchecked, now.wall_ms)
        touched = {page: None}
        if self.keys is not None and chunk.keys is not None:
            self.keys.see(page, chunk, touched)
        self.backlog.cache.admit(page, chunk)
        for each in touched:
            self.backlog.refresh(each)

    def _delay(self, page: Page, chunk: Chunk, mask: int, now_ms: int) -> None:
        retention_ms = self.info.retention_ms
        # Retention also goes by when a record was appended, which is not known here and cannot be later than now.
        latest_ms = max(chunk.header.max_timestamp, now_ms) + retention_ms if retention_ms >= 0 else None
        times: dict[int, int] = {}
        malformed = too_late = 0
        for offset, due_ms in (chunk.delays or {}).items():
            slot = offset - page.base
            if not mask & BIT[slot]:
                continue
            if due_ms == MALFORMED:
                malformed |= BIT[slot]
            elif due_ms > now_ms and latest_ms is not None and due_ms > latest_ms:
                too_late |= BIT[slot]
            elif due_ms > now_ms:
                times[slot] = due_ms
        for dead, error in ((malformed, _MALFORMED_ERROR), (too_late, _TOO_LATE_ERROR)):
            if dead:
                page.kill(dead, State.DEAD, 0, error)
        if times:
            page.delay(times, self.backlog.usage.due_times)
            self.backlog.page_timers.set(page, page.due_ms)
        self.backlog.changed_pages[self, page.base] = None

    # Endings.

    def finish(self, page: Page, mask: int) -> None:
        """The records must be in no run."""
        backlog = self.backlog
        page.unfinished &= ~mask
        page.blocked &= ~mask
        page.unwritable &= ~mask
        page.forget_delays(mask)
        backlog.cache.release(page, mask)
        if self.keys is not None:
            self.keys.finished(offsets_of(mask, page.base), backlog.unblocked)
        if not page.unfinished:
            del self.pages[page.base], self.bases[bisect_left(self.bases, page.base)]
            backlog.usage.pages.add(-1)
            backlog.usage.due_times.add(-len(page.due_times or ()))
            backlog.page_timers.cancel(page)
            backlog.cache.clear(page)
        backlog.changed(page)

    def discard(self, page: Page, mask: int) -> None:
        self.backlog.take_from_runs(page, mask)
        self.finish(page, mask)

    def _lose(self, page: Page, mask: int, *, by_retention: bool) -> None:
        """The records are no longer in the log. A lease runs on, and what compaction removed is simply finished."""
        leased, dead = page.masks[State.LEASED], page.masks[State.DEAD]
        page.missing |= mask & leased
        page.blocked &= ~(mask & ~leased)
        mask &= ~(leased | page.masks[State.REMOVED] | dead & page.loaded)
        for run in [run for run in page.runs if run.mask & mask & dead]:
            self.backlog.take(run, lost := run.mask & mask)
            page.kill(lost, State.REMOVED, run.attempts, f"{REMOVED_ERROR}; it had failed with: {run.error}")
        page.unwritable &= ~mask
        if (rest := mask & ~dead) and not by_retention:
            self.discard(page, rest)
            return
        if rest:
            self.backlog.take_from_runs(page, rest)
            page.kill(rest, State.REMOVED, 0, REMOVED_ERROR)
        self.backlog.changed(page) if mask else self.backlog.refresh(page)

    def saw_log_start(self, log_start: int) -> None:
        self.log_start = max(self.log_start, log_start)
        if self.cursor >= log_start:
            return
        if not self.redriven:
            first, _, count = self.skipped
            self.skipped = Skipped(first if count else self.cursor, log_start, count + log_start - self.cursor)
        self.cursor, self.epochs = log_start, []
        self.backlog.changed_cursors[self] = None

    def trim(self) -> None:
        """Deals with some of the unfinished records below the start of the log."""
        pages = self.pages_between(self.trimmed_below, self.log_start, _PAGES_AT_ONCE)
        for page in pages:
            if gone := page.unfinished & span(0, self.log_start - page.base):
                self._lose(page, gone, by_retention=True)
        is_done = len(pages) < _PAGES_AT_ONCE
        self.trimmed_below = self.log_start if is_done else min(self.log_start, pages[-1].base + self._size)

    def rewind(self, offset: int, epoch: int | None) -> None:
        """The log has lost records, and others may have their offsets.

        It agrees with what was read no further than `offset`, and in no leader epoch after `epoch`.
        """
        if epoch is not None:
            offset = min([offset, *(start for later, start in self.epochs if later > epoch)])
        offset = max(0, min(offset, self.cursor))
        self.backlog.note("a queue's partition has lost records", partition=str(self), was=self.cursor, now=offset)
        self.epochs = [entry for entry in self.epochs if entry[1] < offset and epoch is not None and entry[0] <= epoch]
        self.cursor, self.rewinds = offset, self.rewinds + 1
        self.log_start = self.trimmed_below = 0
        self.backlog.changed_cursors[self] = None
        for page in self.pages_between(offset, 2**63):
            self.backlog.cache.clear(page)
            self.discard(page, page.unfinished & span(offset - page.base, self._size))
            if page.unfinished and page.due_times:
                kept = {packed % MAX_PAGE_OFFSETS: packed // MAX_PAGE_OFFSETS for packed in page.due_times}
                self.backlog.usage.due_times.add(-len(page.due_times))
                page.due_times = None
                if times := {slot: due_ms for slot, due_ms in kept.items() if page.delayed & BIT[slot]}:
                    page.delay(times, self.backlog.usage.due_times)
        if self.keys is not None:
            self.keys.close()
            self.keys = KeyOrder(self)
            for page in self.pages.values():
                page.blocked = page.unfinished & ~page.masks[State.REMOVED]
                self.backlog.refresh(page)

    def close(self) -> None:
        """Nothing more is leased from it. `clear_some` then frees its pages."""
        self.closed = True
        self.backlog.changed_cursors[self] = None
        for kind in Has:
            self.backlog.lists[kind].pop(self, None)
        if self.keys is not None:
            self.keys.close()
            self.keys = None

    def clear_some(self) -> None:
        for base in self.bases[-_PAGES_AT_ONCE:]:
            self.discard(self.pages[base], self.pages[base].unfinished)
