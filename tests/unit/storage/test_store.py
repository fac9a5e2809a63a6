"""Flushing, full disks, many logs, and the real file system under real threads."""

import asyncio
import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from skidway.broker.storage import inspect
from skidway.broker.storage.disk import RealDisk
from skidway.wire.errors import Code, Fault
from tests.simulation.disk import SimulatedDisk
from tests.unit.storage.rig import KEY, TOPIC_ID, code_of, cut_durably, inline


def record_operations(rig):
    operations = []
    rig.disk.before = lambda operation, path: operations.append((operation, path))
    return operations


def test_at_most_flush_ms_of_records_is_lost(rig):
    for _ in range(25):
        rig.fill(1)
        rig.now += 100
        rig.run(rig.store.flush_due(rig.now))
    rig.power_cut(lose_everything_unsynced=True)
    assert 15 < rig.log.end_offset < 25


def test_logs_that_are_due_together_share_their_syncs_and_one_failure_spoils_no_other(new_rig):
    trips = []

    def counted(work):
        trips.append(work)
        return inline(work)

    rig = new_rig(offload=counted)
    for partition in range(1, 201):
        rig.log = rig.store.create("orders", TOPIC_ID, partition, rig.config)
        rig.fill(1)
    operations = record_operations(rig)
    trips.clear()
    rig.disk.fail_next_sync()
    rig.run(rig.store.flush_due(rig.now + 1000))
    assert len(trips) == operations.count(("sync_dir", "logs")) == 8
    flushed = [key for key, log in rig.store.logs.items() if log.flushed_offset]
    assert (len(flushed), sum(log.failed for log in rig.store.logs.values())) == (199, 1)
    rig.power_cut(lose_everything_unsynced=True)
    assert {rig.store.logs[key].end_offset for key in flushed} == {1}


def test_flush_messages_counts_records(new_rig):
    rig = new_rig(flush_messages=3)
    rig.append(b"a", b"b")
    assert not rig.log.needs_flush
    rig.append(b"c")
    assert rig.log.needs_flush
    rig.flush()
    assert not rig.log.needs_flush


def test_concurrent_flushes_share_syncs_and_each_covers_its_own_records(rig):
    async def write():
        offset = rig.append(b"v").next_offset
        await rig.log.flush()
        assert rig.log.flushed_offset >= offset

    async def write_many():
        await asyncio.gather(*(write() for _ in range(50)))

    operations = record_operations(rig)
    rig.run(write_many())
    assert [operation for operation, _ in operations].count("sync") == 2
    rig.power_cut(lose_everything_unsynced=True)
    assert rig.log.end_offset == 50


@pytest.mark.parametrize("event", ["truncate", "reset"])
def test_a_flush_overtaken_by_a_cut_does_not_vouch_for_later_records(new_rig, event):
    interference = []

    async def offload(work):
        result = work()
        while interference:
            interference.pop()()
        return result

    rig = new_rig(offload=offload)
    rig.fill(10)
    interference.append(lambda: getattr(rig.log, event)(2))
    rig.flush()
    rig.fill(10, epoch=2)
    assert (rig.log.flushed_offset, rig.log.end_offset) == (2, 12)


def test_a_log_can_be_deleted_while_it_is_flushed(rig):
    async def race():
        flushes = [asyncio.ensure_future(rig.log.flush()) for _ in range(2)]
        await asyncio.sleep(0)
        rig.store.delete(KEY)
        await asyncio.gather(rig.store.maintain(rig.now), *flushes)

    rig.fill(1)
    rig.run(race())
    assert rig.disk.list_dir("logs") == [] and code_of(rig.append, b"v") == Code.NOT_LEADER


def test_records_whose_sync_failed_are_not_called_flushed_until_written_again(rig):
    rig.fill(2)
    rig.flush()
    rig.fill(2)
    rig.disk.fail_next_sync()
    assert [code_of(rig.flush), code_of(rig.flush), code_of(rig.append, b"v")] == [Code.STORAGE_FAILED] * 3
    rig.run(rig.store.flush_due(rig.now + 5000))
    rig.maintain()
    assert (rig.log.failed, rig.log.flushed_offset, rig.offsets(), rig.close()) == (True, 2, [0, 1, 2, 3], False)
    rig.open()
    rig.flush()
    rig.power_cut(lose_everything_unsynced=True)
    assert rig.offsets() == [0, 1, 2, 3]


def test_a_failed_sync_that_a_killed_process_could_not_record_loses_nothing_later(rig):
    rig.fill(2)
    rig.flush()
    rig.fill(2)
    rig.disk.fail_next_sync()
    assert code_of(rig.flush) == Code.STORAGE_FAILED
    rig.open()
    rig.flush()
    rig.power_cut(lose_everything_unsynced=True)
    assert rig.offsets() == [0, 1, 2, 3]


def test_a_flush_never_succeeds_and_leaves_the_log_in_need_of_another(rig):
    rig.fill(2)
    rig.flush()
    rig.log.durability.sync_failure = OSError(errno.EIO, "as after the sync of a directory")
    assert rig.log.needs_flush and code_of(rig.flush) == Code.STORAGE_FAILED
    rig.run(rig.store.restore())
    assert not rig.log.needs_flush and rig.append(b"v").base_offset == 2


def test_cutting_the_records_whose_sync_failed_lets_writes_resume(rig):
    rig.fill(2)
    rig.flush()
    rig.fill(2)
    rig.disk.fail_next_sync()
    assert code_of(rig.flush) == Code.STORAGE_FAILED
    rig.truncate(2)
    rig.fill(1)
    rig.restart()
    assert rig.offsets() == [0, 1, 2]


@pytest.mark.parametrize("reserve_is_gone_too", [False, True])
@pytest.mark.parametrize("remedy", ["retention", "deletion"])
def test_a_full_disk_stops_only_writes_and_they_resume(new_rig, reserve_is_gone_too, remedy):
    rig = new_rig(disk=SimulatedDisk(random.Random(0), capacity=400_000), segment_bytes=50_000, retention_ms=10_000)
    with pytest.raises(Fault, match=r"disk is full.*free some space"):
        rig.fill(1000, size=5000)
    end = rig.log.end_offset
    assert rig.disk.space().free_bytes >= 19_000
    rig.flush()
    rig.maintain()
    rig.disk.write(rig.paths()[-1], rig.log.state.segments[-1].size, b"a torn tail")
    if reserve_is_gone_too:
        rig.disk.capacity = rig.disk.used_bytes
    rig.open()
    rig.maintain()
    assert rig.store.intact and rig.offsets() == list(range(end))
    assert code_of(rig.fill, 1, size=5000) == Code.STORAGE_FAILED
    if remedy == "deletion":
        rig.store.delete(KEY)
        rig.log, end = rig.store.create("orders", TOPIC_ID, 0, rig.config), 0
    rig.maintain(20_000)
    rig.fill(1, size=5000)
    rig.restart()
    assert rig.store.intact and rig.offsets() == [end]


def test_what_retention_removed_with_no_room_to_save_is_not_taken_for_damage(new_rig):
    rig = new_rig(segment_bytes=1024, retention_ms=10_000)
    rig.fill(3, size=900)
    rig.maintain(9000)
    rig.fill(1, size=900)
    rig.flush()
    rig.maintain()
    rig.disk.capacity = 0
    rig.maintain(2000)
    assert (rig.log.start_offset, len(rig.paths())) == (3, 1)
    rig.power_cut()
    assert (rig.store.intact, rig.log.damage, rig.offsets()) == (True, None, [3])
    rig.disk.capacity = 1 << 30
    rig.maintain()
    rig.restart()
    assert (rig.store.intact, rig.offsets(), rig.paths(".start")) == (True, [3], [])


@pytest.mark.parametrize("expired", [2, 4])
def test_segments_begun_since_the_last_save_outlive_retention_on_a_full_disk(new_rig, expired):
    rig = new_rig(segment_bytes=2048, retention_ms=10_000)
    rig.fill(1, size=900)
    rig.run(rig.log.save())
    rig.maintain()
    rig.fill(expired - 1, size=900)
    rig.now += 9000
    rig.fill(3, size=900)
    rig.flush()
    rig.disk.capacity = 0
    rig.maintain(2000)
    kept = list(range(expired, expired + 3))
    assert rig.offsets() == kept
    rig.power_cut()
    assert (rig.store.intact, rig.log.damage, rig.offsets()) == (True, None, kept)
    rig.disk.capacity = 1 << 30
    rig.maintain()
    rig.restart()
    assert (rig.store.intact, rig.offsets(), rig.paths(".start")) == (True, kept, [])


def test_a_write_that_runs_out_of_space_midway_changes_nothing(rig):
    rig.append(b"v", producer=(7, 0, 0))
    before = rig.disk.files()
    rig.disk.capacity = rig.disk.used_bytes + 30
    assert code_of(rig.append, b"v", epoch=2, producer=(7, 0, 1)) == Code.STORAGE_FAILED
    assert (rig.disk.files(), rig.log.last_epoch) == (before, 1)
    rig.disk.capacity = 1 << 30
    rig.run(rig.store.flush_due(rig.now))
    assert rig.append(b"v", producer=(7, 0, 1)) == (1, 2, False)


def test_idle_logs_cost_no_disk_work_and_are_remembered(rig):
    operations = record_operations(rig)
    for partition in range(1, 1000):
        rig.store.create("orders", TOPIC_ID, partition, rig.config).begin_epoch(3)
    assert operations == []
    rig.maintain()
    assert {path for _, path in operations} == {"checkpoint.tmp", ""}
    operations.clear()
    rig.maintain(1000)
    rig.run(rig.store.flush_due(rig.now))
    assert operations == []
    rig.restart()
    assert rig.store.intact and len(rig.store.logs) == 1000


def test_a_clean_restart_reads_no_batches(new_rig):
    rig = new_rig(segment_bytes=50_000)
    rig.fill(40, size=5000)
    rig.close()
    operations = record_operations(rig)
    rig.open()
    assert rig.log.end_offset == 40
    assert [path for operation, path in operations if operation == "read" and path.endswith(".log")] == []


@pytest.mark.parametrize("topic", ["..", "a/b", "", "x" * 250])
def test_a_name_that_could_leave_the_directory_is_refused(rig, topic):
    with pytest.raises(ValueError, match="cannot name a log"):
        rig.store.create(topic, "cd" * 16, 0, rig.config)


def test_real_files_with_real_threads_and_few_descriptors(new_rig, tmp_path):
    disk = RealDisk(tmp_path, max_open_files=3)
    settings = {"cleanup_policy": "compact", "segment_bytes": 20_000}
    rig = new_rig(disk=disk, offload=asyncio.to_thread, **settings)
    rig.store.delete(KEY)
    rig.log = rig.store.create("t" * 249, TOPIC_ID, 0, rig.config)
    descriptors, latest = len(os.listdir("/dev/fd")), {}

    async def write():
        for number in range(400):
            key, value = b"%d" % (number % 17), b"%d" % number * 200
            offset = rig.append((key, value), commit=False).base_offset
            if number % 50 == 7:
                await cut_durably(rig.log, offset)
            else:
                rig.log.high_watermark, latest[key] = offset + 1, value
            await rig.log.read_from_disk(number // 2, 2000, offset)
            await (rig.log.flush() if number % 10 == 0 else asyncio.sleep(0))

    async def work():
        writing = asyncio.ensure_future(write())
        while not writing.done():
            await rig.store.maintain(rig.now)
            await asyncio.sleep(0)
        await writing

    rig.run(work())
    assert len(os.listdir("/dev/fd")) <= descriptors + 3
    rig.maintain(1000)
    rig.restart()
    assert (rig.store.intact, rig.damage_reports, rig.log.topic) == (True, [], "t" * 249)
    assert dict(rig.pairs()) == latest and len(rig.pairs()) < 60
    (report,) = inspect.list_logs(RealDisk(tmp_path, read_only=True))
    assert report.sound and report.end_offset == 392
    rig.close()


def test_a_descriptor_is_never_closed_under_the_thread_that_uses_it(tmp_path):
    disk = RealDisk(tmp_path, max_open_files=1)

    def use(name):
        disk.create(name)
        disk.write(name, 0, name.encode() * 1000)
        return {disk.read(name, 0, 2000) for _ in range(300)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, "abcd")) == [{name.encode() * 1000} for name in "abcd"]
    disk.rename("a", "d")
    assert disk.read("d", 0, 1) == b"a"
    disk.close()


def test_inspection_finds_damage_and_torn_tails_and_changes_nothing(new_rig):
    rig = new_rig(segment_bytes=1024)
    rig.fill(10)
    rig.store.create("empty", "cd" * 16, 0, rig.config)
    rig.close()
    rig.disk.flip_bit(rig.paths()[0], 400)
    rig.disk.write(rig.paths()[1], rig.disk.size(rig.paths()[1]), b"torn")
    operations = record_operations(rig)
    empty, orders = inspect.list_logs(rig.disk)
    assert (empty.name.topic, empty.end_offset, empty.sound) == ("empty", 0, True)
    assert (orders.end_offset, orders.segments, orders.repairs) == (10, 2, ("cut a torn tail of 4 bytes at offset 10",))
    checked = inspect.check_log(rig.disk, orders.name)
    assert (checked.sound, checked.damage, checked.records) == (False, ((2, 3),), 9)
    first, damage, third, *rest = inspect.read_batches(rig.disk, orders.name, 1)
    assert (first[0].base_offset, damage, third[0].base_offset, len(rest)) == (1, (2, 3), 3, 6)
    assert {operation for operation, _ in operations} == {"list_dir", "size", "read"}


def test_many_logs_are_deleted_a_share_at_a_time_and_a_crash_leaves_each_whole_or_gone(rig):
    for partition in range(1, 250):
        rig.log = rig.store.create("orders", TOPIC_ID, partition, rig.config)
        rig.fill(1)
    rig.run(rig.store.flush_due(rig.now + 1000))
    rig.maintain()
    for key in list(rig.store.logs):
        rig.store.delete(key)
    operations = record_operations(rig)
    rig.maintain()
    assert operations.count(("sync_dir", "logs/orders")) == 1
    rig.power_cut()
    survivors = [log for key, log in rig.store.logs.items() if key != KEY]
    assert rig.store.intact and [log.high_watermark for log in survivors] == [1] * 50
