"""Reads every log through, after start-up and then daily, so that damage is found while a replica can still mend it.

The reading is done off the loop, where a truncation can make good data look bad. So it only raises suspicions, and
the log checks each again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import partial

import structlog

from skidway.broker.storage.disk import Disk
from skidway.broker.storage.epochs import Epochs
from skidway.broker.storage.log import Log
from skidway.broker.storage.scan import Batch, Hole, walk_segment
from skidway.broker.storage.segment import NO_TIMESTAMP, Mark, Segment
from skidway.broker.storage.work import Worker

logger = structlog.get_logger()

INTERVAL_MS = 86_400_000
BYTES_PER_CALL = 32 * 1024 * 1024
_STEP_BYTES = 2 * 1024 * 1024
_BATCH_COST_BYTES = 4096  # Small batches cost interpreter time, not disk time.
_STEP_COST_BYTES = 64 * 1024


class Scrubber:
    def __init__(self, disk: Disk, worker: Worker) -> None:
        self._disk = disk
        self._worker = worker
        self._began_ms: int | None = None
        self._queue: deque[tuple[Log, Segment, int]] = deque()  # Each with the offset to stop at.
        self._resume: tuple[int, Mark] | None = None  # The log's cuts, and the place in the first segment queued.

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    async def advance(self, logs: Iterable[Log], now_ms: int) -> None:
        if not self._queue and (self._began_ms is None or abs(now_ms - self._began_ms) >= INTERVAL_MS):
            self._began_ms = now_ms
            self._queue.extend((log, s, s.next_offset) for log in logs for s in log.state.segments if s.size)
        budget = BYTES_PER_CALL
        while self._queue and budget > 0:
            log, segment, stop_offset = self._queue[0]
            try:
                budget -= await self._step(log, segment, stop_offset)
            except OSError as error:
                logger.error("cannot read a segment to check it", file=segment.path, error=str(error))
                self._resume = None
            if self._resume is None:
                self._queue.popleft()

    async def _step(self, log: Log, segment: Segment, stop_offset: int) -> int:
        state = log.state
        cuts, mark = self._resume if self._resume and self._resume[0] == state.cuts else (state.cuts, segment.start)
        if log.durability.retired or not state.holds(segment):
            self._resume = None
            return 0
        items = walk_segment(self._disk, segment, Epochs(state.epochs.entries).agrees, mark)
        cost, reached, suspect = await self._worker.run(partial(_check, items))
        if suspect is not None and not log.durability.retired and state.cuts == cuts and state.holds(segment):
            await log.examine(suspect)
        self._resume = (cuts, reached) if reached and reached.offset < stop_offset else None
        return cost


def _check(items: Iterable[Batch | Hole]) -> tuple[int, Mark | None, int | None]:
    """The cost, where to go on from unless the segment is done, and an offset that looks damaged."""
    cost = _STEP_COST_BYTES
    for item in items:
        if isinstance(item, Hole):
            return _STEP_BYTES, Mark(item.end_offset or 0, item.end_position, NO_TIMESTAMP), item.offset
        cost += max(item.header.size, _BATCH_COST_BYTES)
        if cost >= _STEP_BYTES:
            return cost, Mark(item.header.next_offset, item.position + item.header.size, NO_TIMESTAMP), None
    return cost, None, None
