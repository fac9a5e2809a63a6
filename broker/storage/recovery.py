"""Rebuilds a log's state at start-up from its state file and the batches written since.

Only what a crash can explain is cut: a bad stretch, above the offset recorded as flushed, that ends its file or holds
a sector that was never written. Any other bad stretch is damage; it is reported, and what follows it is kept.
`examine` only reads, so a directory can be refused, or inspected, untouched.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import structlog

from skidway.broker.storage.checkpoint import Progress
from skidway.broker.storage.disk import Disk
from skidway.broker.storage.epochs import Epochs
from skidway.broker.storage.files import DamagedFile, list_if_present, read_checked, remove_if_present, size_if_present
from skidway.broker.storage.layout import AUXILIARY_NAME, SEGMENT_NAME, START_MARK_NAME, STATE, LogName
from skidway.broker.storage.reader import Reader, rebuild_index
from skidway.broker.storage.rescan import Rescan
from skidway.broker.storage.scan import Batch, Hole, Scanner, walk_segment
from skidway.broker.storage.segment import Mark, Segment
from skidway.broker.storage.state import Damage, LogState
from skidway.wire.batch import CONTROL

logger = structlog.get_logger()

_SECTOR_BYTES = 512


@dataclass(slots=True)
class Findings:
    state: LogState
    flushed_offset: int = 0
    saved_offset: int | None = None
    sync_failed: bool = False
    needs_settling: bool = False
    repairs: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)  # Of data that had been flushed.
    leftovers: list[str] = field(default_factory=list)
    bad_indexes: list[Segment] = field(default_factory=list)


def examine(disk: Disk, name: LogName, progress: Progress | None, now_ms: int) -> Findings:
    """`progress` is None if the checkpoint is lost. Raises NewerFormat or OSError."""
    return _Examination(disk, name, progress, now_ms).run()


class _Examination:
    def __init__(self, disk: Disk, name: LogName, progress: Progress | None, now_ms: int) -> None:
        self._disk = disk
        self._now_ms = now_ms
        self._compacted = False
        self._rescan_from: list[int] = []
        self._names = list_if_present(disk, name.directory)
        self._bases = [int(match[1]) for entry in self._names if (match := SEGMENT_NAME.fullmatch(entry))]
        try:
            payload = read_checked(disk, f"{name.directory}/{STATE}")
            self._state_lost = payload is None and (progress is None or progress.has_state_file)
        except DamagedFile:
            payload, self._state_lost = None, True
        progress = progress or Progress()
        if payload is not None:
            state = LogState.decode(name, payload)
        elif self._state_lost:
            state = LogState.empty(name, self._bases[0] if self._bases else progress.start_offset, progress.cuts)
        else:
            state = LogState.empty(name)
        self._state = state
        self._progress = progress if progress.cuts == state.cuts else Progress()
        self._flushed = max(state.end_offset, self._progress.flushed_offset)
        # The epochs that are on record, and so can be checked exactly, are those of the flushed batches.
        newer = [entry for entry in self._progress.epochs if entry[0] > state.epochs.last]
        self._recorded_epochs = Epochs([*state.epochs.entries, *newer])
        self._found = Findings(state, saved_offset=None if payload is None else state.end_offset)

    def run(self) -> Findings:
        state, found, progress = self._state, self._found, self._progress
        if self._state_lost:
            found.repairs.append("its state file is missing or damaged, and was rebuilt from the batches")
            found.needs_settling = True
            if progress.flushed_offset > 0 and progress.start_offset < state.start_offset:
                found.losses.append(f"offsets {progress.start_offset} to {state.start_offset - 1} are missing")
        self._follow_start_marks()
        if progress.start_offset > state.start_offset:
            state.raise_start(progress.start_offset)
        state.drop_segments_before_start()
        saved_damage = state.take_damage()
        may_go_on = self._check_saved_segments(saved_damage)
        self._review_damage(saved_damage)
        if may_go_on:
            self._replay()
        if state.end_offset < self._flushed:
            found.losses.append(f"it was flushed up to offset {self._flushed}, but now ends at {state.end_offset}")
            found.needs_settling = True
        if self._state_lost and self._compacted:  # How far compaction got is lost too, so assume the most.
            state.note_purge(state.end_offset)
        self._find_leftovers()
        state.set_high_watermark(max(state.high_watermark, progress.high_watermark))
        if state.end_offset < state.start_offset:
            state.reset(state.start_offset, state.purged_below, keep_producers=True)
            found.needs_settling = True
        elif self._rescan_from:
            self._rescan(min(self._rescan_from))
        state.raise_start(state.start_offset)
        found.flushed_offset = min(self._flushed, state.end_offset)
        # A disk that fails a sync may also refuse the checkpoint that says so. No unflushed batch is trusted, then.
        found.sync_failed = progress.sync_failed or found.flushed_offset < state.end_offset
        if found.needs_settling:
            state.note_cut()
        return found

    def _follow_start_marks(self) -> None:
        """A mark counts until a state is saved that has caught up with it, or has been cut since."""
        state, saved_start = self._state, self._state.start_offset
        for mark in filter(None, map(START_MARK_NAME.fullmatch, self._names)):
            if int(mark[1]) > saved_start and int(mark[2]) >= state.cuts:
                state.raise_start(max(state.start_offset, int(mark[1])))
            else:
                self._found.leftovers.append(f"{state.name.directory}/{mark[0]}")
        if state.start_offset > saved_start:
            # The removed files may have been the only link from the saved state to segments that began since.
            base = max((base for base in self._bases if base <= state.start_offset), default=state.start_offset)
            if base > state.segments[-1].base_offset:
                state.skip_to_segment(base)

    def _check_saved_segments(self, damage: list[Damage]) -> bool:
        """Reads only segments that are too short or were damaged. Returns whether the log may go on past them."""
        state, disk = self._state, self._disk
        for segment in state.segments:
            if segment.version and size_if_present(disk, segment.staged_path) is not None:
                segment.set_staged(True)
                self._found.needs_settling = True
            size = size_if_present(disk, segment.path) or 0
            if size < segment.size:
                if segment is state.segments[-1] and segment.base_offset >= max(self._bases, default=0):
                    self._rescan_from += [segment.base_offset] if state.transactions else []
                    state.cut_to_file(Scanner(disk, segment, size, state.epochs.agrees).walk(segment.start))
                    return False
                self._found.losses.append(f"{segment.path} has {size} of its {segment.size} bytes")
            if size < segment.size or any(a < segment.next_offset and segment.base_offset < b for a, b in damage):
                for item in walk_segment(disk, segment, state.epochs.agrees, segment.start):
                    if isinstance(item, Hole):
                        state.note_damage(item.offset, item.end_offset or 0)
            if not segment.index_looks_sound(disk):
                self._found.bad_indexes.append(segment)
        return True

    def _review_damage(self, saved: list[Damage]) -> None:
        """A range may include sound batches of transactions whose markers the bad bytes could have held."""
        state = self._state
        for start, end in saved:
            if not any(a < end and start < b for a, b in state.damage):
                self._rescan_from.append(start)  # The file was restored, and its batches have never been taken in.
            elif state.transactions:
                state.note_damage(start, min(end, state.end_offset))

    def _rescan(self, offset: int) -> None:
        state = self._state
        reader = Reader(self._disk, state, lambda: None)
        rescan = Rescan.of(reader.segment_of(max(offset, state.start_offset)), state.start_offset)
        while rescan.offset < state.end_offset:
            rescan = rescan.step(reader, state.end_offset, state.high_watermark, self._now_ms)
        state.adopt(rescan.result())

    def _epoch_fits(self, offset: int, epoch: int) -> bool:
        recorded = self._recorded_epochs.span_at(offset)[0]
        if recorded is not None and offset < self._flushed:
            return epoch == recorded
        return epoch >= max(0, self._state.epochs.last)

    def _replay(self) -> None:
        state = self._state
        while True:
            segment = state.segments[-1]
            size = size_if_present(self._disk, segment.path) or 0
            tail = self._replay_segment(segment, size)
            following = next(
                (base for base in self._bases if base > segment.base_offset and base >= state.end_offset), None
            )
            if following is not None and (
                following <= self._flushed or self._state_lost or following == state.end_offset
            ):
                if following > state.end_offset:
                    if tail is None or tail.cut_short:
                        self._found.losses.append(f"offsets {state.end_offset} to {following - 1} are missing")
                    self._keep_damage(Hole(segment.size, max(size, segment.size), state.end_offset, following))
                state.add_segment(following)
                continue
            if tail is not None and tail.offset < self._flushed and not tail.cut_short:
                self._keep_damage(tail._replace(end_offset=self._flushed))
            elif tail is not None:
                self._found.repairs.append(f"cut a torn tail of {size - tail.position} bytes at offset {tail.offset}")
                self._found.needs_settling = True
            return

    def _replay_segment(self, segment: Segment, size: int) -> Hole | None:
        """Takes in the batches after the segment's known end. Returns the bad stretch at which they stop, if any."""
        state, start = self._state, Mark(segment.next_offset, segment.size, segment.max_timestamp)
        for item in Scanner(self._disk, segment, size, self._epoch_fits).walk(start):
            if isinstance(item, Batch):
                header = item.header
                state.note_batch(header, item.data, header.leader_epoch, self._now_ms)
                if header.attributes & CONTROL:  # Or every marker of a long log would be kept until its end.
                    state.set_high_watermark(max(state.high_watermark, self._progress.high_watermark))
                self._compacted |= header.count <= header.last_offset_delta
            elif item.end_offset is None or (item.offset >= self._flushed and self._was_never_written(segment, item)):
                return item
            else:
                self._keep_damage(item)
        return None

    def _keep_damage(self, hole: Hole) -> None:
        self._state.note_lost_batches(hole, self._recorded_epochs.entries, self._now_ms)

    def _was_never_written(self, segment: Segment, hole: Hole) -> bool:
        """A power cut can keep a later page and lose an earlier one, which then reads as zeros."""
        position = hole.position
        while position < hole.end_position:
            sector = self._disk.read(segment.path, position, _SECTOR_BYTES - position % _SECTOR_BYTES)
            if not any(sector):
                return True
            position += len(sector)
        return False

    def _find_leftovers(self) -> None:
        state, found = self._state, self._found
        known = {path for s in (*state.segments, *state.obsolete) for path in (s.path, *s.index_paths)}
        for entry in self._names:
            path = f"{state.name.directory}/{entry}"
            if path in known:
                continue
            if match := SEGMENT_NAME.fullmatch(entry):
                # The log could grow to its base offset, and it would then pass for the next segment.
                state.add_obsolete(int(match[1]))
                found.needs_settling = True
            elif AUXILIARY_NAME.fullmatch(entry):
                found.leftovers.append(path)


def repair(disk: Disk, found: Findings) -> None:
    """Reports the findings, and mends the files that the log does not depend on."""
    state = found.state
    directory = state.name.directory
    for text in found.repairs:
        logger.warning("log repaired", log=directory, detail=text)
    for text in found.losses:
        logger.error("flushed records are missing", log=directory, detail=text)
    for segment in found.bad_indexes:
        if state.holds(segment):
            rebuild_index(disk, state, segment)
            segment.store_marks(disk, at_least=1)
    try:
        if found.leftovers:
            disk.sync_dir(directory)  # The state file that disowns them may not be durable yet.
        for path in found.leftovers:
            remove_if_present(disk, path)
    except OSError as error:
        logger.error("cannot remove a log's leftover files", log=directory, error=str(error))
