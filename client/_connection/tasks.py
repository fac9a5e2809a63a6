"""Small asyncio tools for code on the I/O thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.get_running_loop().create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


class Scheduler:
    """Runs one function again and again: as soon as possible after a `poke`, or else when its timer is due."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._timer: asyncio.Handle | None = None
        self._poked = False
        self._stopped = False

    def poke(self) -> None:
        """Any number of pokes in one turn of the loop cause one run."""
        self.run_in(0.0)
        self._poked = True

    def run_in(self, seconds: float) -> None:
        """Replaces the timer, unless a poke has already asked for a run."""
        if not self._poked and not self._stopped:
            self._cancel()
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(seconds, self._run) if seconds > 0 else loop.call_soon(self._run)

    def stop(self) -> None:
        self._stopped = True
        self._cancel()

    def _cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _run(self) -> None:
        self._poked = False
        self._function()
