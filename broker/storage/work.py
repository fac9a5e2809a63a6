"""How storage gets blocking work off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from skidway.broker.storage.disk import Offload

T = TypeVar("T")

_LANES = 4


class Worker:
    """Offloads jobs that must not overlap. Callers take turns already, but a cancelled one leaves its job running."""

    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._job: asyncio.Future[Any] | None = None

    async def run(self, work: Callable[[], T]) -> T:
        return await self.start(lambda: self._offload(work))

    async def start(self, begin: Callable[[], Awaitable[T]]) -> T:
        """As `run`, for a job that reaches a thread in some other way."""
        while self._job is not None and not self._job.done():
            await asyncio.wait([self._job])
        job: asyncio.Future[T] = asyncio.ensure_future(begin())
        self._job = job
        job.add_done_callback(self._finished)
        return await asyncio.shield(job)

    def _finished(self, job: asyncio.Future[Any]) -> None:
        if self._job is job:
            self._job = None
        if not job.cancelled():
            job.exception()  # Or asyncio would log the failure of a job whose caller has left.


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
