"""Copies records: one fetch at a time from each of the source's leaders, handed to the writer as it comes.

It stops rather than let the copy differ from the source in silence: if the source no longer has what was copied, or has
deleted what was not.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from skidway.client._connection.backoff import HEDGE_DELAY, RETRY_PAUSE
from skidway.client._connection.native import monotonic
from skidway.client._errors import LogTruncatedError, RecordsDeletedError, SkidwayError, UnavailableError, from_fault
from skidway.client._mirror.source import Fetched, Position, Source, SourceTopic
from skidway.client._mirror.writer import MirrorWriter, PartitionWriter
from skidway.wire.errors import Code, Fault

_WAIT_SECONDS = 0.5
_SHORT_WAIT_SECONDS = 0.01
_HEARTBEAT_SECONDS = 2.0
"""How often the brokers hear of a partition without new records. They show that as the time of last contact."""


@dataclass(eq=False, slots=True)
class Copy:
    """One partition."""

    topic: SourceTopic
    writer: PartitionWriter
    source_start: int = 0
    source_end: int | None = None
    """None until the source has confirmed that the copy can go on where it ends."""
    records: int = 0
    size_bytes: int = 0
    failing_since: float | None = None
    trouble: str = ""
    retry_at: float = 0.0
    reported_at: float = -math.inf
    served: int = 0
    is_fetching: bool = False

    @property
    def lag(self) -> int | None:
        return None if self.source_end is None else max(0, self.source_end - self.writer.acknowledged)

    def note_trouble(self, trouble: str) -> None:
        now = monotonic()
        self.failing_since, self.trouble = self.failing_since or now, trouble
        self.retry_at = now + min(HEDGE_DELAY, RETRY_PAUSE + (now - self.failing_since) / 10)


class Copier:
    def __init__(self, source: Source, writer: MirrorWriter, skip_deleted: bool, note: Callable[[str], None]) -> None:
        self.copies: dict[tuple[str, int], Copy] = {}
        self._source = source
        self._writer = writer
        self._skip_deleted = skip_deleted
        self._note = note
        self._turns = itertools.count(1)

    def stall(self) -> tuple[float, str]:
        """For how many seconds the worst partition has been failing, and why."""
        failing = [(copy.failing_since, copy) for copy in self.copies.values() if copy.failing_since is not None]
        if not failing:
            return 0.0, ""
        since, worst = min(failing, key=lambda pair: pair[0])
        return monotonic() - since, f"cannot read {worst.writer} from {self._source.name} ({worst.trouble})"

    async def run(self, tasks: asyncio.TaskGroup) -> None:
        """Starts a task for each leader that has something to fetch, and has none."""
        fetching: dict[int, asyncio.Task[None]] = {}
        while True:
            for copy in self.copies.values():
                leader = self._source.leader(copy.topic.name, copy.writer.index)
                if leader is None:
                    copy.note_trouble("it has no leader")
                elif leader not in fetching or fetching[leader].done():
                    fetching[leader] = tasks.create_task(self._fetch_from(leader))
            await asyncio.sleep(2 * RETRY_PAUSE + len(self.copies) / 10_000)

    async def _fetch_from(self, leader: int) -> None:
        source, writer = self._source, self._writer
        while led := [copy for key, copy in self.copies.items() if source.leader(*key) == leader]:
            now = monotonic()
            ready = [copy for copy in led if copy.writer.has_room and copy.retry_at <= now and not copy.is_fetching]
            if not ready or not writer.has_room:
                await writer.changed.wait_for(RETRY_PAUSE)
                continue
            # Those that were left out may be ready in a moment, and must not wait for records of the others.
            is_urgent = len(ready) < len(led) or any(copy.source_end is None for copy in ready)
            ready.sort(key=lambda copy: copy.served)
            await self._fetch(leader, ready, _SHORT_WAIT_SECONDS if is_urgent else _WAIT_SECONDS)

    async def _fetch(self, leader: int, copies: list[Copy], wait: float) -> None:
        positions = [Position(c.topic, c.writer.index, c.writer.next_offset, c.writer.source_epoch) for c in copies]
        for copy in copies:
            copy.is_fetching = True
        try:
            results = await self._source.fetch(leader, positions, wait)
        except UnavailableError as error:
            results = [Fetched(0, fault=Fault(Code.UNAVAILABLE, str(error)))] * len(copies)
        now = monotonic()
        for copy, fetched in zip(copies, results, strict=True):
            copy.is_fetching = False
            if self.copies.get((copy.topic.name, copy.writer.index)) is not copy:
                continue
            if fetched.fault is None:
                self._take(copy, fetched, now)
            elif (failure := self._on_fault(copy, fetched, fetched.fault)) is not None:
                raise failure

    def _take(self, copy: Copy, fetched: Fetched, now: float) -> None:
        writer, end = copy.writer, max(fetched.end_offset, fetched.next_offset)
        has_batches = fetched.next_offset > writer.next_offset
        has_news = (fetched.start_offset, end) != (copy.source_start, copy.source_end)
        copy.source_start, copy.source_end, copy.failing_since = fetched.start_offset, end, None
        if has_batches:
            copy.served = next(self._turns)
            copy.records += fetched.records
            copy.size_bytes += sum(map(len, fetched.pieces))
        elif writer.pending_bytes or not (has_news or now - copy.reported_at >= _HEARTBEAT_SECONDS):
            return
        copy.reported_at = now
        writer.write(
            # A piece keeps its whole reply in memory, which is too long while its partition cannot be written.
            fetched.pieces if writer.failing_since is None else list(map(bytes, fetched.pieces)),
            fetched.next_offset,
            source_epoch=fetched.last_epoch,
            source_start=fetched.start_offset,
            source_end=end,
        )

    def _on_fault(self, copy: Copy, fetched: Fetched, fault: Fault) -> SkidwayError | None:
        writer, offset, source = copy.writer, copy.writer.next_offset, self._source.name
        is_outside = fault.code is Code.OFFSET_OUT_OF_RANGE
        if is_outside and offset < fetched.start_offset:
            return self._pass_deleted(copy, fetched.start_offset)
        if fault.code is Code.LOG_TRUNCATED or (is_outside and offset > fetched.end_offset):
            evidence = f"it ends at offset {fetched.end_offset}" if is_outside else fault.message
            error = LogTruncatedError(
                f"The source was cut back: {writer} at {source} no longer has all that was copied up to offset "
                f"{offset} ({evidence}). Promote the copy to keep it, or delete it here to copy the topic anew.",
                code=Code.LOG_TRUNCATED.name,
            )
            error.topic, error.partition, error.offset = copy.topic.name, writer.index, offset
            return error
        if is_outside or fault.code.retriable:
            copy.note_trouble(fault.message)
            return None
        return from_fault(fault, f"Cannot read {writer} from {source} at offset {offset}: {fault}.")

    def _pass_deleted(self, copy: Copy, start: int) -> SkidwayError | None:
        writer, offset = copy.writer, copy.writer.next_offset
        if not offset and copy.source_end is None:  # A new copy simply begins where the source does.
            if writer.topic.epoch > 1:
                self._note(f"The copy of {writer} begins at offset {start}: the source has deleted all before it.")
        else:
            gone = f"Offsets {offset} to {start - 1} of {writer} were deleted at the source before they were copied"
            if not self._skip_deleted:
                error = RecordsDeletedError(
                    f"{gone}. Pass --skip-deleted to go on without them.", code=Code.OFFSET_OUT_OF_RANGE.name
                )
                error.topic, error.partition, error.offset = copy.topic.name, writer.index, offset
                error.missing = start - offset
                return error
            self._note(f"{gone}, and are skipped.")
        writer.write([], start, source_start=start)
        return None
