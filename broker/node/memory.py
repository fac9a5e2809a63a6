"""The broker's memory budget: what it holds for its clients, on all its ports together.

The budget is divided among three pools, so that one kind of client cannot take the memory of another: readers that
never read can fill only `replies`, and a frozen leader only `forwarding`. Replication and Raft are not counted, and
so never wait.

Work is admitted while its pool is not full, and is then counted at its real size. A pool can therefore run over, but
nothing is ever too large to be admitted. There is no deadlock, because memory that is held for a client's sake is
marked as reclaimable, and is taken back when the client has stalled and somebody else needs it.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Self

from skidway.broker.node.waiting import Signal
from skidway.wire.errors import Code, Fault

SMALL_BYTES = 32 * 1024
"""An eighth of each pool is kept for reservations up to this size: heartbeats, commits, and reads at a log's end."""
STALL_SECONDS = 2.0
"""How long a client may make no progress on memory that others need."""

_RECLAIM_SECONDS = 0.25


class MemoryBudget:
    def __init__(self, node_id: int, limit_bytes: int) -> None:
        self.requests = Pool(node_id, "requests", limit_bytes // 2)
        self.replies = Pool(node_id, "replies", limit_bytes * 3 // 8)
        self.forwarding = Pool(node_id, "forwarding", limit_bytes // 8)
        self.pools = (self.requests, self.replies, self.forwarding)


class Pool:
    def __init__(self, node_id: int, name: str, limit_bytes: int) -> None:
        self.name = name
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.waits = 0
        self.refusals = 0
        self.reclaims = 0
        self._node_id = node_id
        self._small_limit = limit_bytes // 8
        self._large_limit = limit_bytes - self._small_limit
        self._overrun_limit = limit_bytes + limit_bytes // 4
        self._small_bytes = 0
        self._waiters: dict[Callable[[], None], None] = {}
        self._reclaimable: dict[Reservation, tuple[float, Callable[[], None]]] = {}  # The oldest comes first.
        self._wake_is_due = False
        self._reclaim_timer: asyncio.TimerHandle | None = None

    def has_room(self, size: float = math.inf) -> bool:
        return self.used_bytes < self._large_limit or (size <= SMALL_BYTES and self._small_bytes < self._small_limit)

    @property
    def is_overrun(self) -> bool:
        """Whether work that could not wait has taken the pool a quarter past its limit."""
        return self.used_bytes > self._overrun_limit

    def reserve(self, size: int = 0) -> Reservation:
        """Never fails: ask `has_room` first, unless the memory is in use already."""
        reservation = Reservation(self)
        if size:
            reservation.resize(size)
        return reservation

    def refusal(self, code: Code = Code.UNAVAILABLE) -> Fault:
        """The error for a caller that is turned away. Stalled clients make room for its next attempt."""
        self.refusals += 1
        self._reclaim_stalled()
        return Fault(
            code,
            f"node {self._node_id} is at its limit of {self.limit_bytes >> 20} MiB of {self.name} in memory: "
            "try again, and if this lasts, raise its --memory-budget or add brokers",
        )

    def call_when_free(self, waiter: Callable[[], None]) -> None:
        """Calls `waiter` once, when the pool has room and those who came before it have been called."""
        self.waits += waiter not in self._waiters
        self._waiters[waiter] = None
        self._wake_soon()
        if self._reclaim_timer is None:
            self._reclaim_timer = asyncio.get_running_loop().call_later(0, self._reclaim_for_waiters)

    def cancel_call(self, waiter: Callable[[], None]) -> None:
        self._waiters.pop(waiter, None)

    async def wait_for_room(self, deadline: float) -> bool:
        """False if the deadline comes first."""
        signal = Signal()
        try:
            while not self.has_room():
                self.call_when_free(signal.notify)
                if not await signal.wait(deadline):
                    return self.has_room()
            return True
        finally:
            self.cancel_call(signal.notify)

    def _wake_soon(self) -> None:
        if not self._wake_is_due and self._waiters and self.has_room():
            self._wake_is_due = True
            asyncio.get_running_loop().call_soon(self._wake_first)

    def _wake_first(self) -> None:
        """One waiter for each turn of the loop, so that it has taken its memory before the next one is judged."""
        self._wake_is_due = False
        if self._waiters and self.has_room():
            waiter = next(iter(self._waiters))
            del self._waiters[waiter]
            waiter()
            self._wake_soon()

    def _reclaim_for_waiters(self) -> None:
        self._reclaim_timer = None
        if self._waiters:
            self._reclaim_timer = asyncio.get_running_loop().call_later(_RECLAIM_SECONDS, self._reclaim_for_waiters)
            self._reclaim_stalled()

    def _reclaim_stalled(self) -> None:
        if not self.has_room():
            self._reclaim(self.limit_bytes // 2, asyncio.get_running_loop().time() - STALL_SECONDS)

    def _reclaim(self, down_to: int, stalled_before: float) -> None:
        excess = self.used_bytes - down_to
        while excess > 0 and self._reclaimable:
            reservation, (since, reclaim) = next(iter(self._reclaimable.items()))
            if since > stalled_before:
                return
            del self._reclaimable[reservation]
            excess -= reservation.size
            self.reclaims += 1
            reclaim()


class Reservation:
    """Bytes that are counted against a pool until they are released. As a context manager, it releases them."""

    __slots__ = ("pool", "size")

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def resize(self, size: int) -> None:
        pool, before, self.size = self.pool, self.size, size
        pool.used_bytes += size - before
        pool._small_bytes += (size if size <= SMALL_BYTES else 0) - (before if before <= SMALL_BYTES else 0)
        if pool._waiters and size < before:
            pool._wake_soon()

    def release(self) -> None:
        self.keep()
        self.resize(0)

    def reclaim_with(self, reclaim: Callable[[], None]) -> None:
        """From now on only the client can end this reservation. `reclaim` must lead to its release, and not raise.

        Call it again whenever the client makes progress.
        """
        pool = self.pool
        pool._reclaimable.pop(self, None)
        # Some replies are made before their size is known. This bounds those too, without waiting for a stall.
        if pool.used_bytes - self.size > pool._overrun_limit:
            pool._reclaim(pool.limit_bytes + self.size, math.inf)
        pool._reclaimable[self] = (asyncio.get_running_loop().time(), reclaim)

    def keep(self) -> None:
        """Undoes `reclaim_with`."""
        self.pool._reclaimable.pop(self, None)
