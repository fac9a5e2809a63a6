"""Random histories of one log, with crashes and disk errors at any operation, against a list of its records."""

import errno
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skidway.broker.storage import key_map, segment
from skidway.wire.compression import Codec
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records


class Crash(BaseException):
    pass


class History:
    def __init__(self, new_rig, seed, policy):
        self.rng = random.Random(seed)
        self.rig = new_rig(seed, segment_bytes=1024, cleanup_policy=policy, retention_ms=9000, delete_retention_ms=2000)
        self.compacts = "compact" in policy
        self.records = {}  # Offset to (timestamp, key, value), for all that was appended and not cut.
        self.epochs = {}
        self.epoch = 1
        self.durable = 0  # No crash may leave the log shorter than this.

    def append(self):
        rng, rig = self.rng, self.rig
        self.epoch += rng.random() < 0.15
        pairs = [
            (b"k%d" % rng.randrange(8), None if rng.random() < 0.2 else rng.randbytes(rng.choice([0, 5, 60, 300])))
            for _ in range(rng.randint(1, 4))
        ]
        at, end = rig.now - rng.randrange(3000), rig.log.end_offset
        self.forget_from(end)
        if rig.log.needs_flush:
            rig.flush()
        for offset, pair in enumerate(pairs, end):
            self.records[offset], self.epochs[offset] = (at, *pair), self.epoch
        try:
            rig.append(*pairs, epoch=self.epoch, at=at, commit=False, codec=rng.choice([Codec.NONE, Codec.GZIP]))
        except Fault:
            assert rig.log.end_offset == end
            raise

    def commit(self):
        # Committed records survive on some replica. With one replica, that means they are flushed.
        self.flush()
        self.rig.log.high_watermark = self.rig.log.end_offset

    def flush(self):
        self.rig.flush()
        self.durable = self.rig.log.end_offset
        assert self.rig.log.flushed_offset == self.durable

    def truncate(self):
        log = self.rig.log
        # Compaction relies on committed records staying, so only a plain log is cut below its high watermark.
        lowest = max(log.high_watermark, self.committed()) if self.compacts else log.start_offset
        offset, end = self.rng.randint(min(lowest, log.end_offset), log.end_offset), log.end_offset
        self.durable = min(self.durable, max(0, offset - 3))
        self.rig.truncate(offset)
        assert offset - 3 <= log.end_offset <= offset
        if offset < end:
            self.forget_from(log.end_offset)
            self.durable = log.end_offset

    def committed(self):
        return self.rig.log.state.segments[-1].base_offset

    def advance_start(self):
        log = self.rig.log
        log.advance_start(log.start_offset + self.rng.randrange(6))

    def maintain(self):
        self.rig.maintain(self.rng.choice([0, 1000, 1000, 4000]))

    def restart(self):
        log = self.rig.log
        before = log.start_offset, log.high_watermark, log.end_offset, log.last_epoch, log.purged_below
        clean = self.rig.close()
        undisturbed = self.rig.disk.before is None
        self.reopen(power_cut=True)
        log = self.rig.log
        if undisturbed:
            assert clean
            assert (log.start_offset, log.high_watermark, log.end_offset, log.last_epoch, log.purged_below) == before

    def crash(self):
        self.reopen(power_cut=self.rng.random() < 0.7)

    def reopen(self, power_cut):
        rig = self.rig
        rig.disk.before = None
        if power_cut:
            rig.disk.power_cut()
        if self.rng.random() < 0.3:  # Recovery may be cut short too.
            self.arm(Crash())
            with suppress(Crash):
                rig.open()
            rig.disk.before = None
            rig.disk.power_cut()
        rig.open()
        assert rig.store.intact
        assert rig.log.end_offset >= self.durable

    def forget_from(self, end):
        self.records = {offset: record for offset, record in self.records.items() if offset < end}

    def arm(self, error):
        countdown = self.rng.randrange(self.rng.choice([4, 15, 60]))

        def before(operation, path):
            nonlocal countdown
            countdown -= 1
            # A crash stops everything after it. A failed sync is a story of its own.
            if countdown < 0 if isinstance(error, Crash) else countdown == -1 and "sync" not in operation:
                raise error

        self.rig.disk.before = before

    def step(self):
        actions = [self.append] * 8 + [self.maintain] * 3 + [self.commit] * 2
        action = self.rng.choice([*actions, self.flush, self.truncate, self.advance_start, self.restart, self.crash])
        self.rig.disk.cold = self.rng.random() < 0.3
        if self.rng.random() < 0.2:
            self.arm(self.rng.choice([Crash(), OSError(errno.EIO, "injected")]))
        try:
            action()
        except Crash:
            self.crash()
        except Fault as fault:
            assert fault.code == Code.STORAGE_FAILED and "injected" in fault.message
        self.rig.disk.before = None

    def check(self):
        rig, log = self.rig, self.rig.log
        assert log.damage is None
        assert log.start_offset <= log.high_watermark <= log.end_offset
        expected = {o: record for o, record in self.records.items() if log.start_offset <= o < log.end_offset}
        assert len(expected) == log.end_offset - log.start_offset
        found = {r.offset: (r.timestamp_ms, r.key, r.value) for r in rig.records()}
        if self.compacts:
            assert found.items() <= expected.items()
            assert table(found) == table(expected)
        else:
            assert found == expected
        if not expected:
            return
        offset = self.rng.choice(list(expected))
        some = [r.offset for r in decode_records(rig.read(offset, self.rng.choice([1, 500])), from_offset=offset)]
        assert some == [o for o in found if o >= offset][: len(some)] and (some or offset not in found)
        time = expected[offset][0]
        first = next(((o, record[0]) for o, record in found.items() if record[0] >= time), None)
        assert rig.offset_for_time(time, log.end_offset) == first
        epoch = self.epochs[offset]
        assert log.end_of_epoch(epoch) == (epoch, max(o for o in expected if self.epochs[o] == epoch) + 1)


def table(records):
    latest = {key: value for _, key, value in records.values()}
    return {key: value for key, value in latest.items() if value is not None}


@pytest.mark.parametrize("policy", ["delete", "compact", "compact,delete"])
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_a_log_matches_its_model_through_crashes_and_disk_errors(new_rig, policy, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segment, "INDEX_INTERVAL_BYTES", 200)
        patch.setattr(key_map, "MAX_KEYS", 5)
        history = History(new_rig, seed, policy)
        for _ in range(100):
            history.step()
            history.check()
