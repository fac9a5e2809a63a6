"""Retention and compaction."""

import asyncio

import pytest
from kafka.record import MemoryRecords

from skidway.broker.replication.following import follow
from skidway.broker.storage import compaction, key_map, store
from skidway.v1.replication_pb2 import ReplicaUpdate
from skidway.wire.batch import read_header, seal_batch
from skidway.wire.compression import Codec
from skidway.wire.errors import Code
from skidway.wire.records import encode_record
from tests.unit.storage.rig import EPOCH_MS, code_of

DAY_MS = 86_400_000


@pytest.fixture
def table(new_rig):
    return new_rig(cleanup_policy="compact", segment_ms=1000, delete_retention_ms=5000)


def test_a_quiet_log_expires_and_its_offsets_go_on(new_rig):
    rig = new_rig(retention_ms=5000)
    rig.fill(10)
    rig.maintain(5000)
    assert rig.log.start_offset == 0
    rig.maintain(1)
    rig.power_cut()
    assert (rig.log.start_offset, rig.log.size_bytes, rig.log.last_epoch) == (10, 0, 1)
    assert [len(rig.disk.files()[path]) for path in rig.paths()] == [0]
    assert rig.append(b"next").base_offset == 10


def test_a_trickle_of_records_does_not_keep_old_ones_alive(new_rig):
    rig = new_rig(retention_ms=5000)
    for _ in range(30):
        rig.fill(1)
        rig.maintain(1000)
        assert 5 <= len(rig.offsets()) <= 10 or rig.log.start_offset == 0
    assert rig.log.start_offset >= 20


def test_retention_by_size_keeps_at_least_the_limit_and_all_that_is_uncommitted(new_rig):
    rig = new_rig(segment_bytes=1024, retention_bytes=2000)
    rig.fill(30, commit=False)
    rig.log.high_watermark = 11
    rig.maintain()
    assert rig.log.start_offset == 6
    rig.log.high_watermark = 30
    rig.maintain()
    assert (rig.log.start_offset, rig.log.size_bytes, len(rig.paths())) == (18, 2040, 2)


@pytest.mark.parametrize("timestamp", [-1, EPOCH_MS // 1000, EPOCH_MS - 30 * DAY_MS], ids=["none", "seconds", "import"])
def test_records_with_old_timestamps_expire_by_arrival_across_restarts(new_rig, timestamp):
    rig = new_rig(retention_ms=5000, segment_ms=1000)
    rig.append(b"v", at=timestamp)
    rig.maintain(2000)
    rig.restart()
    rig.maintain(2000)
    assert rig.offsets() == [0]
    rig.maintain(2000)
    assert rig.offsets() == []


def test_a_copy_is_as_old_as_its_original_and_expires_only_once_it_leads(new_rig):
    leader, follower = new_rig(retention_ms=5000), new_rig(retention_ms=5000)
    leader.append(b"v", at=0)
    follower.log.is_follower = True
    follower.now += 6000
    follower.log.append_as_follower(leader.read(), 1, follower.now, leader.log.written_ms(0, leader.read()))
    follower.log.high_watermark = 1
    follower.maintain()
    assert follower.offsets() == [0]
    follower.log.is_follower = False
    follower.maintain()
    assert follower.offsets() == []


def test_nothing_expires_while_the_time_is_unknown(new_rig):
    rig = new_rig(cleanup_policy="compact,delete", segment_ms=1000, delete_retention_ms=5000)
    rig.append((b"k", None), producer=(7, 0, 0))
    rig.maintain(1000)
    rig.maintain(30 * DAY_MS, expiry_ms=0)
    assert rig.pairs() == [(b"k", None)]
    assert rig.append((b"k", None), producer=(7, 0, 0)).duplicate


def test_a_write_under_a_clock_that_was_years_ahead_expires_all_the_same(new_rig):
    rig = new_rig(retention_ms=5000)
    rig.now += 3650 * DAY_MS
    rig.append(b"v", at=EPOCH_MS)
    rig.maintain(-3650 * DAY_MS)
    assert rig.offsets() == [0]
    rig.maintain(5001)
    assert rig.offsets() == []


def test_what_recovery_dated_by_a_clock_that_was_behind_is_kept(new_rig):
    rig = new_rig(retention_ms=5000)
    rig.append(b"v", at=0, producer=(7, 0, 0))
    rig.flush()
    rig.now = 1000
    rig.power_cut()
    rig.log.high_watermark, rig.now = 1, EPOCH_MS
    rig.store.redate_replayed(rig.now)
    rig.maintain(4000)
    assert rig.offsets() == [0]
    assert rig.append(b"v", at=0, producer=(7, 0, 0)).duplicate


def test_a_log_whose_settings_are_not_known_yet_is_left_alone(new_rig):
    rig = new_rig(retention_ms=1)
    rig.fill(3)
    rig.restart()
    rig.log.config = None
    rig.maintain(10**10)
    assert rig.offsets() == [0, 1, 2]


def test_an_uncommitted_record_does_not_replace_a_committed_one(table):
    table.append((b"k", b"0"), (b"k", b"1"))
    table.log.roll()
    table.append((b"k", b"2"), commit=False)
    table.maintain(1000)
    table.truncate(2)
    assert table.pairs() == [(b"k", b"1")]


@pytest.mark.parametrize("codec", list(Codec))
def test_survivors_are_unchanged_and_only_null_deletes(table, codec):
    headers = [("h", None), ("h", b""), ("é", b"x")]
    long_a, long_b = b"x" * 99 + b"a", b"x" * 99 + b"b"
    rows = [(b"gone", b"1"), (b"", b"old"), (long_a, b"1"), (b"", b""), (b"gone", None), (long_b, b"2"), (None, None)]
    body = b"".join(encode_record(n, -n, key, value, headers) for n, (key, value) in enumerate(rows))
    data = seal_batch(body, len(rows), table.now, table.now, codec=codec)
    table.log.append_as_leader(data, read_header(data), 1, table.now)
    table.log.high_watermark = len(rows)
    before = table.records()
    table.maintain(1000)
    assert table.records() == before[2:] and table.headers()[0].codec == codec
    table.maintain(5000)
    assert table.records() == [before[2], before[3], before[5], before[6]]


def test_a_tombstone_stays_for_its_time_from_the_first_compaction_across_restarts(table):
    table.append((b"k", b"1"))
    table.append((b"k", None))
    table.maintain(100_000)
    table.restart()
    table.maintain(4999)
    assert (table.pairs(), table.log.purged_below) == ([(b"k", None)], 0)
    table.maintain(1)
    table.power_cut()
    assert (table.pairs(), table.log.purged_below, table.log.end_offset) == ([], 2, 2)


def test_a_tombstone_waits_for_a_replica_that_has_not_seen_it(table):
    table.append((b"a", None), (b"b", None))
    table.log.keep_tombstones_from = 1
    table.maintain(1000)
    table.maintain(5000)
    assert (table.offsets(), table.log.purged_below) == ([1], 1)
    table.disk.before = lambda operation, path: pytest.fail(f"{operation} {path}")
    table.maintain(5000)
    table.disk.before = None
    table.log.keep_tombstones_from = 2
    table.maintain(1000)
    assert (table.offsets(), table.log.purged_below) == ([], 2)


def test_a_copy_under_changing_leaders_keeps_no_value_whose_tombstone_it_missed(new_rig, table):
    def fetch_from(leader):
        log = copy.log
        update = ReplicaUpdate(leader_epoch=1, high_watermark=3, purged_below=leader.log.purged_below)
        answered = follow(log, update, leader.read(log.end_offset, 1), copy.now)
        copy.flush()
        return answered

    uncompacted, copy = new_rig(), new_rig()
    for record in ((b"k", b"v"), (b"k", None), (b"other", b"v")):
        table.append(record)
    uncompacted.follow(table)
    table.maintain(1000)
    table.maintain(5000)
    fetch_from(table)
    while not copy.log.end_offset:
        fetch_from(uncompacted)
    while fetch_from(table):
        pass
    assert copy.pairs() == table.pairs() == [(b"other", b"v")]


def test_a_partial_copy_that_was_elected_by_force_keeps_its_log_when_it_follows_again(table):
    table.reset(0, purged_below=22)
    table.append((b"k", b"acknowledged"))
    follow(table.log, ReplicaUpdate(leader_epoch=2, high_watermark=1, purged_below=1), b"", table.now)
    table.flush()
    table.power_cut()
    assert (table.pairs(), table.log.purged_below) == ([(b"k", b"acknowledged")], 1)


def test_a_follower_built_from_a_compacted_log_learns_its_epochs_end_and_producers(new_rig, table):
    table.append((b"k", b"1"), (b"k", b"2"), epoch=1, producer=(7, 0, 0))
    behind = new_rig()
    for epoch in (1, 3, 3, 3, 5, 6):
        table.append((b"k", None if epoch == 6 else b"v"), epoch=epoch)
        if table.log.end_offset == 4:
            behind.follow(table)
    table.maintain(1000)
    table.maintain(5000)
    assert table.pairs() == []
    for follower in (new_rig(), behind):
        follower.follow(table, max_bytes=1)
        follower.restart()
        assert [follower.log.end_of_epoch(epoch) for epoch in (1, 3, 5, 6)] == [(1, 3), (3, 6), (5, 7), (6, 8)]
        assert follower.append((b"k", b"1"), (b"k", b"2"), epoch=7, producer=(7, 0, 0)) == (0, 2, True)


def test_more_keys_than_fit_in_memory_take_several_passes(table, monkeypatch):
    monkeypatch.setattr(key_map, "MAX_KEYS", 7)
    for value in (b"old", b"new"):
        table.append(*[(b"%d" % key, value) for key in range(20)])
    table.maintain(1000)
    assert len(table.offsets()) == 40
    for _ in range(5):
        table.maintain(1000)
    assert table.offsets() == list(range(20, 40))


def test_one_new_record_does_not_rewrite_a_big_log_at_once(table):
    for key in range(50):
        table.append((b"%d" % key, bytes(100_000)))
    table.maintain(1000)
    table.append((b"0", b"new"))
    table.maintain(1000)
    assert table.offsets()[0] == 0
    table.maintain(10_000)
    assert table.offsets()[0] == 1


def test_segments_that_have_shrunk_are_merged(new_rig):
    rig = new_rig(cleanup_policy="compact", segment_bytes=1024)
    for number in range(200):
        rig.append((b"%d" % (number % 2), bytes(300)))
    rig.maintain()
    assert len(rig.paths()) == 2


@pytest.mark.parametrize("event", ["truncate", "reset", "delete", "hold tombstones"])
def test_a_running_compaction_gives_way(table, monkeypatch, event):
    table.append((b"gone", None))
    table.maintain(1000)
    for _ in range(3):
        table.append(*[(b"k", b"v")] * 1000)
    with monkeypatch.context() as patch:
        patch.setattr(store, "_COMPACTION_WORK_PER_CALL", 1)
        patch.setattr(compaction, "_STEP_WORK", 100)  # Or a compiled build would finish in one step.
        table.maintain(5000)
        while not table.paths(".swap"):
            table.maintain()
    if event == "hold tombstones":
        table.log.keep_tombstones_from = 0
    elif event == "delete":
        table.store.delete((table.log.topic_id, 0))
    else:
        getattr(table.log, event)(1001)
    table.maintain(1000)
    table.maintain(1000)
    assert table.paths(".swap") == []
    if event == "delete":
        assert list(table.disk.files()) == ["checkpoint"]
    else:
        assert table.offsets() == {"truncate": [1000], "reset": [], "hold tombstones": [0, 3000]}[event]


def test_compaction_goes_on_after_damage_but_keeps_tombstones(table):
    table.append((b"k", b"old"))
    table.append((b"other", b"v"))
    table.log.roll()
    table.append((b"k", b"newer"), (b"k", None))
    table.disk.flip_bit(table.paths()[0], table.disk.size(table.paths()[0]) - 1)
    for _ in range(4):
        table.maintain(5000)
    assert table.damage_reports == [(1, 2)] and code_of(table.read, 1) == Code.LOG_DAMAGED
    assert (table.offsets(), table.offsets(2)) == ([0], [3])


def test_another_implementation_reads_a_compacted_segment_file(table):
    table.append((b"a", b"1"))
    table.append((b"a", b"2"), (b"b", b"1"), (b"b", None), codec=Codec.GZIP)
    table.maintain(1000)
    batches = list(MemoryRecords(table.disk.files()[table.paths()[0]]))
    assert all(batch.validate_crc() for batch in batches)
    theirs = [(record.offset, record.timestamp, record.key, record.value) for batch in batches for record in batch]
    assert theirs == [(1, EPOCH_MS, b"a", b"2"), (3, EPOCH_MS, b"b", None)]


@pytest.mark.parametrize("remedy", ["truncate", "advance start"])
def test_records_that_compaction_passed_over_for_damage_are_compacted_later(table, remedy):
    for key, value in ((b"a", b"1"), (b"a", None), (b"damaged", b"x" * 999), (b"b", b"1"), (b"b", None)):
        table.append((key, value))
    table.log.roll()
    table.append((b"c", b"1"))
    table.disk.flip_bit(table.paths()[0], 600)
    table.maintain(1000)
    table.maintain(1000)
    table.truncate(2) if remedy == "truncate" else table.log.advance_start(3)
    table.append((b"c", b"2"))
    table.maintain(1000)
    table.maintain(5000)
    assert table.pairs() == [(b"c", b"2")]


def test_a_stop_in_the_middle_of_a_compaction_leaves_no_staged_file(new_rig):
    async def stop_once_staged(work):
        result = work()
        if rig is not None and rig.paths(".swap") and not maintaining.cancelling():
            maintaining.cancel()
        await asyncio.sleep(0)
        return result

    rig = None
    rig = new_rig(offload=stop_once_staged, cleanup_policy="compact")
    for value in (b"old", b"new"):
        rig.append((b"key", value))
    rig.log.roll()
    maintaining = rig.loop.create_task(rig.store.maintain(rig.now))
    rig.run(asyncio.wait([maintaining]))
    assert maintaining.cancelled()
    assert (rig.close(), rig.paths(".swap")) == (True, [])
    rig.open()
    assert rig.offsets() == [0, 1]
