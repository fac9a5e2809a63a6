from dataclasses import replace

import pytest

from skidway.coordinator.groups import GroupState, Heartbeat, Partition, TopicShape, limits
from skidway.coordinator.state_machine import PROBE_INTERVAL
from skidway.wire.errors import Code
from tests.unit.groups.harness import GROUP, Client, Coordinator, refused, settle


def pair(partitions=2, **options):
    """X owns everything, and Y has just joined."""
    coordinator = Coordinator(t=partitions)
    x, y = Client(coordinator, "x", **options), Client(coordinator, "y")
    x.beat()
    y.beat()
    return coordinator, x, y


def test_a_partition_moves_only_after_its_owner_has_given_it_up():
    coordinator, x, y = pair()
    assert x.numbers == [0, 1]
    x.beat()
    assert x.numbers == [0]
    x.beat()  # Still finishing.
    reply = y.beat()
    assert (y.numbers, reply.more_coming) == ([], True)
    assert coordinator.shard.describe(GROUP).summary.state is GroupState.REBALANCING

    assert x.commit(("t", 1, 7)) == [None]
    x.finish()
    x.beat()
    reply = y.beat()
    assert [(given.partition, given.committed_offset) for given in reply.partitions] == [(1, 7)]
    assert not reply.more_coming
    assert coordinator.shard.describe(GROUP).summary.state is GroupState.STABLE


def test_a_delayed_heartbeat_from_before_the_grant_gives_nothing_up():
    coordinator = Coordinator(t=2)
    x, y = Client(coordinator, "x"), Client(coordinator, "y")
    delayed = x.request()
    x.beat()
    y.beat()
    coordinator.heartbeat(delayed)
    y.beat()
    assert y.numbers == []


def test_a_member_that_misses_a_reply_keeps_its_partitions_and_can_commit_them():
    coordinator, x, _ = pair()
    assert coordinator.heartbeat(x.request()).epoch > x.epoch
    assert x.commit(("t", 0, 5), ("t", 1, 6)) == [None, None]
    x.beat()
    assert x.numbers == [0]


def test_a_repeated_join_makes_one_member():
    coordinator = Coordinator(t=2)
    join = Client(coordinator, "x").request()
    assert coordinator.heartbeat(join) == coordinator.heartbeat(join)
    assert coordinator.shard.describe(GROUP).summary.members == 1


def test_a_join_overtaken_by_its_leave_makes_no_member():
    coordinator = Coordinator(t=2)
    x = Client(coordinator, "x")
    x.leave()
    with refused(Code.FENCED_MEMBER):
        x.beat()
    assert coordinator.shard.summaries() == []


def test_a_silent_member_is_removed_and_cannot_overwrite_its_successors_commit():
    coordinator, x, y = pair()
    settle(x, y)
    assert coordinator.shard.next_deadline() == 10
    coordinator.advance(9.9)
    y.beat()
    assert y.numbers == [1]
    coordinator.advance(0.1)
    y.beat()
    assert y.commit(("t", 0, 50)) == [None]
    with refused(Code.FENCED_MEMBER):
        x.commit(("t", 0, 20))
    with refused(Code.FENCED_MEMBER, "join again"):
        x.beat()
    assert coordinator.commits() == {("t", 0): 50}


def test_heartbeats_keep_a_busy_member_only_until_its_processing_timeout():
    coordinator, x, y = pair(processing_timeout_ms=30_000)
    for _ in range(5):
        coordinator.advance(5)
        x.beat()
        y.beat()
    assert (x.numbers, y.numbers) == ([0], [])
    assert coordinator.shard.next_deadline() == 30
    coordinator.advance(5)
    y.beat()
    assert y.numbers == [0, 1]
    with refused(Code.FENCED_MEMBER):
        x.beat()


def test_commits_are_fenced_partition_by_partition():
    coordinator, x, y = pair()
    first_epoch = x.epoch
    settle(x, y)
    assert x.commit(("t", 0, 1), ("t", 1, 1)) == [None, Code.FENCED_MEMBER]
    y.commit(("t", 1, 50))
    y.leave()
    x.beat()
    late = coordinator.commit(("t", 0, 2), ("t", 1, 2), member_id="x", epoch=first_epoch)
    assert late == [None, Code.FENCED_MEMBER]
    assert coordinator.commits() == {("t", 0): 2, ("t", 1): 50}


def test_an_id_that_joins_again_does_not_revive_its_old_epochs_even_under_a_new_coordinator():
    coordinator = Coordinator(t=1)
    old = Client(coordinator, "x")
    old.beat()
    coordinator.advance(10)
    coordinator.fail_over(compacted=True)
    Client(coordinator, "x").beat()
    with refused(Code.FENCED_MEMBER):
        old.commit(("t", 0, 1))


def test_a_static_member_gets_its_partitions_back_and_nobody_else_notices():
    coordinator, x, y = pair(4, instance_id="a")
    settle(x, y)
    had, epoch = x.numbers, y.epoch
    x.leave()
    coordinator.advance(5)
    coordinator.fail_over()
    again = Client(coordinator, "x2", instance_id="a")
    again.beat()
    assert again.numbers == had
    assert y.beat().epoch == epoch


def test_two_processes_with_one_instance_id_never_both_commit():
    coordinator = Coordinator(t=1)
    first, second = Client(coordinator, "1", instance_id="a"), Client(coordinator, "2", instance_id="a")
    first.beat()
    with refused(Code.INSTANCE_IN_USE, "own instance id"):
        second.beat()
    with refused(Code.FENCED_MEMBER):
        second.commit(("t", 0, 1))
    first.leave()
    with refused(Code.FENCED_MEMBER):
        first.commit(("t", 0, 1))
    second.beat()
    assert second.commit(("t", 0, 2)) == [None]


@pytest.mark.parametrize("for_good", [False, True])
def test_a_static_members_partitions_wait_one_session_unless_it_leaves_for_good(for_good):
    coordinator, x, y = pair(instance_id="a")
    settle(x, y)
    x.leave(for_good=for_good)
    coordinator.advance(9)
    y.beat()
    assert y.numbers == ([0, 1] if for_good else [1])
    coordinator.advance(1)
    y.beat()
    assert y.numbers == [0, 1]


def test_a_new_coordinator_carries_on_a_revocation_and_outwaits_the_old_ones_promises():
    coordinator, x, y = pair()
    x.beat()
    coordinator.advance(9)
    coordinator.fail_over()
    assert coordinator.shard.next_deadline() == 9 + 10 + PROBE_INTERVAL
    y.beat()
    assert y.numbers == []
    settle(x, y)
    assert (x.numbers, y.numbers) == ([0], [1])


def test_members_follow_a_topic_that_appears_grows_and_is_replaced():
    coordinator = Coordinator()
    x = Client(coordinator, "x")
    assert x.beat().missing_topics == ("t",)
    coordinator.set_topic("t", TopicShape("old", 1))
    x.beat()
    x.commit(("t", 0, 9))
    coordinator.set_topic("t", TopicShape("old", 2))
    assert [given.committed_offset for given in x.beat().partitions] == [9, None]
    coordinator.set_topic("t", TopicShape("new", 1))
    assert [(given.topic_id, given.committed_offset) for given in x.beat().partitions] == [("new", None)]
    assert x.commit(("t", 0, 10, "old")) == [Code.UNKNOWN_TOPIC]


def test_describe_shows_owner_position_and_commit():
    coordinator, x, y = pair(client_name="host:1")
    settle(x, y)
    x.commit(("t", 0, 3))
    coordinator.heartbeat(replace(x.request(), owned={Partition("id-t", 0): 8, Partition("id-t", 1): 99}))
    view = coordinator.shard.describe(GROUP)
    assert [(p.member_id, p.current_offset, p.committed_offset) for p in view.partitions] == [
        ("x", 8, 3),
        ("y", None, None),
    ]
    assert [member.client_name for member in view.members] == ["host:1", ""]


@pytest.mark.parametrize(
    ("change", "code", "says"),
    [
        ({"group": ""}, Code.INVALID_ARGUMENT, "group name is empty"),
        ({"group": "é" * 128}, Code.INVALID_ARGUMENT, "256 bytes"),
        ({"group": "a\nb"}, Code.INVALID_ARGUMENT, "control character"),
        ({"member_id": ""}, Code.INVALID_ARGUMENT, "member id is empty"),
        ({"topics": ()}, Code.INVALID_ARGUMENT, "no topics"),
        ({"topics": tuple(map(str, range(501)))}, Code.LIMIT_EXCEEDED, "limit is 500"),
        ({"session_timeout_ms": 10}, Code.INVALID_ARGUMENT, "500 to 1,800,000"),
        ({"processing_timeout_ms": -1}, Code.INVALID_ARGUMENT, "processing timeout"),
        ({"epoch": -1}, Code.FENCED_MEMBER, "not in group"),
    ],
)
def test_a_bad_heartbeat_is_refused_and_leaves_nothing(change, code, says):
    coordinator = Coordinator(t=1)
    with refused(code, says):
        coordinator.heartbeat(replace(Heartbeat(GROUP, "x", 0, ("t",)), **change))
    assert coordinator.shard.summaries() == coordinator.shard.take().records == []


def test_a_full_group_or_shard_refuses_newcomers_and_serves_the_rest(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MEMBERS_PER_GROUP", 2)
    monkeypatch.setattr(limits, "MAX_GROUPS_PER_SHARD", 1)
    coordinator, x, _ = pair()
    with refused(Code.LIMIT_EXCEEDED, "2 members"):
        Client(coordinator, "z").beat()
    with refused(Code.LIMIT_EXCEEDED, "group delete"):
        coordinator.heartbeat(Heartbeat("other", "z", 0, ("t",)))
    with refused(Code.LIMIT_EXCEEDED):
        coordinator.commit(("t", 0, 1), group="other")
    assert x.commit(("t", 0, 1)) == [None]
