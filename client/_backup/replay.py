"""Writes a backup's batches to their partitions, manifest by manifest, while the next objects are being read."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from skidway.client._backup.archive import Archive
from skidway.client._mirror.writer import MirrorWriter, PartitionWriter
from skidway.v1 import backup_pb2 as pb
from skidway.wire.batch import Bytes, iter_batches
from skidway.wire.mirrored import within
from skidway.wire.records import decode_records

_MANIFESTS_AT_ONCE = 16
_OBJECTS_AHEAD = 2


@dataclass(eq=False, slots=True)
class PartitionReplay:
    writer: PartitionWriter
    start_offset: int | None
    """None: at the first record that the backup has."""
    end_offset: int
    """It may lie beyond the last record."""
    size_bytes: int = 0
    is_cut: bool = False
    """It has reached a record that is later than wanted."""


_Wanted = list[tuple[PartitionReplay, pb.BackupExtent]]


class Replay:
    def __init__(self, archive: Archive, writer: MirrorWriter, until_ms: int | None) -> None:
        self.records = self.size_bytes = 0
        self.share_done = 0.0
        self._archive = archive
        self._writer = writer
        self._until_ms = until_ms

    async def run(self, last: pb.BackupManifest, topics: Mapping[str, Sequence[PartitionReplay]]) -> None:
        """`topics` is by the id in the backup. Returns once all is acknowledged."""
        reading: deque[tuple[_Wanted, asyncio.Future[list[Bytes]]]] = deque()
        loop = asyncio.get_running_loop()
        try:
            async for stored in self._objects(last):
                known = [
                    (topics[e.topic_id], e) for e in stored.extents if e.partition < len(topics.get(e.topic_id, ()))
                ]
                if wanted := [(each[e.partition], e) for each, e in known if _is_needed(each[e.partition], e)]:
                    extents = [extent for _, extent in wanted]
                    reading.append((wanted, loop.run_in_executor(None, self._archive.batches, stored.name, extents)))
                while len(reading) > _OBJECTS_AHEAD:
                    await self._write(*reading.popleft())
            while reading:
                await self._write(*reading.popleft())
        finally:
            await asyncio.gather(*(read for _, read in reading), return_exceptions=True)
        for partition in (each for partitions in topics.values() for each in partitions):
            writer, start = partition.writer, partition.start_offset
            end = writer.next_offset if partition.is_cut else max(writer.next_offset, partition.end_offset, start or 0)
            writer.write([], end, source_start=end if start is None else start)
        await self._writer.flush()

    async def _objects(self, last: pb.BackupManifest) -> AsyncIterator[pb.BackupObject]:
        for first in range(1, last.number + 1, _MANIFESTS_AT_ONCE):
            numbers = range(first, min(first + _MANIFESTS_AT_ONCE, last.number + 1))
            reads = (asyncio.to_thread(self._archive.manifest, number, last.backup_id) for number in numbers)
            for manifest in await asyncio.gather(*reads):
                for place, stored in enumerate(manifest.objects):
                    self.share_done = (manifest.number - 1 + place / len(manifest.objects)) / last.number
                    yield stored

    async def _write(self, wanted: _Wanted, read: asyncio.Future[list[Bytes]]) -> None:
        for (partition, extent), batches in zip(wanted, await read, strict=True):
            if partition.is_cut:
                continue
            pieces, next_offset, records = [batches], extent.next_offset, extent.records
            may_be_late = self._until_ms is not None and extent.max_timestamp_ms > self._until_ms
            if may_be_late or extent.first_offset < partition.writer.next_offset:
                pieces, next_offset, records = self._trim(partition, bytes(batches), next_offset)
            await self._writer.wait_for_room()
            partition.writer.write(pieces, next_offset, source_start=partition.start_offset or 0)
            self.records += records
            self.size_bytes += sum(map(len, pieces))

    def _trim(self, partition: PartitionReplay, batches: bytes, next_offset: int) -> tuple[list[Bytes], int, int]:
        """Without what an earlier try has written, and without all from the first record that is too late."""
        pieces: list[Bytes] = []
        records, written = 0, partition.writer.next_offset
        for position, header in iter_batches(batches):
            if header.next_offset <= written:
                continue
            batch, first = batches[position : position + header.size], max(written, header.base_offset)
            if self._until_ms is not None and header.max_timestamp > self._until_ms:
                held = list(decode_records(batch, from_offset=first))
                late = next((record.offset for record in held if record.timestamp_ms > self._until_ms), None)
                if late is not None:
                    partition.is_cut = True
                    if late > first:
                        pieces.append(within(batch, first, late))
                    return pieces, late, records + sum(record.offset < late for record in held)
            pieces.append(batch)
            records += header.count
        return pieces, next_offset, records


def _is_needed(partition: PartitionReplay, extent: pb.BackupExtent) -> bool:
    """Extents must be shown in order. It also counts those that an earlier try has written."""
    if partition.start_offset is None:
        partition.start_offset = extent.first_offset
    if partition.is_cut or extent.next_offset <= partition.start_offset:
        return False
    partition.size_bytes += extent.size
    return extent.next_offset > partition.writer.next_offset
