"""Which time a node believes, for each mix of right, wrong and missing clocks."""

import pytest

from skidway.broker.node.clock import Clock
from skidway.internal.v1.peer_pb2 import Status

EPOCH_MS = 1_800_000_000_000
DAY_MS = 86_400_000
RELEASE = None
"""For a peer of the first release, which does not send its clock."""


class Rig:
    def __init__(self, brokers, error_ms=0):
        self.now, self.error_ms = 100.0, error_ms
        self.clock = Clock(1, lambda: self.now, lambda: self.true_ms + self.error_ms, lambda: range(1, brokers + 1))

    @property
    def true_ms(self):
        return EPOCH_MS + round(self.now * 1000)

    def hear(self, *errors_ms, late=0):
        for node, error_ms in enumerate(errors_ms, 2):
            wall_ms = 0 if error_ms is RELEASE else self.true_ms + error_ms - late * 1000
            self.clock.record(node, Status(wall_ms=wall_ms, echoes={1: self.now - late - 0.25}))

    def errors(self):
        """Of the time that it shows, the time that it stores, and the time by which it deletes, if any."""
        expiry_ms = self.clock.expiry_ms()
        expiry = expiry_ms - self.true_ms if expiry_ms else None
        return self.clock.now_ms() - self.true_ms, self.clock.latest_ms() - self.true_ms, expiry


@pytest.mark.parametrize("jump_ms", [DAY_MS, -DAY_MS])
@pytest.mark.parametrize("peers", [(0, 0), (0,), (0, RELEASE), (0, 0, 0, DAY_MS)])
def test_a_jump_is_outvoted_before_the_next_heartbeat_and_forgotten_once_undone(peers, jump_ms):
    rig = Rig(max(3, len(peers) + 1))
    rig.hear(*peers)
    rig.error_ms = jump_ms
    shown, stored, expiry = rig.errors()
    assert (shown, expiry, rig.clock.skew_ms()) == (0, None, jump_ms)
    assert stored == (0 if peers.count(0) > 1 else max(0, jump_ms))
    rig.error_ms = 0
    assert (rig.errors(), rig.clock.skew_ms()) == ((0, 0, 0), 0)


def test_a_jump_too_small_for_an_alarm_expires_nothing_early():
    rig = Rig(3, error_ms=3000)
    rig.hear(0, 0)
    assert rig.errors() == (3000, 3000, 0)


def test_one_wrong_peer_changes_nothing_and_two_stop_deletion():
    rig = Rig(3)
    rig.hear(DAY_MS, 0)
    assert rig.errors() == (0, 0, 0)
    rig.hear(DAY_MS, DAY_MS)
    assert rig.clock.expiry_ms() == 0


@pytest.mark.parametrize(("own", "peer"), [(DAY_MS, 0), (0, DAY_MS), (-DAY_MS, 0), (0, -DAY_MS)])
def test_two_clocks_that_differ_date_by_the_later_and_delete_by_the_earlier(own, peer):
    rig = Rig(3, error_ms=own)
    rig.hear(peer)
    assert rig.errors() == (own, max(own, peer), min(own, peer))
    assert rig.clock.started_behind() == (own < peer)


def test_nothing_expires_until_most_brokers_are_heard_or_after_they_fall_silent():
    rig = Rig(3)
    assert rig.clock.expiry_ms() == 0
    rig.hear(0, 0, late=60)
    assert rig.errors() == (0, 0, None)
    rig.hear(0, 0)
    assert rig.errors() == (0, 0, 0)
    rig.now += 4
    assert rig.errors() == (0, 0, None)


@pytest.mark.parametrize("peers", [(), (RELEASE, RELEASE)])
def test_with_no_other_clock_a_jump_counts_for_deletion_only_after_an_hour(peers):
    rig = Rig(len(peers) + 1)
    rig.error_ms = DAY_MS
    for seconds, expiry in [(0, 0), (3599, 0), (2, DAY_MS)]:
        rig.now += seconds
        rig.hear(*peers)
        assert rig.errors() == (DAY_MS, DAY_MS, expiry)
