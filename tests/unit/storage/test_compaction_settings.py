"""When compaction reaches a record, by the topic's settings, and what it leaves of a batch with LogAppendTime."""

from dataclasses import replace

import pytest

from skidway.wire.batch import read_header
from skidway.wire.compression import Codec
from skidway.wire.timestamps import with_append_time
from tests.unit.storage.rig import EPOCH_MS, batch

TABLE = {"cleanup_policy": "compact", "segment_ms": 1000}


def values(rig):
    return [value for _, value in rig.pairs()]


def append_stamped(rig, *records, **options):
    data = batch(*records, at=5, **options)
    rig.log.append_as_leader(*with_append_time(data, read_header(data), rig.now), 1, rig.now)
    rig.log.high_watermark = rig.log.end_offset


def test_a_record_is_left_alone_and_replaces_nothing_until_it_is_as_old_as_the_minimum_lag(new_rig):
    rig = new_rig(**TABLE, min_compaction_lag_ms=10_000)
    rig.append((b"k", b"1"), (b"k", b"2"), at=0)
    rig.maintain(4000)
    rig.append((b"k", b"3"), (b"k", b"4"), at=0)
    rig.maintain(5999)
    rig.restart()
    rig.maintain()
    assert values(rig) == [b"1", b"2", b"3", b"4"]
    rig.maintain(1)
    assert values(rig) == [b"2", b"3", b"4"]
    rig.maintain(4000, expiry_ms=0)
    assert values(rig) == [b"2", b"3", b"4"], "no clock can be trusted"
    rig.maintain()
    assert values(rig) == [b"4"]


def test_a_segment_that_is_too_young_holds_back_those_after_it(new_rig):
    rig = new_rig(**TABLE, min_compaction_lag_ms=2000, delete_retention_ms=0)
    rig.append((b"k", b"future"), at=EPOCH_MS + 60_000)
    rig.maintain(1000)
    rig.append((b"k", None))
    for _ in range(3):
        rig.maintain(5000)
    assert values(rig) == [b"future", None]


def test_a_pass_under_a_raised_lag_does_not_forget_how_far_the_one_before_came(new_rig):
    rig = new_rig(**TABLE, segment_bytes=1024, delete_retention_ms=5000)
    rig.append((b"a", None), (b"b", b"." * 900))
    rig.maintain(4000)
    rig.append((b"c", b"." * 900))
    rig.maintain(1000)
    rig.log.config = replace(rig.config, min_compaction_lag_ms=8000)
    rig.maintain(4000)
    assert (rig.offsets(), rig.log.compacted_below) == ([1, 2], 3)


@pytest.mark.parametrize(
    ("settings", "compacts"),
    [({}, False), ({"min_cleanable_dirty_ratio": 0.00001}, True), ({"max_compaction_lag_ms": 1000}, True)],
)
def test_the_ratio_and_the_maximum_lag_cut_short_the_pause_between_passes(new_rig, settings, compacts):
    rig = new_rig(**TABLE, **settings)
    rig.append((b"big", b"." * 1_000_000), (b"k", b"old"))
    rig.maintain(1000)
    rig.append((b"k", b"new"))
    rig.maintain(1000)
    assert (b"old" not in values(rig)) == compacts
    rig.maintain(1100)
    assert b"old" not in values(rig)


def test_the_maximum_lag_closes_the_newest_segment_of_a_compacted_topic_only(new_rig):
    for policy, segments in (("compact", 2), ("delete", 1)):
        rig = new_rig(cleanup_policy=policy, max_compaction_lag_ms=1000)
        rig.append((b"k", b"1"), (b"k", b"2"))
        rig.maintain(999)
        assert len(rig.log.state.segments) == 1
        rig.maintain(1)
        assert (len(rig.log.state.segments), len(values(rig))) == (segments, 3 - segments)


def test_without_a_policy_nothing_is_removed(new_rig):
    rig = new_rig(cleanup_policy="", segment_ms=1000, retention_ms=1, retention_bytes=0)
    rig.append((b"k", b"1"), (b"k", None))
    for _ in range(3):
        rig.maintain(10**9)
    assert values(rig) == [b"1", None]


@pytest.mark.parametrize("codec", [Codec.NONE, Codec.LZ4])
def test_compaction_keeps_the_append_time_of_what_it_rewrites(new_rig, codec):
    rig = new_rig(**TABLE)
    append_stamped(rig, (b"a", b"old"), (b"a", b"new"), codec=codec)
    rig.now += 7
    append_stamped(rig, (b"b", b"old"), (b"b", None), codec=codec)
    rig.maintain(1000)
    assert [(r.offset, r.timestamp_ms) for r in rig.records()] == [(1, EPOCH_MS), (3, EPOCH_MS + 7)]
    assert rig.offset_for_time(EPOCH_MS + 1, 4) == (3, EPOCH_MS + 7)


def test_every_replica_knows_a_retrys_append_time_after_a_restart_and_after_compaction(new_rig):
    leader, follower = new_rig(**TABLE), new_rig(**TABLE)
    append_stamped(leader, (b"k", b"old"), producer=(7, 0, 0))
    leader.append((b"k", b"new"), producer=(7, 0, 1))
    leader.maintain(1000)
    assert values(leader) == [b"new"]
    follower.now += 5000
    follower.follow(leader)
    for rig in (leader, follower):
        rig.restart()
        assert [rig.log.state.producers.append_time(7, offset) for offset in (0, 1)] == [EPOCH_MS, None]
        assert [len(row) for row in dict(rig.log.state.snapshot()["producers"])[7]] == [6, 5]
