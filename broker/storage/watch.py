"""A disk that keeps a record of how its calls go: which have failed, which are slow, and which have not returned.

It only observes. The node's `DiskMonitor` reads the record and decides what follows from it.
"""

from __future__ import annotations

import errno
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from skidway.broker.storage.disk import Disk, Space
from skidway.broker.storage.reserve import DISK_FULL

T = TypeVar("T")

SLOW_CALL_SECONDS = 0.25
_SLOW_CALLS_IN_A_ROW = 3
_GONE = "the data directory has been removed, emptied or unmounted"
_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_ABOUT_NAMES = (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY, errno.EEXIST, errno.EISDIR, errno.ENAMETOOLONG)


class Call(NamedTuple):
    operation: str
    path: str
    began: float

    def __str__(self) -> str:
        return f"{self.operation} of {self.path or '.'}"


class WatchedDisk:
    """Any thread may call it."""

    def __init__(self, disk: Disk, now: Callable[[], float]) -> None:
        self.marker: str | None = None
        """A file that is always there. If it is not, the directory has gone, and no other file counts as missing."""
        self.is_gone = False
        self.failed_read: tuple[str, int, int] | None = None
        self._failures: deque[str] = deque(maxlen=1)  # The latest of each, which a deque hands over atomically.
        self._slowness: deque[str] = deque(maxlen=1)
        self._disk = disk
        self._now = now
        self._in_flight: dict[int, tuple[str, str, float]] = {}
        self._slow_runs: dict[str, tuple[int, float]] = {}
        """By operation: how many calls in a row were slow, and when the last of them ended."""

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def oldest_call(self) -> Call | None:
        """Of those that have not returned."""
        return min(map(Call._make, list(self._in_flight.values())), key=lambda call: call.began, default=None)

    def take_troubles(self) -> tuple[str | None, str | None]:
        """The latest failure and the latest run of slow calls since this was last called."""
        return self._failures.pop() if self._failures else None, self._slowness.pop() if self._slowness else None

    def check_marker(self) -> None:
        """Raises OSError if the directory has gone."""
        if self.marker is not None:
            self.size(self.marker)
            self.is_gone = False

    def retry_failed_read(self) -> bool:
        """Returns whether it works now, or its file is gone. Failing again is no new trouble."""
        if self.failed_read is not None:
            try:
                self._disk.read(*self.failed_read)
            except OSError as error:
                if error.errno != errno.ENOENT:
                    return False
            self.failed_read = None
        return True

    def create(self, path: str) -> None:
        if "/" not in path:  # Deeper down, a lost directory shows by itself.
            self.check_marker()
        self._call("create", self._disk.create, path)

    def read(self, path: str, position: int, size: int) -> bytes:
        return self._call("read", self._disk.read, path, position, size)

    def read_cached(self, path: str, position: int, size: int) -> bytes:
        return self._disk.read_cached(path, position, size)  # It neither waits nor fails.

    def write(self, path: str, position: int, data: bytes | memoryview) -> None:
        self._call("write", self._disk.write, path, position, data)

    def size(self, path: str) -> int:
        return self._call("stat", self._disk.size, path)

    def truncate(self, path: str, size: int) -> None:
        self._call("truncate", self._disk.truncate, path, size)

    def sync(self, path: str) -> None:
        self._call("fsync", self._disk.sync, path)

    def rename(self, source: str, target: str) -> None:
        self._call("rename", self._disk.rename, source, target)

    def remove(self, path: str) -> None:
        self._call("unlink", self._disk.remove, path)

    def make_dir(self, path: str) -> None:
        self._call("mkdir", self._disk.make_dir, path)

    def list_dir(self, path: str) -> list[str]:
        return self._call("listing", self._disk.list_dir, path)

    def sync_dir(self, path: str) -> None:
        self._call("directory fsync", self._disk.sync_dir, path)

    def remove_dir(self, path: str) -> None:
        self._call("rmdir", self._disk.remove_dir, path)

    def space(self) -> Space:
        return self._call("statvfs", lambda _: self._disk.space(), "")

    def close(self) -> None:
        self._disk.close()

    def _call(self, operation: str, function: Callable[..., T], path: str, *arguments: Any) -> T:
        began = self._now()
        call = (operation, path, began)
        self._in_flight[id(call)] = call
        try:
            return function(path, *arguments)
        except OSError as error:
            if _blames_the_disk(error, operation, path):
                self._failures.append(f"{Call(*call)} failed: {error.strerror or error}")
                if operation == "read":
                    self.failed_read = (path, arguments[0], arguments[1])
            if error.errno == errno.ENOENT:
                self._raise_if_gone()
            raise
        finally:
            del self._in_flight[id(call)]
            ended = self._now()
            if ended - began >= SLOW_CALL_SECONDS:
                self._note_slow(Call(*call), ended)
            elif self._slow_runs:
                self._slow_runs.pop(operation, None)

    def _raise_if_gone(self) -> None:
        if self.marker is not None:
            try:
                self._disk.size(self.marker)
            except FileNotFoundError:
                self.is_gone = True
                self._failures.append(_GONE)
                raise OSError(errno.ENODEV, _GONE) from None

    def _note_slow(self, call: Call, ended: float) -> None:
        # A sync, an unlink or a truncation takes long on any busy disk, in proportion to the data behind it.
        if call.operation in ("fsync", "directory fsync", "unlink", "truncate"):
            return
        count, last_ended = self._slow_runs.get(call.operation, (0, call.began))
        if call.began >= last_ended:  # Calls that overlap met the same stall, which may not even be the disk's.
            self._slow_runs[call.operation] = (count + 1, ended)
            if count + 1 >= _SLOW_CALLS_IN_A_ROW:
                self._slowness.append(f"{call} took {ended - call.began:.1f} s, and so did the calls before it")


def _blames_the_disk(error: OSError, operation: str, path: str) -> bool:
    if error.errno in _OUT_OF_FILES:
        return False
    if error.errno in _ABOUT_NAMES:  # Storage often asks for what may not be there, and an index can be rebuilt.
        return operation in ("create", "write", "fsync") and not path.endswith(".idx")
    return error.errno not in DISK_FULL or operation.endswith("fsync")
