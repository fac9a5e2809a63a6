"""The seam between storage and the operating system, and its real implementation.

Paths are relative to the data directory, with "/" between their parts; "" is the directory itself. Failures are
OSErrors. Nothing is durable until it is synced: a file's content by `sync`, and its name by `sync_dir` on its parent.
"""

from __future__ import annotations

import errno
import fcntl
import io
import os
import resource
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from skidway.broker.storage import writeback

T = TypeVar("T")

_NOWAIT = getattr(os, "RWF_NOWAIT", 0)
_FRESH_SECONDS = 10.0
_FRESH_BYTES = 32 * 1024 * 1024


class NotCached(Exception):
    """A read would have to wait for the disk."""


class Offload(Protocol):
    """Runs blocking work away from the event loop, as `asyncio.to_thread` does."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class Space(NamedTuple):
    free_bytes: int
    total_bytes: int


class Readable(Protocol):
    def read(self, path: str, position: int, size: int, /) -> bytes:
        """Returns fewer bytes only at the end of the file."""


class Disk(Readable, Protocol):
    def create(self, path: str) -> None:
        """Makes an empty file, or empties the one that is there."""

    def read_cached(self, path: str, position: int, size: int) -> bytes:
        """All `size` bytes, without waiting for the disk. Raises only `NotCached`: `read` then says more."""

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
    fresh: range = range(0)  # The bytes last written through it, and when.
    written_at: float = 0.0

    def note_write(self, start: int, end: int) -> None:
        now = time.monotonic()
        if start == self.fresh.stop and now - self.written_at < _FRESH_SECONDS:
            start = max(self.fresh.start, min(start, end - _FRESH_BYTES))
        self.fresh, self.written_at = range(start, end), now


class RealDisk:
    """A directory of the file system, with a bounded cache of open descriptors. Any thread may call it.

    No system call is made under the lock, or one that hangs on a worker would stop the event loop too.
    """

    def __init__(self, root: Path, *, max_open_files: int | None = None, read_only: bool = False) -> None:
        if max_open_files is None:
            allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            max_open_files = 2048 if allowed == resource.RLIM_INFINITY else max(8, min(2048, allowed // 4))
        self._root = os.path.abspath(root) + "/"
        self._max_open_files = max_open_files
        self._flags = os.O_RDONLY if read_only else os.O_RDWR
        self._lock = threading.Lock()
        self._open: OrderedDict[str, _Descriptor] = OrderedDict()
        self._name_changes = 0
        self._can_ask_cache = bool(_NOWAIT)

    def create(self, path: str) -> None:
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

    def read_cached(self, path: str, position: int, size: int) -> bytes:
        descriptor = self._borrow_if_open(path)
        if descriptor is None:  # Opening a file may have to read the disk too.
            raise NotCached
        try:
            if self._can_ask_cache:
                buffer = io.BytesIO(bytes(size))  # Unlike a bytearray, it gives up its bytes without a copy.
                if os.preadv(descriptor.number, [buffer.getbuffer()], position, _NOWAIT) == size:
                    return buffer.getvalue()
                raise NotCached
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS):
                raise NotCached from None
            self._can_ask_cache = False
        finally:
            self._give_back(descriptor)
        # Where the kernel cannot be asked (macOS, tmpfs, some network file systems), what was just written is taken
        # to be cached, so that readers who keep up still need no thread.
        if position in descriptor.fresh and time.monotonic() - descriptor.written_at < _FRESH_SECONDS:
            with suppress(OSError):
                if len(data := self.read(path, position, size)) == size:
                    return data
        raise NotCached

    def write(self, path: str, position: int, data: bytes | memoryview) -> None:
        descriptor = self._borrow(path)
        try:
            written = os.pwrite(descriptor.number, data, position)
            while written < len(data):
                written += os.pwrite(descriptor.number, memoryview(data)[written:], position + written)
            if not self._can_ask_cache or not descriptor.written_at:
                descriptor.note_write(position, position + written)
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
            _sync(descriptor.number, getattr(os, "fdatasync", os.fsync))
            if not os.fstat(descriptor.number).st_nlink:  # Writes to it succeed, and nothing will ever read them.
                raise FileNotFoundError(errno.ENOENT, "the file has been removed", path)
        finally:
            self._give_back(descriptor)

    def rename(self, source: str, target: str) -> None:
        inside = source + "/" if os.path.isdir(self._root + source) else None
        os.replace(self._root + source, self._root + target)
        self._forget(source, target, inside=inside)

    def remove(self, path: str) -> None:
        os.unlink(self._root + path)
        self._forget(path)

    def make_dir(self, path: str) -> None:
        os.makedirs(self._root + path, exist_ok=True)

    def list_dir(self, path: str) -> list[str]:
        return sorted(os.listdir(self._root + path))

    def sync_dir(self, path: str) -> None:
        number = os.open(self._root + path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _sync(number, os.fsync)
        finally:
            os.close(number)

    def remove_dir(self, path: str) -> None:
        os.rmdir(self._root + path)

    def space(self) -> Space:
        status = os.statvfs(self._root)
        return Space(status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize)

    def close(self) -> None:
        self._forget(inside="")

    def _borrow_if_open(self, path: str) -> _Descriptor | None:
        with self._lock:
            descriptor = self._open.get(path)
            if descriptor is not None:
                self._open.move_to_end(path)
                descriptor.users += 1
            return descriptor

    def _borrow(self, path: str) -> _Descriptor:
        if (descriptor := self._borrow_if_open(path)) is not None:
            return descriptor
        name_changes = self._name_changes
        descriptor = _Descriptor(os.open(self._root + path, self._flags))
        evicted = None
        with self._lock:
            # If a name has changed meanwhile, this may be the file that the path used to name, so it is not kept.
            if name_changes == self._name_changes and path not in self._open:
                if len(self._open) >= self._max_open_files:
                    evicted = self._open.popitem(last=False)[1]
                self._open[path] = descriptor
                descriptor.users += 1
        if evicted is not None:
            self._give_back(evicted)
        return descriptor

    def _give_back(self, descriptor: _Descriptor) -> None:
        with self._lock:
            descriptor.users -= 1
            if descriptor.users:
                return
        os.close(descriptor.number)

    def _forget(self, *paths: str, inside: str | None = None) -> None:
        with self._lock:
            self._name_changes += 1
            if inside is not None:
                paths += tuple(path for path in self._open if path.startswith(inside))
            forgotten = [self._open.pop(path) for path in paths if path in self._open]
        for descriptor in forgotten:
            self._give_back(descriptor)


def _sync(descriptor: int, plain_sync: Callable[[int], None]) -> None:
    """On macOS a plain sync stops at the drive's cache. Some file systems there offer nothing better."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    plain_sync(descriptor)
