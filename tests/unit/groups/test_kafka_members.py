"""Members of Kafka's consumer protocol. The script of requests covers the refusals that Kafka has too."""

from dataclasses import replace

import pytest

from skidway.coordinator.groups import Offset, Partition, Shard, limits
from skidway.coordinator.groups.classic_model import MemberIdentity, Rejected, RejectionReason
from skidway.coordinator.groups.kafka_members import HANDOVER_INTERVAL_MS, INTERVAL_MS, KafkaHeartbeat
from skidway.wire.errors import Code
from tests.unit.groups.harness import GROUP, Client, Coordinator, refused


class Consumer:
    def __init__(self, coordinator, member_id, names=("t",), **fields):
        self.coordinator, self.id, self.epoch, self.partitions = coordinator, member_id, 0, ()
        self.beat(**{"names": names, "owned": (), "rebalance_timeout_ms": 20_000} | fields)

    def beat(self, matched=(), **fields):
        beat = replace(KafkaHeartbeat(GROUP, self.id, self.epoch), **fields)
        reply = self.coordinator.shard.heartbeat_kafka(beat, matched, self.coordinator.now)
        self.coordinator.flush()
        self.epoch = reply.epoch
        self.partitions = self.partitions if reply.partitions is None else reply.partitions
        return reply

    def commit(self, number):
        caller = MemberIdentity(GROUP, self.id, self.epoch)
        return self.coordinator.shard.commit_classic(caller, [Offset("t", number, 1)], self.coordinator.now, 0)


def settle(*consumers):
    for consumer in consumers * 3:
        consumer.beat(owned=consumer.partitions)


@pytest.mark.parametrize("fails_over", [False, True])
def test_only_a_list_of_partitions_gives_up_one_that_the_member_has_heard_of(fails_over):
    coordinator = Coordinator(t=2)
    one = Consumer(coordinator, "one")
    assert one.beat().interval_ms == INTERVAL_MS
    two = Consumer(coordinator, "two")
    assert len(one.beat().partitions) == 1
    if fails_over:
        coordinator.fail_over(compacted=True)
    assert (one.beat().interval_ms, two.beat().interval_ms, two.partitions) == (*[HANDOVER_INTERVAL_MS] * 2, ())
    one.beat(owned=one.partitions)
    assert len(two.beat().partitions) == 1


def test_a_partition_that_came_and_went_between_two_heartbeats_needs_no_list():
    coordinator = Coordinator(t=2)
    one, two = Consumer(coordinator, "one"), Consumer(coordinator, "two")
    settle(one, two)
    two.beat(epoch=-1)
    three, before = Consumer(coordinator, "three"), one.partitions
    assert one.beat().partitions == before
    one.beat()
    assert {*three.beat().partitions, *before} == {Partition("id-t", 0), Partition("id-t", 1)}


@pytest.mark.parametrize(("asked_ms", "seconds"), [(20_000, 20), (1, 0.5)])
def test_a_member_that_keeps_a_partition_is_removed_after_its_rebalance_timeout(asked_ms, seconds):
    coordinator = Coordinator(t=2)
    one = Consumer(coordinator, "one", rebalance_timeout_ms=2**31 - 1)
    one.beat(rebalance_timeout_ms=asked_ms)
    two = Consumer(coordinator, "two")
    coordinator.advance(seconds - 0.1)
    one.beat()
    coordinator.advance(0.2)
    assert len(two.beat().partitions) == 2
    with pytest.raises(Rejected) as caught:
        one.beat()
    assert caught.value.reason is RejectionReason.UNKNOWN_MEMBER


def test_a_silent_member_is_removed_after_45_seconds():
    coordinator = Coordinator(t=2)
    one, two = Consumer(coordinator, "one"), Consumer(coordinator, "two")
    settle(one, two)
    coordinator.advance(44)
    assert two.beat().partitions is None
    coordinator.advance(2)
    assert len(two.beat().partitions) == 2


def test_a_new_coordinator_knows_what_heartbeats_leave_out():
    coordinator = Coordinator(t=1, u=1)
    one = Consumer(coordinator, "one", pattern="u.*", matched=["u"], assignor="range", rack="east", client_id="app")
    before = coordinator.shard.describe_kafka(GROUP)
    coordinator.fail_over(compacted=True)
    assert coordinator.shard.subscription(KafkaHeartbeat(GROUP, "one", one.epoch)) == (("t",), "u.*")
    assert one.beat(matched=["u"]).partitions is None
    assert coordinator.shard.describe_kafka(GROUP) == before


def test_epochs_wrap_round_at_31_bits():
    coordinator = Coordinator(t=2)
    coordinator.shard = Shard()
    coordinator.shard.start(coordinator.topics, 2**31 - 3, 0)
    one = Consumer(coordinator, "one")
    assert one.epoch == 2**31 - 1
    two = Consumer(coordinator, "two")
    assert (two.epoch, one.commit(0)) == (1, [None])
    settle(one, two)
    assert [member.commit(member.partitions[0].number) for member in (one, two)] == [[None], [None]]


def test_range_gives_a_member_the_same_partitions_of_each_topic_also_after_a_restart():
    coordinator = Coordinator(t=5, u=5)
    members = [Consumer(coordinator, n, ("t", "u"), assignor="range", instance_id=n) for n in "abc"]
    settle(*members)
    assert [[p.number for p in member.partitions] for member in members] == [[0, 1] * 2, [2, 3] * 2, [4] * 2]
    members[0].beat(epoch=-2, instance_id="a")
    assert Consumer(coordinator, "z", ("t", "u"), assignor="range", instance_id="a").partitions == members[0].partitions
    assert [member.beat().partitions for member in members[1:]] == [None, None]


def test_a_static_member_may_return_under_the_same_member_id():
    coordinator = Coordinator(t=2)
    one, two = Consumer(coordinator, "one", instance_id="box"), Consumer(coordinator, "two")
    settle(one, two)
    one.beat(epoch=-2, instance_id="box")
    assert Consumer(coordinator, "one", instance_id="box").partitions == one.partitions
    assert two.beat().partitions is None


def test_a_grpc_members_id_and_the_limits_are_refused(monkeypatch):
    coordinator = Coordinator(t=2)
    Client(coordinator, "grpc").beat()
    with refused(Code.INVALID_ARGUMENT, "gRPC member"):
        Consumer(coordinator, "grpc")
    with refused(Code.LIMIT_EXCEEDED, "501 topics"):
        Consumer(coordinator, "wide", pattern=".*", matched=[f"m{n}" for n in range(500)])
    monkeypatch.setattr(limits, "MAX_MEMBERS_PER_GROUP", 1)
    with pytest.raises(Rejected) as caught:
        Consumer(coordinator, "late")
    assert caught.value.reason is RejectionReason.GROUP_FULL
    assert coordinator.shard.describe(GROUP).summary.members == 1
