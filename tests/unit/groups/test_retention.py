"""Commits expire when their group has been idle for the retention, and never sooner."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skidway.coordinator.groups import Offset, TopicShape
from skidway.coordinator.groups.classic_model import MemberIdentity
from tests.unit.groups.harness import GROUP, Client, Coordinator
from tests.unit.groups.test_classic_groups import Member, form, pass_time

RETENTION, INTERVAL = 100, 5
KEPT = {("t", 0): 7}


def committed(retention=RETENTION):
    coordinator = Coordinator(t=1, retention=retention)
    coordinator.commit(("t", 0, 7))
    return coordinator


def wait(coordinator, seconds):
    """Wakes the shard only when it asks, as a broker does."""
    end = coordinator.now + seconds
    while (deadline := coordinator.shard.next_deadline()) is not None and deadline <= end:
        coordinator.advance(deadline - coordinator.now)
    coordinator.now = end


def assert_expires_in(coordinator, seconds):
    wait(coordinator, seconds - 1)
    assert coordinator.commits() == KEPT
    wait(coordinator, 1 + 2 * INTERVAL)
    assert coordinator.shard.summaries() == []
    assert set(dict(coordinator.log).values()) == {None}


def test_a_live_member_keeps_old_commits_and_the_time_counts_from_its_going():
    coordinator = committed()
    wait(coordinator, RETENTION - 1)
    x = Client(coordinator, "x")
    for _ in range(RETENTION):
        x.beat()
        wait(coordinator, 3)
    x.leave()
    assert_expires_in(coordinator, RETENTION)


def test_so_does_a_classic_member():
    coordinator = committed()
    wait(coordinator, RETENTION - 10)
    (member,) = form(Member(coordinator))
    pass_time(coordinator, 3 * RETENTION, member)
    member.leave()
    assert_expires_in(coordinator, RETENTION)


def test_a_static_member_that_is_away_counts_until_its_session_ends():
    coordinator = committed()
    x = Client(coordinator, "x", instance_id="a", session_timeout_ms=300_000)
    x.beat()
    x.leave()
    assert_expires_in(coordinator, 300 + RETENTION)


@pytest.mark.parametrize("classic", [False, True])
def test_a_commit_from_outside_starts_the_time_again(classic):
    coordinator = committed()
    wait(coordinator, RETENTION - 1)
    if classic:
        coordinator.shard.commit_classic(MemberIdentity(GROUP, ""), [Offset("t", 0, 7)], coordinator.now, 0)
    else:
        coordinator.commit(("t", 0, 7))
    assert_expires_in(coordinator, RETENTION)


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("clock", [-1e6, 0, 1e6])
def test_a_new_coordinator_counts_on_whatever_its_clock_says(compacted, clock):
    coordinator = committed()
    wait(coordinator, 60)
    coordinator.now += clock
    coordinator.fail_over(compacted=compacted)
    assert_expires_in(coordinator, RETENTION - 60)


def test_a_visit_under_a_coordinator_without_retention_starts_the_time_again():
    coordinator = committed()
    wait(coordinator, RETENTION - 1)
    coordinator.retention = None
    coordinator.fail_over()
    wait(coordinator, 10 * RETENTION)
    x = Client(coordinator, "x")
    x.beat()
    x.leave()
    coordinator.retention = RETENTION
    coordinator.fail_over()
    assert_expires_in(coordinator, RETENTION)


def test_no_prefix_of_the_log_has_a_member_or_a_new_commit_with_an_old_count():
    for act in (lambda c: Client(c, "x").beat(), lambda c: c.commit(("t", 0, 7))):
        coordinator = committed()
        wait(coordinator, RETENTION - 1)
        before = len(coordinator.log)
        act(coordinator)
        log = coordinator.log
        for length in range(before + 1, len(log) + 1):
            coordinator.log = log[:length]
            coordinator.fail_over()
            wait(coordinator, RETENTION - 1)
            assert coordinator.commits() == KEPT


@pytest.mark.parametrize("delete", [lambda c: c.shard.delete(GROUP), lambda c: c.set_topic("t", TopicShape("new", 1))])
def test_a_group_that_goes_otherwise_leaves_no_count(delete):
    coordinator = committed()
    wait(coordinator, RETENTION / 2)
    delete(coordinator)
    wait(coordinator, INTERVAL)
    assert set(dict(coordinator.log).values()) == {None}


def test_without_a_retention_an_idle_group_costs_nothing():
    coordinator = committed(retention=None)
    coordinator.advance(1e9)
    assert (coordinator.commits(), len(coordinator.log), coordinator.shard.next_deadline()) == (KEPT, 1, None)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["wait", "visit", "commit", "fail over"]), st.integers(0, 70)), max_size=30))
def test_whatever_happens_commits_last_for_the_retention_after_the_last_use(steps):
    coordinator, used_at = committed(), 0
    for step, (action, number) in enumerate(steps):
        if action == "fail over":
            coordinator.retention = RETENTION if number % 3 else None
            coordinator.fail_over(compacted=bool(number % 2))
        elif action == "visit" and coordinator.commits():
            visitor = Client(coordinator, f"m{step}")
            visitor.beat()
            visitor.leave()
            used_at = coordinator.now
        elif action == "commit":
            coordinator.commit(("t", 0, 7))
            used_at = coordinator.now
        wait(coordinator, number)
        assert coordinator.commits() == KEPT or coordinator.now - used_at >= RETENTION
