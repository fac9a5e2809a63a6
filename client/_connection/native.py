"""Real clocks, threads and locks, in a process where a library has replaced Python's.

freezegun stops `time.monotonic`, under which no timeout would end. gevent and eventlet turn threads into greenlets,
which gRPC would block for ever. The client therefore takes its clocks and starts its I/O threads here.
"""

from __future__ import annotations

import _queue
import _thread
import contextlib
import importlib.util
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import BuiltinImporter, ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any


def _unpatched(name: str) -> Any:
    """A second instance of a built-in module. Nobody has patched it, and no scan of `sys.modules` finds it."""
    module = importlib.util.module_from_spec(ModuleSpec(name, BuiltinImporter))  # type: ignore[arg-type]
    BuiltinImporter.exec_module(module)
    return module


_time, _threads = _unpatched("time"), _unpatched("_thread")

monotonic: Callable[[], float] = _time.monotonic
wall_time: Callable[[], float] = _time.time
thread_id: Callable[[], int] = _threads.get_ident
new_lock: Callable[[], _thread.LockType] = _threads.allocate_lock
new_reentrant_lock: Callable[[], threading.RLock] = _threads.RLock


class Mutex(_queue.SimpleQueue):  # type: ignore[type-arg]
    """A lock that is taken by reading `token`, and released by assigning that back.

    Python may run a signal handler or a `__del__` at any call, even those that `with` makes, and one of those would
    then find the lock held. It runs none at an attribute whose accessors are written in C.
    """

    token: Any = property(_queue.SimpleQueue.get, _queue.SimpleQueue.put)

    def __init__(self) -> None:
        self.put(None)


def true_wall_time() -> float:
    """time-machine changes every instance of `time.time`, and so `wall_time` too."""
    machine = sys.modules.get("time_machine")
    hatch = getattr(machine, "escape_hatch", None)
    return float(hatch.time.time()) if hatch is not None and hatch.is_travelling() else wall_time()


def grpc_timeout(seconds: float) -> float:
    """gRPC adds a timeout to `time.time()`, and then holds the sum against the real clock."""
    lag = true_wall_time() - time.time()
    return seconds + lag if abs(lag) > 1 else seconds


def _green_library() -> ModuleType | None:
    if (gevent := sys.modules.get("gevent.monkey")) and any(map(gevent.is_module_patched, ("socket", "threading"))):
        return sys.modules["gevent"]
    if (eventlet := sys.modules.get("eventlet.patcher")) and any(map(eventlet.is_monkey_patched, ("socket", "thread"))):
        return sys.modules["eventlet"]
    return None


def green_sleep() -> Callable[[float], object] | None:
    """The sleep that lets other greenlets run, if the caller is one of gevent's or eventlet's and may use it."""
    if (library := _green_library()) is None:
        return None
    hub = library.get_hub() if library.__name__ == "gevent" else library.hubs.get_hub().greenlet
    sleep: Callable[[float], object] = library.sleep
    return None if library.getcurrent() is hub else sleep  # Signal handlers run in the hub, which cannot switch.


def raise_in_main_greenlet(error: BaseException) -> bool:
    """Soon, and without stopping the caller. Returns False if neither gevent nor eventlet is in use."""
    if (library := _green_library()) is None:
        return False
    main = library.getcurrent()
    while main.parent is not None:
        main = main.parent
    library.spawn(main.throw, error)
    return True


class _OsThread:
    """As much of `threading.Thread` as the client and gRPC use, on a thread of the operating system."""

    running: set[_OsThread] = set()  # noqa: RUF012

    def __init__(self, *, target: Callable[[], object], name: str = "", daemon: bool = True) -> None:
        self.name = name or target.__name__
        self._target = target
        self._alive = new_lock()

    def start(self) -> None:
        self._alive.acquire()
        self.running.add(self)
        _threads.start_new_thread(self._run, ())

    def join(self, timeout: float = -1) -> None:
        if self._alive.acquire(timeout=timeout):
            self._alive.release()

    def _run(self) -> None:
        try:
            self._target()
        finally:
            self.running.discard(self)
            self._alive.release()


def start_thread(target: Callable[[], object], name: str) -> None:
    (threading.Thread if _green_library() is None else _OsThread)(target=target, name=name, daemon=True).start()


def thread_names() -> list[str]:
    return [thread.name for thread in (threading.enumerate() if _green_library() is None else list(_OsThread.running))]


@contextlib.contextmanager
def real_threads_in(module: Any) -> Iterator[None]:
    """The threads that this module starts meanwhile are not greenlets."""
    if _green_library() is None:
        yield
        return
    module.threading = SimpleNamespace(**vars(threading) | {"Thread": _OsThread})
    try:
        yield
    finally:
        module.threading = threading


def forget_threads() -> None:
    """For a forked child."""
    _OsThread.running.clear()
