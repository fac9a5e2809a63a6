import os
import threading

from skidway.broker.storage import writeback
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.writeback import STEP_BYTES


def test_each_full_step_is_written_back_once_and_never_the_one_being_filled(tmp_path, monkeypatch):
    begun = []
    monkeypatch.setattr(writeback, "begin", lambda _, start, length, then: begun.append((start, length)) or then())
    disk, position = RealDisk(tmp_path), 0
    disk.create("log")
    for size in (STEP_BYTES - 1, 1, 5, 2 * STEP_BYTES, 100):
        disk.write("log", position, bytes(size))
        position += size
    disk.close()
    assert begun == [(0, STEP_BYTES), (STEP_BYTES, 2 * STEP_BYTES)]


def test_a_file_stays_open_until_its_writeback_has_begun(tmp_path, monkeypatch):
    removed, done, seen, real = threading.Event(), threading.Event(), [], writeback._system_call() or (lambda *_: 0)

    def late(descriptor, *rest):
        removed.wait(60)
        seen.append((os.fstat(descriptor).st_size, real(descriptor, *rest)))

    monkeypatch.setattr(writeback, "_system_call", lambda: late)
    disk = RealDisk(tmp_path)
    disk.create("log")
    disk.write("log", 0, bytes(STEP_BYTES))
    opened = disk._open["log"]
    disk.remove("log")
    removed.set()
    writeback._thread.submit(done.set)
    assert done.wait(60)
    assert seen == [(STEP_BYTES, 0)]
    assert opened.users == 0
