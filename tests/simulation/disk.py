"""A disk in memory that keeps only the promises that POSIX makes.

After `power_cut`, a file holds what was synced plus some of what was not: nothing, a prefix torn at any byte, or that
with sectors missing. A directory holds its synced names plus any subset of the changes since, each of them atomic.
"""

from __future__ import annotations

import errno
import os
import random
from collections.abc import Callable

from skidway.broker.storage.disk import NotCached, Space

SECTOR = 512


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _apply(content: bytearray, position: int, data: bytes | None) -> None:
    """Writes `data` at `position`; None sets the length to `position`."""
    if position > len(content):
        content.extend(bytes(position - len(content)))
    if data is None:
        del content[position:]
    else:
        content[position : position + len(data)] = data


class _File:
    def __init__(self) -> None:
        self.content = bytearray()
        self.durable = bytearray()
        self.unsynced: list[tuple[int, bytes | None]] = []

    def change(self, position: int, data: bytes | None) -> None:
        _apply(self.content, position, data)
        self.unsynced.append((position, data))

    def sync(self) -> None:
        for position, data in self.unsynced:
            _apply(self.durable, position, data)
        self.unsynced = []

    def lose_power(self, rng: random.Random, keep_some: bool) -> None:
        if self.unsynced and keep_some:
            kept = self.unsynced[: rng.randint(0, len(self.unsynced))]
            if kept and kept[-1][1] and rng.random() < 0.5:
                kept[-1] = (kept[-1][0], kept[-1][1][: rng.randrange(len(kept[-1][1]))])
            sectors = range(len(self.content) // SECTOR + 1)
            lost = {sector for sector in sectors if rng.random() < 0.2} if rng.random() < 0.3 else set()
            for position, data in kept:
                if data is None:
                    _apply(self.durable, position, None)
                    continue
                end = position + len(data)
                _apply(self.durable, end, b"")
                for sector in range(position // SECTOR, end // SECTOR + 1):
                    low, high = max(position, sector * SECTOR), min(end, (sector + 1) * SECTOR)
                    if sector not in lost:
                        self.durable[low:high] = data[low - position : high - position]
        self.unsynced = []
        self.content = bytearray(self.durable)


class _Directory:
    def __init__(self) -> None:
        self.entries: dict[str, _File | _Directory] = {}
        self.durable: dict[str, _File | _Directory] = {}
        self.unsynced: list[dict[str, _File | _Directory | None]] = []

    def change(self, names: dict[str, _File | _Directory | None]) -> None:
        self._update(self.entries, names)
        self.unsynced.append(names)

    @staticmethod
    def _update(entries, names) -> None:
        for name, node in names.items():
            if node is None:
                entries.pop(name, None)
            else:
                entries[name] = node

    def sync(self) -> None:
        self.durable, self.unsynced = dict(self.entries), []

    def lose_power(self, rng: random.Random, keep_some: bool) -> None:
        for names in self.unsynced if keep_some else ():
            if rng.random() < 0.6:
                for name in [name for name, node in self.durable.items() if any(node is n for n in names.values())]:
                    del self.durable[name]  # A file has one name, even if the rename before this one was lost.
                self._update(self.durable, names)
        self.entries, self.unsynced = dict(self.durable), []
        for name in sorted(self.entries):
            self.entries[name].lose_power(rng, keep_some)

    def size(self) -> int:
        return sum(len(node.content) if isinstance(node, _File) else node.size() for node in self.entries.values())


class SimulatedDisk:
    """`capacity` may be changed at any time. `before` is called with each operation's name and path, and may raise."""

    def __init__(self, rng: random.Random, capacity: int = 1 << 40) -> None:
        self.capacity = capacity
        self.before: Callable[[str, str], None] | None = None
        self.used_bytes = 0
        self.cold = False
        """While set, the page cache holds nothing."""
        self._rng = rng
        self._root = _Directory()
        self._failing_syncs = 0

    # Faults.

    def power_cut(self, *, lose_everything_unsynced: bool = False) -> None:
        self._root.lose_power(self._rng, not lose_everything_unsynced and self._rng.random() < 0.8)
        self.used_bytes = self._root.size()

    def wipe(self) -> None:
        self._root, self.used_bytes = _Directory(), 0

    def flip_bit(self, path: str, position: int, bit: int | None = None) -> None:
        file = self._file(path)
        mask = 1 << (self._rng.randrange(8) if bit is None else bit)
        file.content[position] ^= mask
        if position < len(file.durable):
            file.durable[position] ^= mask

    def fail_next_sync(self) -> None:
        """As Linux does: the sync fails once, and its bytes stay readable but never reach the disk."""
        self._failing_syncs += 1

    def drop_dirty_pages(self, path: str) -> None:
        """What a failed sync does to a file's bytes. Its length is kept elsewhere."""
        file = self._file(path)
        file.unsynced = [(position, data) for position, data in file.unsynced if data is None]

    def evict_pages(self, path: str) -> None:
        """The kernel needs the memory, and reads go back to what is on the disk."""
        file = self._file(path)
        if not file.unsynced:
            file.content = file.durable.ljust(len(file.content), b"\0")

    def files(self, path: str = "") -> dict[str, bytes]:
        """Every file under `path` with its content, in order of name."""
        found: dict[str, bytes] = {}
        for name, node in sorted(self._directory(path).entries.items()):
            child = f"{path}/{name}" if path else name
            found.update({child: bytes(node.content)} if isinstance(node, _File) else self.files(child))
        return found

    # The Disk protocol.

    def create(self, path: str) -> None:
        self._begin("create", path)
        parent, name = self._parent(path)
        if name in parent.entries:
            self._change(self._file(path), 0, None)
        else:
            parent.change({name: _File()})

    def read(self, path: str, position: int, size: int) -> bytes:
        self._begin("read", path)
        if position < 0 or size < 0:
            raise _error(errno.EINVAL, path)
        return bytes(self._file(path).content[position : position + size])

    def read_cached(self, path: str, position: int, size: int) -> bytes:
        if self.cold:
            raise NotCached
        try:
            data = self.read(path, position, size)
        except OSError:
            raise NotCached from None
        if len(data) < size:
            raise NotCached
        return data

    def write(self, path: str, position: int, data: bytes) -> None:
        self._begin("write", path)
        file = self._file(path)
        room = max(0, len(file.content) + max(0, self.capacity - self.used_bytes) - position)
        if room and data:
            self._change(file, position, bytes(data[:room]))
        if len(data) > room:
            raise _error(errno.ENOSPC, path)

    def size(self, path: str) -> int:
        self._begin("size", path)
        return len(self._file(path).content)

    def truncate(self, path: str, size: int) -> None:
        self._begin("truncate", path)
        self._change(self._file(path), size, None)

    def sync(self, path: str) -> None:
        self._begin("sync", path)
        file = self._file(path)
        if self._failing_syncs:
            self._failing_syncs -= 1
            file.unsynced = []
            raise _error(errno.EIO, path)
        file.sync()

    def rename(self, source: str, target: str) -> None:
        self._begin("rename", source)
        node = self._node(source)
        (parent, old), (other, new) = self._parent(source), self._parent(target)
        if other is not parent:
            raise _error(errno.EXDEV, source)
        if new in parent.entries:
            self.used_bytes -= len(self._file(target).content)
        parent.change({old: None, new: node})

    def remove(self, path: str) -> None:
        self._begin("remove", path)
        self.used_bytes -= len(self._file(path).content)
        parent, name = self._parent(path)
        parent.change({name: None})

    def make_dir(self, path: str) -> None:
        self._begin("make_dir", path)
        reached = ""
        for name in filter(None, path.split("/")):
            parent = self._directory(reached)
            reached += f"/{name}"
            if name not in parent.entries:
                self._parent(reached)[0].change({name: _Directory()})

    def list_dir(self, path: str) -> list[str]:
        self._begin("list_dir", path)
        return sorted(self._directory(path).entries)

    def sync_dir(self, path: str) -> None:
        self._begin("sync_dir", path)
        self._directory(path).sync()

    def remove_dir(self, path: str) -> None:
        self._begin("remove_dir", path)
        if self._directory(path).entries:
            raise _error(errno.ENOTEMPTY, path)
        parent, name = self._parent(path)
        parent.change({name: None})

    def space(self) -> Space:
        return Space(max(0, self.capacity - self.used_bytes), max(1, self.capacity))

    def close(self) -> None:
        """Nothing is held open."""

    def _begin(self, operation: str, path: str) -> None:
        if self.before is not None:
            self.before(operation, path)

    def _change(self, file: _File, position: int, data: bytes | None) -> None:
        before = len(file.content)
        file.change(position, data)
        self.used_bytes += len(file.content) - before

    def _node(self, path: str) -> _File | _Directory:
        node: _File | _Directory = self._root
        for name in filter(None, path.split("/")):
            if isinstance(node, _File):
                raise _error(errno.ENOTDIR, path)
            if name not in node.entries:
                raise _error(errno.ENOENT, path)
            node = node.entries[name]
        return node

    def _file(self, path: str) -> _File:
        node = self._node(path)
        if not isinstance(node, _File):
            raise _error(errno.EISDIR, path)
        return node

    def _directory(self, path: str) -> _Directory:
        node = self._node(path)
        if not isinstance(node, _Directory):
            raise _error(errno.ENOTDIR, path)
        return node

    def _parent(self, path: str) -> tuple[_Directory, str]:
        parent, _, name = path.rpartition("/")
        if len(name.encode()) > 255:
            raise _error(errno.ENAMETOOLONG, path)
        return self._directory(parent), name
