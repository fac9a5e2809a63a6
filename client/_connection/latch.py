"""How one thread learns that another has finished something.

`threading.Event` and `concurrent.futures.Future` hold a lock while they run Python code. A signal handler can stop a
waiter there and then wait for the I/O thread, which needs that lock. A latch shares no lock, and it also lets greenlets
run while one of them waits.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable

from skidway.client._connection.native import green_sleep, monotonic, new_lock

# A signal that lands on another thread does not interrupt this one, and on Windows none does.
_LONGEST_BLOCK = 0.2
# A greenlet cannot be woken from another thread, so it looks: often at first, then less.
_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.02


class Latch:
    """An event that is set once and stays set."""

    __slots__ = ("_listeners", "_mirror", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._listeners: dict[Callable[[], object], bool] = {}
        self._mirror: asyncio.Future[None] | None = None

    def set(self) -> None:
        self.is_set = True
        for listener in list(self._listeners):
            self._call_once(listener)

    def listen(self, listener: Callable[[], object]) -> None:
        """Has it called once, by `set` or else now. It must neither block nor raise."""
        self._listeners[listener] = True
        if self.is_set:
            self._call_once(listener)

    def _call_once(self, listener: Callable[[], object]) -> None:
        if self._listeners.pop(listener, False):
            listener()

    def wait(self, timeout: float = math.inf) -> bool:
        """Blocks until it is set, and returns whether it was in time."""
        started, sleep, woken = monotonic(), green_sleep(), new_lock()
        woken.acquire()
        try:
            self.listen(woken.release)
            while not self.is_set and (waited := monotonic() - started) < timeout:
                if sleep is None:
                    woken.acquire(timeout=min(timeout - waited, _LONGEST_BLOCK))
                else:
                    sleep(min(timeout - waited, _SHORTEST_NAP + waited / 10, _LONGEST_NAP))
        finally:
            self._listeners.pop(woken.release, False)
        return self.is_set

    def as_future(self) -> asyncio.Future[None]:
        """A future on the caller's loop, for one waiter."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def resolve() -> None:
            if not future.done():
                future.set_result(None)

        def hop() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(resolve)

        self.listen(hop)
        return future

    async def wait_async(self, timeout: float | None = None) -> None:
        """Waits on the caller's loop, with one hop between threads however many tasks wait."""
        mirror = self._mirror
        if mirror is None or mirror.get_loop() is not asyncio.get_running_loop():
            mirror = self._mirror = self.as_future()
        await (asyncio.shield(mirror) if timeout is None else asyncio.wait([mirror], timeout=timeout))
