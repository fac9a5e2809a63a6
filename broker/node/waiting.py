"""Waiting on the event loop: for a condition, always with a deadline; and tasks whose failure is never silent."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from skidway.wire.waiting import Signal

__all__ = ["Alarm", "Signal", "StreamTasks", "Tasks", "start_optional"]

_T = TypeVar("_T")


def start_optional(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """A task whose owner may lose interest in it. Its failure is raised to whoever asks, and is never logged."""
    task = asyncio.get_running_loop().create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


class Alarm:
    """For a deadline that is put off with every message. Moving it later costs no new timer."""

    __slots__ = ("_at", "_ring", "_timer", "_timer_at")

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._at = self._timer_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: float) -> None:
        """Infinity means never."""
        self._at = at
        if at < self._timer_at:
            self.close()
            self._timer, self._timer_at = asyncio.get_running_loop().call_at(at, self._check), at

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _check(self) -> None:
        is_due = self._at <= self._timer_at
        self._timer, self._timer_at = None, math.inf
        self._ring() if is_due else self.set(self._at)


class Tasks:
    """Background work. An exception that escapes a task goes to `on_error`."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._running: dict[asyncio.Task[None], None] = {}

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    async def cancel(self) -> None:
        while running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self._on_error(error)


class StreamTasks(asyncio.TaskGroup):
    """The tasks that answer one stream. A failure comes out as itself, not wrapped in a group."""

    async def __aexit__(self, *exception: object) -> None:
        try:
            await super().__aexit__(*exception)  # type: ignore[arg-type]
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
