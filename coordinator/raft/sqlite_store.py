"""The Raft store on disk: one SQLite database, synced at every commit, that never passes damage off as less data.

Every row has a checksum, and the state row says where the log ends. That leaves one loss that SQLite hides: it takes
a damaged write-ahead log for a torn one and drops the commits that follow. So after each commit its number is also
written to a mark file, and a database that is behind its mark is damaged. The mark needs no sync: it may lag.
"""

import errno
import fcntl
import itertools
import json
import os
import sqlite3
import struct
import zlib
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from skidway.coordinator.raft.api import RaftStoreError
from skidway.coordinator.raft.reserve import Reserve
from skidway.coordinator.raft.store import (
    ORIGIN_INDEX,
    Changes,
    Contents,
    Entry,
    Snapshot,
    Standing,
    StoreDamagedError,
    StoreFailedError,
    StoreFullError,
    VoterState,
)

FORMAT_VERSION = 1

#: Format version, commit number, and the CRC-32 of both.
_MARK = struct.Struct(">IQI")
_SCHEMA = (
    # Every later format keeps this table, so that this release can tell that it is too old.
    "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, format INTEGER, body BLOB, checksum INTEGER)",
    "CREATE TABLE IF NOT EXISTS snapshot (log_index INTEGER PRIMARY KEY, term INTEGER, data BLOB, checksum INTEGER)",
    "CREATE TABLE IF NOT EXISTS entries (log_index INTEGER PRIMARY KEY, term INTEGER, payload BLOB, checksum INTEGER)",
)
#: SQLite's primary result codes for a file that it cannot reach, as opposed to one that it cannot make sense of.
_UNREACHABLE = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
)


def _checksum(first: int, second: int, data: bytes | None) -> int:
    return zlib.crc32(data or b"", zlib.crc32(struct.pack(">qq?", first, second, data is None)))


def _result_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


class SqliteStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory = directory.absolute()
        self._path = directory / "raft.db"
        self._wal_path = directory / "raft.db-wal"
        self._mark_path = directory / "raft.mark"
        self._reserve = Reserve(directory / "raft.reserve")
        self._database: sqlite3.Connection | None = None
        self._mark: int | None = None
        self._commits = 0
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(directory, os.O_RDONLY)
        except OSError as error:
            raise self._unusable(error) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise RaftStoreError(
                    f"the Raft store in {directory} is in use: stop the other node, or use another data directory"
                ) from error
            raise self._unusable(error) from error
        self._lock: int | None = descriptor

    def load(self) -> Contents | None:
        try:
            marked = self._read_mark()
            contents = self._read_database()
        except OSError as error:
            raise self._unusable(error) from error
        except (sqlite3.Error, struct.error, ValueError, TypeError, KeyError) as error:
            if _result_code(error) in _UNREACHABLE:
                raise self._unusable(error) from error
            raise self._damaged(str(error)) from error
        if self._commits < marked:
            raise self._damaged(f"it holds {self._commits} of the {marked} commits that were made")
        return contents

    def commit(self, changes: Changes) -> None:
        for attempt in itertools.count():
            try:
                self._write(changes)
                break
            except (sqlite3.Error, OSError) as error:
                self._roll_back()
                # SQLite reports a read that fails with EIO as corruption too.
                if _result_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) and self._is_corrupt():
                    raise self._unusable(error) from error
                if not self._lacks_space(error):
                    # The next attempt writes the same pages of the log again, so a failed sync is never relied on.
                    raise StoreFailedError(f"cannot write the Raft store in {self._directory}: {error}") from error
                # Reusing the log may be enough, so the first retry is free. A snapshot gets none of the reserve: it
                # can wait, and would use up what many entries need.
                if attempt > 0 and (changes.snapshot is not None or not self._reserve.release(attempt)):
                    raise StoreFullError(
                        f"cannot write the Raft store in {self._directory} ({error}): free some disk space"
                    ) from error
                self._reuse_wal()
        self._commits += 1
        self._write_mark()
        self._reserve.refill()

    def set_aside(self) -> None:
        self._close_files()
        try:
            # The mark goes last, so that a store that is half moved still counts as damaged.
            for path in (self._wal_path, self._path, self._mark_path):
                with suppress(FileNotFoundError):
                    path.replace(path.with_name(f"damaged-{path.name}"))
        except OSError as error:
            raise self._unusable(error) from error
        self._commits = 0

    def close(self) -> None:
        self._close_files()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _read_mark(self) -> int:
        try:
            data = self._mark_path.read_bytes()[: _MARK.size]
        except FileNotFoundError:
            return 0
        if len(data) < _MARK.size:
            return 0
        version, commits, checksum = _MARK.unpack(data)
        if checksum != zlib.crc32(data[:-4]):
            return 0
        self._check_format(version)
        return int(commits)

    def _read_database(self) -> Contents | None:
        self._commits = 0
        if not self._path.exists() or self._path.stat().st_size == 0:
            return None
        # An ordinary connection creates files, and folds the log into the database as it closes. These do neither.
        has_wal = self._wal_path.exists() and self._wal_path.stat().st_size > 0
        options = "mode=ro&vfs=unix-none" if has_wal else "immutable=1"
        with closing(sqlite3.connect(f"{self._path.as_uri()}?{options}", uri=True)) as database:
            database.execute("PRAGMA locking_mode=EXCLUSIVE")
            if database.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,):
                return None
            contents = self._read_rows(database)
            # Damage to a page that holds no row, such as the free list, would otherwise surface in a later write.
            (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise self._damaged(verdict)
            return contents

    def _read_rows(self, database: sqlite3.Connection) -> Contents:
        ((key, version, body, checksum),) = database.execute("SELECT id, format, body, checksum FROM state")
        if checksum != _checksum(key, version, body):
            raise self._damaged("the voter's state fails its checksum")
        self._check_format(version)
        fields = json.loads(body)
        commits, last_index = fields.pop("commits"), fields.pop("last_index")
        fields.update(
            voters=tuple(fields["voters"]), founders=tuple(fields["founders"]), standing=Standing(fields["standing"])
        )

        snapshot = None
        for index, term, data, checksum in database.execute("SELECT log_index, term, data, checksum FROM snapshot"):
            if checksum != _checksum(index, term, data):
                raise self._damaged("the snapshot fails its checksum")
            snapshot = Snapshot(index, term, data)

        entries = []
        previous = snapshot.index if snapshot else ORIGIN_INDEX
        rows = database.execute("SELECT log_index, term, payload, checksum FROM entries ORDER BY log_index")
        for index, term, payload, checksum in rows:
            if index != previous + 1 or checksum != _checksum(index, term, payload):
                raise self._damaged(f"entry {previous + 1} is missing or fails its checksum")
            entries.append(Entry(term, payload))
            previous = index
        if previous != last_index:
            raise self._damaged(f"the log ends at entry {previous} instead of {last_index}")
        self._commits = commits
        return Contents(VoterState(**fields), snapshot, entries)

    def _check_format(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise RaftStoreError(
                f"the Raft store in {self._directory} has format {version}, and this release reads only up to "
                f"{FORMAT_VERSION}: run the release that wrote it, or a later one"
            )

    def _connect(self) -> sqlite3.Connection:
        if self._lock is None:
            raise RaftStoreError(f"the Raft store in {self._directory} is closed")
        if self._mark is None:
            self._mark = os.open(self._mark_path, os.O_WRONLY | os.O_CREAT, 0o644)
        database = sqlite3.connect(self._path, isolation_level=None)
        try:
            # Exclusive locking needs no shared-memory file, which a full disk could refuse. A short log is soon
            # reused from its start, and then needs no new space.
            for pragma in (
                "locking_mode=EXCLUSIVE",
                "synchronous=FULL",
                "fullfsync=ON",
                "journal_mode=WAL",
                "wal_autocheckpoint=128",
                "journal_size_limit=4194304",
            ):
                database.execute(f"PRAGMA {pragma}")
            if self._commits == 0:
                parent = os.open(self._directory.parent, os.O_RDONLY)
                try:
                    os.fsync(parent)
                finally:
                    os.close(parent)
        except BaseException:
            database.close()
            raise
        return database

    def _write(self, changes: Changes) -> None:
        if self._database is None:
            self._database = self._connect()
            # If a sync failed before, the log may hold commits that can be read and yet are not on the disk. A power
            # cut would take those and every commit after them, so they are written again, into the database.
            self._reuse_wal()
        database = self._database
        database.execute("BEGIN IMMEDIATE")
        if self._commits == 0:
            for statement in _SCHEMA:
                database.execute(statement)
        if (snapshot := changes.snapshot) is not None:
            database.execute("DELETE FROM snapshot")
            database.execute("DELETE FROM entries WHERE log_index <= ?", (snapshot.index,))
            row = (snapshot.index, snapshot.term, snapshot.data)
            database.execute("INSERT INTO snapshot VALUES (?, ?, ?, ?)", (*row, _checksum(*row)))
        database.execute("DELETE FROM entries WHERE log_index >= ?", (changes.first_index,))
        database.executemany(
            "INSERT INTO entries VALUES (?, ?, ?, ?)",
            (
                (index, term, payload, _checksum(index, term, payload))
                for index, (term, payload) in enumerate(changes.entries, changes.first_index)
            ),
        )
        extent = {"commits": self._commits + 1, "last_index": changes.first_index + len(changes.entries) - 1}
        row = (1, FORMAT_VERSION, json.dumps(asdict(changes.state) | extent).encode())
        database.execute("INSERT OR REPLACE INTO state VALUES (?, ?, ?, ?)", (*row, _checksum(*row)))
        database.execute("COMMIT")

    def _write_mark(self) -> None:
        if self._mark is not None:
            checksum = zlib.crc32(_MARK.pack(FORMAT_VERSION, self._commits, 0)[:-4])
            # The commit stands either way, and a mark that lags is still true.
            with suppress(OSError):
                os.pwrite(self._mark, _MARK.pack(FORMAT_VERSION, self._commits, checksum), 0)

    def _roll_back(self) -> None:
        if self._database is None:
            return
        try:
            self._database.rollback()
        except sqlite3.Error:
            self._close_files()

    def _reuse_wal(self) -> None:
        """Folds the log into the database, so that commits overwrite it instead of growing it out of the reserve."""
        if self._database is not None:
            with suppress(sqlite3.Error):
                self._database.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def _lacks_space(self, error: Exception) -> bool:
        if isinstance(error, OSError):
            return error.errno in (errno.ENOSPC, errno.EDQUOT)
        # SQLite reports a quota, or a lack of space found only by the sync, as an I/O error, and a lack of inodes as
        # a file that it cannot open.
        if _result_code(error) == sqlite3.SQLITE_CANTOPEN:
            return os.access(self._directory, os.W_OK) and os.statvfs(self._directory).f_favail == 0
        if _result_code(error) == sqlite3.SQLITE_IOERR:
            return self._takes_overwrites()
        return _result_code(error) == sqlite3.SQLITE_FULL

    def _is_corrupt(self) -> bool:
        """Whether the files can be read, and are wrong all the same."""
        self._close_files()
        commits = self._commits
        try:
            for path in (self._path, self._wal_path):
                with suppress(FileNotFoundError):
                    path.read_bytes()
            self.load()
        except StoreDamagedError:
            return self._takes_overwrites()
        except (OSError, RaftStoreError):
            pass
        finally:
            self._commits = commits
        return False

    def _takes_overwrites(self) -> bool:
        """Writing the mark again needs no space, so this tells a full disk from a failing one."""
        try:
            descriptor = os.open(self._mark_path, os.O_RDWR)
            try:
                os.pwrite(descriptor, os.pread(descriptor, _MARK.size, 0), 0)
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        return True

    def _close_files(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None
        if self._mark is not None:
            os.close(self._mark)
            self._mark = None

    def _damaged(self, detail: str) -> StoreDamagedError:
        return StoreDamagedError(f"the Raft store in {self._directory} is damaged: {detail}")

    def _unusable(self, error: Exception) -> RaftStoreError:
        return RaftStoreError(
            f"cannot use the Raft store in {self._directory} ({error}): check the disk and the directory's permissions"
        )
