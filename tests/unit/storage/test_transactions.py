"""Markers, the last stable offset and the index of aborted transactions, through all that can happen to a log."""

import random
import tracemalloc

import pytest

from skidway.broker.storage import producers, state, transactions
from skidway.broker.storage.isolation import without_transactions
from skidway.broker.storage.log import NotCached
from skidway.wire.batch import CONTROL, TRANSACTIONAL, assemble, iter_batches, offset_after, read_header, stamp
from skidway.wire.errors import Code
from skidway.wire.markers import Marker, is_later, marker_batch, read_marker
from skidway.wire.records import decode_records
from tests.unit.storage.rig import batch, code_of

DAY_MS = 86_400_000
COMPACTED = {"cleanup_policy": "compact", "delete_retention_ms": 1000}


def store(rig, data, replicated=True):
    appended = rig.log.append_as_leader(data, read_header(data), 1, rig.now)
    if replicated:
        rig.log.high_watermark = rig.log.end_offset
    return appended.base_offset


def write(rig, producer_id, *records, replicated=True):
    """With the producer's next sequence."""
    last = rig.log.state.producers.latest().get(producer_id)
    sequence = 0 if last is None else last.first_sequence + last.last_offset_delta + 1
    data = batch(*records, at=rig.now, producer=(producer_id, 0, sequence))
    header = read_header(data)
    return store(rig, assemble(header._replace(attributes=TRANSACTIONAL), data[61:]), replicated)


def end(rig, producer_id, committed, replicated=True):
    return store(rig, marker_batch(producer_id, 0, Marker(committed, rig.log.end_offset), rig.now), replicated)


def committed(rig, offset=0, max_bytes=1 << 30):
    """What a reader of committed records gets from one fetch."""
    log = rig.log
    offset = max(offset, log.start_offset)
    data = rig.read(offset, max_bytes, log.stable_offset)
    reached = offset_after(data, offset)
    try:
        aborted = log.aborted(offset, reached)
    except NotCached:
        aborted = rig.run(log.aborted_from_disk(offset, reached))
    shown = without_transactions(data, aborted)[0]
    assert offset_after(shown, offset) == reached
    return [record.value for record in decode_records(shown, from_offset=offset)]


def compact(rig, after_ms=0):
    rig.log.roll()
    rig.maintain(after_ms)
    rig.maintain()


def test_a_marker_has_the_bytes_of_kafkas():
    kafkas = bytes.fromhex(
        "0000000000000000 00000042 00000000 02 8f76ed9a 0030 00000000 00000000000003e8 00000000000003e8"
        "0000000000000007 0001 ffffffff 00000001 2000000008000000010c00000000000500"
    )
    assert marker_batch(7, 1, Marker(True, 5), 1000) == kafkas
    assert read_marker(stamp(kafkas, 9, 3)) == Marker(True, 5)
    assert is_later(0, 2**31 - 1) and not is_later(2**31 - 1, 0) and not is_later(5, 5)


def test_the_last_stable_offset_waits_for_the_marker_to_be_replicated(rig):
    rig.append(b"plain")
    write(rig, 7, b"open")
    rig.append(b"behind it")
    assert (rig.log.stable_offset, committed(rig)) == (1, [b"plain"])
    end(rig, 7, True, replicated=False)
    assert rig.log.stable_offset == 1
    rig.log.high_watermark = 4
    assert (rig.log.stable_offset, committed(rig)) == (4, [b"plain", b"open", b"behind it"])


@pytest.mark.parametrize("restart", [False, True])
def test_a_producer_aborts_and_then_commits_across_segments(rig, restart):
    for value in (b"aborted", b"aborted", None, b"kept", b"kept", None):
        write(rig, 7, value) if value else end(rig, 7, rig.log.end_offset > 2)
        rig.log.roll()
    if restart:
        rig.restart()
        assert len(rig.paths(".aborts")) == 1
    assert [committed(rig, offset, 1) for offset in range(6)] == [[], [], [], [b"kept"], [b"kept"], []]
    assert [len(rig.run(rig.log.aborted_from_disk(offset, offset + 1))) for offset in range(6)] == [1, 1, 1, 0, 0, 0]


def test_a_search_by_time_passes_over_markers_and_aborted_records(rig):
    began = rig.now
    for committing in (False, True):
        write(rig, 7, b"v")
        rig.now += 10
        end(rig, 7, committing)
        rig.now += 10
    assert rig.run(rig.log.offset_for_time(began, 4, committed=True)) == (2, began + 20)
    assert [rig.offset_for_time(began + ms, 4) for ms in (0, 5, 25)] == [(0, began), (2, began + 20), None]


@pytest.mark.parametrize("replicated", [False, True])
def test_cutting_a_marker_opens_its_transaction_again(rig, replicated):
    write(rig, 7, b"first")
    rig.log.roll()
    write(rig, 7, b"second")
    rig.truncate(end(rig, 7, False, replicated))
    assert (rig.log.stable_offset, list(rig.log.state.transactions.open)) == (0, [7])
    end(rig, 7, True)
    assert committed(rig) == [b"first", b"second"]


def test_compaction_lets_no_aborted_record_replace_a_committed_one(new_rig):
    rig = new_rig(**COMPACTED)
    for producer_id, value in [(7, b"committed"), (8, b"aborted")]:
        write(rig, producer_id, (b"k", value))
        end(rig, producer_id, value == b"committed")
    write(rig, 9, (b"k", b"open"))
    compact(rig)
    assert rig.log.compacted_below == 0  # The segment reaches past the last stable offset.
    end(rig, 9, False)
    compact(rig)
    assert committed(rig) == [b"committed"]
    assert b"aborted" not in rig.read() and b"open" not in rig.read()


def test_a_marker_goes_like_a_tombstone_unless_it_is_its_producers_last(new_rig):
    rig = new_rig(**COMPACTED)
    for n in range(3):
        write(rig, 7, (b"%d" % n, b"v"))
        end(rig, 7, n != 1)

    def markers():
        return [header.base_offset for header in rig.headers() if header.attributes & CONTROL]

    compact(rig)
    assert markers() == [1, 3, 5]
    rig.log.keep_tombstones_from = 3
    compact(rig, 2000)
    assert (markers(), rig.log.purged_below, len(rig.run(rig.log.aborted_from_disk(0, 6)))) == ([3, 5], 2, 1)
    rig.log.keep_tombstones_from = None
    compact(rig, 2000)
    assert (markers(), rig.log.aborted(0, 6), rig.paths(".aborts")) == ([5], [], [])
    follower = new_rig(**COMPACTED)
    follower.follow(rig)
    follower.log.high_watermark = 6
    assert committed(follower) == committed(rig) == [b"v", b"v"]


def test_retention_stops_at_the_last_stable_offset(new_rig):
    rig = new_rig(retention_ms=1000)
    for action in (lambda: rig.append(b"old"), lambda: write(rig, 7, b"open"), lambda: rig.append(b"old")):
        action()
        rig.log.roll()
    rig.maintain(5000)
    assert rig.log.start_offset == 1
    end(rig, 7, False)
    rig.maintain(5000)
    assert rig.log.start_offset == 4 and rig.paths(".aborts") == []


def test_retention_waits_no_longer_than_the_longest_timeout_for_a_transaction(new_rig):
    rig = new_rig(retention_ms=1000)
    write(rig, 7, b"hangs")
    rig.log.roll()
    rig.maintain(890_000)
    assert rig.log.start_offset == 0
    rig.maintain(20_000)
    assert (rig.log.start_offset, rig.log.stable_offset) == (1, 1)


def test_retention_makes_room_for_the_marker_of_a_transaction_that_has_filled_the_disk(new_rig):
    rig = new_rig(retention_ms=1000)
    write(rig, 7, bytes(100_000))
    rig.disk.capacity = rig.disk.used_bytes + 1000
    rig.store._shared.reserve.look_again()
    assert code_of(end, rig, 7, False) is Code.STORAGE_FAILED
    rig.maintain(5000)
    rig.maintain(5000)
    assert end(rig, 7, False) == 1 and rig.log.stable_offset == 2


def test_a_producer_with_an_open_transaction_is_never_forgotten(rig, monkeypatch):
    monkeypatch.setattr(producers, "MAX_PRODUCERS", 3)
    monkeypatch.setattr(transactions, "MAX_PRODUCERS", 3)
    end(rig, 7, True)
    write(rig, 7, b"open")
    for producer_id in range(10, 20):
        write(rig, producer_id, b"v")
        end(rig, producer_id, True)
    known = rig.log.state
    assert list(known.producers.latest()) == list(known.transactions.markers) == [7, 18, 19]
    rig.maintain(2 * DAY_MS)
    assert list(known.producers.latest()) == list(known.transactions.markers) == [7]


def test_damage_that_may_hide_a_marker_takes_its_transaction_with_it(rig):
    rig.append(b"plain")
    write(rig, 7, b"aborted")
    end(rig, 7, False)
    write(rig, 7, b"kept")
    end(rig, 7, True)
    rig.flush()
    rig.maintain()
    (path,) = rig.paths()
    position = next(at for at, header in iter_batches(rig.read()) if header.base_offset == 2) + 70
    rig.disk.flip_bit(path, position, 0)
    rig.open()
    for _ in range(2):
        assert rig.log.damage == (1, 3) and code_of(committed, rig, 1) is Code.LOG_DAMAGED
        assert (committed(rig), committed(rig, 3)) == ([b"plain"], [b"kept"])
        rig.restart()
    rig.close()
    rig.disk.flip_bit(path, position, 0)  # The operator restores the file.
    rig.open()
    assert (rig.log.damage, committed(rig)) == (None, [b"plain", b"kept"])


def test_memory_does_not_grow_with_finished_transactions(rig, monkeypatch):
    monkeypatch.setattr(state, "_ABORTS_BEFORE_SAVING", 50)

    def held_after(count):
        for n in range(count):
            write(rig, 7, b"v")
            end(rig, 7, n % 4 == 0)
            if n % 100 == 99:
                rig.maintain()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/broker/storage/*")])
        return sum(statistic.size for statistic in ours.statistics("filename"))

    tracemalloc.start()
    try:
        assert abs(held_after(200) - held_after(1000)) < 10_000
    finally:
        tracemalloc.stop()
    assert len(committed(rig)) == 300


class Model:
    """A log as a list of (producer, key, value or verdict), with one offset each."""

    def __init__(self):
        self.entries = []

    def judged(self, high_watermark):
        """The last stable offset, and the entries below it that a reader sees."""
        pending, visible = {}, []
        for offset, (producer_id, key, value) in enumerate(self.entries[:high_watermark]):
            if isinstance(value, bool):
                visible += [entry for entry in pending.pop(producer_id, []) if value]
            else:
                (visible if producer_id is None else pending.setdefault(producer_id, [])).append((offset, key, value))
        stable = min((entries[0][0] for entries in pending.values()), default=high_watermark)
        return stable, sorted(entry for entry in visible if entry[0] < stable)


@pytest.mark.parametrize("seed", range(60))
def test_a_log_agrees_with_a_model_through_cuts_crashes_and_lost_files(new_rig, seed):
    rng, model, compacts = random.Random(seed), Model(), seed % 3 == 0
    rig = new_rig(seed, **(COMPACTED if compacts else {}))
    for step in range(120):
        log, producer_id, roll = rig.log, rng.choice((7, 8, 9)), rng.random()
        key, value = b"%d" % rng.randrange(6), b"%d" % step
        if roll < 0.35:
            write(rig, producer_id, (key, value), replicated=False)
            model.entries.append((producer_id, key, value))
        elif roll < 0.55:
            model.entries.append((producer_id, None, rng.random() < 0.5))
            end(rig, producer_id, model.entries[-1][2], replicated=False)
        elif roll < 0.6:
            rig.append((key, value), commit=False)
            model.entries.append((None, key, value))
        elif roll < 0.75:
            log.high_watermark = rng.randint(log.high_watermark, log.end_offset)
        elif roll < 0.82:
            log.roll()
        elif roll < 0.88:
            rig.maintain(600)
        elif roll < 0.92:
            rig.truncate(max(log.end_offset - rng.randrange(12), log.high_watermark if compacts else 0))
        elif roll < 0.95:
            rig.power_cut() if rng.random() < 0.5 else rig.open()
        else:
            rig.close()
            for path in [*rig.paths(".aborts"), *([] if compacts else rig.paths("/state"))]:
                if rng.random() < 0.3:
                    rig.disk.remove(path) if rng.random() < 0.5 else rig.disk.flip_bit(path, 20)
            rig.open()
        del model.entries[rig.log.end_offset :]
        stable, visible = model.judged(rig.log.high_watermark)
        assert rig.log.stable_offset == stable
        if compacts:
            keys = {value: key for _, key, value in visible}
            assert {keys[value]: value for value in committed(rig)} == {key: value for _, key, value in visible}
        else:
            offset = rng.randint(0, stable)
            assert committed(rig, offset) == [value for at, _, value in visible if at >= offset]
            assert committed(rig, offset, 1) == [value for at, _, value in visible if at == offset]
