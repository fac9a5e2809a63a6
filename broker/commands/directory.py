"""A data directory before any node runs on it: its lock, its metadata and its formats. Nothing here writes."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from skidway.broker.config import NodeError
from skidway.broker.node.identity import CLEAN_STOP_FILE, IDENTITY_FILE
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.files import DamagedFile, read_checked
from skidway.broker.storage.layout import CHECKPOINT, STATE, find_logs
from skidway.coordinator.metadata.changes import apply_change, decode_snapshot
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.raft.sqlite_store import SqliteStore
from skidway.coordinator.raft.store import Contents, StoreDamagedError

RAFT_DIRECTORY = "raft"


@contextmanager
def locked(directory: Path, *, to_read: bool = False) -> Iterator[None]:
    # Locking the directory itself needs no file, so it changes nothing and works on a full disk.
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if to_read else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            in_use = f"the data directory {str(directory)!r} is in use by"
            raise NodeError(
                f"{in_use} a broker: stop it first"
                if to_read
                else f"{in_use} another broker, or by `skidway dump`: stop it, or choose another --data-dir"
            ) from None
        yield
    finally:
        os.close(descriptor)


def read_raft(directory: Path) -> Contents | None:
    """None if there is no store, or an empty one. Raises `RaftStoreError`."""
    if not (directory / RAFT_DIRECTORY).is_dir():
        return None
    with closing(SqliteStore(directory / RAFT_DIRECTORY)) as store:
        return store.load()


def replay(contents: Contents) -> Image:
    """The metadata after every entry, though the last few may never have been committed. Raises `NewerMetadata`."""
    image = decode_snapshot(contents.snapshot.data) if contents.snapshot else Image()
    for entry in contents.entries:
        if entry.payload is not None:
            image = apply_change(image, entry.payload)
    return image


def check_formats(directory: Path) -> None:
    """Raises `NewerFormat`, `NewerMetadata` or `RaftStoreError` if any part is from a later release.

    Each part checks its own format as it opens, but by then the parts before it have been repaired and written to.
    Damage is left for them to deal with.
    """
    with closing(RealDisk(directory, read_only=True)) as disk:
        states = [f"{name.directory}/{STATE}" for name in find_logs(disk)[0]]
        for path in (IDENTITY_FILE, CLEAN_STOP_FILE, CHECKPOINT, *states):
            with suppress(DamagedFile):
                read_checked(disk, path)
    with suppress(StoreDamagedError):
        if (contents := read_raft(directory)) is not None:
            replay(contents)
