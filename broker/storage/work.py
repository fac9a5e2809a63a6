"""How storage gets blocking work off the event loop. It starts no task that outlives its caller."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from skidway.broker.storage.disk import Offload

T = TypeVar("T")

_LANES = 4


class Worker:
    """Offloads jobs that must not overlap. Callers take turns already, but a cancelled one leaves its job running."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._running = threading.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        abandoned = False

        def job() -> T:
            with self._running:
                if abandoned:
                    raise asyncio.CancelledError
                return work()

        try:
            return await self._offload(job)
        except asyncio.CancelledError:
            abandoned = True
            raise


async def for_each(items: Iterable[T], action: Callable[[T], Awaitable[None]]) -> None:
    """Runs a few actions at a time: a file system commits concurrent syncs together. Raises the first error."""
    queue = list(items)
    queue.reverse()

    async def lane() -> None:
        while queue:
            await action(queue.pop())

    if len(queue) <= 1:
        return await lane()
    for outcome in await asyncio.gather(*(lane() for _ in range(min(_LANES, len(queue)))), return_exceptions=True):
        if outcome is not None:
            raise outcome
