"""The classic protocol's timeouts and recovery, on a shard with a log and a clock that the test moves."""

import itertools
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skidway.coordinator.groups import Heartbeat, Offset, limits
from skidway.coordinator.groups.classic import INITIAL_DELAY
from skidway.coordinator.groups.classic_groups import MAX_MEMBER_BYTES
from skidway.coordinator.groups.classic_model import Join, Joined, MemberIdentity, Phase, Rejected, RejectionReason
from skidway.coordinator.groups.consumer_protocol import assigned_partitions, subscribed_topics, write_subscription
from skidway.wire.errors import Code
from tests.unit.groups.harness import GROUP, Coordinator, refused

SESSION, REBALANCE = 10, 60
_ids = itertools.count()


@contextmanager
def rejected(reason):
    with pytest.raises(Rejected) as caught:
        yield
    assert caught.value.reason is reason


class Member:
    def __init__(self, coordinator, instance="", protocols=("range",), topics=("t",)):
        self.coordinator, self.instance = coordinator, instance
        self.protocols = dict.fromkeys(protocols, write_subscription(topics))
        self.id, self.joining = "", None

    @property
    def caller(self):
        joined = self.joining and self.joining.reply
        return MemberIdentity(
            GROUP, self.id, joined.generation if isinstance(joined, Joined) else self.generation, self.instance
        )

    def join(self, id_first=False):
        self.generation = self.caller.generation if self.joining else -1
        timeouts = SESSION * 1000, REBALANCE * 1000
        join = Join(
            GROUP, self.id, f"m{next(_ids)}", "consumer", self.protocols, *timeouts, self.instance, id_first=id_first
        )
        self.joining = self.coordinator.shard.join_classic(join, self.coordinator.now)
        self.coordinator.flush()
        self.id = self.joining.member_id
        return self.joining

    def sync(self, assignments=None):
        ticket = self.coordinator.shard.classic.sync(self.caller, assignments or {}, self.coordinator.now)
        self.coordinator.flush()
        return ticket

    def heartbeat(self):
        self.coordinator.shard.classic.heartbeat(self.caller, self.coordinator.now)

    def commit(self, offset):
        shard, now = self.coordinator.shard, self.coordinator.now
        assert shard.commit_classic(self.caller, [Offset("t", 0, offset)], now, 0) == [None]
        self.coordinator.flush()

    def leave(self):
        (result,) = self.coordinator.shard.classic.leave([self.caller], self.coordinator.now)
        self.coordinator.flush()
        return result


@pytest.fixture
def coordinator():
    return Coordinator(t=2, u=1)


def gather(*members):
    """A group, led by the first, that waits for its assignment."""
    for member in members:
        member.join()
    members[0].coordinator.advance(INITIAL_DELAY)


def form(*members):
    """A stable group, led by the first, in which each member's assignment is its id."""
    gather(*members)
    members[0].sync({member.id: member.id.encode() for member in members})
    for member in members[1:]:
        member.sync()
    return members


def view(coordinator):
    group = coordinator.shard.describe_classic(GROUP)
    return group.phase, [member.id for member in group.members]


def pass_time(coordinator, seconds, *alive):
    for _ in range(seconds):
        for member in alive:
            try:
                member.heartbeat()
            except Rejected as error:
                assert error.reason is RejectionReason.REBALANCING
        coordinator.advance(1)


@pytest.mark.parametrize("instance", ["", "box"])
def test_an_empty_group_holds_its_first_joins_for_the_initial_delay_each_time_it_was_empty(coordinator, instance):
    for _ in range(2):
        first, second = Member(coordinator, instance), Member(coordinator)
        assert second.join(id_first=True).reply.generation == -1  # An id is given at once.
        began = coordinator.now
        first.join()
        coordinator.advance(INITIAL_DELAY / 2)
        second.join()
        assert (first.joining.reply, second.joining.reply) == (None, None)
        assert coordinator.shard.next_deadline() == began + INITIAL_DELAY
        coordinator.advance(INITIAL_DELAY / 2)
        assert (first.joining.reply.generation, len(first.joining.reply.members)) == (1, 2)
        assert (first.leave(), second.leave(), coordinator.shard.next_deadline()) == (None, None, None)


def test_later_rebalances_are_not_delayed_not_even_under_a_new_coordinator(coordinator):
    (first,) = form(Member(coordinator))
    coordinator.fail_over()
    Member(coordinator).join()
    assert len(first.join().reply.members) == 2


def test_a_member_that_leaves_during_the_initial_delay_leaves_nothing(coordinator):
    member = Member(coordinator)
    member.join()
    member.leave()
    assert member.joining.reply.reason is RejectionReason.UNKNOWN_MEMBER
    assert (coordinator.shard.summaries(), coordinator.shard.next_deadline()) == ([], None)


def test_a_member_that_waits_to_join_outlives_its_session_and_one_that_never_joins_is_dropped(coordinator):
    (busy,) = form(Member(coordinator))
    waiting = Member(coordinator)
    waiting.join()
    pass_time(coordinator, REBALANCE - 1, busy)
    assert waiting.joining.reply is None
    pass_time(coordinator, 1, busy)
    assert [member.member_id for member in waiting.joining.reply.members] == [waiting.id]
    with rejected(RejectionReason.UNKNOWN_MEMBER):
        busy.commit(20)


@pytest.mark.parametrize(("heartbeats", "seconds"), [(False, SESSION), (True, REBALANCE)])
def test_a_leader_that_never_syncs_causes_another_rebalance(coordinator, heartbeats, seconds):
    leader, follower = Member(coordinator), Member(coordinator)
    gather(leader, follower)
    held = follower.sync()
    pass_time(coordinator, seconds - 1, *[leader] * heartbeats)
    assert held.reply is None
    coordinator.advance(1)
    assert held.reply.reason is RejectionReason.REBALANCING
    assert follower.join().reply.leader == follower.id


def test_a_member_that_never_fetches_its_assignment_is_dropped(coordinator):
    leader, idle = Member(coordinator), Member(coordinator)
    gather(leader, idle)
    leader.sync()
    pass_time(coordinator, REBALANCE, leader, idle)
    assert view(coordinator) == (Phase.JOINING, [leader.id])


def test_a_stable_group_that_sends_heartbeats_stays_as_it_is(coordinator):
    members = form(Member(coordinator), Member(coordinator))
    written = len(coordinator.log)
    pass_time(coordinator, 3 * REBALANCE, *members)
    assert view(coordinator) == (Phase.STABLE, [member.id for member in members])
    assert len(coordinator.log) == written


def test_an_id_that_is_never_used_delays_a_rebalance_only_for_a_session_and_leaves_nothing(coordinator):
    ghost, real = Member(coordinator), Member(coordinator)
    assert ghost.join(id_first=True).reply.generation == -1
    real.join()
    assert real.joining.reply is None
    coordinator.advance(SESSION)
    assert view(coordinator) == (Phase.SYNCING, [real.id])
    real.leave()
    assert (coordinator.shard.summaries(), coordinator.shard.next_deadline()) == ([], None)


def test_the_protocol_that_most_prefer_among_those_that_all_have_is_chosen(coordinator):
    offers = [("own", "range", "sticky"), ("sticky", "range"), ("sticky", "range")]
    members = form(*(Member(coordinator, protocols=offer) for offer in offers))
    assert members[0].joining.reply.protocol == "sticky"
    with rejected(RejectionReason.NO_COMMON_PROTOCOL):
        Member(coordinator, protocols=("own",)).join()


def test_an_absent_static_member_is_still_assigned_to_until_its_session_ends(coordinator):
    static, dynamic = form(Member(coordinator, "box"), Member(coordinator))
    newcomer = Member(coordinator)
    newcomer.join()
    dynamic.join()
    pass_time(coordinator, REBALANCE, static)
    assert [member.instance_id for member in dynamic.joining.reply.members] == ["box", "", ""]
    pass_time(coordinator, SESSION, dynamic, newcomer)
    assert view(coordinator) == (Phase.JOINING, [dynamic.id, newcomer.id])


def test_a_static_member_that_returns_with_other_topics_causes_a_rebalance(coordinator):
    other, _ = form(Member(coordinator), Member(coordinator, "box"))
    assert Member(coordinator, "box", topics=("u",)).join().reply is None
    with rejected(RejectionReason.REBALANCING):
        other.heartbeat()


@pytest.mark.parametrize("compacted", [False, True])
def test_a_new_coordinator_carries_on_with_the_generation_and_its_fencing(coordinator, compacted):
    replaced, follower = form(Member(coordinator, "box"), Member(coordinator))
    leader = Member(coordinator, "box")
    leader.join()
    coordinator.fail_over(compacted=compacted)
    leader.commit(7)
    assert (leader.sync().reply, follower.sync().reply) == (replaced.id.encode(), follower.id.encode())
    with rejected(RejectionReason.REPLACED):
        replaced.commit(1)
    with refused(Code.GROUP_PROTOCOL_MISMATCH):
        coordinator.heartbeat(Heartbeat(GROUP, "native", 0, ("t",)))
    assert leader.join().reply is None  # It is known to lead, so its join asks for a rebalance.
    coordinator.advance(SESSION + 1)
    assert view(coordinator) == (Phase.SYNCING, [leader.id])
    assert coordinator.commits() == {("t", 0): 7}


def test_a_crash_after_any_record_recovers_a_whole_generation_or_a_rebalance(coordinator):
    generations = []
    one, two, three = (Member(coordinator, protocols=("range",)) for _ in range(3))
    generations.append({member.id for member in form(one, two)})
    two.leave()
    one.protocols = three.protocols = {"sticky": b""}
    one.join()
    generations.append({member.id for member in form(three, one)})
    log, phases = coordinator.log, set()
    for length in range(1, len(log) + 1):
        coordinator.log = log[:length]
        coordinator.fail_over()
        phase, members = view(coordinator)
        assert phase is Phase.JOINING or set(members) in generations
        phases.add(phase)
    assert phases == {Phase.JOINING, Phase.STABLE}


def test_what_is_too_large_to_store_or_too_many_is_refused_and_changes_nothing(coordinator, monkeypatch):
    leader, large = Member(coordinator), Member(coordinator)
    gather(leader)
    large.protocols = {"range": bytes(MAX_MEMBER_BYTES + 1)}
    with refused(Code.LIMIT_EXCEEDED, "a subscription has"):
        large.join()
    with refused(Code.LIMIT_EXCEEDED, "an assignment has"):
        leader.sync({leader.id: bytes(MAX_MEMBER_BYTES + 1)})
    monkeypatch.setattr(limits, "MAX_MEMBERS_PER_GROUP", 1)
    with rejected(RejectionReason.GROUP_FULL):
        Member(coordinator).join(id_first=True)
    assert view(coordinator) == (Phase.SYNCING, [leader.id])


ACTIONS = ["join", "join", "join", "ask", "sync", "sync", "leave", "restart", "wait", "fail over"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), min_size=10, max_size=60))
def test_whatever_happens_every_held_request_is_answered_and_a_silent_group_goes(steps):
    coordinator = Coordinator(t=2)
    offers = [("range", "sticky"), ("sticky",), ("sticky", "range"), ("range",)]
    members = [Member(coordinator, ["", "", "a", "b"][n], offers[n]) for n in range(4)]
    tickets = []
    for action, n in steps:
        member = members[n]
        try:
            if action in ("join", "ask"):
                tickets.append(member.join(id_first=action == "ask"))
            elif action == "sync" and member.joining:
                tickets.append(member.sync())
            elif action == "leave" and member.joining:
                member.leave()
            elif action == "restart":
                members[n] = Member(coordinator, member.instance, offers[n])
            elif action == "wait":
                coordinator.advance((1, 6, SESSION, REBALANCE)[n])
            elif action == "fail over":
                tickets.clear()
                coordinator.fail_over(compacted=bool(n % 2))
        except Rejected as error:
            if error.reason in (RejectionReason.UNKNOWN_MEMBER, RejectionReason.REPLACED):
                member.id = ""
    for _ in range(100):
        if (deadline := coordinator.shard.next_deadline()) is not None:
            coordinator.advance(max(deadline - coordinator.now, 0))
    assert all(ticket.reply is not None for ticket in tickets)
    assert (coordinator.shard.summaries(), coordinator.shard.next_deadline()) == ([], None)
    coordinator.fail_over()
    assert coordinator.shard.summaries() == []


@pytest.mark.parametrize("tail", ["", "0000", "7fffffff0001", "00000001ffff", "000000010001ff", "00000001000561"])
def test_bytes_that_are_no_subscription_or_assignment_count_as_empty(tail):
    data = bytes.fromhex("0000" + tail)
    assert (subscribed_topics(data), assigned_partitions(data)) == ([], [])


def test_a_false_number_of_partitions_counts_as_empty():
    assert assigned_partitions(bytes.fromhex("0000 00000001 000174 7fffffff 00000000")) == []
    assert assigned_partitions(bytes.fromhex("0000 00000001 000174 00000001 00000005")) == [("t", 5)]
