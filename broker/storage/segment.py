"""One file of batches and its sparse index.

A segment has no gaps: its first batch begins at its base offset, and each other where the one before ends. Where
compaction removes batches, an empty filler batch takes their offsets. That is what lets a reader check the base
offset of every batch, which the checksum does not cover.

The index is only a hint. Each entry has a checksum tied to its segment, and whoever follows one checks what is there.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from skidway.broker.storage.abort_index import Aborted, AbortIndex, IndexFile
from skidway.broker.storage.disk import Disk, Readable
from skidway.broker.storage.files import read_if_present
from skidway.wire.batch import BatchHeader, assemble, crc32c

INDEX_INTERVAL_BYTES = 16 * 1024
NO_TIMESTAMP = -1

_INDEX_MAGIC = b"skidx 1\n"
_ENTRY = struct.Struct(">qqqI")
_SALTED = struct.Struct(">qqqqq")
_BUFFERED_ENTRIES = 32
_MAX_FILLER_OFFSETS = 2**31 - 1


class Mark(NamedTuple):
    """A place between two batches."""

    offset: int
    position: int
    max_timestamp: int  # Of all that comes before it in the segment.


class BadIndex(Exception):
    pass


@dataclass(eq=False, slots=True)
class Segment:
    directory: str
    base_offset: int
    next_offset: int
    size: int = 0
    max_timestamp: int = NO_TIMESTAMP
    first_write_ms: int = 0
    last_write_ms: int = 0
    version: int = 0  # Not 0 if it replaced another file of the same name.
    indexed_position: int = 0
    stored_marks: int = 0
    purge_due_ms: int | None = None  # When compaction may next drop a tombstone here.
    held_tombstone: int | None = None  # The first that is overdue, but was kept for a replica that is behind.
    open_from: int | None = None  # Where the oldest transaction began that was open at its start.
    aborts: AbortIndex | None = None
    staged: bool = False  # It still has its temporary name.
    unstored_marks: list[Mark] = field(default_factory=list)
    index_unsynced: bool = False
    path: str = field(init=False)

    def __post_init__(self) -> None:
        self.set_staged(self.staged)

    def set_staged(self, staged: bool) -> None:
        self.staged, self.path = staged, self.staged_path if staged else self.final_path

    @property
    def final_path(self) -> str:
        return f"{self.directory}/{self.base_offset:020d}.log"

    @property
    def staged_path(self) -> str:
        return f"{self.directory}/{self.base_offset:020d}.{self.version}.swap"

    @property
    def index_path(self) -> str:
        return self.path.removesuffix(".log") + ".idx"

    @property
    def aborts_file(self) -> IndexFile:
        return IndexFile(self.path.removesuffix(".log") + ".aborts", self.base_offset, self.version)

    @property
    def index_paths(self) -> list[str]:
        return [self.index_path] if self.aborts is None else [self.index_path, self.aborts_file.path]

    @property
    def start(self) -> Mark:
        return Mark(self.base_offset, 0, NO_TIMESTAMP)

    def copy(self) -> Segment:
        return replace(self, unstored_marks=self.unstored_marks[:], aborts=self.aborts and self.aborts.copy())

    def note_abort(self, entry: Aborted) -> int:
        """Returns how many wait in memory."""
        self.aborts = self.aborts or AbortIndex()
        self.aborts.add(entry)
        return len(self.aborts.unstored)

    def note(self, size: int, next_offset: int, max_timestamp: int) -> None:
        """Accounts for a batch at the end of the file."""
        if self.size - self.indexed_position >= INDEX_INTERVAL_BYTES:
            self.unstored_marks.append(Mark(self.next_offset, self.size, self.max_timestamp))
            self.indexed_position = self.size
        self.size += size
        self.next_offset = next_offset
        if max_timestamp > self.max_timestamp:
            self.max_timestamp = max_timestamp

    def rewind(self, marks: int, mark: Mark) -> None:
        """Forgets all that follows `mark`, which is the last of the first `marks` index entries."""
        del self.unstored_marks[max(0, marks - self.stored_marks) :]
        self.stored_marks = min(self.stored_marks, marks)
        self.next_offset, self.size, self.max_timestamp = mark
        self.indexed_position = mark.position

    def store_marks(self, disk: Disk, at_least: int = _BUFFERED_ENTRIES) -> None:
        """Writes buffered index entries. On a failure they stay in memory, where they serve as well."""
        if len(self.unstored_marks) < at_least:
            return
        entries = b"".join(_ENTRY.pack(*mark, self._checksum(mark)) for mark in self.unstored_marks)
        try:
            if self.stored_marks:
                disk.write(self.index_path, len(_INDEX_MAGIC) + self.stored_marks * _ENTRY.size, entries)
            else:
                disk.create(self.index_path)
                disk.write(self.index_path, 0, _INDEX_MAGIC + entries)
        except OSError:
            return
        self.stored_marks += len(self.unstored_marks)
        self.unstored_marks = []
        self.index_unsynced = True

    def take_unsynced_indexes(self, disk: Disk) -> list[str]:
        """Writes all buffered entries. Returns the paths of the indexes that have changed since the last call."""
        self.store_marks(disk, at_least=1)
        unsynced, self.index_unsynced = self.index_unsynced, False
        paths = [self.index_path] if unsynced else []
        if self.aborts is not None and self.aborts.store(disk, self.aborts_file):
            paths.append(self.aborts_file.path)
        return paths

    def last_mark(self, disk: Readable, fits: Callable[[Mark], bool]) -> tuple[int, Mark]:
        """The last index entry that fits, or else the start, and how many entries lead up to it. Raises BadIndex."""
        low, high, best = 0, self.stored_marks + len(self.unstored_marks), self.start
        if self.unstored_marks and fits(self.unstored_marks[0]):
            low = self.stored_marks
        while low < high:
            middle = (low + high) // 2
            mark = self._mark(disk, middle)
            if fits(mark):
                low, best = middle + 1, mark
            else:
                high = middle
        return low, best

    def index_looks_sound(self, disk: Disk) -> bool:
        """Checks both ends, which finds a missing, cut or foreign file without reading it all."""
        if not self.stored_marks:
            return True
        try:
            self._mark(disk, 0)
            self._mark(disk, self.stored_marks - 1)
        except BadIndex:
            return False
        return read_if_present(disk, self.index_path, 0, len(_INDEX_MAGIC)) == _INDEX_MAGIC

    def _mark(self, disk: Readable, number: int) -> Mark:
        if number >= self.stored_marks:
            return self.unstored_marks[number - self.stored_marks]
        entry = read_if_present(disk, self.index_path, len(_INDEX_MAGIC) + number * _ENTRY.size, _ENTRY.size)
        if len(entry) == _ENTRY.size:
            offset, position, max_timestamp, checksum = _ENTRY.unpack(entry)
            mark = Mark(offset, position, max_timestamp)
            if checksum == self._checksum(mark) and position < self.size:
                return mark
        raise BadIndex

    def _checksum(self, mark: Mark) -> int:
        return crc32c(_SALTED.pack(self.base_offset, self.version, *mark))


def fillers(base_offset: int, next_offset: int, epoch: int) -> Iterator[bytes]:
    """Empty batches that take up these offsets."""
    for base in range(base_offset, next_offset, _MAX_FILLER_OFFSETS):
        delta = min(next_offset - base, _MAX_FILLER_OFFSETS) - 1
        yield assemble(BatchHeader(base, 0, epoch, 0, delta, NO_TIMESTAMP, NO_TIMESTAMP, -1, -1, -1, 0), b"")


def is_filler(header: BatchHeader) -> bool:
    return header.count == 0 and header.producer_id < 0
