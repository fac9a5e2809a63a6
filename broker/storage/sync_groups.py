"""Lets the syncs of many logs share a few trips to the worker threads, and one sync of each directory that they share.

A group leaves only once all its members have joined, so their names exist before any directory is synced for them.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from skidway.broker.storage.disk import Offload

LOGS_PER_ROUND = 128
_THREADS = 4

Sync = Callable[[set[str]], None]
"""It is given the directories that its group has synced, and adds those that it syncs."""


class SyncGroups:
    def __init__(self, offload: Offload) -> None:
        self._offload = offload
        self._joined: list[tuple[Sync, asyncio.Future[None]]] = []

    def run(self, sync: Sync) -> asyncio.Future[None]:
        """With the others that are asked for in this turn of the loop. One that fails does not fail the others."""
        loop = asyncio.get_running_loop()
        if not self._joined:
            loop.call_soon(self._leave)
        self._joined.append((sync, loop.create_future()))
        return self._joined[-1][1]

    def _leave(self) -> None:
        joined, self._joined = self._joined, []
        for first in range(min(_THREADS, len(joined))):
            syncs, futures = zip(*joined[first::_THREADS], strict=True)
            job = asyncio.ensure_future(self._offload(partial(_run_each, syncs)))
            job.add_done_callback(partial(_report, futures))


def _run_each(syncs: tuple[Sync, ...]) -> list[OSError | None]:
    synced: set[str] = set()
    outcomes: list[OSError | None] = []
    for sync in syncs:
        try:
            sync(synced)
        except OSError as error:
            outcomes.append(error)
        else:
            outcomes.append(None)
    return outcomes


def _report(futures: tuple[asyncio.Future[None], ...], job: asyncio.Future[list[OSError | None]]) -> None:
    for index, future in enumerate(futures):
        if job.cancelled():
            future.cancel()
        elif (error := job.exception() or job.result()[index]) is not None:
            future.set_exception(error)
        else:
            future.set_result(None)
