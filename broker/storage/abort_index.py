"""The aborted transactions whose markers lie in one segment, in the order of those markers.

Readers of committed records need it to know, before they reach a marker, that the batches before it are void. Entries
wait in memory until the log's state is saved, and are then moved to a file, so that memory does not grow with them.
Each has a checksum tied to its segment and its place. If one is bad or missing, the index is rebuilt from the batches.
"""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from skidway.broker.storage.disk import Disk, Readable
from skidway.broker.storage.files import read_if_present
from skidway.wire.batch import TRANSACTIONAL, BatchHeader, crc32c

_MAGIC = b"skabt 1\n"
_ENTRY = struct.Struct(">qqqqI")
_SALTED = struct.Struct(">qqqqqqq")
_ENTRIES_PER_READ = 128
_marker_offset = attrgetter("marker_offset")


class Aborted(NamedTuple):
    producer_id: int
    first_offset: int
    marker_offset: int
    stable_offset: int
    """No transaction that began below this was open after the marker."""


class IndexFile(NamedTuple):
    path: str
    base_offset: int
    version: int


class BadAbortIndex(Exception):
    def __init__(self, base_offset: int) -> None:
        self.base_offset = base_offset


@dataclass(eq=False, slots=True)
class AbortIndex:
    stored: int = 0
    unstored: list[Aborted] = field(default_factory=list)
    lowest_offset: int = 2**63  # Where the earliest of its transactions began.
    last_marker: int = -1

    def add(self, entry: Aborted) -> None:
        self.unstored.append(entry)
        self.lowest_offset, self.last_marker = min(self.lowest_offset, entry.first_offset), entry.marker_offset

    def copy(self) -> AbortIndex:
        return replace(self, unstored=self.unstored[:])

    def to_stored(self) -> list[Any]:
        return [self.stored, self.unstored[:], self.lowest_offset, self.last_marker]

    @classmethod
    def from_stored(cls, row: list[Any]) -> AbortIndex:
        stored, unstored, lowest_offset, last_marker = row
        return cls(stored, [Aborted(*entry) for entry in unstored], lowest_offset, last_marker)

    def may_concern(self, offset: int, end_offset: int) -> bool:
        return offset <= self.last_marker and self.lowest_offset < end_offset

    def store(self, disk: Disk, file: IndexFile) -> bool:
        """Returns whether it wrote anything. On a failure the entries stay in memory, where they serve as well."""
        if not self.unstored:
            return False
        numbered = enumerate(self.unstored, self.stored)
        entries = b"".join(_ENTRY.pack(*entry, _checksum(file, number, entry)) for number, entry in numbered)
        try:
            if self.stored:
                disk.write(file.path, len(_MAGIC) + self.stored * _ENTRY.size, entries)
            else:
                disk.create(file.path)
                disk.write(file.path, 0, _MAGIC + entries)
        except OSError:
            return False
        self.stored, self.unstored = self.stored + len(self.unstored), []
        return True

    def entries_from(self, disk: Readable, file: IndexFile, offset: int) -> Iterator[Aborted]:
        """Those whose marker is at or after `offset`. Raises BadAbortIndex."""
        if not self.unstored or offset < self.unstored[0].marker_offset:
            first = bisect_left(range(self.stored), offset, key=lambda n: next(_read(disk, file, n, 1)).marker_offset)
            for number in range(first, self.stored, _ENTRIES_PER_READ):
                yield from _read(disk, file, number, min(_ENTRIES_PER_READ, self.stored - number))
        yield from self.unstored[bisect_left(self.unstored, offset, key=_marker_offset) :]


class AbortedBatches:
    """Tells which batches belong to some aborted transactions."""

    def __init__(self, aborted: Iterable[Aborted]) -> None:
        self._by_producer: dict[int, list[Aborted]] = {}
        for entry in aborted:
            self._by_producer.setdefault(entry.producer_id, []).append(entry)

    def find(self, header: BatchHeader) -> Aborted | None:
        """The transaction of this batch or marker, if that is among them."""
        if header.attributes & TRANSACTIONAL and (entries := self._by_producer.get(header.producer_id)):
            number = bisect_left(entries, header.base_offset, key=_marker_offset)
            if number < len(entries) and entries[number].first_offset <= header.base_offset:
                return entries[number]
        return None


def _read(disk: Readable, file: IndexFile, first: int, count: int) -> Iterator[Aborted]:
    data = read_if_present(disk, file.path, len(_MAGIC) + first * _ENTRY.size, count * _ENTRY.size)
    if len(data) < count * _ENTRY.size:
        raise BadAbortIndex(file.base_offset)
    for number, (*fields, checksum) in enumerate(_ENTRY.iter_unpack(data), first):
        entry = Aborted(*fields)
        if checksum != _checksum(file, number, entry):
            raise BadAbortIndex(file.base_offset)
        yield entry


def _checksum(file: IndexFile, number: int, entry: Aborted) -> int:
    return crc32c(_SALTED.pack(file.base_offset, file.version, number, *entry))
