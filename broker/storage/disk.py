"""The seam between storage and the operating system, and its real implementation.

Paths are relative to the data directory, with "/" between their parts; "" is the directory itself. Failures are
OSErrors. Nothing is durable until it is synced: a file's content by `sync`, and its name by `sync_dir` on its parent.
"""

from __future__ import annotations

import fcntl
import os
import resource
import sys
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from skidway.broker.storage import writeback

T = TypeVar("T")


class Offload(Protocol):
    """Runs blocking work away from the event loop, as `asyncio.to_thread` does."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class Space(NamedTuple):
    free_bytes: int
    total_bytes: int


class Disk(Protocol):
    def create(self, path: str) -> None:
        """Makes an empty file, or empties the one that is there."""

    def read(self, path: str, position: int, size: int) -> bytes:
        """Returns fewer bytes only at the end of the file."""

    def write(self, path: str, position: int, data: bytes | memoryview) -> None:
        """Writes to a file that exists. If it raises, part of the data may have been written."""

    def size(self, path: str) -> int: ...

    def truncate(self, path: str, size: int) -> None: ...

    def sync(self, path: str) -> None: ...

    def rename(self, source: str, target: str) -> None:
        """Atomically renames a file or a directory within its parent, replacing a file."""

    def remove(self, path: str) -> None: ...

    def make_dir(self, path: str) -> None:
        """Makes the directory and its parents, unless they exist."""

    def list_dir(self, path: str) -> list[str]:
        """The names in a directory, sorted."""

    def sync_dir(self, path: str) -> None: ...

    def remove_dir(self, path: str) -> None:
        """Removes an empty directory."""

    def space(self) -> Space: ...

    def close(self) -> None:
        """Releases what is held open. The disk can still be used."""


@dataclass(slots=True)
class _Descriptor:
    number: int
    users: int = 1  # The cache is one user, so a descriptor evicted while a thread uses it stays open until it is done.


class RealDisk:
    """A directory of the file system, with a bounded cache of open descriptors. Any thread may call it."""

    def __init__(self, root: Path, *, max_open_files: int | None = None, read_only: bool = False) -> None:
        if max_open_files is None:
            allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            max_open_files = 2048 if allowed == resource.RLIM_INFINITY else max(8, min(2048, allowed // 4))
        self._root = os.path.abspath(root) + "/"
        self._max_open_files = max_open_files
        self._flags = os.O_RDONLY if read_only else os.O_RDWR
        self._lock = threading.Lock()
        self._open: OrderedDict[str, _Descriptor] = OrderedDict()

    def create(self, path: str) -> None:
        with self._lock:
            self._forget(path)
        os.close(os.open(self._root + path, self._flags | os.O_CREAT | os.O_TRUNC, 0o666))

    def read(self, path: str, position: int, size: int) -> bytes:
        descriptor = self._borrow(path)
        try:
            data = os.pread(descriptor.number, size, position)
            while 0 < len(data) < size and (
                more := os.pread(descriptor.number, size - len(data), position + len(data))
            ):
                data += more
            return data
        finally:
            self._give_back(descriptor)

    def write(self, path: str, position: int, data: bytes | memoryview) -> None:
        descriptor = self._borrow(path)
        try:
            written = os.pwrite(descriptor.number, data, position)
            while written < len(data):
                written += os.pwrite(descriptor.number, memoryview(data)[written:], position + written)
            start, length = writeback.completed(position, written)
            if length:
                with self._lock:
                    descriptor.users += 1
                writeback.begin(descriptor.number, start, length, lambda: self._give_back(descriptor))
        finally:
            self._give_back(descriptor)

    def size(self, path: str) -> int:
        return os.stat(self._root + path).st_size

    def truncate(self, path: str, size: int) -> None:
        os.truncate(self._root + path, size)

    def sync(self, path: str) -> None:
        descriptor = self._borrow(path)
        try:
            if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
                fcntl.fcntl(descriptor.number, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(descriptor.number)
        finally:
            self._give_back(descriptor)

    def rename(self, source: str, target: str) -> None:
        is_directory = os.path.isdir(self._root + source)
        with self._lock:  # Held throughout, or another thread could cache the old file under the new file's name.
            os.replace(self._root + source, self._root + target)
            inside = [path for path in self._open if path.startswith(source + "/")] if is_directory else []
            for path in (source, target, *inside):
                self._forget(path)

    def remove(self, path: str) -> None:
        with self._lock:  # Closed first, so that the slow freeing of blocks happens outside the lock.
            self._forget(path)
        os.unlink(self._root + path)
        with self._lock:
            self._forget(path)

    def make_dir(self, path: str) -> None:
        os.makedirs(self._root + path, exist_ok=True)

    def list_dir(self, path: str) -> list[str]:
        return sorted(os.listdir(self._root + path))

    def sync_dir(self, path: str) -> None:
        number = os.open(self._root + path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(number)
        finally:
            os.close(number)

    def remove_dir(self, path: str) -> None:
        os.rmdir(self._root + path)

    def space(self) -> Space:
        status = os.statvfs(self._root)
        return Space(status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize)

    def close(self) -> None:
        with self._lock:
            for path in list(self._open):
                self._forget(path)

    def _borrow(self, path: str) -> _Descriptor:
        with self._lock:
            descriptor = self._open.get(path)
            if descriptor is None:
                if len(self._open) >= self._max_open_files:
                    self._forget(next(iter(self._open)))
                descriptor = self._open[path] = _Descriptor(os.open(self._root + path, self._flags))
            else:
                self._open.move_to_end(path)
            descriptor.users += 1
            return descriptor

    def _give_back(self, descriptor: _Descriptor) -> None:
        with self._lock:
            self._release(descriptor)

    def _forget(self, path: str) -> None:
        if descriptor := self._open.pop(path, None):
            self._release(descriptor)

    def _release(self, descriptor: _Descriptor) -> None:
        descriptor.users -= 1
        if not descriptor.users:
            os.close(descriptor.number)
