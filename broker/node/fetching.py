"""One fetch, which gathers batches as they are committed, within the memory budget and a turn at a time.

As the pool for replies fills, fetches get fewer bytes than they ask for, so that it serves more readers. When it is
full, a fetch that has records to send waits for room before it reads them.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.memory import SMALL_BYTES, Pool
from skidway.broker.node.pacing import Pacer
from skidway.broker.node.truncation import check_not_truncated, epoch_before
from skidway.broker.node.waiting import Signal
from skidway.broker.storage.abort_index import Aborted
from skidway.broker.storage.isolation import without_transactions
from skidway.broker.storage.log import NotCached
from skidway.wire.batch import TRANSACTIONAL, iter_batches
from skidway.wire.errors import Code, Fault

MAX_FETCH_BYTES = 32 * 1024 * 1024
MEMORY_WAIT_SECONDS = 5.0
"""How long a fetch waits for memory, even if it would wait less for records. Longer than a client may stall."""

_LEAST_ALLOWANCE = 1024 * 1024
_WAITING_POSITION_BYTES = 256
_BATCHES_PER_ITEM = 16
_BYTES_PER_ITEM = 16 * 1024
_DISK_SECONDS = 0.25  # A fetch that has waited this long for the disk answers with what it has.


class Position(NamedTuple):
    topic: str
    partition: int
    offset: int
    max_bytes: int = MAX_FETCH_BYTES
    topic_id: str = ""
    """If set, the topic must have this id."""
    last_epoch: int | None = None
    """If set, the record before the offset must be of this leader epoch."""
    committed: bool = True
    """Stop at the last stable offset, and hide what was aborted."""
    as_stored: bool = False
    """For Kafka's clients, which skip markers and aborted batches by themselves. Such a position is not forwarded."""


@dataclass(slots=True)
class Fetched:
    batches: bytes = b""
    high_watermark: int = 0
    """For a position that is `committed` and not `as_stored`, the last stable offset."""
    log_start_offset: int = 0
    fault: Fault | None = None
    last_epoch: int | None = None
    """For a position that has none."""
    last_stable_offset: int = 0
    """For a position that is `as_stored`."""
    aborted: tuple[Aborted, ...] = ()
    """For one that is `committed` too: the transactions whose batches the reader must skip."""


class FetchDeadline:
    """How long a fetch may wait for records. Its owner can cut that short."""

    __slots__ = ("at", "signal")

    def __init__(self, at: float) -> None:
        self.at = at
        self.signal = Signal()

    def expire(self) -> None:
        self.at = float("-inf")
        self.signal.notify()


def reply_allowance(pool: Pool) -> int:
    """The bytes that one fetch may read now. Large replies come only from the first half of the pool."""
    if pool.has_room():
        return max(_LEAST_ALLOWANCE, (pool.limit_bytes // 2 - pool.used_bytes) // 4)
    return SMALL_BYTES // 2 if pool.has_room(SMALL_BYTES) else 0


def end_unknown(leader: LeaderReplica, code: Code) -> Fault:
    return Fault(
        code,
        f"node {leader.leadership.partition.leader} is out of touch with the voters, so it cannot tell where "
        f"{leader.name} ends: try another broker, or start the voters that are down",
    )


class Fetch:
    def __init__(
        self,
        find_leader: Callable[[str, int, str], LeaderReplica],
        may_be_replaced: Callable[[LeaderReplica], bool],
        replies: Pool,
        positions: Sequence[Position],
        max_bytes: int,
    ) -> None:
        self.results = [Fetched() for _ in positions]
        self.records: dict[int, int] = {}
        """How many were read, for each position that has any."""
        self.held = replies.reserve()
        self._find_leader = find_leader
        self._may_be_replaced = may_be_replaced
        self._positions = positions
        self._max_bytes = min(max_bytes, MAX_FETCH_BYTES)
        self._leaders: dict[int, LeaderReplica] = {}
        self._next_offsets: dict[int, int] = {}
        self._without_memory: dict[int, None] = {}
        self._pacer = Pacer()
        self._gave_way = False
        self._disk_seconds = 0.0
        self._total = 0
        self._finished = False

    @property
    def lacks_memory(self) -> bool:
        return bool(self._without_memory) and not self._total

    def satisfies(self, min_bytes: int) -> bool:
        return self._finished or self._total >= max(min_bytes, 1)

    def tells_end(self) -> bool:
        """Whether the answer is only that there is nothing more, which a leader that was replaced must not say."""
        return not self._total and any(
            leader.is_replicated and ((fault := self.results[index].fault) is None or not fault.code.retriable)
            for index, leader in self._leaders.items()
        )

    def refuses_an_offset(self) -> bool:
        """Whether a reader is told that it is beyond the end. That stops it, so it must not rest on a lease alone."""
        return any(
            leader.is_replicated
            and self.results[index].fault is not None
            and self._positions[index].offset > leader.log.end_offset
            for index, leader in self._leaders.items()
        )

    def doubtful(self) -> list[int]:
        """The positions whose leader has resigned since they were read, or may have been replaced."""
        return [index for index, leader in self._leaders.items() if leader.resigned or self._may_be_replaced(leader)]

    async def read(self, indexes: Iterable[int]) -> None:
        for index in indexes:
            try:
                work = await self._read_one(index)
            except Fault as fault:
                result = self.results[index]
                result.fault = None if result.batches else fault.with_traceback(None)
                self._finished, work = True, 1
            if self._pacer.spend(work):
                self._gave_way = True
                await self._pacer.give_way()

    async def _read_one(self, index: int) -> int:
        """Returns the work done, in the pacer's items."""
        position, result, pool = self._positions[index], self.results[index], self.held.pool
        self._without_memory.pop(index, None)
        leader = self._find_leader(position.topic, position.partition, position.topic_id)
        if self._leaders.setdefault(index, leader) is not leader:
            self._finished = True
            return 1
        state = leader.log.state
        end = result.high_watermark = state.stable_offset if position.committed else state.high_watermark
        result.log_start_offset = state.start_offset
        if position.as_stored:
            result.high_watermark, result.last_stable_offset = state.high_watermark, state.stable_offset
        offset = self._next_offsets.get(index, position.offset)
        if self._may_be_replaced(leader):
            if offset >= end:
                raise end_unknown(leader, Code.UNAVAILABLE)
            result.high_watermark += 1  # So that a reader who compares its position with these asks again.
            result.last_stable_offset += 1
        if position.last_epoch is None:
            result.last_epoch = epoch_before(leader, position.offset)
        else:
            check_not_truncated(leader, position.offset, position.last_epoch)
        if offset == end:
            return 1
        room = min(self._max_bytes, reply_allowance(pool)) - self._total
        room = min(room, position.max_bytes - len(result.batches))
        takes_any_batch = not self._total and pool.has_room()
        try:
            batches = leader.read(offset, max(room, 0), at_least_one=takes_any_batch, below=end)
        except NotCached:
            batches = await self._read_from_disk(leader, offset, max(room, 0), takes_any_batch, end)
        if not batches:
            if offset < end and self._total:
                self._finished = True  # No room for the next batch, so waiting could add nothing.
            elif offset < end and not takes_any_batch:
                self._without_memory[index] = None
            return 1
        count = records = attributes = 0
        for _, header in iter_batches(batches):
            count, records, attributes = count + 1, records + header.count, attributes | header.attributes
        size = len(batches)
        if attributes & TRANSACTIONAL:
            aborted = await self._aborted(leader, offset, header.next_offset, size) if position.committed else []
            if position.as_stored:
                result.aborted = tuple(dict.fromkeys([*result.aborted, *aborted]))
            else:
                batches, hidden = without_transactions(batches, aborted)
                records -= hidden
        self._next_offsets[index] = header.next_offset
        self.records[index] = self.records.get(index, 0) + records
        result.batches += batches
        self._total += size
        self.held.resize(self.held.size + len(batches))
        return 1 + count // _BATCHES_PER_ITEM + size // _BYTES_PER_ITEM

    async def _aborted(self, leader: LeaderReplica, offset: int, end_offset: int, size: int) -> list[Aborted]:
        try:
            return leader.log.aborted(offset, end_offset)
        except NotCached:
            self._gave_way = True
            with self.held.pool.reserve(size):
                return await leader.aborted_from_disk(offset, end_offset)

    async def _read_from_disk(
        self, leader: LeaderReplica, offset: int, max_bytes: int, at_least_one: bool, below: int
    ) -> bytes:
        if self._total and self._disk_seconds > _DISK_SECONDS:
            return b""
        now = asyncio.get_running_loop().time
        began, self._gave_way = now(), True
        self.held.resize(self.held.size + max_bytes)
        try:
            return await leader.read_from_disk(offset, max_bytes, at_least_one=at_least_one, below=below)
        finally:
            self.held.resize(self.held.size - max_bytes)
            self._disk_seconds += now() - began

    async def wait(self, min_bytes: int, fetch_deadline: FetchDeadline, began: float) -> None:
        """Reads on until there are `min_bytes`, a position fails, or the deadline passes."""
        pool, loop = self.held.pool, asyncio.get_running_loop()
        # The first read may have left something behind for want of room, or missed what came while it gave way.
        woken = dict.fromkeys(self._leaders if self._gave_way else self.records)

        def wake(index: int) -> None:
            woken[index] = None
            fetch_deadline.signal.notify()

        def wake_with_memory() -> None:
            woken.update(self._without_memory)
            fetch_deadline.signal.notify()

        def deadline() -> float:
            if self.lacks_memory and fetch_deadline.at > -math.inf:
                return max(fetch_deadline.at, began + MEMORY_WAIT_SECONDS)
            return fetch_deadline.at

        watchers: list[tuple[LeaderReplica, Callable[[], None]]] = []
        self.held.resize(self.held.size + _WAITING_POSITION_BYTES * len(self._positions))
        try:
            for index, leader in self._leaders.items():
                watchers.append((leader, partial(wake, index)))
                leader.watchers[watchers[-1][1]] = None
            while not self.satisfies(min_bytes) and loop.time() < deadline():
                if woken:
                    indexes = sorted(woken)
                    woken.clear()
                    await self.read(indexes)
                    continue
                if self.lacks_memory:
                    pool.call_when_free(wake_with_memory)
                elif self.held.size > SMALL_BYTES or self._total:
                    self.held.reclaim_with(fetch_deadline.expire)
                if not await fetch_deadline.signal.wait(deadline()):
                    break
        finally:
            pool.cancel_call(wake_with_memory)
            for leader, watcher in watchers:
                del leader.watchers[watcher]
        if self.lacks_memory and not self._finished and fetch_deadline.at > -math.inf:
            refusal = pool.refusal()
            for index in self._without_memory:
                self.results[index].fault = refusal
