"""Reads that the page cache cannot answer, and that must therefore stay off the event loop.

The loop reads through `CachedOnly`, and gets `NotCached` where it would have had to wait. The read is then done again
on a worker thread, against a copy of the log's state, and counts only if the log has not changed beneath it meanwhile.
"""

from __future__ import annotations

import asyncio
import errno
from collections.abc import Callable
from typing import Any, TypeVar

from skidway.broker.storage.disk import Disk, Offload

T = TypeVar("T")

_AT_ONCE = 8  # Fewer than there are workers, so that readers cannot hold up the syncs.


class CachedOnly:
    def __init__(self, disk: Disk) -> None:
        self.read = disk.read_cached


class ColdReads:
    def __init__(self, offload: Offload) -> None:
        self.decoding = asyncio.Lock()
        """For work that decodes records. Each thread that does so takes the interpreter from the loop in its turn."""
        self._offload = offload
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._running: dict[asyncio.Future[Any], None] = {}
        self._suspended = False

    async def run(self, work: Callable[[], T]) -> T:
        """Raises OSError if the disk is found to hang."""
        async with self._slots:
            if not self._suspended:
                job: asyncio.Future[T] = asyncio.ensure_future(self._offload(work))
                self._running[job] = None
                try:
                    await asyncio.wait([job])
                finally:
                    del self._running[job]
                    job.cancel()
                if not job.cancelled():
                    return job.result()
        raise OSError(errno.ETIMEDOUT, "the disk does not answer")

    def suspend(self, suspended: bool) -> None:
        """While the disk hangs, readers are turned away, so that they try another broker."""
        self._suspended = suspended
        if suspended:
            for job in self._running:
                job.cancel()
