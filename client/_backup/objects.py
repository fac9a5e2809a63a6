"""Gathers batches of any partitions into large objects, and stores a few of them at a time while more are read."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence

from fastcrc import crc32

from skidway.client._backup.archive import new_name
from skidway.client._backup.places import Place
from skidway.v1 import backup_pb2 as pb
from skidway.wire.batch import Bytes, iter_batches

OBJECT_BYTES = 16 * 1024 * 1024

_OBJECT_EXTENTS = 10_000
_AT_ONCE = 3


class ObjectWriter:
    """For one manifest, whose `objects` it fills."""

    def __init__(self, place: Place, manifest: pb.BackupManifest) -> None:
        self.size_bytes = 0
        self._place = place
        self._manifest = manifest
        self._extents: list[pb.BackupExtent] = []
        self._pieces: list[Bytes] = []
        self._position = 0
        self._storing: deque[asyncio.Future[bool]] = deque()

    async def add(self, extent: pb.BackupExtent, pieces: Sequence[Bytes]) -> None:
        """The extent has its partition and its offsets. Each piece is whole batches."""
        checksum, headers = 0, [header for piece in pieces for _, header in iter_batches(piece)]
        for piece in pieces:
            checksum = crc32.iscsi(piece, checksum)
        extent.position, extent.size, extent.crc32c = self._position, sum(map(len, pieces)), checksum
        extent.records = sum(header.count for header in headers)
        extent.max_timestamp_ms = max(header.max_timestamp for header in headers)
        self._extents.append(extent)
        self._pieces += pieces
        self._position += extent.size
        self.size_bytes += extent.size
        if self._position >= OBJECT_BYTES or len(self._extents) >= _OBJECT_EXTENTS:
            self._store()
        while len(self._storing) > _AT_ONCE:
            await self._storing.popleft()

    async def flush(self) -> None:
        if self._extents:
            self._store()
        while self._storing:
            await self._storing.popleft()

    async def abandon(self) -> None:
        await asyncio.gather(*self._storing, return_exceptions=True)

    def _store(self) -> None:
        name = new_name("data", self._manifest.number)
        self._manifest.objects.add(name=name, extents=self._extents)
        self._storing.append(asyncio.get_running_loop().run_in_executor(None, self._place.put, name, self._pieces))
        self._extents, self._pieces, self._position = [], [], 0
