"""What `RealDisk` asks of the operating system."""

import errno
import fcntl
import os
import threading

import pytest

from skidway.broker.storage import disk as module
from skidway.broker.storage.disk import NotCached, RealDisk


@pytest.fixture
def disk(tmp_path):
    disk = RealDisk(tmp_path)
    disk.create("file")
    disk.write("file", 0, b"0123456789")
    yield disk
    disk.close()


def refuse(number):
    def call(*arguments):
        raise OSError(number, os.strerror(number))

    return call


def test_a_cached_read_gives_all_that_was_asked_for_or_nothing(disk):
    assert disk.read_cached("file", 2, 3) == b"234"
    with pytest.raises(NotCached):
        disk.read_cached("file", 8, 3)
    disk.close()
    with pytest.raises(NotCached):
        disk.read_cached("file", 2, 3)


@pytest.mark.skipif(not module._NOWAIT, reason="only Linux can be asked what is cached")
@pytest.mark.parametrize("number", [errno.EAGAIN, errno.EIO])
def test_a_cached_read_neither_waits_nor_fails(disk, monkeypatch, number):
    monkeypatch.setattr(os, "preadv", refuse(number))
    with pytest.raises(NotCached):
        disk.read_cached("file", 2, 3)


def test_where_the_kernel_cannot_be_asked_only_fresh_bytes_count_as_cached(disk, monkeypatch):
    monkeypatch.setattr(os, "preadv", refuse(errno.EOPNOTSUPP), raising=False)
    monkeypatch.setattr(module, "_FRESH_BYTES", 8)
    assert disk.read_cached("file", 0, 3) == b"012"
    disk.write("file", 10, b"abc")
    assert disk.read_cached("file", 9, 3) == b"9ab"
    with pytest.raises(NotCached):
        disk.read_cached("file", 0, 3)
    monkeypatch.setattr(module, "_FRESH_SECONDS", 0)
    with pytest.raises(NotCached):
        disk.read_cached("file", 9, 3)


def test_syncing_a_file_that_has_been_removed_fails(disk, tmp_path):
    (tmp_path / "file").unlink()
    with pytest.raises(FileNotFoundError):
        disk.sync("file")


def test_macos_syncs_files_and_directories_through_the_drives_cache(disk, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    disk.sync("file")
    disk.sync_dir("")
    assert commands == [51, 51]
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.ENOTSUP))
    disk.sync("file")
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        disk.sync("file")


@pytest.mark.parametrize("call", ["open", "replace"])
def test_a_call_that_hangs_on_one_thread_holds_up_no_other(disk, monkeypatch, call):
    disk.create("other")
    entered, released, original = threading.Event(), threading.Event(), getattr(os, call)
    waits = []

    def hang(*arguments):
        entered.set()
        waits.append(released.wait(10))
        return original(*arguments)

    monkeypatch.setattr(os, call, hang)
    work = {"open": lambda: disk.read("other", 0, 1), "replace": lambda: disk.rename("other", "renamed")}[call]
    thread = threading.Thread(target=work)
    thread.start()
    assert entered.wait(10)
    disk.write("file", 10, b"x")
    released.set()
    thread.join()
    assert waits == [True]
