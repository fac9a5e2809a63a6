"""The store gives back exactly what was committed, or says that it cannot."""

import random
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from skidway.coordinator.raft import sqlite_store
from skidway.coordinator.raft.api import RaftStoreError
from skidway.coordinator.raft.sqlite_store import SqliteStore
from skidway.coordinator.raft.store import (
    Changes,
    Contents,
    Entry,
    Snapshot,
    Standing,
    StoreDamagedError,
    StoreFullError,
    VoterState,
)
from tests.unit.raft.memory_store import MemoryStore

STATE = VoterState(2, (1, 2, 3), 2**64 - 1, Standing.VOTER, (5, 6, 2**64 - 1), term=3, voted_for=1, commit_index=4)
SNAPSHOT = Snapshot(3, 1, b"snapshot " * 600)
COMMITS = [
    Changes(replace(STATE, term=1, voted_for=None), None, 2, [Entry(1, None), Entry(1, b"a"), Entry(1, b"b")]),
    Changes(STATE, None, 5, [Entry(2, b"cut"), Entry(2, b"cut too"), Entry(2, b"and this")]),
    Changes(STATE, None, 5, [Entry(3, None), Entry(3, b"")]),
    Changes(STATE, SNAPSHOT, 7, []),
]
CONTENTS = Contents(STATE, SNAPSHOT, [Entry(1, b"b"), Entry(3, None), Entry(3, b"")])


def load(directory):
    with closing(SqliteStore(directory)) as store:
        return store.load()


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write(directory, ending):
    """A copy taken while the store is open is what a killed process leaves."""
    live = directory.with_name("live")
    with closing(SqliteStore(live)) as store:
        assert store.load() is None
        for changes in COMMITS:
            store.commit(changes)
        if ending == "closed":
            store.close()
        shutil.copytree(live, directory, ignore=shutil.ignore_patterns("*.reserve"))
    assert (directory / "raft.db-wal").exists() == (ending == "killed")
    return directory


@pytest.fixture(params=["closed", "killed"])
def directory(request, tmp_path):
    return write(tmp_path / "odd ?name#%20", request.param)


@contextmanager
def no_file_may_grow():
    """Writes then fail as they do over a quota. Nothing may be printed meanwhile, as pytest captures into files."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_loading_returns_the_commits_and_changes_no_file(directory):
    before = files(directory)
    assert load(directory) == CONTENTS
    assert files(directory) == before


def test_the_store_in_memory_agrees():
    store = MemoryStore()
    for changes in COMMITS:
        store.commit(changes)
    assert store.load() == CONTENTS


def test_a_reopened_store_carries_on(directory):
    with closing(SqliteStore(directory)) as store:
        store.load()
        store.commit(Changes(STATE, None, 7, [Entry(3, b"more")]))
        assert store._database.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        assert store._database.execute("PRAGMA synchronous").fetchone() == (2,)
    assert load(directory).entries == [*CONTENTS.entries, Entry(3, b"more")]


def test_a_flipped_bit_or_a_cut_file_is_never_read_as_other_contents(directory):
    rng = random.Random(0)
    originals = files(directory)
    detected = 0
    for name, data in sorted(originals.items()):
        used = [position for position, byte in enumerate(data) if byte]
        variants = [data[:size] for size in (0, 1, len(data) // 2, len(data) - 1)]
        for position in [*range(min(100, len(data))), *rng.choices(used, k=100)]:
            variants.append(data[:position] + bytes([data[position] ^ 1 << rng.randrange(8)]) + data[position + 1 :])
        for variant in variants:
            (directory / name).write_bytes(variant)
            try:
                assert load(directory) == CONTENTS
            except StoreDamagedError:
                detected += 1
        (directory / name).write_bytes(data)
    assert detected > 100


@pytest.mark.parametrize("name", ["raft.db", "raft.db-wal"])
def test_a_missing_file_is_damage(tmp_path, name):
    directory = write(tmp_path / "store", "killed")
    (directory / name).unlink()
    before = files(directory)
    with pytest.raises(StoreDamagedError):
        load(directory)
    assert files(directory) == before


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM entries WHERE log_index = 6",
        "DELETE FROM entries WHERE log_index = 5",
        "UPDATE entries SET payload = NULL WHERE log_index = 6",
        "UPDATE snapshot SET data = x''",
        "DELETE FROM snapshot",
        "DELETE FROM state",
    ],
)
def test_a_lost_or_changed_row_is_damage(directory, statement):
    with closing(sqlite3.connect(directory / "raft.db", isolation_level=None)) as database:
        database.execute(statement)
    with pytest.raises(StoreDamagedError):
        load(directory)


def test_setting_aside_keeps_the_files_and_empties_the_store(directory):
    before = files(directory)
    with closing(SqliteStore(directory)) as store:
        store.set_aside()
        assert files(directory) == {f"damaged-{name}": data for name, data in before.items()}
        assert store.load() is None
        store.commit(COMMITS[0])
    assert load(directory).entries == COMMITS[0].entries


@pytest.mark.parametrize("ending", ["closed", "killed"])
@pytest.mark.parametrize("mark", [True, False])
def test_a_newer_format_is_refused_untouched(tmp_path, monkeypatch, ending, mark):
    with monkeypatch.context() as later_release:
        later_release.setattr(sqlite_store, "FORMAT_VERSION", 2)
        directory = write(tmp_path / "store", ending)
    if not mark:
        (directory / "raft.mark").unlink()
    before = files(directory)
    with pytest.raises(RaftStoreError, match="has format 2") as refusal:
        load(directory)
    assert not isinstance(refusal.value, StoreDamagedError)
    assert files(directory) == before


def test_a_store_in_use_is_refused(directory):
    with closing(SqliteStore(directory)), pytest.raises(RaftStoreError, match="in use"):
        load(directory)


def test_a_path_that_is_no_directory_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RaftStoreError, match="cannot use the Raft store"):
        load(tmp_path / "file")


def test_a_store_that_cannot_grow_still_loads_and_later_takes_the_same_commit(directory):
    changes = Changes(STATE, None, 7, [Entry(3, b"more")])
    with closing(SqliteStore(directory)) as store:
        with no_file_may_grow():
            contents = store.load()
            with pytest.raises(StoreFullError, match="free some disk space"):
                store.commit(changes)
        store.commit(changes)
    assert contents == CONTENTS
    assert load(directory).entries == [*CONTENTS.entries, Entry(3, b"more")]


def test_the_reserve_is_spent_on_a_commit_and_restored_afterwards(tmp_path):
    reserve = tmp_path / "raft.reserve"
    with closing(SqliteStore(tmp_path)) as store:
        store.commit(COMMITS[0])
        whole = reserve.stat().st_blocks
        with no_file_may_grow(), pytest.raises(StoreFullError):
            store.commit(COMMITS[1])
        assert reserve.stat().st_size == 0 < whole
        store.commit(COMMITS[1])
        assert reserve.stat().st_blocks >= whole - 8


def test_the_reserve_lasts_for_many_commits_while_partitions_take_every_free_block(tmp_path):
    program = """
import contextlib, pathlib, sys
from skidway.coordinator.raft.sqlite_store import SqliteStore
from skidway.coordinator.raft.store import Changes, Entry, VoterState

disk = pathlib.Path(sys.argv[1])
for first in (2, 502):
    with contextlib.closing(SqliteStore(disk / "raft")) as store:
        store.load()
        for index in range(first, first + 500):
            store.commit(Changes(VoterState(1, (1,), 7), None, index, [Entry(1, bytes(100))]))
            with open(disk / "partition", "ab", buffering=0) as partition, contextlib.suppress(OSError):
                while True:
                    partition.write(bytes(65536))
print(len(SqliteStore(disk / "raft").load().entries))
"""
    on_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=12m small "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk in a private namespace here")
    result = subprocess.run([*on_small_disk, sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert result.stdout.strip() == "1000", result.stderr


def test_what_a_killed_process_left_in_the_log_is_not_trusted_to_be_on_the_disk(tmp_path):
    directory = write(tmp_path / "store", "killed")
    with closing(SqliteStore(directory)) as store:
        store.load()
        store.commit(Changes(replace(STATE, term=9), None, 7, []))
        without_log = shutil.copytree(directory, tmp_path / "copy", ignore=shutil.ignore_patterns("*-wal", "*.mark"))
    assert load(without_log) == CONTENTS
