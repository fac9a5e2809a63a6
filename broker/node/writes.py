"""A batch that is in the leader's log and waits to be acknowledged."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Sequence
from enum import Enum

from skidway.broker.node.meters import Timings
from skidway.broker.node.waiting import Signal
from skidway.wire.errors import Code, Fault


class Acks(Enum):
    NONE = 0
    LEADER = 1
    ALL = -1


class Write:
    __slots__ = ("_signal", "_timings", "_where", "append_time_ms", "base_offset", "done", "fault", "next_offset")

    def __init__(self, where: str, base_offset: int, next_offset: int) -> None:
        self.base_offset = base_offset
        self.next_offset = next_offset
        self.append_time_ms: int | None = None
        """The timestamp that the leader gave its records, if the topic has LogAppendTime."""
        self.done = False
        self.fault: Fault | None = None
        self._where = where
        self._signal: Signal | None = None
        self._timings: tuple[Timings, float] | None = None

    @staticmethod
    def refused(fault: Fault) -> Write:
        write = Write("", -1, -1)
        write.finish(fault)
        return write

    def __lt__(self, other: Write) -> bool:
        return self.next_offset < other.next_offset

    def time(self, timings: Timings, began: float) -> Write:
        """Have the time from `began` until the write is done recorded."""
        self._timings = (timings, began)
        if self.done:
            self._record()
        return self

    def _record(self) -> None:
        if self._timings is not None:
            timings, began = self._timings
            timings.observe(asyncio.get_running_loop().time() - began, self.fault)

    def finish(self, fault: Fault | None = None) -> None:
        if not self.done:
            self.done, self.fault = True, fault
            self._record()
            if self._signal is not None:
                self._signal.notify()

    async def wait(self, deadline: float) -> None:
        await settle([self], deadline)
        if self.fault is not None:
            raise self.fault


async def settle(writes: Sequence[Write], deadline: float) -> None:
    """Return once each write is done, with its fault if it has one."""
    signal = Signal()
    try:
        for write in writes:
            write._signal = signal
            while not write.done and await signal.wait(deadline):
                pass
            if not write.done:
                write.finish(
                    Fault(
                        Code.TIMED_OUT,
                        f"the write to {write._where} was not confirmed by every in-sync replica in time, and may or "
                        "may not be kept: `skidway cluster status` shows which broker is behind",
                    )
                )
    except asyncio.CancelledError:
        for write in writes:
            write.finish(Fault(Code.OUTCOME_UNKNOWN, "the caller left before the write was confirmed"))
        raise


class WaitingWrites:
    """The writes of one leader epoch that wait for some offset to pass them."""

    def __init__(self) -> None:
        self._heap: list[Write] = []

    def add(self, write: Write) -> None:
        heapq.heappush(self._heap, write)

    def release(self, offset: int) -> None:
        """Acknowledge the writes that end at or before the offset, and forget those that have timed out."""
        heap = self._heap
        while heap and (heap[0].next_offset <= offset or heap[0].done):
            heapq.heappop(heap).finish()

    def fail_within(self, start_offset: int, end_offset: int, fault: Fault) -> None:
        for write in self._heap:
            if write.base_offset < end_offset and start_offset < write.next_offset:
                write.finish(fault)

    def fail(self, fault: Fault) -> None:
        heap, self._heap = self._heap, []
        for write in heap:
            write.finish(fault)
