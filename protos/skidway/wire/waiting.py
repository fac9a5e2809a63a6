"""Waiting on an event loop until some state changes, never without a limit. Clients and brokers both use it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class Signal:
    """Wakes those who are waiting now. It keeps no state: check the condition, then wait, with no await between."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[bool], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            _resolve(waiter, True)

    async def wait(self, deadline: float) -> bool:
        """Until the next `notify`. Returns False if the deadline came first."""
        loop = asyncio.get_running_loop()
        return deadline > loop.time() and await self._wait(loop, deadline)

    async def wait_for(self, seconds: float) -> bool:
        """As `wait`, but other tasks get a turn even if no time is left."""
        loop = asyncio.get_running_loop()
        return await self._wait(loop, loop.time() + seconds)

    async def _wait(self, loop: asyncio.AbstractEventLoop, deadline: float) -> bool:
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiters[waiter] = None
        timer = loop.call_at(deadline, _resolve, waiter, False)
        try:
            return await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    async def until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Until the condition holds. Returns False if the deadline came first."""
        while not condition():
            if not await self.wait(deadline):
                return bool(condition())
        return True


def _resolve(waiter: asyncio.Future[bool], value: bool) -> None:
    if not waiter.done():
        waiter.set_result(value)
