"""confluent-kafka with group.protocol=consumer: alone, beside gRPC members, and after classic ones."""

import urllib.request
from contextlib import ExitStack, closing

import pytest
from confluent_kafka import ConsumerGroupState, ConsumerGroupType
from confluent_kafka.admin import AdminClient

from tests.integration.groups import stubs
from tests.integration.kafka import native
from tests.integration.kafka.clients import Row
from tests.integration.kafka.reader import Reader, settle
from tests.integration.kafka.wire import PATIENCE
from tests.waiting import wait_for


@pytest.fixture
def join(cluster, name):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            Reader(cluster.kafka_address, name, **{"protocol": "consumer"} | settings)
        )


def test_kafka_and_grpc_members_share_a_group_and_the_tools_of_both_show_it(cluster, admin, name, join):
    admin.create_topic(name, partitions=4)
    theirs = join(client="billing")
    settle([theirs], [4])
    with closing(stubs.Stubs(cluster.nodes[1].address)) as grpc:
        ours = stubs.Member(grpc, name, name, client_name="native")
        wait_for(lambda: theirs.poll() or len(ours.beat()) == 2, "the handover")
        assert sorted(theirs.revoked) == ours.partitions
        assert sorted([*theirs.partitions, *ours.partitions]) == [0, 1, 2, 3]

        assert sorted(m.client_name for m in admin.describe_group(name).members) == ["billing (Kafka)", "native"]
        tool = AdminClient({"bootstrap.servers": cluster.kafka_address})
        group = tool.describe_consumer_groups([name])[name].result(PATIENCE)
        assert (group.type, group.state) == (ConsumerGroupType.CONSUMER, ConsumerGroupState.STABLE)
        shown = {m.client_id: {p.partition for p in m.assignment.topic_partitions} for m in group.members}
        assert shown == {"billing": theirs.partitions, "native": set(ours.partitions)}
        coordinator = cluster.nodes[admin.describe_group(name).coordinator]
        with urllib.request.urlopen(f"{coordinator.console_url}/metrics", timeout=PATIENCE) as metrics:
            assert f'skidway_group_members{{group="{name}"}} 2' in metrics.read().decode()

        theirs.close()
        assert ours.beat() == [0, 1, 2, 3]


def test_a_static_member_restarts_without_a_rebalance_and_its_twin_is_refused(admin, name, join):
    admin.create_topic(name, partitions=2)
    steady, before = join(instance="a"), join(instance="b")
    settle([steady, before], [1, 1])
    held, revoked = set(before.partitions), list(steady.revoked)
    before.close()
    after = join(instance="b")
    settle([steady, after], [1, 1])
    assert (after.partitions, steady.revoked) == (held, revoked)
    twin = join(instance="b")
    wait_for(lambda: twin.poll() or twin.errors, "the refusal")
    assert "instance ID is still used" in twin.errors[0]


def test_a_regular_expression_takes_in_topics_as_they_are_made(cluster, admin, name, join):
    def make(topic):
        admin.create_topic(topic, partitions=1)
        native.write(cluster, topic, [Row(0, None, topic.encode())])

    make(f"{name}-1")
    make(f"{name}-1-not")
    reader = join(topics=[rf"^{name}-\d+"])
    wait_for(lambda: reader.poll() or reader.rows, "the first topic")
    make(f"{name}-2")
    wait_for(lambda: reader.poll() or len(reader.rows) > 1, "the second topic")
    assert [row.value.decode() for row in reader.rows] == admin.describe_group(name).members[0].topics
    assert admin.describe_group(name).members[0].topics == [f"{name}-1", f"{name}-2"]


def test_a_new_member_waits_for_the_classic_ones_to_leave_and_resumes_from_their_commits(cluster, admin, name, join):
    admin.create_topic(name, partitions=1)
    native.write(cluster, name, [Row(0, None, b"old")])
    classic = join(protocol="classic")
    wait_for(lambda: classic.poll() or classic.rows, "the record")
    classic.consumer.commit(asynchronous=False)
    newer, coordinator = join(), cluster.nodes[admin.describe_group(name).coordinator]
    wait_for(lambda: newer.poll() or f"'{name}' has live members" in coordinator.log(), "the new member to wait")
    classic.close()
    native.write(cluster, name, [Row(0, None, b"new")])
    wait_for(lambda: newer.poll() or newer.rows, "the record after the commit")
    newer.consumer.commit(asynchronous=False)
    assert ([row.value for row in newer.rows], newer.errors, native.commits(admin, name)) == ([b"new"], [], {0: 2})
