"""The format of a backup, which docs/backup.md describes. Nothing is returned that has not passed its checksum.

An object is never changed, but for the head. A manifest is written after all that it names, and only if its number is
free. So a run that is interrupted, or that meets another, adds nothing that a reader would follow.
"""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Callable, Sequence
from typing import TypeVar

from google.protobuf.message import Message

from skidway.client._backup.places import Place
from skidway.client._errors import InvalidArgumentError, SkidwayError
from skidway.v1 import backup_pb2 as pb
from skidway.wire.batch import Bytes, crc32c

FORMAT = 1
HEAD = "skidway-backup"

_FIRST_LINE = re.compile(rb"skidway-backup ([0-9]{1,9}) ([0-9a-f]{64})\n")
_NAME = re.compile(r"(data|states)/[0-9]{12}-[0-9a-f]{16}")

_Message = TypeVar("_Message", bound=Message)


class DamagedBackupError(SkidwayError):
    def __init__(self, place: Place, name: str, problem: str) -> None:
        super().__init__(f"{place.name}/{name} {problem}.")
        self.name, self.problem = name, problem


def manifest_name(number: int) -> str:
    return f"manifests/{number:012}"


def new_name(folder: str, number: int) -> str:
    return f"{folder}/{number:012}-{secrets.token_hex(8)}"


class Archive:
    """Every method blocks."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def count_manifests(self, on_damaged_head: Callable[[DamagedBackupError], None]) -> int:
        """0 for an empty place. The head holds nothing else, so a backup can be used without it."""
        try:
            count = self._read(HEAD, pb.BackupHead).manifests
        except DamagedBackupError as damage:
            count = 0
            if self.place.get(manifest_name(1)) is not None:
                on_damaged_head(damage)
            elif not self.place.is_empty():
                raise InvalidArgumentError(
                    f"{self.place.name} holds other files, and no backup. A backup needs a place of its own."
                ) from None
        while self.place.get(manifest_name(count + 1)) is not None:
            count += 1
        return count

    def manifest(self, number: int, backup_id: str | None = None) -> pb.BackupManifest:
        name = manifest_name(number)
        manifest = self._read(name, pb.BackupManifest)
        if manifest.number != number or backup_id not in (None, manifest.backup_id):
            raise DamagedBackupError(self.place, name, "belongs to another backup, or has been renamed")
        if not all(_NAME.fullmatch(each) for each in (manifest.state, *(each.name for each in manifest.objects))):
            raise DamagedBackupError(self.place, name, "names an object that is not a backup's")
        return manifest

    def state(self, manifest: pb.BackupManifest) -> pb.BackupState:
        return self._read(manifest.state, pb.BackupState)

    def batches(self, name: str, extents: Sequence[pb.BackupExtent]) -> list[Bytes]:
        """Of some extents of one object, which must be in order."""
        start, end = extents[0].position, extents[-1].position + extents[-1].size
        if (data := self.place.get(name, start, end)) is None:
            raise DamagedBackupError(self.place, name, "is missing")
        if len(data) < end - start:
            raise DamagedBackupError(self.place, name, f"is cut short: it should have at least {end:,} bytes")
        pieces: list[Bytes] = [memoryview(data)[each.position - start :][: each.size] for each in extents]
        for extent, piece in zip(extents, pieces, strict=True):
            if crc32c(piece) != extent.crc32c:
                where = f"{extent.size:,} bytes from byte {extent.position:,}"
                raise DamagedBackupError(self.place, name, f"is damaged: the {where} fail their checksum")
        return pieces

    def begin(self) -> None:
        """Marks an empty place as a backup's, so that what an interrupted first run leaves is not taken as foreign."""
        self._write(HEAD, pb.BackupHead())

    def add(self, manifest: pb.BackupManifest, state: pb.BackupState) -> None:
        """The manifest's objects of records must be stored."""
        manifest.state = new_name("states", manifest.number)
        self._write(manifest.state, state)
        if not self._write(manifest_name(manifest.number), manifest):
            raise SkidwayError(f"Another backup is writing to {self.place.name}, so this one has stopped.")
        self.set_head(manifest.number)

    def set_head(self, manifests: int) -> None:
        self._write(HEAD, pb.BackupHead(manifests=manifests), replace=True)

    def _write(self, name: str, message: Message, *, replace: bool = False) -> bool:
        body = message.SerializeToString(deterministic=True)
        first_line = f"skidway-backup {FORMAT} {hashlib.sha256(body).hexdigest()}\n".encode()
        return self.place.put(name, [first_line, body], replace=replace)

    def _read(self, name: str, kind: type[_Message]) -> _Message:
        if (data := self.place.get(name)) is None:
            raise DamagedBackupError(self.place, name, "is missing")
        if line := _FIRST_LINE.match(data):
            if int(line[1]) != FORMAT:
                raise InvalidArgumentError(
                    f"{self.place.name}/{name} is in backup format {int(line[1])}, and this Skidway reads format "
                    f"{FORMAT}. Use a newer Skidway."
                )
            if hashlib.sha256(body := data[line.end() :]).hexdigest() == line[2].decode():
                return kind.FromString(bytes(body))
        raise DamagedBackupError(self.place, name, "is damaged: it fails its checksum")
