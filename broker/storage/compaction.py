"""Keeps each key's newest record in the closed segments below the last stable offset, and drops aborted ones.

A pass maps the keys of the uncompacted part, as many as fit in its map, and then rewrites the segments up to there,
oldest first, so that a tombstone never goes before the records that it deletes. Each rewritten segment is committed
by saving the log's state. The work is done off the loop in steps of a few milliseconds, which is how it shares the
interpreter, and any truncation voids it.
"""

from __future__ import annotations

import errno
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from skidway.broker.storage.abort_index import AbortedBatches, BadAbortIndex
from skidway.broker.storage.disk import Disk
from skidway.broker.storage.epochs import Epochs
from skidway.broker.storage.files import remove_if_present
from skidway.broker.storage.log import Log
from skidway.broker.storage.record_filter import RecordFilter, Tombstones, emptied, made_plain
from skidway.broker.storage.reserve import reserve_bytes
from skidway.broker.storage.scan import Batch, walk_segment
from skidway.broker.storage.segment import Segment, fillers
from skidway.broker.storage.transaction_reader import find_aborted
from skidway.broker.storage.work import Worker
from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.wire.batch import CONTROL, TRANSACTIONAL, read_header

# Work is counted in records; these are the other costs in that unit.
_STEP_WORK = 1000
_BATCH_WORK = 4
_COMMIT_WORK = 2000
_BYTES_PER_WORK = 1024

_WRITE_BYTES = 256 * 1024
_IDLE_REWRITE_BYTES_PER_MS = 500


def eligible_segments(log: Log, config: TopicConfig, expiry_ms: int) -> list[Segment]:
    """Closed, stable, after any damage, which cannot be copied, and before any that min.compaction.lag.ms keeps."""
    state = log.state
    after = state.damage[-1].end_offset if state.damage else 0
    stable_offset = state.stable_offset
    segments = [s for s in state.segments[:-1] if after <= s.base_offset and s.next_offset <= stable_offset]
    if lag_ms := config.min_compaction_lag_ms:
        return list(takewhile(lambda s: max(s.max_timestamp, s.last_write_ms) <= expiry_ms - lag_ms, segments))
    return segments


def is_due(log: Log, config: TopicConfig, now_ms: int, expiry_ms: int, last_pass_ms: int | None) -> bool:
    """A pass rewrites everything, so it waits for new data or for time in proportion to what is already compact."""
    segments = eligible_segments(log, config, expiry_ms)
    uncompacted = [segment for segment in segments if segment.next_offset > log.state.compacted_below]
    dirty = sum(segment.size for segment in uncompacted)
    clean = sum(segment.size for segment in segments) - dirty
    if dirty and dirty >= config.min_cleanable_dirty_ratio * (dirty + clean):
        return True
    if dirty and now_ms - uncompacted[0].first_write_ms >= config.max_compaction_lag_ms:
        return True
    if last_pass_ms is not None and 0 <= now_ms - last_pass_ms < clean // _IDLE_REWRITE_BYTES_PER_MS:
        return False
    keep_from = _keep_tombstones_from(log)
    return dirty > 0 or any(
        (segment.purge_due_ms is not None and segment.purge_due_ms <= expiry_ms)
        or (segment.held_tombstone is not None and (keep_from is None or segment.held_tombstone < keep_from))
        for segment in segments
    )


def _keep_tombstones_from(log: Log) -> int | None:
    # The records that a tombstone deletes may lie in or before the damage, out of reach.
    return 0 if log.damage else log.keep_tombstones_from


class _MetDamage(Exception):
    def __init__(self, offset: int) -> None:
        self.offset = offset


@dataclass(slots=True)
class _Output:
    """A staged segment that is to replace its sources."""

    disk: Disk
    segment: Segment
    sources: list[Segment] = field(default_factory=list)
    tombstones: Tombstones = field(default_factory=Tombstones)
    pending: bytearray = field(default_factory=bytearray)
    gap_epoch: int = -1
    gap_end: int = 0  # Offsets from the segment's end up to here have been dropped, and need a filler.
    changed: bool = False

    def drop(self, batch: Batch) -> None:
        # An epoch gets a filler of its own, so that a follower copying this log learns where each began.
        if batch.header.leader_epoch != self.gap_epoch:
            self.close_gap()
        self.gap_epoch, self.gap_end = batch.header.leader_epoch, batch.header.next_offset

    def keep(self, batch: bytes) -> None:
        self.close_gap()
        self._add(batch)

    def close_gap(self) -> None:
        for filler in fillers(self.segment.next_offset, self.gap_end, self.gap_epoch):
            self._add(filler)

    def _add(self, batch: bytes) -> None:
        header = read_header(batch)
        self.segment.note(header.size, header.next_offset, header.max_timestamp)
        self.pending += batch
        if len(self.pending) >= _WRITE_BYTES:
            self.write()

    def write(self) -> None:
        space = self.disk.space()
        # Compaction frees space, so it may borrow half the reserve.
        if space.total_bytes and space.free_bytes - len(self.pending) < reserve_bytes(space) // 2:
            raise OSError(errno.ENOSPC, "the disk is too full to compact")
        self.disk.write(self.segment.path, self.segment.size - len(self.pending), bytes(self.pending))
        self.pending.clear()
        self.segment.store_marks(self.disk)


class Compaction:
    """One pass over one log. Call `step` until `finished`, or `abandon` it."""

    def __init__(self, disk: Disk, worker: Worker, log: Log, config: TopicConfig, now_ms: int, expiry_ms: int) -> None:
        state = log.state
        self.log = log
        self.finished = False
        self.interrupted = False
        """The result of a step was lost, so it can only be abandoned."""
        self._disk = disk
        self._worker = worker
        self._cuts = state.cuts
        self._start_offset = state.start_offset
        self._damaged_ranges = len(state.damage)
        self._segments = eligible_segments(log, config, expiry_ms)
        self._min_lag_ms = config.min_compaction_lag_ms
        self._remaining = self._segments[:]
        self._segment_bytes = config.segment_bytes
        self._compacted_below = state.compacted_below
        self._epochs = Epochs(state.epochs.entries)
        self._retriable = state.producers.retriable_offsets()
        self._last_markers = {marker.offset for marker in state.transactions.markers.values()}
        self._abort_indexes = [segment.copy() for segment in state.segments if segment.aborts]
        self._filter = RecordFilter(now_ms, expiry_ms, config.delete_retention_ms, _keep_tombstones_from(log))
        self._version = state.next_serial()
        self._output: _Output | None = None
        self._looking_at = self._segments[0]
        self._steps = self._run()

    async def step(self) -> int:
        """Returns the work done. After an error the pass must be abandoned."""
        if self._is_void():
            await self.abandon()
            return 0
        try:
            work, output = await self._worker.run(self._advance)
        except _MetDamage as damage:
            if not self._is_void():
                await self.log.examine(damage.offset)
            await self.abandon()
            return _STEP_WORK
        except BadAbortIndex:
            if not self._is_void():  # Looking rebuilds it.
                await self.log.aborted_from_disk(self._looking_at.base_offset, self._looking_at.next_offset)
            await self.abandon()
            return _STEP_WORK
        if self._is_void() or (output and not self._may_purge(output.tombstones)):
            await self.abandon()
        elif output:
            await self._commit(output)
            work += _COMMIT_WORK
        return work

    async def abandon(self) -> None:
        self.finished = True
        await self._worker.run(self._discard)

    def _is_void(self) -> bool:
        log, state = self.log, self.log.state
        if log.durability.retired or state.cuts != self._cuts or log.config is None or not log.config.compacts:
            return True
        if self.interrupted or log.config.min_compaction_lag_ms > self._min_lag_ms:
            return True
        if len(state.damage) < self._damaged_ranges:  # What this pass left out can now be reached.
            return True
        return bool(self._remaining) and not state.holds(self._remaining[0])

    def _may_purge(self, tombstones: Tombstones) -> bool:
        keep_from = _keep_tombstones_from(self.log)
        return keep_from is None or tombstones.purged_below <= keep_from

    async def _commit(self, output: _Output) -> None:
        state, segment = self.log.state, output.sources[0]
        self._output = None
        del self._remaining[: len(output.sources)]
        if output.changed:
            segment = output.segment
            state.replace_segments(output.sources, segment)
            state.note_purge(output.tombstones.purged_below)
            self.log.reader.forget_positions()
        state.note_tombstones(segment, output.tombstones.next_due_ms, output.tombstones.first_held)
        if segment.next_offset >= self._filter.mapped_below:
            # Once min.compaction.lag.ms has been raised, a pass can end before an earlier one did.
            state.note_compacted(max(self._filter.mapped_below, self._compacted_below))
            self.finished = True
            self._steps.close()  # It refers to this object, so the key map would stay until a garbage collection.
        if output.changed or self.finished:
            await self.log.durability.save()

    # What follows runs off the loop. It reads closed segments and writes only its own staged files.

    def _advance(self) -> tuple[int, _Output | None]:
        work = 0
        while work < _STEP_WORK:
            result = next(self._steps)
            if isinstance(result, _Output):
                return work, result
            work += result
        return work, None

    def _run(self) -> Generator[int | _Output, None, None]:
        yield from self._map_keys()
        sources = [segment for segment in self._segments if segment.base_offset < self._filter.mapped_below]
        sources.reverse()
        while sources:
            first = sources[-1]
            staged = Segment(first.directory, first.base_offset, first.base_offset, version=self._version, staged=True)
            staged.open_from = first.open_from
            output = self._output = _Output(self._disk, staged)
            self._disk.create(staged.path)
            while sources and (not output.sources or staged.size + sources[-1].size <= self._segment_bytes):
                yield from self._copy(sources.pop(), output)
            self._finish(output)
            yield output

    def _batches(self, segment: Segment) -> Iterator[Batch]:
        for item in walk_segment(self._disk, segment, self._epochs.agrees, segment.start):
            if isinstance(item, Batch):
                yield item
            elif item.end_offset is None or item.end_offset > self._start_offset:
                raise _MetDamage(item.offset)
            else:  # Nobody can ask for these offsets any more.
                for filler in fillers(item.offset, item.end_offset, self._epochs.span_at(item.offset)[0] or 0):
                    yield Batch(item.position, read_header(filler), filler)

    def _aborted_in(self, segment: Segment) -> AbortedBatches:
        self._looking_at = segment
        return AbortedBatches(find_aborted(self._disk, self._abort_indexes, segment.base_offset, segment.next_offset))

    def _map_keys(self) -> Generator[int, None, None]:
        for segment in self._segments:
            if segment.next_offset <= self._compacted_below:
                continue
            aborted = self._aborted_in(segment)
            for batch in self._batches(segment):
                header = batch.header
                has_keys = header.count and not header.attributes & CONTROL and not aborted.find(header)
                if has_keys and header.next_offset > self._compacted_below:
                    full_at = yield from self._filter.map_keys(batch, self._compacted_below)
                    if full_at is not None:
                        self._filter.mapped_below = full_at
                        return
                yield _BATCH_WORK + header.size // _BYTES_PER_WORK
        self._filter.mapped_below = self._segments[-1].next_offset

    def _copy(self, source: Segment, output: _Output) -> Generator[int, None, None]:
        output.sources.append(source)
        aborted = self._aborted_in(source)
        for batch in self._batches(source):
            header = batch.header
            if header.attributes & TRANSACTIONAL:
                result = yield from self._copy_transactional(batch, aborted, output)
            else:
                result = yield from self._filter.apply(batch, output.tombstones)
            if result is None and header.base_offset in self._retriable:
                result = emptied(header) if header.count else batch.data
            if result is None:
                output.drop(batch)
                output.changed |= header.count > 0
            else:
                output.keep(result)
                output.changed |= result is not batch.data
            yield _BATCH_WORK + header.size // _BYTES_PER_WORK

    def _copy_transactional(
        self, batch: Batch, aborted: AbortedBatches, output: _Output
    ) -> Generator[int, None, bytes | None]:
        header = batch.header
        abort, is_marker = aborted.find(header), header.attributes & CONTROL
        # A replica that copies this log needs each producer's last marker, to know a late one when it comes.
        if header.base_offset >= self._filter.mapped_below or header.base_offset in self._last_markers:
            result: bytes | None = batch.data
        elif abort and not is_marker:
            result = None
        else:
            result = yield from self._filter.apply(batch, output.tombstones)
            result = result if is_marker or result is None else made_plain(result)
        if abort and is_marker and result is not None:
            output.segment.note_abort(abort)
        return result

    def _finish(self, output: _Output) -> None:
        segment, sources = output.segment, output.sources
        output.close_gap()
        output.changed |= len(sources) > 1 or segment.size != sources[0].size
        if not output.changed:
            self._remove_output()
            return
        output.write()
        segment.first_write_ms = sources[0].first_write_ms
        segment.last_write_ms = max(source.last_write_ms for source in sources)
        self._disk.sync(segment.path)
        self._disk.sync_dir(segment.directory)

    def _discard(self) -> None:
        self._steps.close()
        self._remove_output()

    def _remove_output(self) -> None:
        if self._output is not None:
            remove_if_present(self._disk, self._output.segment.path)
            remove_if_present(self._disk, self._output.segment.index_path)
