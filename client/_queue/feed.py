"""The session behind one handler of a Worker: it keeps the handler's runners supplied, and their leases alive.

It holds one task for each runner, or as many as they finished in the last tenth of a second if that is more. A task
that no runner starts within a second goes back to the queue.
"""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any

from skidway.client._connection import io_thread
from skidway.client._connection.latch import Latch
from skidway.client._connection.native import monotonic
from skidway.client._queue.session import Session, Settings
from skidway.client._queue.task import RELEASE, Lease, Task, Verdict

_AHEAD_SECONDS = 0.1
_START_WITHIN = 1.0
_MOST_AHEAD = 20_000
_MOST_BYTES = 64 * 1024 * 1024


class Feed(Session):
    def __init__(self, settings: Settings, concurrency: int) -> None:
        super().__init__(settings)
        self.stopping = False  # No further task starts.
        self.idle_runners: deque[Latch] = deque()
        self.held = 0  # Tasks whose verdict has not been sent.
        self.received = 0
        self._concurrency = concurrency
        self._leases: set[Lease] = set()
        self._finished: deque[tuple[float, int]] = deque()
        self._lately_finished = self._held_bytes = self._freed_bytes = self._reported = 0
        self._tended_at = 0.0

    def stop(self) -> None:
        """Any thread or signal handler may call it."""
        self.stopping = True
        self._wake(len(self.idle_runners))

    def _wake(self, runners: int) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(runners):
                self.idle_runners.pop().set()

    def _wanted_credit(self, now: float) -> tuple[int, int]:
        while self._finished and now - self._finished[0][0] > _AHEAD_SECONDS:
            self._lately_finished -= self._finished.popleft()[1]
        target = 0 if self.stopping else max(self._concurrency, min(self._lately_finished, _MOST_AHEAD))
        return max(0, target - self.held), max(0, 2 * target - self.held)

    def _byte_credit(self, *, first: bool) -> int:
        freed, self._freed_bytes = self._freed_bytes, 0
        return max(1, _MOST_BYTES - self._held_bytes) if first else freed

    def _on_tasks(self, lease: Lease, tasks: list[Task[Any]]) -> None:
        now = monotonic()
        lease.start_by, lease.extend_at = now + min(_START_WITHIN, lease.duration), now + lease.duration / 3
        self._tick = min(self._tick, lease.duration / 6)
        self._leases.add(lease)
        self._held_bytes += lease.size
        self.held += len(tasks)
        self.received += len(tasks)
        self.inbox += tasks
        self._wake(len(tasks))

    def _on_settled(self, lease: Lease, verdict: Verdict, count: int) -> None:
        self.held -= count
        lease.unsettled -= count
        if not lease.unsettled:
            self._leases.remove(lease)
            self._held_bytes -= lease.size
            self._freed_bytes += lease.size
        if verdict is not RELEASE:
            self._finished.append((monotonic(), count))
            self._lately_finished += count

    def _tend(self, now: float) -> None:
        if self.stopping:
            self.release_inbox()
        if now - self._tended_at < self._tick / 2:
            return
        self._tended_at = now
        for lease in self._leases:
            if now >= lease.extend_at:
                lease.extend_at = now + lease.duration / 3
                self._extending.add(lease.id)
        with contextlib.suppress(IndexError):  # The runners take from it too.
            while self.inbox[0]._lease.start_by < now:
                self.inbox.popleft().release()
        if late := self.too_late - self._reported:
            self._reported = self.too_late
            io_thread.warn("tasks were finished after their lease had run out", queue=self.settings.queue, tasks=late)
