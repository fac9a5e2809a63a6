"""Brings a log's files into line with its state in memory, in an order that a power cut cannot break.

The order is always: sync the batches, sync their names, replace the state file, and only then touch files that the
old state file needed. Names change only on the event loop. Offloaded work syncs, writes files that nothing refers to
yet, and removes those that nothing refers to any more, so a truncation never has to wait for it.
"""

from __future__ import annotations

import asyncio
import errno
from contextlib import suppress

import structlog

from skidway.broker.storage.checkpoint import Progress
from skidway.broker.storage.disk import Disk, Offload
from skidway.broker.storage.files import parent_of, remove_if_present, size_if_present, stage_checked, write_checked
from skidway.broker.storage.layout import LOGS, STATE
from skidway.broker.storage.segment import Segment
from skidway.broker.storage.state import LogState, encode
from skidway.broker.storage.work import Worker

logger = structlog.get_logger()

# These come from opening the file. They say nothing about its pages, so the sync can be tried again.
_NOT_FROM_SYNC = (errno.EMFILE, errno.ENFILE, errno.ENOENT, errno.EACCES)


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
        self.flushed_offset = state.end_offset
        self.saved_offset: int | None = None  # The end offset in the state file, if there is one.
        self.unsettled = False  # The files may hold batches that the state has dropped.
        # After a failed sync the kernel may call pages clean that it never wrote, so a second sync proves nothing.
        self.sync_failure: OSError | None = None
        self.retired = False

    @property
    def has_leftovers(self) -> bool:
        return bool(self._trash or self._state.obsolete)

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
                self._sync([segment.path], [], [])
        except OSError:
            self._state.cuts += 1
            self.unsettled = True

    async def flush(self) -> None:
        state = self._state
        wanted, cuts = state.end_offset, state.cuts
        if self.flushed_offset >= wanted and not self.unsettled:
            return
        async with self._turn:
            if self.unsettled and not self.retired:
                self.settle()
            # A cut syncs all that it keeps.
            if self.flushed_offset < wanted and state.cuts == cuts:
                await self._sync_in_background(save=False)
            if self.unsettled and not self.retired:
                self.settle()

    async def save(self) -> None:
        """Flushes, replaces the state file, and removes what that makes obsolete."""
        async with self._turn:
            if self.retired:
                return
            if self.unsettled:
                self.settle()
            elif self._state.reshaped or self._state.unsaved_bytes or self._state.obsolete:
                await self._sync_in_background(save=True)
            await self._empty_trash()

    async def remove_expired_files(self) -> None:
        """For a disk too full to save the state."""
        state = self._state
        async with self._turn:
            expired = [segment for segment in state.obsolete if segment.next_offset <= state.start_offset]
            self._mark_start(expired)
            self._discard(expired)
            state.obsolete = [segment for segment in state.obsolete if segment.next_offset > state.start_offset]
            await self._empty_trash()

    def _mark_start(self, expired: list[Segment]) -> None:
        """Records the start in the name of an expired file, which takes no space.

        Without it the next start would take the files for lost, and a replica would drop its log to repair that.
        """
        mark = f"{self._directory}/{self._state.start_offset:020}.{self._state.cuts}.start"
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

    def note_cut(self, offset: int) -> None:
        self.unsettled = True
        if offset <= self.flushed_offset or not any(segment.size for segment in self._state.segments):
            self.flushed_offset = self._state.end_offset
            self.sync_failure = None

    def settle(self) -> None:
        """Makes a cut durable, blocking until it is."""
        state, disk = self._state, self._disk
        self.unsettled = True
        self._raise_if_failed()
        active = state.segments[-1]
        self.create_file(active)
        self._sync(self._unflushed_paths(), self._take_indexes(), self._unsynced_directories())
        write_checked(disk, f"{self._directory}/{STATE}", encode(state.snapshot()))
        self._parents_synced = True
        self._apply_saved_state(len(state.obsolete), state.segments)
        if disk.size(active.path) > active.size:
            disk.truncate(active.path, active.size)
        self._sync([active.path], [], [self._directory])
        self._names_synced_at = active
        self.flushed_offset = self.saved_offset = state.end_offset
        self.unsettled = state.reshaped = False
        state.unsaved_bytes = 0

    async def _sync_in_background(self, *, save: bool) -> None:
        state = self._state
        if self.retired:
            return
        self._raise_if_failed()
        cuts, end_offset, active = state.cuts, state.end_offset, state.segments[-1]
        if save:
            self.create_file(active)
        # An empty segment may get its file while the directory is being synced, and so too late.
        named = active if save or active.size else None
        paths, directories = self._unflushed_paths(), self._unsynced_directories()
        indexes = self._take_indexes() if save else []
        snapshot = state.snapshot() if save else None
        obsolete, segments, unsaved = len(state.obsolete), state.segments[:] if save else [], state.unsaved_bytes
        staged = f"{self._directory}/{STATE}.next"

        def work() -> None:
            self._sync(paths, indexes, directories)
            if snapshot is not None:
                stage_checked(self._disk, staged, encode(snapshot))

        def overtaken() -> bool:
            return self.retired or self.unsettled or state.cuts != cuts

        state.reshaped &= not save
        saved = False
        try:
            await self._worker.run(work)
            if overtaken():
                return
            self._raise_if_failed()
            self.flushed_offset, self._names_synced_at, self._parents_synced = end_offset, named, True
            if save:
                self._disk.rename(staged, f"{self._directory}/{STATE}")
                await self._worker.run(lambda: self._disk.sync_dir(self._directory))
                if overtaken():
                    return
                self.saved_offset = end_offset
                state.unsaved_bytes -= unsaved
                self._apply_saved_state(obsolete, segments)
                saved = True
        except OSError:
            if not overtaken() or (self.sync_failure and not self.retired):
                raise
        finally:
            state.reshaped |= save and not saved

    def _raise_if_failed(self) -> None:
        if self.sync_failure is not None:
            raise OSError(self.sync_failure.errno, f"a sync failed ({self.sync_failure.strerror})")

    def _unflushed_paths(self) -> list[str]:
        state = self._state
        segments = state.segments[state.segment_number(self.flushed_offset) :]
        if not self.unsettled:  # Until the state is saved, recovery goes by the files that cleanup has replaced.
            segments += state.obsolete
        return [segment.path for segment in segments if segment.size and segment.next_offset > self.flushed_offset]

    def _unsynced_directories(self) -> list[str]:
        if not self._parents_synced:
            return [self._directory, parent_of(self._directory), LOGS, ""]
        return [] if self._names_synced_at is self._state.segments[-1] else [self._directory]

    def _take_indexes(self) -> list[str]:
        paths = []
        for segment in self._state.segments:
            segment.store_marks(self._disk, at_least=1)
            if segment.index_unsynced:
                segment.index_unsynced = False
                paths.append(segment.index_path)
        return paths

    def _sync(self, paths: list[str], indexes: list[str], directories: list[str]) -> None:
        try:
            for path in paths:
                self._disk.sync(path)
            for path in directories:
                self._disk.sync_dir(path)
        except OSError as error:
            if error.errno not in _NOT_FROM_SYNC:
                self.sync_failure = error
                logger.error(
                    "log sync failed; it takes no writes until a restart", log=self._directory, error=str(error)
                )
            raise
        for path in indexes:
            with suppress(OSError):  # A bad index is found and rebuilt.
                self._disk.sync(path)

    def _apply_saved_state(self, obsolete: int, segments: list[Segment]) -> None:
        """Clears away the files that the state file no longer lists, and gives staged ones their names."""
        for _ in range(obsolete):
            self._discard(self._state.obsolete[:1])
            del self._state.obsolete[0]
        for segment in segments:
            if segment.staged:
                index_path = segment.index_path
                self._disk.rename(segment.path, segment.final_path)
                segment.path, segment.staged = segment.final_path, False
                with suppress(FileNotFoundError):
                    self._disk.rename(index_path, segment.index_path)

    def _discard(self, segments: list[Segment]) -> None:
        """Renames now and removes later: removing a large file is slow, and its name may be needed at once."""
        for segment in segments:
            for path in (segment.path, segment.index_path):
                trash = f"{self._directory}/{self._state.next_serial()}.trash"
                with suppress(FileNotFoundError):
                    self._disk.rename(path, trash)
                    self._trash.append(trash)

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            remove_if_present(self._disk, path)
