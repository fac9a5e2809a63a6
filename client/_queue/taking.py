"""The session behind `Queue.take`: credit is open only while a call waits, so nothing is leased ahead of one."""

from __future__ import annotations

import asyncio
import math
from typing import Any

from skidway.client._connection.native import monotonic
from skidway.client._queue.session import Session, Settings
from skidway.client._queue.task import Task

_STEP = 0.25


class TakingSession(Session):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._wanted = 0
        self._turn = asyncio.Lock()

    def _wanted_credit(self, now: float) -> tuple[int, int]:
        return (wanted := max(0, self._wanted - len(self.inbox))), wanted

    def _tend(self, now: float) -> None:
        if not self._turn.locked():  # They came too late for a call that has returned or was cancelled.
            self.release_inbox()

    async def take(self, count: int, timeout: float, into: list[Task[Any]]) -> None:
        deadline = monotonic() + timeout
        await self.open()
        try:
            async with asyncio.timeout(timeout if timeout < math.inf else None):
                await self._turn.acquire()
        except TimeoutError:
            return
        try:
            await self._lease(count, deadline)
            into += [self.inbox.popleft() for _ in range(min(count, len(self.inbox)))]
        finally:
            self._wanted = 0
            self._turn.release()
            self.poke()

    async def _lease(self, count: int, deadline: float) -> None:
        self._wanted = count
        self.poke()
        # Even with no time to wait, the dispatcher is asked once.
        while not await self.wait_until(lambda: self.inbox or (self._credit and not self._unconfirmed), _STEP):
            self.require_contact()
            if monotonic() >= deadline:
                return
        while not self.inbox and (left := deadline - monotonic()) > 0:
            await self.wait_until(lambda: self.inbox, min(left, _STEP))
            self.require_contact()
        self._wanted = 0
        self.poke()
        await self.wait_until(lambda: not self._credit and not self._withdrawing, _STEP)
