"""Brings a log's files into line with its state in memory, in an order that a power cut cannot break.

The order is always: sync the batches, sync their names, replace the state file, and only then touch files that the
old state file needed. Every sync runs on a worker thread. The names of segments change only on the event loop, where
they are read. A cut changes the state in memory at once, and the log takes no writes until the cut is durable.
"""

from __future__ import annotations

import asyncio
import errno
from contextlib import suppress
from functools import partial

import structlog

from skidway.broker.storage.checkpoint import Progress
from skidway.broker.storage.disk import Disk, Offload
from skidway.broker.storage.files import parent_of, remove_if_present, size_if_present, write_checked
from skidway.broker.storage.layout import LOGS, STATE
from skidway.broker.storage.segment import BadIndex, Segment
from skidway.broker.storage.state import LogState, PendingSave, encode
from skidway.broker.storage.sync_groups import SyncGroups
from skidway.broker.storage.work import Worker

logger = structlog.get_logger()

# These come from opening the file. They say nothing about its pages, so the sync can be tried again.
_NOT_FROM_SYNC = (errno.EMFILE, errno.ENFILE, errno.ENOENT, errno.EACCES)
_COPY_BYTES = 1024 * 1024


class Durability:
    """Every method raises OSError if the disk fails, and can then be called again."""

    def __init__(self, disk: Disk, offload: Offload, state: LogState) -> None:
        self._disk = disk
        self._state = state
        self._directory = state.name.directory
        self._worker = Worker(offload)
        self._turn = asyncio.Lock()
        self._names_synced_at: Segment | None = None  # The newest segment when the directory was last synced.
        self._parents_synced = False
        self._trash: list[str] = []
        self._start_mark: str | None = None
        self._cut_segments: list[Segment] = []  # Their files may be longer than they are.
        self._undone: Segment | None = None  # A failed write was cut off its file, and that is not synced yet.
        self.flushed_offset = state.end_offset
        self.saved_offset: int | None = None  # The end offset in the state file, if there is one.
        self.unsettled = False  # The files may hold batches that the state has dropped.
        # After a failed sync the kernel may call pages clean that it never wrote, so a second sync proves nothing.
        self.sync_failure: OSError | None = None
        self.retired = False

    def resume(self, flushed_offset: int, saved_offset: int | None, unsettled: bool, sync_failed: bool) -> None:
        """Takes up what recovery has found."""
        self.flushed_offset, self.saved_offset, self.unsettled = flushed_offset, saved_offset, unsettled
        if unsettled:
            self._cut_segments.append(self._state.segments[-1])
        if sync_failed:
            self.sync_failure = OSError(errno.EIO, "before the last stop")

    @property
    def has_leftovers(self) -> bool:
        return bool(self._trash or self._state.obsolete)

    @property
    def blocks_writes(self) -> bool:
        """Whether a `flush` must come before the next write. After a failed sync, a `rewrite_unflushed` must too."""
        return self.unsettled or self._undone is not None or self.sync_failure is not None

    def progress(self) -> Progress:
        state = self._state
        saved, entries = self.saved_offset or 0, state.epochs.entries
        return Progress(
            state.cuts,
            state.start_offset,
            state.high_watermark,
            self.flushed_offset,
            self.saved_offset is not None,
            self.sync_failure is not None,
            tuple(entry for entry in entries if entry[1] >= saved) if entries and entries[-1][1] >= saved else (),
        )

    def create_file(self, segment: Segment) -> None:
        if size_if_present(self._disk, segment.path) is None:
            self._disk.make_dir(self._directory)
            self._disk.create(segment.path)
            self._names_synced_at = None

    def undo_write(self, segment: Segment) -> None:
        """Durably, or whole batches from the failed write could come back after a crash and take later offsets."""
        try:
            if self._disk.size(segment.path) > segment.size:
                self._disk.truncate(segment.path, segment.size)
                self._undone = segment
        except OSError:
            self._state.note_cut()
            self._cut_segments.append(segment)
            self.unsettled = True

    def note_cut(self) -> None:
        state = self._state
        self.unsettled = True
        self._cut_segments.append(state.segments[-1])
        if state.end_offset <= self.flushed_offset or not any(segment.size for segment in state.segments):
            self.flushed_offset = state.end_offset
            self.sync_failure = None

    async def flush(self, groups: SyncGroups | None = None) -> None:
        state = self._state
        wanted, cuts = state.end_offset, state.cuts
        if self.flushed_offset >= wanted and not self.blocks_writes:
            return
        async with self._turn:
            await self._settle()
            # A cut syncs all that it keeps.
            if self.flushed_offset < wanted and state.cuts == cuts:
                await self._sync_in_background(save=False, groups=groups)
            await self._settle()
            if not self.retired:  # Even with nothing to flush, or a caller that flushes until it can write would spin.
                self._raise_if_failed()

    async def save(self) -> None:
        """Flushes, replaces the state file, and removes what that makes obsolete."""
        async with self._turn:
            await self._settle()
            if self.retired:
                return
            if self._state.reshaped or self._state.unsaved_bytes or self._state.obsolete:
                await self._sync_in_background(save=True)
            await self._empty_trash()

    async def rewrite_unflushed(self) -> None:
        """After a failed sync, bytes can be readable yet not on the disk. Writing them again makes the next sync count.

        What the kernel has dropped since reads back wrong, so the caller must check those batches afterwards.
        """
        async with self._turn:
            if self.sync_failure is not None and not self.retired:
                segments = [segment.copy() for segment in self._unflushed_segments()]
                await self._worker.run(partial(self._write_again, segments, self.flushed_offset))
                self._names_synced_at, self._parents_synced, self.sync_failure = None, False, None

    def _write_again(self, segments: list[Segment], flushed_offset: int) -> None:
        disk = self._disk
        for segment in segments:
            first = 0
            with suppress(BadIndex):
                first = segment.last_mark(disk, lambda mark: mark.offset <= flushed_offset)[1].position
            for position in range(first, segment.size, _COPY_BYTES):
                disk.write(segment.path, position, disk.read(segment.path, position, _COPY_BYTES))

    async def replace_lost_files(self) -> list[Segment]:
        """Returns the segments whose files are too short. One that is gone gets an empty file, so that syncs work."""

        def work(sizes: list[tuple[Segment, int]]) -> list[Segment]:
            short = [segment for segment, size in sizes if (size_if_present(self._disk, segment.path) or 0) < size]
            for segment in short:
                self.create_file(segment)
            return short

        async with self._turn:
            segments = dict.fromkeys([*self._state.segments, *self._unflushed_segments()])
            sizes = [(segment, segment.size) for segment in segments if segment.size]
            short = await self._worker.run(partial(work, sizes)) if sizes and not self.retired else []
            self._parents_synced &= not short
            return short

    async def remove_expired_files(self) -> None:
        """For a disk too full to save the state."""
        state = self._state
        async with self._turn:
            expired = [segment for segment in state.obsolete if segment.next_offset <= state.start_offset]
            mark = f"{self._directory}/{state.start_offset:020}.{state.cuts}.start"
            await self._worker.run(partial(self._mark_start, expired, mark))
            self._discard(expired)
            await self._empty_trash()

    def _mark_start(self, expired: list[Segment], mark: str) -> None:
        """Records the start in the name of an expired file, which takes no space.

        Without it the next start would take the files for lost, and a replica would drop its log to repair that.
        """
        for segment in expired:
            with suppress(FileNotFoundError):
                self._disk.rename(segment.path, mark)
                self._disk.sync_dir(self._directory)
                self._disk.truncate(mark, 0)
                if self._start_mark and self._start_mark != mark:
                    self._trash.append(self._start_mark)
                self._start_mark = mark
                return

    async def _empty_trash(self) -> None:
        if trash := self._trash[:]:
            await self._worker.run(lambda: self._remove(trash))
            del self._trash[: len(trash)]

    async def wait_until_idle(self) -> None:
        async with self._turn:
            await self._worker.run(lambda: None)

    async def _settle(self) -> None:
        """Makes cuts durable. Another may come at any await, and this then starts again."""
        while (self.unsettled or self._undone) and not self.retired:
            self._raise_if_failed()
            if not self.unsettled and self._undone is not None:
                with suppress(FileNotFoundError):  # Retention has removed it.
                    await self._worker.run(partial(self._sync, [self._undone.path], [], []))
                self._undone = None
            elif await self._sync_in_background(save=True):
                # Only now that the state file has disowned the tails may they go.
                cuts = self._state.cuts
                kept = {segment.path: segment.size for segment in self._cut_segments if self._state.holds(segment)}
                await self._worker.run(partial(self._trim, kept))
                if self._state.cuts == cuts:
                    self._cut_segments, self._undone, self.unsettled = [], None, False

    def _trim(self, sizes: dict[str, int]) -> None:
        for path, size in sizes.items():
            if self._disk.size(path) > size:
                self._disk.truncate(path, size)
        self._sync(list(sizes), [], [self._directory])

    async def _sync_in_background(self, *, save: bool, groups: SyncGroups | None = None) -> bool:
        """Returns False if a cut or a deletion overtook it."""
        state = self._state
        if self.retired:
            return False
        self._raise_if_failed()
        cuts, end_offset, active = state.cuts, state.end_offset, state.segments[-1]
        if save and not active.size:
            self.create_file(active)
        # An empty segment may get its file while the directory is being synced, and so too late.
        named = active if save or active.size else None
        paths, directories = [segment.path for segment in self._unflushed_segments()], self._unsynced_directories()
        indexes = [path for s in state.segments for path in s.take_unsynced_indexes(self._disk)] if save else []
        pending = state.begin_save() if save else None

        def overtaken() -> bool:
            return self.retired or state.cuts != cuts

        saved = False
        try:
            sync = partial(self._sync, paths, indexes, directories)
            await (self._worker.run(sync) if groups is None else self._worker.start(partial(groups.run, sync)))
            if overtaken():
                return False
            self._raise_if_failed()
            self.flushed_offset, self._names_synced_at, self._parents_synced = end_offset, named, True
            if pending is not None:
                path = f"{self._directory}/{STATE}"
                await self._worker.run(
                    lambda: write_checked(self._disk, path, encode(pending.snapshot), pending.format)
                )
                if overtaken():
                    return False
                self.saved_offset = end_offset
                self._apply_saved_state(pending)
                saved = True
            return True
        except OSError:
            if not overtaken() or (self.sync_failure and not self.retired):
                raise
            return False
        finally:
            if pending is not None:
                state.end_save(pending, saved=saved)

    def _raise_if_failed(self) -> None:
        if self.sync_failure is not None:
            raise OSError(self.sync_failure.errno, f"a sync failed ({self.sync_failure.strerror})")

    def _unflushed_segments(self) -> list[Segment]:
        state = self._state
        segments = state.segments[state.segment_number(self.flushed_offset) :]
        if not self.unsettled:  # Until the state is saved, recovery goes by the files that cleanup has replaced.
            segments += state.obsolete
        return [segment for segment in segments if segment.size and segment.next_offset > self.flushed_offset]

    def _unsynced_directories(self) -> list[str]:
        if not self._parents_synced:
            return [self._directory, parent_of(self._directory), LOGS, ""]
        return [] if self._names_synced_at is self._state.segments[-1] else [self._directory]

    def _sync(
        self, paths: list[str], indexes: list[str], directories: list[str], synced: set[str] | None = None
    ) -> None:
        synced = set() if synced is None else synced
        try:
            for path in paths:
                self._disk.sync(path)
            for path in directories:
                if path not in synced:
                    self._disk.sync_dir(path)
                    synced.add(path)
        except OSError as error:
            if error.errno not in _NOT_FROM_SYNC:
                self.sync_failure = error
                logger.error("log sync failed", log=self._directory, error=str(error))
            raise
        for path in indexes:
            with suppress(OSError):  # A bad index is found and rebuilt.
                self._disk.sync(path)

    def _apply_saved_state(self, saved: PendingSave) -> None:
        """Clears away the files that the state file no longer lists, and gives staged ones their names."""
        self._discard(self._state.obsolete[: saved.obsolete_count])
        for segment in saved.segments:
            if segment.staged:
                index_paths = segment.index_paths
                self._disk.rename(segment.path, segment.final_path)
                segment.set_staged(False)
                for staged, final in zip(index_paths, segment.index_paths, strict=True):
                    with suppress(FileNotFoundError):
                        self._disk.rename(staged, final)

    def _discard(self, segments: list[Segment]) -> None:
        """Renames now and removes later: removing a large file is slow, and its name may be needed at once."""
        for segment in segments:
            for path in (segment.path, *segment.index_paths):
                trash = f"{self._directory}/{self._state.next_serial()}.trash"
                with suppress(FileNotFoundError):
                    self._disk.rename(path, trash)
                    self._trash.append(trash)
            self._state.forget_obsolete(segment)

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            remove_if_present(self._disk, path)
