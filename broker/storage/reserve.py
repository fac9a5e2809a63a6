"""Free space that records may not use, so that metadata, checkpoints and deletion still work on a full disk."""

from __future__ import annotations

import errno

from skidway.broker.storage.disk import Disk, Space

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_MAX_RESERVE_BYTES = 64 * 1024 * 1024
_MAX_UNCHECKED_BYTES = 1024 * 1024


def reserve_bytes(space: Space) -> int:
    return min(_MAX_RESERVE_BYTES, space.total_bytes // 20)


class Reserve:
    """Asks the disk for its free space about once per megabyte written, and on every write while it is full."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._allowance = 0
        self.is_full = False
        """Whether the latest claim that asked the disk was refused."""

    def claim(self, size: int) -> None:
        if size > self._allowance:
            space = self._disk.space()
            spare = space.free_bytes - reserve_bytes(space)
            self.is_full = size > spare and space.total_bytes > 0  # Some network file systems report no size at all.
            if self.is_full:
                self._allowance = 0
                raise OSError(errno.ENOSPC, f"the disk is full, with {space.free_bytes} bytes left")
            self._allowance = min(spare, size + _MAX_UNCHECKED_BYTES)
        self._allowance -= size

    def look_again(self) -> None:
        """Other programs use the disk too."""
        self._allowance = 0
