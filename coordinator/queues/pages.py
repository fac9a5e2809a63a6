"""A page: the unfinished records among 1,024 offsets of one partition. It exists only while there are some.

A record that has never been tried is one bit. Records that were tried are in runs, each of which holds those that have
had the same fate so far. A lease is one run.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from skidway.coordinator.queues.bitmaps import BIT, MAX_PAGE_OFFSETS, first_bits, lowest
from skidway.coordinator.queues.budgets import Gauge
from skidway.coordinator.queues.chunks import Chunk

if TYPE_CHECKING:
    from skidway.coordinator.queues.partition import QueuePartition

MAX_ERROR_BYTES = 1024
SHORT_ERROR_BYTES = 200

_RUNS_WITH_LONG_ERRORS = 500  # Or a page could outgrow a batch of the state topic.
_END = attrgetter("end")


class State(IntEnum):
    LEASED = 0
    BACKING_OFF = 1
    DUE = 2
    DUE_ALONE = 3
    """Their last lease ran out, and one attempt is left."""
    DEAD = 4
    REMOVED = 5
    """They are no longer in the log, so their dead letter can only say where they were."""


@dataclass(slots=True, eq=False)
class Run:
    page: Page
    mask: int
    state: State
    attempts: int
    isolation: int = 0
    """If their last lease ran out, one of them may have crashed its worker. A worker holds at most so many such."""
    error: str = ""
    lease_id: int = 0
    worker_id: str = ""
    since: float = 0.0
    """When the lease began, or this dispatcher took it over."""
    retry_ms: int = 0
    wait_ms: int = 0
    """The length of the wait; or the duration that the worker of a lease was told, which no new setting changes."""
    encoded: bytes | None = None
    """As it was last stored."""


class Tally(NamedTuple):
    unfinished: int = 0
    fresh: int = 0
    """Never tried, and known to be free to be leased."""
    fresh_loaded: int = 0
    due_loaded: int = 0
    tried: int = 0
    leased: int = 0
    backing_off: int = 0
    delayed: int = 0
    blocked: int = 0
    dead: int = 0
    removed: int = 0


class Page:
    __slots__ = (
        *("base", "blocked", "chunks", "delayed", "due_times", "loaded", "masks", "missing", "partition", "runs"),
        *("standing", "tally", "unchecked", "unfinished", "untimed", "untimed_ms", "unwritable"),
    )

    def __init__(self, partition: QueuePartition, base: int) -> None:
        self.partition = partition
        self.base = base
        self.unfinished = 0
        self.runs: dict[Run, None] = {}
        self.masks = [0] * len(State)
        """The records of all its runs, by state."""
        self.blocked = 0
        """With key order: they are not known to be the oldest of their key."""
        self.unchecked = 0
        """They may be delayed, and must be read to find out."""
        self.delayed = 0
        self.due_times: array[int] | None = None
        """For delayed records, each time multiplied by the size of a page, plus the record's place in it. Sorted."""
        self.untimed = 0
        """Delayed records whose times are not kept. None is due before `untimed_ms`."""
        self.untimed_ms = 0
        self.missing = 0
        """Leased, and no longer in the log."""
        self.unwritable = 0
        """Dead, and refused by the dead-letter topic."""
        self.chunks: list[Chunk] = []
        """In order, and without overlap."""
        self.loaded = 0
        self.tally = Tally()
        self.standing = 0
        """A bit for each of the queue's lists that it is in."""

    @property
    def fresh(self) -> int:
        leased, backing_off, due, alone, dead, removed = self.masks
        tried = leased | backing_off | due | alone | dead | removed
        return self.unfinished & ~(tried | self.blocked | self.delayed)

    @property
    def grantable(self) -> int:
        """Those that nothing holds back, if they are fresh or due."""
        return self.loaded & ~(self.blocked | self.unchecked | self.delayed)

    # Runs.

    def add(self, run: Run) -> Run:
        self.runs[run] = None
        self.masks[run.state] |= run.mask
        return run

    def take(self, run: Run, mask: int) -> None:
        run.mask ^= mask
        run.encoded = None
        self.masks[run.state] ^= mask
        if not run.mask:
            del self.runs[run]

    def change(self, run: Run, state: State) -> None:
        self.masks[run.state] ^= run.mask
        self.masks[state] |= run.mask
        run.state = state

    def kill(self, mask: int, state: State, attempts: int, error: str) -> None:
        """The records must be in no run."""
        most = MAX_ERROR_BYTES if len(self.runs) < _RUNS_WITH_LONG_ERRORS else SHORT_ERROR_BYTES
        self.add(Run(self, mask, state, attempts, error=shortened(error, most)))
        self.forget_delays(mask)

    # Delays.

    @property
    def due_ms(self) -> float:
        if not self.delayed:
            return math.inf
        earliest = self.due_times[0] // MAX_PAGE_OFFSETS if self.due_times else math.inf
        return min(earliest, self.untimed_ms) if self.untimed else earliest

    def delay(self, times: dict[int, int], gauge: Gauge) -> None:
        """`times` is by place in the page."""
        mask = sum(BIT[slot] for slot in times)
        self.delayed |= mask
        if gauge.room() < len(times):
            earliest = min(times.values())
            self.untimed_ms = min(earliest, self.untimed_ms) if self.untimed else earliest
            self.untimed |= mask
            return
        gauge.add(len(times))
        packed = [due_ms * MAX_PAGE_OFFSETS + slot for slot, due_ms in times.items()]
        if self.due_times is not None and len(packed) == 1:
            insort(self.due_times, packed[0])
        else:
            self.due_times = array("q", sorted([*(self.due_times or ()), *packed]))

    def end_delays(self, now_ms: int, gauge: Gauge) -> None:
        if self.untimed and self.untimed_ms <= now_ms:
            self.unchecked |= self.untimed
            self.delayed &= ~self.untimed
            self.untimed = 0
        if self.due_times:
            count = bisect_left(self.due_times, (now_ms + 1) * MAX_PAGE_OFFSETS)
            self.delayed &= ~sum(BIT[packed % MAX_PAGE_OFFSETS] for packed in self.due_times[:count])
            del self.due_times[:count]
            gauge.add(-count)

    def forget_delays(self, mask: int) -> None:
        if self.delayed or self.unchecked:
            self.delayed &= ~mask
            self.untimed &= ~mask
            self.unchecked &= ~mask

    def due_ms_of(self, slot: int) -> int | None:
        times = (packed // MAX_PAGE_OFFSETS for packed in self.due_times or () if packed % MAX_PAGE_OFFSETS == slot)
        return next(times, None)

    # Bytes.

    def chunks_of(self, mask: int) -> slice:
        """Those that lie between the first record of the mask and the last."""
        first = bisect_right(self.chunks, self.base + lowest(mask), key=_END)
        end = bisect_left(self.chunks, self.base + mask.bit_length(), first, key=_END)
        if end < len(self.chunks) and lowest(self.chunks[end].mask) < mask.bit_length():
            end += 1
        return slice(first, end)

    def cut(self, mask: int, records: int, room: int, at_least_one: bool) -> tuple[int, bytes, int]:
        """The first loaded records of the mask that fit: their mask, their batches, and their size."""
        mask = first_bits(mask, records)
        taken, batches, size = 0, [], 0
        for chunk in self.chunks[self.chunks_of(mask)]:
            if not (wanted := mask & chunk.mask):
                continue
            fits = wanted if len(chunk.body) <= room - size else chunk.fitting(wanted, room - size)
            if not fits and at_least_one and not taken:
                fits = wanted & -wanted
            if fits:
                batch, length = chunk.cut(fits)
                batches.append(batch)
                taken, size = taken | fits, size + length
            if fits != wanted:
                break
        return taken, b"".join(batches), size


def shortened(text: str, most_bytes: int) -> str:
    return text[:most_bytes].encode()[:most_bytes].decode(errors="ignore")
