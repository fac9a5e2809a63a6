"""Share consumers, which are a queue's workers: confluent-kafka's, and single requests."""

from contextlib import closing

import pytest
from confluent_kafka import AcknowledgeType, ShareConsumer

from skidway.client import Producer
from skidway.v1 import queue_pb2 as pb
from skidway.wire.records import decode_records
from tests.integration.kafka.share_member import ACCEPT, REJECT, RELEASE, RENEW, ShareMember
from tests.integration.kafka.wire import Wire
from tests.integration.queues.stubs import QueueStubs, values
from tests.waiting import wait_for

INVALID_REQUEST, UNKNOWN_MEMBER, INVALID_RECORD_STATE, NO_SESSION, WRONG_EPOCH = 42, 25, 121, 122, 123


@pytest.fixture
def stubs(cluster):
    with QueueStubs(cluster.nodes[1].address) as opened:
        yield opened


@pytest.fixture
def member(cluster, admin, stubs, name):
    """Of a queue that has the records 0 to 5."""
    admin.create_topic(name, partitions=1)
    stubs.produce(name, *(b"%d" % n for n in range(6)))
    stubs.create(name, backoff_ms=0, lease_ms=60_000)
    with Wire(cluster.nodes[2].kafka_address) as wire:
        yield ShareMember(wire, name)


def test_confluent_kafka_accepts_releases_and_rejects_in_a_queue_that_is_made_for_it(cluster, admin, stubs, name):
    admin.create_topic(name, partitions=3)
    stubs.produce(name, b"before it joined")
    settings = {"bootstrap.servers": cluster.kafka_address, "group.id": name, "share.acknowledgement.mode": "explicit"}
    fates = {b"accept": AcknowledgeType.ACCEPT, b"release": AcknowledgeType.RELEASE, b"reject": AcknowledgeType.REJECT}
    seen = []

    def work():
        for message in consumer.poll(0.1):
            assert message.error() is None
            seen.append((message.partition(), message.value(), message.delivery_count()))
            consumer.acknowledge(message, fates[message.value()])
        assert not any(consumer.commit_sync().values())
        return seen

    with closing(ShareConsumer(settings | {"fetch.wait.max.ms": 50})) as consumer:
        consumer.subscribe([name])
        wait_for(lambda: work() or name in str(stubs.queues.ListQueues(pb.ListQueuesRequest())), "the queue")
        with Producer(cluster.address, compression="lz4") as producer:
            for partition in range(3):
                for value in (b"release", b"accept", b"release", b"reject"):
                    producer.send(name, value, partition=partition)
        wait_for(lambda: len(work()) >= 36, "every attempt")
    once = [(b"accept", 1), (b"reject", 1), *((b"release", attempt) for attempt in range(1, 6) for _ in range(2))]
    assert sorted(seen) == [(partition, *each) for partition in range(3) for each in once]
    wait_for(lambda: not stubs.counts(name), "the dead letters")
    assert sorted(letter.value for letter in stubs.read_all(f"{name}.dead")) == [b"reject"] * 3 + [b"release"] * 6


def test_retries_and_new_records_come_in_the_order_of_their_offsets(member, stubs, name):
    assert member.acquired(member.fetch(max_records=4)) == [(0, 3, 1)]
    assert member.acknowledge({0: RELEASE, 2: RELEASE}) == 0
    stubs.settle(name, worker_id="kafka:member", release_all=True)
    found = member.fetch()
    assert member.acquired(found) == [(0, 0, 2), (1, 1, 1), (2, 2, 2), (3, 5, 1)]
    assert [(r.offset, r.value) for r in decode_records(bytes(found.records))] == [(n, b"%d" % n) for n in range(6)]


def test_a_member_that_closes_uses_up_an_attempt_of_what_it_holds(member):
    assert member.acquired(member.fetch(max_records=1)) == [(0, 0, 1)]
    assert member.acknowledge({}, epoch=-1) == 0
    assert member.acquired(member.fetch(epoch=0)) == [(0, 0, 2), (1, 5, 1)]


def test_a_member_renews_and_settles_only_what_it_holds_and_shares_the_queue_with_other_workers(member, stubs, name):
    assert member.acquired(member.fetch(max_records=3)) == [(0, 2, 1)]
    assert values(*stubs.take(name, 2)) == [b"3", b"4"]
    assert member.acknowledge({3: ACCEPT}) == INVALID_RECORD_STATE
    renewed = member.fetch({0: RENEW, 1: REJECT}, is_renew_ack=True)
    assert (renewed.acknowledge_error_code, member.acquired(renewed), member.lease_ms) == (0, [], 60_000)
    assert member.acquired(member.fetch({0: ACCEPT, 2: ACCEPT})) == [(5, 5, 1)]
    assert member.acknowledge({0: RENEW}) == INVALID_RECORD_STATE
    wait_for(lambda: stubs.counts(name) == {"leased": 3}, "the dead letter")


def test_a_wrong_request_is_refused_and_changes_nothing(member, stubs, name):
    assert member.acknowledge({0: ACCEPT}, epoch=1) == NO_SESSION
    assert member.heartbeat(member_epoch=1).error_code == UNKNOWN_MEMBER
    assert "cannot name a queue" in member.heartbeat(group_id="a b", subscribed_topic_names=[name]).error_message
    member.fetch()
    assert member.acknowledge({0: ACCEPT}, epoch=7) == WRONG_EPOCH
    for first, last, types in [(1, 0, [1]), (0, 2, [1, 1]), (0, 0, [9]), (0, 2**40, [1]), (-5, 0, [1])]:
        batch = {"first_offset": first, "last_offset": last, "acknowledge_types": types}
        assert member.acknowledge([batch]) == INVALID_REQUEST
    assert stubs.counts(name) == {"leased": 6}


def test_a_member_is_told_of_new_partitions_and_its_new_topics_join_the_queue(member, admin, stubs, name):
    def assigned(reply):
        return reply.assignment and sorted(len(topic.partitions) for topic in reply.assignment.topic_partitions)

    assert assigned(member.heartbeat(subscribed_topic_names=[name, f"{name}-later"])) == [1]
    assert assigned(member.heartbeat(member_epoch=1)) is None
    admin.alter_topic(name, partitions=2)
    admin.create_topic(f"{name}-later", partitions=3)
    reply = member.heartbeat(member_epoch=1)
    assert (assigned(reply), reply.member_epoch) == ([2, 3], 2)
    assert stubs.describe(name).queue.settings.topics == [name, f"{name}-later"]
