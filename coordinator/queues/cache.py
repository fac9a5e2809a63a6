"""The bytes of unfinished records. Only those that are here can be leased, so an unreadable one costs no attempt.

Past its budget the cache first lets go of the records that cannot be used yet, beginning with those furthest ahead in
their partitions. Only then does it drop records that are ready, the newest first.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable

from skidway.coordinator.queues.budgets import Usage
from skidway.coordinator.queues.chunks import Chunk
from skidway.coordinator.queues.pages import Page, State

_HUNGRY_PAUSE = 0.05


class ChunkCache:
    def __init__(self, usage: Usage, refresh: Callable[[Page], None]) -> None:
        self._usage = usage
        self._bytes = usage.cache_bytes
        self._refresh = refresh
        self._pages: OrderedDict[Page, None] = OrderedDict()
        self._owed_bytes = 0
        """After ready records were dropped: what must be used up before reading more would be worth while."""
        self._overflowed_at = -math.inf

    def may_load(self, now: float, is_hungry: bool) -> bool:
        """`is_hungry` says that a worker waits, and nothing here suits it."""
        return self._owed_bytes <= 0 or not self._pages or (is_hungry and now >= self.hungry_load_at)

    @property
    def hungry_load_at(self) -> float:
        return self._overflowed_at + _HUNGRY_PAUSE

    def admit(self, page: Page, chunk: Chunk) -> None:
        if not chunk.mask & page.unfinished & ~page.loaded:
            return
        chunk.keys = chunk.delays = None
        self._replace(page, page.chunks_of(chunk.mask), [chunk])
        self._pages.move_to_end(page)

    def used(self, page: Page, size: int) -> None:
        self._pages.move_to_end(page)
        self._owed_bytes -= size
        self._overflowed_at = -math.inf

    def release(self, page: Page, finished: int) -> None:
        if finished & page.loaded:
            where = page.chunks_of(finished)
            self._replace(page, where, [chunk for chunk in page.chunks[where] if chunk.mask & page.unfinished])

    def clear(self, page: Page) -> None:
        self._replace(page, slice(None), [])

    def evict(self, now: float) -> None:
        limit = self._usage.cache_limit()
        if self._bytes.used <= limit:
            return
        for page in sorted(self._pages, key=lambda page: page.partition.bases[0] - page.base):
            if self._bytes.used <= limit * 7 // 8:
                return
            self._shrink(page)
        for page in reversed(list(self._pages)):
            while page.chunks and self._bytes.used > limit * 7 // 8 and len(self._pages) + len(page.chunks) > 2:
                self._replace(page, slice(-1, None), [])
                self._owed_bytes, self._overflowed_at = limit // 2, now
            self._refresh(page)
            if page.chunks:
                return

    def _shrink(self, page: Page) -> None:
        masks = page.masks
        usable = (page.fresh | masks[State.DUE] | masks[State.DUE_ALONE]) & page.grantable
        usable |= masks[State.DEAD] & ~page.unwritable
        if page.loaded & ~usable:
            kept = [c if c.mask & usable == c.mask else c.only(c.mask & usable) for c in page.chunks if c.mask & usable]
            self._replace(page, slice(None), kept)
            self._refresh(page)

    def _replace(self, page: Page, where: slice, chunks: list[Chunk]) -> None:
        size = 0
        for chunk in page.chunks[where]:
            page.loaded &= ~chunk.mask
            size -= chunk.memory
        for chunk in chunks:
            page.loaded |= chunk.mask
            size += chunk.memory
        page.chunks[where] = chunks
        self._bytes.add(size)
        if page.chunks:
            self._pages[page] = None
        else:
            self._pages.pop(page, None)
