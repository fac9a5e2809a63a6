"""Keeps one request from holding the event loop: long loops give way, and long computations go to a few threads.

Turns are counted in items, not in time, so that a simulated run repeats exactly.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

from skidway.broker.storage.disk import Offload

ITEMS_PER_TURN = 256
"""Topics, partitions or groups, at up to about 100 microseconds each."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Pacer:
    """For nested or hot loops: `if pacer.spend(): await pacer.give_way()`. A short request never waits."""

    __slots__ = ("_left", "_per_turn")

    def __init__(self, items_per_turn: int = ITEMS_PER_TURN) -> None:
        self._left = self._per_turn = items_per_turn

    def spend(self, items: int = 1) -> bool:
        """Whether the turn is used up."""
        self._left -= items
        return self._left < 0

    async def give_way(self) -> None:
        self._left = self._per_turn
        await asyncio.sleep(0)


async def paced(items: Iterable[_Item], pacer: Pacer | None = None) -> AsyncIterator[_Item]:
    """The items, with turns for other work between them. Anything may change meanwhile, but `items` must not."""
    pacer = pacer or Pacer()
    for item in items:
        if pacer.spend():
            await pacer.give_way()
        yield item


async def paced_map(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    pacer, results = Pacer(), []
    for item in items:
        if pacer.spend():
            await pacer.give_way()
        results.append(function(item))
    return results


class LimitedOffload:
    """An `Offload` that runs only a few jobs at a time: by default two, for work that keeps a processor busy.

    Each such thread competes with the event loop for the interpreter's lock, may hold a decompressed batch, and is a
    thread less for syncing the logs.
    """

    def __init__(self, offload: Offload, threads: int = 2) -> None:
        self._offload = offload
        self._threads = asyncio.Semaphore(threads)

    async def __call__(self, work: Callable[[], _Result]) -> _Result:
        await self._threads.acquire()
        running = asyncio.ensure_future(self._offload(work))
        running.add_done_callback(self._finished)
        return await asyncio.shield(running)  # A caller that leaves cannot stop the thread, so it stays counted.

    def _finished(self, running: asyncio.Future[_Result]) -> None:
        self._threads.release()
        if not running.cancelled():
            running.exception()  # Marks it as seen, in case the caller has left.
