"""A file of zeros that holds disk space for Raft, so that a topic can still be deleted when the disk is full.

The space is given back a little at a time, as commits need it, because whatever is free goes to the partitions.
"""

import os
from contextlib import suppress
from pathlib import Path

_RESERVE_BYTES = 4 * 1024 * 1024
_STEP_BYTES = 4096


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._whole = False

    def refill(self) -> None:
        """Grows the file to its full size once the disk has room for that and as much again."""
        if self._whole:
            return
        with suppress(OSError):
            disk = os.statvfs(self._path.parent)
            if disk.f_bavail * disk.f_frsize < 2 * _RESERVE_BYTES:
                return
            with self._path.open("ab") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
                else:
                    file.write(bytes(max(0, _RESERVE_BYTES - file.tell())))
            self._whole = True

    def release(self, attempt: int) -> bool:
        """Frees some space, twice as much at each attempt, and says whether there was any left to free."""
        self._whole = False
        try:
            size = self._path.stat().st_size
            os.truncate(self._path, max(0, size - (_STEP_BYTES << attempt)))
        except OSError:
            return False
        return size > 0
