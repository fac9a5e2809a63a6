"""Finds a log's aborted transactions for its readers, and derives them again where they are not known."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import structlog

from skidway.broker.storage.abort_index import Aborted, BadAbortIndex
from skidway.broker.storage.cold_reads import CachedOnly, ColdReads
from skidway.broker.storage.disk import Disk, NotCached, Readable
from skidway.broker.storage.reader import Reader
from skidway.broker.storage.rescan import Rescan
from skidway.broker.storage.segment import Segment
from skidway.broker.storage.state import LogState, Rescanned
from skidway.broker.storage.transactions import NOWHERE

logger = structlog.get_logger()

_ENTRIES_ON_THE_LOOP = 2000

OnWorker = Callable[[int, Callable[[Reader], Rescan]], Awaitable[Rescan]]


def find_aborted(disk: Readable, segments: Iterable[Segment], offset: int, end_offset: int) -> list[Aborted]:
    """The aborted transactions that have a batch or their marker among these offsets. Raises BadAbortIndex."""
    return [entry for entry in _candidates(disk, segments, offset, end_offset) if entry.first_offset < end_offset]


def _candidates(disk: Readable, segments: Iterable[Segment], offset: int, end_offset: int) -> Iterator[Aborted]:
    for segment in segments:
        if segment.aborts is not None and segment.aborts.may_concern(offset, end_offset):
            for entry in segment.aborts.entries_from(disk, segment.aborts_file, offset):
                yield entry
                if entry.stable_offset >= end_offset:
                    return


class TransactionReader:
    """The answers are complete below the last stable offset. Its methods raise OSError if the disk fails."""

    __slots__ = ("_cold_reads", "_disk", "_on_worker", "_rebuilding", "_state")

    def __init__(self, disk: Disk, cold_reads: ColdReads, state: LogState, on_worker: OnWorker) -> None:
        self._disk = disk
        self._cold_reads = cold_reads
        self._state = state
        self._on_worker = on_worker
        self._rebuilding = asyncio.Lock()

    def aborted(self, offset: int, end_offset: int) -> list[Aborted]:
        """As `find_aborted`. Raises `NotCached` rather than hold up the event loop."""
        candidates = _candidates(CachedOnly(self._disk), self._segments_from(offset), offset, end_offset)
        try:
            entries = list(islice(candidates, _ENTRIES_ON_THE_LOOP))
        except BadAbortIndex:
            raise NotCached from None
        if len(entries) == _ENTRIES_ON_THE_LOOP:
            raise NotCached
        return [entry for entry in entries if entry.first_offset < end_offset]

    async def aborted_from_disk(self, offset: int, end_offset: int, check: Callable[[], None]) -> list[Aborted]:
        """`check` raises once the log is out of use."""
        state = self._state
        while True:
            check()
            indexed = [s for s in self._segments_from(offset) if s.aborts and s.aborts.may_concern(offset, end_offset)]
            if not indexed:
                return []
            indexes = {segment.base_offset: (segment, segment.aborts, segment.path) for segment in indexed}
            copies = [segment.copy() for segment in indexed]
            try:
                return await self._cold_reads.run(partial(find_aborted, self._disk, copies, offset, end_offset))
            except BadAbortIndex as bad:
                segment, index, path = indexes[bad.base_offset]
            async with self._rebuilding:
                if state.holds(segment) and segment.aborts is index and segment.path == path:
                    await self._rebuild(segment)

    async def rescan(self, end_offset: int) -> Rescanned | None:
        """For a log that is to end there. None if it has changed beneath the scan."""
        segment = self._segments_from(end_offset)[0]
        rescan = await self._read_on(Rescan.of(segment, self._state.start_offset), segment, end_offset)
        return None if rescan is None else rescan.result()

    async def _rebuild(self, segment: Segment) -> None:
        logger.warning("rebuilding a missing or wrong index", file=segment.aborts_file.path)
        rescan: Rescan | None = Rescan.of(segment, self._state.start_offset)
        # More transactions may be aborted meanwhile.
        while rescan and segment.aborts and rescan.offset <= segment.aborts.last_marker:
            rescan = await self._read_on(rescan, segment, segment.next_offset, NOWHERE)
        if rescan:
            self._state.replace_aborts(segment, rescan.aborted)

    async def _read_on(
        self, rescan: Rescan, segment: Segment, end_offset: int, high_watermark: int | None = None
    ) -> Rescan | None:
        state = self._state
        before = state.cuts, state.rewrites, state.start_offset
        watermark, now_ms = high_watermark or state.high_watermark, segment.last_write_ms
        while rescan.offset < end_offset:
            step = partial(rescan.step, end_offset=end_offset, high_watermark=watermark, now_ms=now_ms)
            rescan = await self._on_worker(rescan.offset, step)
            if before != (state.cuts, state.rewrites, state.start_offset):
                return None
        return rescan

    def _segments_from(self, offset: int) -> list[Segment]:
        return self._state.segments[self._state.segment_number(offset) :]
