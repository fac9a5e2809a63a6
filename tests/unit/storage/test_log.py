"""Appending, reading, epochs and idempotence, on a healthy disk."""

import pytest

from skidway.broker.storage import producers, reader
from skidway.wire.batch import iter_batches, stamp
from skidway.wire.errors import Code
from skidway.wire.records import decode_records
from tests.unit.storage.rig import EPOCH_MS, batch, code_of


def test_the_leader_changes_only_offset_and_epoch_and_followers_nothing(new_rig):
    leader, follower = new_rig(segment_bytes=1024), new_rig(segment_bytes=2048)
    leader.append(b"a", b"b")
    assert leader.append(b"c", epoch=7) == (2, 3, False)
    stored = leader.read(2)
    assert stored[:8] == (2).to_bytes(8) and stored[12:16] == (7).to_bytes(4) and stored[16:] == batch(b"c")[16:]
    leader.fill(40, epoch=7)
    follower.follow(leader)
    assert follower.read() == leader.read()
    assert len(follower.paths()) > 2 and all(len(follower.disk.files()[path]) <= 2048 for path in follower.paths())


def test_reads_return_whole_batches_below_the_limit(rig):
    rig.append(b"a", b"b")
    rig.append(b"c", b"d")
    first = rig.read(0, 1)
    assert [record.value for record in decode_records(first)] == [b"a", b"b"]
    assert rig.read(1, limit=3) == rig.read(0, limit=2) == rig.read(0, 2 * len(first) - 1) == first
    assert rig.read(0, limit=1) == rig.read(4) == rig.read(0, 1, at_least_one=False) == b""


def test_a_batch_larger_than_the_read_and_the_segment_is_still_delivered(new_rig):
    rig = new_rig(segment_bytes=1024)
    for value in (b"small", b"x" * 900_000, b"small"):
        rig.append(value)
    assert [len(decode_records(rig.read(offset, 1024))[0].value) for offset in range(3)] == [5, 900_000, 5]


def test_appending_and_reading_at_the_tail_cost_one_disk_operation_each(rig):
    rig.fill(300)
    operations = []
    rig.disk.before = lambda operation, path: operations.append(operation)
    rig.fill(1)
    assert rig.offsets(300) == [300]
    assert operations == ["write", "read"]


def test_a_time_look_up_finds_the_first_record_that_is_not_older(rig):
    for at in (10, 30, 20):
        rig.append(b"v", at=at)
    answers = [rig.offset_for_time(time, 3) for time in (0, 15, 25, 31)]
    assert answers == [(0, 10), (1, 30), (1, 30), None]
    assert rig.offset_for_time(15, 1) is None
    rig.log.advance_start(2)
    assert rig.offset_for_time(0, 3) == (2, 20)


def test_end_of_epoch(rig):
    assert (rig.log.last_epoch, rig.log.end_of_epoch(0)) == (-1, (-1, -1))
    for epoch in (2, 2, 5):
        rig.append(b"v", epoch=epoch)
    assert rig.log.begin_epoch(8) == 3 and rig.log.last_epoch == 5
    answers = [rig.log.end_of_epoch(epoch) for epoch in (1, 2, 4, 5, 7, 8, 9)]
    assert answers == [(1, 0), (2, 2), (2, 2), (5, 3), (5, 3), (8, 3), (-1, -1)]
    rig.append(b"v", epoch=8)
    assert rig.log.begin_epoch(8) == 3
    rig.log.advance_start(3)
    assert rig.log.end_of_epoch(2) == (2, 3)
    with pytest.raises(ValueError, match="epoch 7"):
        rig.append(b"v", epoch=7)


def test_logs_of_equal_length_still_reconcile_by_epoch(new_rig):
    a, b = new_rig(), new_rig()
    a.append(b"first")
    b.follow(a)
    b.flush()
    a.append(b"m")
    b.follow(a)
    b.power_cut(lose_everything_unsynced=True)
    b.log.begin_epoch(2)
    b.append(b"n", epoch=2)
    a.follow(b)
    assert a.pairs() == [(None, b"first"), (None, b"n")]


def test_reconciling_can_take_several_rounds(new_rig):
    a, b = new_rig(), new_rig()
    for rig, value, epoch in ((a, b"a", 1), (a, b"b", 3), (b, b"x", 2), (b, b"y", 4)):
        rig.append(value, epoch=epoch)
    assert (b.log.end_of_epoch(3), b.log.end_of_epoch(1)) == ((2, 1), (1, 0))
    a.follow(b)
    assert a.read() == b.read()


def test_a_leader_that_wrote_nothing_can_follow_an_earlier_epoch_again(rig):
    rig.append(b"a", epoch=1)
    rig.log.begin_epoch(3)
    rig.log.append_as_follower(stamp(batch(b"b"), 1, 2) + stamp(batch(b"c"), 2, 4), 4, rig.now)
    assert [rig.log.end_of_epoch(epoch) for epoch in (1, 2, 3, 4)] == [(1, 1), (2, 2), (2, 2), (4, 3)]


def test_a_follower_stops_before_a_batch_from_a_later_epoch(rig):
    rig.log.append_as_follower(stamp(batch(b"a"), 0, 1) + stamp(batch(b"b"), 1, 3), 2, rig.now)
    assert rig.offsets() == [0]


@pytest.mark.parametrize(
    "bad",
    [
        stamp(batch(b"b"), 1, 2)[:-1],
        stamp(batch(b"b"), 1, 2)[:-1] + b"!",
        stamp(batch(b"b"), 0, 2),
        stamp(batch(b"b"), 1, 1),
        stamp(batch(b"b"), 2**60, 2),
    ],
    ids=["cut short", "bad checksum", "repeated offset", "falling epoch", "absurd offset"],
)
def test_a_follower_keeps_what_comes_before_a_bad_batch(rig, bad):
    assert code_of(rig.log.append_as_follower, stamp(batch(b"a"), 0, 2) + bad, 9, rig.now) == Code.CORRUPT_BATCH
    assert (rig.offsets(), rig.log.end_offset) == ([0], 1)


def test_a_follower_accepts_gaps(rig):
    rig.log.append_as_follower(stamp(batch(b"a"), 3, 1) + stamp(batch(b"b"), 2**32, 2), 2, rig.now)
    rig.restart()
    assert (rig.offsets(), rig.offsets(4), rig.log.end_of_epoch(1)) == ([3, 2**32], [2**32], (1, 2**32))


def test_an_empty_follower_accepts_a_batch_that_begins_before_the_start(new_rig):
    leader, follower = new_rig(), new_rig()
    leader.fill(2)
    follower.follow(leader)
    leader.fill(98)
    leader.append(*[b"v"] * 10)
    leader.log.advance_start(105)
    follower.follow(leader)
    follower.power_cut()
    assert (follower.log.start_offset, follower.offsets()) == (105, [105, 106, 107, 108, 109])
    follower.truncate(107)
    assert (follower.log.start_offset, follower.log.end_offset) == (105, 105)
    follower.follow(leader)
    assert follower.read() == leader.read()


def test_truncation_removes_whole_batches_and_is_free_when_there_is_nothing_to_cut(rig):
    rig.append(b"a", b"b")
    rig.append(b"c", b"d", epoch=2)
    rig.disk.before = lambda operation, path: pytest.fail(f"{operation} {path}")
    rig.truncate(4)
    rig.disk.before = None
    rig.truncate(3)
    assert (rig.log.end_offset, rig.log.high_watermark, rig.log.flushed_offset, rig.log.last_epoch) == (2, 2, 2, 1)


def test_a_checkpoint_from_before_a_truncation_does_not_commit_the_new_records(rig):
    rig.fill(10)
    rig.flush()
    rig.maintain()
    rig.truncate(4)
    rig.fill(10, epoch=2, commit=False)
    rig.open()
    assert (rig.store.intact, rig.log.high_watermark, rig.log.flushed_offset, rig.log.end_offset) == (True, 4, 4, 14)


def test_the_start_stays_below_the_high_watermark_and_survives_a_restart(rig):
    rig.fill(10, commit=False)
    rig.log.high_watermark = 6
    rig.log.advance_start(8)
    rig.maintain()
    rig.power_cut()
    assert (rig.log.start_offset, rig.offsets()) == (6, [6, 7, 8, 9])


def test_a_retry_of_one_of_the_last_five_batches_gets_its_original_offsets(rig):
    for sequence in range(0, 12, 2):
        rig.append(b"a", b"b", producer=(7, 0, sequence))
    retries = [rig.append(b"a", b"b", producer=(7, 0, sequence)) for sequence in range(2, 12, 2)]
    assert retries == [(offset, offset + 2, True) for offset in range(2, 12, 2)]
    assert code_of(rig.append, b"a", b"b", producer=(7, 0, 0)) == Code.OUT_OF_ORDER_SEQUENCE
    assert code_of(rig.append, b"a", producer=(7, 0, 10)) == Code.OUT_OF_ORDER_SEQUENCE
    assert code_of(rig.append, b"a", producer=(7, 0, 13)) == Code.OUT_OF_ORDER_SEQUENCE
    assert rig.log.end_offset == 12


def test_a_higher_producer_epoch_starts_at_zero_and_fences_the_lower(rig):
    rig.append(b"a", producer=(7, 0, 0))
    assert code_of(rig.append, b"b", producer=(7, 1, 1)) == Code.OUT_OF_ORDER_SEQUENCE
    assert rig.append(b"b", producer=(7, 1, 0)) == (1, 2, False)
    assert code_of(rig.append, b"a", producer=(7, 0, 0)) == Code.STALE_PRODUCER_EPOCH


def test_a_new_log_requires_sequence_zero_and_sequences_wrap(rig):
    assert code_of(rig.append, b"overtook", producer=(7, 0, 1)) == Code.OUT_OF_ORDER_SEQUENCE
    rig.append(b"a", producer=(7, 0, 0))
    rig.append(b"a", b"b", b"c", producer=(8, 0, 2**31 - 2))
    assert rig.append(b"d", producer=(8, 0, 1)) == (4, 5, False)


@pytest.mark.parametrize("event", ["failover", "restart", "crash", "retention"])
def test_five_batches_in_flight_are_stored_once(new_rig, event):
    rig = new_rig(retention_ms=1000)
    for sequence in range(5):
        rig.append(b"v", producer=(7, 0, sequence))
    if event == "failover":
        leader, rig = rig, new_rig()
        rig.follow(leader)
    elif event == "retention":
        rig.maintain(2000)
        assert rig.offsets() == []
    rig.flush()
    rig.restart() if event == "restart" else rig.power_cut()
    assert [rig.append(b"v", producer=(7, 0, n), epoch=2) for n in range(6)] == [(n, n + 1, n < 5) for n in range(6)]


def test_truncated_batches_are_appended_again_and_only_in_order(rig):
    for sequence in range(20):
        rig.append(b"v", producer=(7, 0, sequence))
    rig.truncate(15)
    assert code_of(rig.append, b"v", producer=(7, 0, 16)) == Code.OUT_OF_ORDER_SEQUENCE
    assert rig.append(b"v", producer=(7, 0, 10)) == (10, 11, True)
    assert rig.append(b"v", producer=(7, 0, 15)) == (15, 16, False)


def test_a_producer_expires_by_arrival_time_and_then_carries_on(rig):
    rig.append(b"back-dated", producer=(7, 0, 0), at=EPOCH_MS - 10 * producers.EXPIRY_MS)
    rig.maintain(producers.EXPIRY_MS - 1)
    assert code_of(rig.append, b"v", producer=(7, 0, 500)) == Code.OUT_OF_ORDER_SEQUENCE
    rig.maintain(1)
    assert rig.append(b"v", producer=(7, 0, 500)) == (1, 2, False)


def test_past_the_limit_the_longest_idle_producer_is_forgotten(rig, monkeypatch):
    monkeypatch.setattr(producers, "MAX_PRODUCERS", 2)
    for producer, sequence in ((1, 0), (2, 0), (1, 1), (3, 0)):
        rig.append(b"v", producer=(producer, 0, sequence))
    assert rig.append(b"v", producer=(1, 0, 1)).duplicate
    assert not rig.append(b"v", producer=(2, 0, 0)).duplicate


def test_one_read_returns_a_bounded_number_of_batches(new_rig, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BATCHES_PER_READ", 8)
    rig = new_rig(segment_bytes=1024)
    rig.fill(20)
    assert [len(list(iter_batches(rig.log.read(offset, 1 << 30, 20)))) for offset in (0, 4, 16)] == [8, 8, 4]
