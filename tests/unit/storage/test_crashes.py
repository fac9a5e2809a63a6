"""A crash at every disk operation of a change leaves the log as before it or as after it."""

import errno
import itertools

import pytest

from tests.unit.storage.rig import KEY, TOPIC_ID


class Crash(BaseException):
    pass


def crashes(new_rig, change, **settings):
    """Yields the reopened rig, its records before the change, and whether the change had finished."""
    for allowed in itertools.count():
        for seed, power_cut in ((0, False), (1, True), (2, True), (3, True)):
            rig = new_rig(allowed * 4 + seed, segment_bytes=1024, **settings)
            for number in range(14):
                value = None if number == 9 else bytes([number]) * 120
                rig.append((b"k%d" % (number % 4 if number < 10 else 0), value), epoch=1 + number // 6)
            rig.flush()
            before, operations = rig.records(), itertools.count()

            def count(operation, path, operations=operations, allowed=allowed):
                if operation not in ("read", "size") and next(operations) >= allowed:
                    raise Crash

            rig.disk.before = count
            try:
                change(rig)
                finished = True
            except Crash:
                finished = False
            rig.disk.before = None
            rig.power_cut() if power_cut else rig.open()
            assert rig.store.intact and rig.log.damage is None
            yield rig, before, finished
            end = rig.log.end_offset
            rig.append((b"after", b"crash"), epoch=9)
            rig.flush()
            rig.power_cut()
            assert rig.offsets(end) == [end]
            rig.maintain()
            assert not [path for path in rig.disk.files() if path.endswith((".swap", ".trash"))]
        if finished:
            assert allowed > 3
            return


def test_a_crash_while_rolling(new_rig):
    def roll(rig):
        for _ in range(7):
            rig.append((b"k", bytes(120)), epoch=4)
        rig.maintain()

    for rig, before, finished in crashes(new_rig, roll):
        assert rig.records()[:14] == before and rig.offsets() == list(range(rig.log.end_offset))
        assert rig.log.end_offset == 21 or not finished
        assert rig.log.last_epoch == (4 if rig.log.end_offset > 14 else 3)


@pytest.mark.parametrize("offset", [0, 3, 5, 12])
def test_a_crash_while_truncating(new_rig, offset):
    for rig, before, finished in crashes(new_rig, lambda rig: rig.truncate(offset)):
        end = rig.log.end_offset
        assert rig.records() == before[:end] and (end == offset if finished else end >= offset)
        assert rig.log.last_epoch == (1 + (end - 1) // 6 if end else -1)


@pytest.mark.parametrize("offset", [0, 5, 100])
def test_a_crash_while_resetting(new_rig, offset):
    for rig, before, finished in crashes(new_rig, lambda rig: rig.reset(offset, purged_below=77)):
        seen = rig.records(), rig.log.end_offset, rig.log.purged_below, rig.log.last_epoch
        assert seen == ([], offset, 77, -1) or (not finished and seen == (before, 14, 0, 3))


def test_offsets_go_on_after_a_crash_while_retention_removes_everything(new_rig):
    for rig, before, finished in crashes(new_rig, lambda rig: rig.maintain(2000), retention_ms=1000):
        assert rig.log.end_offset == 14
        assert rig.records() == [] or (not finished and rig.records() == before)


def test_a_crash_while_compacting(new_rig):
    def compact_and_purge(rig):
        rig.maintain(1000)
        rig.maintain(1000)

    settings = {"cleanup_policy": "compact", "segment_ms": 1000, "delete_retention_ms": 500}
    for rig, before, finished in crashes(new_rig, compact_and_purge, **settings):
        offsets = rig.offsets()
        assert rig.records() == [before[offset] for offset in offsets]
        assert offsets == [6, 7, 13] if finished else {6, 7, 13} <= set(offsets)
        if 9 not in offsets:
            assert not {1, 5} & set(offsets) and rig.log.purged_below == 10
        assert [rig.log.end_of_epoch(epoch) for epoch in (1, 2, 3)] == [(1, 6), (2, 12), (3, 14)]


def test_a_crash_while_a_log_is_deleted_and_created_again(new_rig):
    def replace(rig):
        rig.maintain()
        rig.store.delete(KEY)
        rig.log = rig.store.create("orders", TOPIC_ID, 0, rig.config)
        rig.append(b"new")
        rig.flush()
        rig.maintain()

    for rig, before, finished in crashes(new_rig, replace):
        assert rig.pairs() == [(None, b"new")] or (not finished and rig.records() in (before, []))


@pytest.mark.parametrize("policy", ["delete", "compact"])
def test_a_flush_counts_even_if_the_cleanup_before_it_was_never_saved(new_rig, policy):
    def refuse(operation, path):
        # With these failing, what is on disk stays as it was when the cleanup changed the log in memory.
        if path.endswith("checkpoint.tmp") or (operation == "sync" and path.endswith(".log")):
            raise OSError(errno.EMFILE, "injected")

    rig = new_rig(cleanup_policy=policy, segment_bytes=1024, retention_bytes=1000)
    for _ in range(20):
        rig.append((b"k", bytes(120)))
    rig.disk.before = refuse
    rig.maintain()
    rig.disk.before = None
    rig.flush()
    rig.power_cut(lose_everything_unsynced=True)
    assert (rig.log.end_offset, rig.log.damage) == (20, None)
