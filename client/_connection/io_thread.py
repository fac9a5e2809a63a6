"""The one thread on which every client in a process does its I/O, and the ways to hand it work.

Asyncio clients use it too, so heartbeats and deliveries go on however long the application holds up its own loop.
Nothing here takes a lock, so any of it may be called again from a signal handler that has interrupted it.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import selectors
import sys
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Protocol, TypeVar

from skidway.client._connection import logs, native
from skidway.client._connection.callback_thread import CallbackThread
from skidway.client._connection.latch import Latch
from skidway.client._connection.tasks import spawn
from skidway.client._errors import ClosedError, ForkError, SkidwayError

T = TypeVar("T")

_LARGEST_USUAL_BUFFER = 16 * 1024 * 1024


class Resident(Protocol):
    """Work on the I/O thread that must not just vanish."""

    async def pause(self) -> None:
        """Before a fork: send nothing more, and wait for the answers that cannot be asked for again."""

    def resume(self) -> None: ...

    async def at_exit(self) -> None: ...


class _Loop(asyncio.SelectorEventLoop):
    """Whatever loop policy the application has set. gRPC needs `add_reader`, which Windows' usual loop lacks."""

    def __init__(self) -> None:
        super().__init__(selectors.DefaultSelector())

    def time(self) -> float:
        return native.monotonic()


class State:
    """All that belongs to one process. A forked child gets another."""

    def __init__(self, *, unusable: bool = False) -> None:
        self.loop: _Loop | None = None
        self.thread_ids: set[int] = set()
        self.residents: set[Resident] = set()
        self.logs = logs.Logs()
        self.callback_threads: weakref.WeakSet[CallbackThread] = weakref.WeakSet()
        self.unusable = unusable
        self._first: dict[None, _Loop] = {}

    def start(self) -> _Loop:
        """Callers that race each start a thread, and all but the first of those end at once."""
        if self.unusable:
            raise ForkError(
                "This process was forked while gRPC was running in its parent, so no Skidway client can work in it. "
                'Start workers with multiprocessing\'s "spawn" or "forkserver" method, or fork before using gRPC.'
            )
        if sys.is_finalizing():
            raise _too_late()
        # Once glibc has freed a block this large, it reuses smaller ones instead of faulting in new pages for each.
        bytes(_LARGEST_USUAL_BUFFER)
        logs.filter_libraries(_log_elsewhere)
        self.logs.thread.start()
        made, failures = Latch(), list[OSError]()

        def run() -> None:
            self.thread_ids.add(native.thread_id())  # First, since making a loop logs a line.
            try:
                loop = _Loop()
                self.loop = self._first.setdefault(None, loop)
            except OSError as error:
                failures.append(error)
                made.set()
            else:
                made.set()
                loop.run_forever() if self.loop is loop else loop.close()
            self.thread_ids.discard(native.thread_id())

        native.start_thread(run, "skidway-io")
        made.wait()
        if self.loop is None:
            raise SkidwayError(f"Cannot start the client's I/O thread: {failures[0]}.") from failures[0]
        return self.loop


state = State()


def started() -> bool:
    """Python freezes the thread before it destroys modules, and the `__del__` of what they hold may still call us."""
    return state.loop is not None and not sys.is_finalizing()


def is_current() -> bool:
    """True in the application's code only if the garbage collector has run a `__del__` here."""
    return native.thread_id() in state.thread_ids


def call_soon(callback: Callable[[], object]) -> None:
    (state.loop or state.start()).call_soon_threadsafe(callback)


def when_dropped(owner: object, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Runs `clean_up` on this process's I/O thread once the application has let go of `owner`."""
    home = state

    def run() -> None:
        if home is state and started():
            call_soon(lambda: spawn(clean_up()))

    weakref.finalize(owner, run).atexit = False


# Waiting for it


class Job(Generic[T]):
    """A coroutine that has been handed to the I/O thread."""

    _task: asyncio.Task[T]

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self.ended = Latch()
        try:
            call_soon(functools.partial(self._start, work))
        except SkidwayError:
            work.close()
            raise

    def _start(self, work: Coroutine[Any, Any, T]) -> None:
        self._task = spawn(work)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # Marks it as seen, since the caller may have gone.
        self.ended.set()

    def result(self) -> T:
        return self._task.result()

    def cancel(self) -> None:
        if not self.ended.is_set:
            # One more turn lets the task begin, so that its `finally` blocks run.
            call_soon(lambda: call_soon(self._task.cancel))


def _too_late() -> SkidwayError:
    return ClosedError("Python is shutting down, and has closed every client. Do this earlier, or with atexit.")


def _require_able_to_wait() -> None:
    if sys.is_finalizing():
        raise _too_late()
    if is_current():
        raise SkidwayError(
            "This call has to wait for the client's I/O thread, but the garbage collector is running it on that "
            "thread. In a __del__ method, only send, stop and close are safe."
        )


def wait(latch: Latch, timeout: float = math.inf) -> bool:
    """Blocks for something that the I/O thread is to do, unless that could never end."""
    _require_able_to_wait()
    return latch.wait(timeout)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs work on the I/O thread and blocks this one until it is done. Ctrl-C cancels it."""
    try:
        _require_able_to_wait()
    except SkidwayError:
        work.close()
        raise
    job = Job(work)
    try:
        job.ended.wait()
        return job.result()
    finally:
        job.cancel()


async def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Runs work on the I/O thread and waits for it on the caller's loop. Cancelling the caller cancels it."""
    job = Job(work)
    try:
        await job.ended.as_future()
        return job.result()
    finally:
        job.cancel()


# Logging from it


def warn(event: str, **details: object) -> None:
    state.logs.warn(event, **details)


def report(problem: object) -> None:
    """Prints what went wrong when there is no caller to raise to."""
    state.logs.report_later(problem) if is_current() else logs.report(problem)


def _log_elsewhere(record: logging.LogRecord) -> bool:
    if not is_current():
        return True
    state.logs.hand_over(functools.partial(logging.getLogger(record.name).handle, record))
    return False
