"""Small files that are replaced whole. A reader finds the old content or the new, or is told that it is damaged.

A file is one line, `skidway <format version> <CRC-32C in hex>`, and then the payload. The checksum covers the version
too, so a flipped bit is never taken for a newer format. Every later format keeps this envelope.
"""

from __future__ import annotations

import re
from contextlib import suppress

from skidway.broker.storage.disk import Disk, Readable
from skidway.wire.batch import crc32c

FORMAT_VERSION = 2
"""The highest that this release reads. A file has format 1 unless an earlier release must refuse it."""

_FIRST_LINE = re.compile(rb"skidway ([0-9]{1,9}) ([0-9a-f]{8})\n")


class DamagedFile(Exception):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} in the data directory is damaged: it fails its checksum")
        self.path = path


class NewerFormat(Exception):
    def __init__(self, path: str, version: int) -> None:
        super().__init__(
            f"{path} in the data directory has format {version}, and this release reads up to {FORMAT_VERSION}: "
            "run the newer release of Skidway that wrote it"
        )
        self.path = path
        self.version = version


def envelop(payload: bytes, version: int = 1) -> bytes:
    return b"skidway %d %08x\n%b" % (version, crc32c(b"%d\n%b" % (version, payload)), payload)


def stage_checked(disk: Disk, path: str, payload: bytes, version: int = 1) -> None:
    """Writes and syncs a file that the caller then renames into place."""
    disk.create(path)
    disk.write(path, 0, envelop(payload, version))
    disk.sync(path)


def write_checked(disk: Disk, path: str, payload: bytes, version: int = 1) -> None:
    """Replaces the file atomically and durably. Its directory must exist."""
    stage_checked(disk, path + ".tmp", payload, version)
    disk.rename(path + ".tmp", path)
    disk.sync_dir(parent_of(path))


def read_checked(disk: Disk, path: str) -> bytes | None:
    """The payload, or None if there is no such file. Raises DamagedFile or NewerFormat."""
    try:
        content = disk.read(path, 0, disk.size(path))
    except FileNotFoundError:
        return None
    line = _FIRST_LINE.match(content)
    if line is None:
        raise DamagedFile(path)
    version, payload = int(line[1]), content[line.end() :]
    if envelop(payload, version) != content:
        raise DamagedFile(path)
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version)
    return payload


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def size_if_present(disk: Disk, path: str) -> int | None:
    try:
        return disk.size(path)
    except FileNotFoundError:
        return None


def read_if_present(disk: Readable, path: str, position: int, size: int) -> bytes:
    """A missing file reads as an empty one, which its reader then finds too short."""
    try:
        return disk.read(path, position, size)
    except FileNotFoundError:
        return b""


def list_if_present(disk: Disk, path: str) -> list[str]:
    try:
        return disk.list_dir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_if_present(disk: Disk, path: str) -> None:
    with suppress(FileNotFoundError):
        disk.remove(path)
