"""Classic groups of real consumers, alone and beside gRPC ones."""

import subprocess
from contextlib import ExitStack

import pytest

from skidway.client import GroupInUseError
from skidway.coordinator.groups.consumer_protocol import assigned_partitions
from tests.integration.broker.serving import SKIDWAY
from tests.integration.groups import stubs
from tests.integration.kafka import native
from tests.integration.kafka.clients import Row
from tests.integration.kafka.member import Member
from tests.integration.kafka.reader import Reader, settle
from tests.integration.kafka.wire import PATIENCE, Wire
from tests.waiting import wait_for


@pytest.fixture
def join(cluster, name):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Reader(cluster.kafka_address, name, **settings))


def test_an_eager_rebalance_takes_all_partitions_and_deals_them_again(admin, name, join):
    admin.create_topic(name, partitions=4)
    one = join(strategy="range")
    settle([one], [4])
    two = join(strategy="range")
    settle([one, two], [2, 2])
    assert one.revoked == [0, 1, 2, 3]
    assert one.partitions.isdisjoint(two.partitions)
    two.close()
    settle([one], [4])
    admin.alter_topic(name, partitions=5)
    settle([one], [5])


def test_a_cooperative_rebalance_takes_only_the_partitions_that_move(admin, name, join):
    admin.create_topic(name, partitions=4)
    one = join(strategy="cooperative-sticky")
    settle([one], [4])
    two = join(strategy="cooperative-sticky")
    settle([one, two], [2, 2])
    assert sorted(one.revoked) == sorted(two.partitions)


def test_a_static_member_restarts_without_a_rebalance_and_fences_its_twin(admin, name, join):
    admin.create_topic(name, partitions=4)
    steady, before = join(instance="a"), join(instance="b")
    settle([steady, before], [2, 2])
    held, revoked = set(before.partitions), list(steady.revoked)
    before.close()
    after = join(instance="b")
    settle([steady, after], [2, 2])
    assert (after.partitions, steady.revoked) == (held, revoked)

    twin = join(instance="b")
    wait_for(lambda: twin.poll() or after.poll() or (after.errors and twin.partitions == held), "the twin to take over")
    assert "fenced" in after.errors[0]


def test_a_kafka_group_shows_in_the_command_line_and_is_protected_from_it(cluster, admin, name, join):
    admin.create_topic(name, partitions=2)
    native.write(cluster, name, [Row(0, None, b"v")] * 3)
    reader = join(client="billing")
    wait_for(lambda: reader.poll() or len(reader.rows) == 3, "the records")
    reader.consumer.commit(asynchronous=False)

    (summary,) = [group for group in admin.list_groups() if group.name == name]
    assert (summary.state, summary.members, summary.topics) == ("stable", 1, [name])
    group = admin.describe_group(name)
    member = group.members[0].member_id
    assert [(p.member_id, p.committed_offset, p.lag) for p in group.partitions] == [(member, 3, 0), (member, None, 0)]
    command = [SKIDWAY, "group", "describe", name, "--bootstrap", cluster.address]
    assert "billing (Kafka)" in subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE).stdout
    with pytest.raises(GroupInUseError):
        admin.seek_group(name, name, "earliest")
    with pytest.raises(GroupInUseError):
        admin.delete_group(name)


def test_a_live_group_refuses_the_other_protocol_and_an_empty_one_hands_over_its_commits(cluster, admin, name, join):
    admin.create_topic(name, partitions=1)
    native.write(cluster, name, [Row(0, None, b"%d" % n) for n in range(5)])
    grpc = stubs.Stubs(cluster.nodes[1].address)
    ours = stubs.Member(grpc, name, name)
    assert ours.beat() == [0]
    ours.commit({0: 2})

    refused = join()
    wait_for(lambda: refused.poll() or (ours.beat() and refused.errors), "the refusal")
    assert "Inconsistent group protocol" in refused.errors[0]
    refused.close()
    coordinator = cluster.nodes[admin.describe_group(name).coordinator]
    assert "speak Skidway's gRPC protocol" in coordinator.log()
    with Wire(coordinator.kafka_address) as wire:
        assert Member(wire, name, name).commit(4) == 25
        (shown,) = wire.call("DescribeGroups", 4, groups=[name]).groups[0].members
        assert (shown.member_id, assigned_partitions(shown.member_assignment)) == (ours.id, [(name, 0)])
    ours.beat(leave=True)

    theirs = join()
    wait_for(lambda: theirs.poll() or len(theirs.rows) >= 3, "the records after the commit")
    assert [row.value for row in theirs.rows] == [b"2", b"3", b"4"]
    theirs.consumer.commit(asynchronous=False)
    with stubs.refused("GROUP_PROTOCOL_MISMATCH", "speak Kafka's classic protocol"):
        stubs.Member(grpc, name, name).beat()
    theirs.close()

    again = stubs.Member(grpc, name, name)
    wait_for(lambda: admin.describe_group(name).state == "empty", "the member to leave")
    again.beat()
    assert again.reply.assignment[0].committed_offset == 5
    grpc.close()


def test_a_member_that_falls_silent_is_expelled_and_its_commit_refused(broker, name):
    with Wire(broker.kafka_address) as first, Wire(broker.kafka_address) as second:
        first.create(name)
        first.call("FindCoordinator", 2, key=name)
        silent, other = Member(first, name, name), Member(second, name, name)
        assert silent.join(version=3, session_timeout_ms=500).error_code == 0
        silent.sync()
        assert len(other.join(version=3).members) == 1  # Held until the other's session ends.
        other.sync()
        assert (other.commit(50), silent.commit(20)) == (0, 25)
