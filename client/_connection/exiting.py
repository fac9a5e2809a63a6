"""What becomes of clients that are still open when their process ends.

Producers deliver what they can and print how many records failed. Consumers commit what is finished and leave their
groups. That happens at a normal exit, and also in the two ways in which worker processes normally end, over which the
application has no say: `os._exit`, and the SIGTERM of a multiprocessing pool. Any other signal is the application's.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import operator
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

from skidway.client._connection import forking, io_thread, link, native

_EXIT_TIMEOUT = 15.0  # More than any client's own limit.
_GRACE = 2.0

_watched: io_thread.State | None = None


def close_clients() -> None:
    if not io_thread.started() or io_thread.is_current():
        return
    state = io_thread.state
    with _deaf_to_sigterm():
        job = io_thread.Job(_close_residents())
        try:
            job.ended.wait(_EXIT_TIMEOUT)
        except (KeyboardInterrupt, SystemExit):  # Wait only to learn what is lost.
            job.cancel()
            job.ended.wait(_GRACE)
        finally:
            state.logs.print_reports()
        for thread in [*state.callback_threads, state.logs.thread]:
            thread.caught_up().wait(_GRACE)


@contextlib.contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """It asks for what is happening already. Celery sends it to a worker that has said that it is about to exit."""
    with contextlib.ExitStack() as restore:
        if (handler := signal.getsignal(signal.SIGTERM)) is not None:  # None is a handler that Python did not set.
            with contextlib.suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGTERM, lambda number, frame: None)
                restore.callback(signal.signal, signal.SIGTERM, handler)
        yield


async def _close_residents() -> None:
    await asyncio.gather(*(resident.at_exit() for resident in list(io_thread.state.residents)), return_exceptions=True)
    with link.held_back():
        await link.release_grpc(_GRACE)


def _park_io_thread() -> None:
    """Python ends a daemon thread that wakes while it shuts down, and greenlet can crash in cleaning up after one."""
    if not io_thread.started() or io_thread.is_current():
        return
    parked, never = native.new_lock(), native.new_lock()
    parked.acquire()
    never.acquire()
    # Called from C, one after the other, so that the thread cannot lose the interpreter's lock in between.
    io_thread.call_soon(lambda: list(map(operator.call, [parked.release, never.acquire])))  # type: ignore[arg-type]
    parked.acquire(timeout=_GRACE)


class _AfterExitHandlers:
    """Python drops its atexit handlers when all have run. Closing only then lets any of them still use a client."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        close_clients()
        if "greenlet" in sys.modules:
            _park_io_thread()


atexit.register(_AfterExitHandlers())


def watch() -> None:
    """Looks after a worker process. Called in the application's thread when a producer or a consumer is first used."""
    global _watched
    if _watched is io_thread.state:
        return
    _watched = io_thread.state
    # Celery's pool is billiard, a fork of multiprocessing.
    workers = [sys.modules[name].current_process() for name in ("multiprocessing", "billiard") if name in sys.modules]
    if forking.is_child or any(worker.name != "MainProcess" for worker in workers):
        _close_at_os_exit()
    if any(worker.daemon for worker in workers) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, _close_and_terminate)


@functools.cache
def _close_at_os_exit() -> None:
    """A child process ends with `os._exit`, which has no hook."""
    exit_now = os._exit

    def close_and_exit(status: int) -> NoReturn:
        try:
            close_clients()
        finally:
            exit_now(status)

    os._exit = close_and_exit


def _close_and_terminate(number: int, frame: object) -> None:
    try:
        close_clients()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
