"""The one thread on which every client in a process does its I/O, and what becomes of it at a fork and at exit.

Asyncio clients use it too, so heartbeats and deliveries go on however long the application holds up its own loop.
gRPC's threads do not survive a fork, and a child that touches what they left hangs. So all connections are closed
before a fork and made again after it, and a child for which that did not work refuses at once.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import gc
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from skidway.client._connection import link
from skidway.client._connection.tasks import spawn
from skidway.client._errors import ForkError, SkidwayError

T = TypeVar("T")

_QUIET_TIMEOUT = 2.0
_LARGEST_USUAL_BUFFER = 16 * 1024 * 1024


class Client(Protocol):
    def _after_fork(self) -> None:
        """In the child: forget whatever belongs to the parent."""


class Resident(Protocol):
    """Work on the I/O thread that must not just vanish."""

    async def pause(self) -> None:
        """Before a fork: send nothing more, and wait for the answers that cannot be asked for again."""

    def resume(self) -> None: ...

    async def at_exit(self) -> None: ...


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self.residents: set[Resident] = set()
        self.fork_done = threading.Event()
        self.grpc_was_running = False


_state = _State()
_unusable = False
_clients: weakref.WeakSet[Client] = weakref.WeakSet()
# Freeing these in a child would run clean-up code on the parent's sockets.
_inherited: list[object] = []


def register(client: Client) -> None:
    _clients.add(client)


def when_dropped(owner: object, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Runs `clean_up` on this process's I/O thread once the application has let go of `owner`."""
    state = _state

    def run() -> None:
        if state is _state and state.loop is not None:
            state.loop.call_soon_threadsafe(lambda: spawn(clean_up()))

    weakref.finalize(owner, run).atexit = False


def keep_inherited(thing: object) -> None:
    _inherited.append(thing)


def residents() -> set[Resident]:
    return _state.residents


def report(problem: object) -> None:
    """Prints what went wrong when there is no caller to raise to."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(f"skidway: {problem}", file=sys.stderr, flush=True)


def warn(event: str, **details: object) -> None:
    """Logs through structlog. Unless it is configured it prints to stdout, which is the application's to use."""
    import structlog

    if structlog.is_configured():
        structlog.get_logger().warning(event, **details)
    else:
        renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
        structlog.wrap_logger(logging.getLogger("skidway"), processors=[renderer]).warning(event, **details)


def started() -> bool:
    return _state.loop is not None


def _loop() -> asyncio.AbstractEventLoop:
    if _state.loop is not None:
        return _state.loop
    if _unusable:
        raise ForkError(
            "This process was forked while gRPC was running in its parent, so no Skidway client can work in it. "
            'Start workers with multiprocessing\'s "spawn" or "forkserver" method, or fork before using gRPC.'
        )
    with _state.lock:
        if _state.loop is None:
            # Once glibc has freed a block this large, it reuses smaller ones instead of faulting in new pages for each.
            bytes(_LARGEST_USUAL_BUFFER)
            loop = asyncio.new_event_loop()
            _state.thread = threading.Thread(target=loop.run_forever, name="skidway-io", daemon=True)
            _state.thread.start()
            _state.loop = loop
            if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
                from multiprocessing.util import Finalize

                Finalize(None, _at_exit, exitpriority=0)  # Its workers end without running atexit.
        return _state.loop


def call_soon(callback: Callable[[], object]) -> None:
    _loop().call_soon_threadsafe(callback)


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    try:
        return asyncio.run_coroutine_threadsafe(work, _loop())
    except ForkError:
        work.close()
        raise


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs work on the I/O thread and blocks this one until it is done. Ctrl-C cancels it."""
    if threading.current_thread() is _state.thread:
        work.close()
        raise SkidwayError("A partitioner must not call the client.")
    future = submit(work)
    try:
        wait(future)
        return future.result()
    finally:
        future.cancel()


def wait(future: Future[Any], timeout: float = math.inf) -> None:
    """Blocks in short steps, because a signal that lands on another thread does not interrupt this one."""
    deadline = time.monotonic() + timeout
    while not future.done() and (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(TimeoutError):
            future.exception(min(left, 0.2))


async def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Runs work on the I/O thread and waits for it on the caller's loop. Cancelling the caller cancels it."""
    return await asyncio.wrap_future(submit(work))


def _grpc_running() -> bool:
    """Whether the thread that grpc.aio keeps for as long as it has any channel, call or server is there."""
    return any("_poll_wrapper" in thread.name for thread in threading.enumerate())


async def _release_grpc() -> None:
    deadline = time.monotonic() + _QUIET_TIMEOUT
    for attempt in range(5):
        await link.close_all()
        await asyncio.sleep(0.002 * 3**attempt)  # Cancelled calls have to be reported back before they can be freed.
        if _grpc_running():
            gc.collect()
        if not _grpc_running() or time.monotonic() > deadline:
            return


async def _stand_still(quiet: threading.Event, fork_done: threading.Event) -> None:
    paused = list(_state.residents)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_QUIET_TIMEOUT):
                await asyncio.gather(*(resident.pause() for resident in paused))
        with link.held_back():
            await _release_grpc()
            quiet.set()
            fork_done.wait()  # Blocks the loop on purpose: the child must not inherit a thread's half-done work.
    finally:
        quiet.set()
        for resident in paused:
            resident.resume()


def _before_fork() -> None:
    _state.lock.acquire()
    if _state.loop is not None and threading.current_thread() is not _state.thread:
        quiet, _state.fork_done = threading.Event(), threading.Event()
        submit(_stand_still(quiet, _state.fork_done))
        quiet.wait(3 * _QUIET_TIMEOUT)
    _state.grpc_was_running = _grpc_running()


def _after_fork_in_parent() -> None:
    _state.fork_done.set()
    _state.lock.release()


def _after_fork_in_child() -> None:
    global _state, _unusable
    _unusable |= _state.grpc_was_running
    _inherited.extend([_state, *link.forget_all()])
    _state = _State()
    for client in list(_clients):
        client._after_fork()


async def _finish() -> None:
    await asyncio.gather(*(resident.at_exit() for resident in list(_state.residents)))
    with link.held_back():
        await _release_grpc()


def _at_exit() -> None:
    if _state.loop is not None:
        run_blocking(_finish())


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
