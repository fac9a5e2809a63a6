import time

import pytest

from skidway.v1 import admin_pb2, broker_pb2, group_pb2
from skidway.wire.batch import seal_batch
from skidway.wire.compression import Codec
from tests.integration.groups.stubs import Member, Subscriber, eventually, refused
from tests.records import encode_values


def numbers(listed):
    return [given.partition for given in listed.partitions]


def offsets(delivery):
    return [record.offset for record in delivery.records]


def test_only_acknowledged_records_are_committed_and_the_window_holds_back_the_rest(brokers, name):
    brokers[0].create(name)
    brokers[0].produce(name, 0, [b"v"] * 100)
    first = Subscriber(brokers[1], name, name, max_records=10, window=2)
    first.expect("assigned")
    assert offsets(first.expect("delivery")) == list(range(10))
    first.expect("delivery", ack=False)
    first.expect("delivery", ack=False)
    eventually(lambda: brokers[0].describe(name).partitions[0].current_offset == 10)
    assert first.stop() == []
    assert (brokers[0].commits(name), brokers[0].describe(name).group.members) == ({0: 10}, 0)

    second = Subscriber(brokers[2], name, name)
    assert second.expect("assigned").partitions[0].committed_offset == 10
    assert offsets(second.expect("delivery")) == list(range(10, 100))
    second.stop()
    assert brokers[0].commits(name) == {0: 100}


@pytest.mark.parametrize("manual_commit", [False, True])
def test_a_partition_moves_when_its_revocation_is_acknowledged_and_the_others_keep_flowing(
    brokers, name, manual_commit
):
    brokers[0].create(name, 2)
    brokers[0].produce(name, 1, [b"v"] * 3)
    x = Subscriber(brokers[0], name, name, manual_commit=manual_commit)
    assert numbers(x.expect("assigned")) == [0, 1]
    delivery = x.expect("delivery", ack=False)
    y = Subscriber(brokers[1], name, name)
    assert numbers(y.expect("assigned")) == []
    assert numbers(x.expect("revoked", ack=False)) == [1]
    brokers[0].produce(name, 1, [b"for y"])
    brokers[0].produce(name, 0, [b"for x"])
    assert x.expect("delivery", ack=False).records[0].value == b"for x"
    assert brokers[0].describe(name).partitions[1].member_id == delivery.commit.member_id

    if manual_commit:
        brokers[2].groups.Commit(delivery.commit)
    x.send(ack=4)
    assert numbers(y.expect("assigned")) == [1]
    assert offsets(y.expect("delivery")) == [3]
    with refused("FENCED_MEMBER"):
        brokers[2].groups.Commit(delivery.commit)
    x.stop()
    (gained,) = y.expect("assigned").partitions
    assert (gained.partition, gained.HasField("committed_offset")) == (0, not manual_commit)
    y.stop()


def test_a_broken_stream_keeps_its_partitions_only_while_the_client_may_be_working(brokers, name):
    brokers[0].create(name)
    idle = Subscriber(brokers[0], name, name, session_timeout_ms=600_000)
    idle.expect("assigned")
    idle.call.cancel()
    busy = Subscriber(brokers[1], name, name, session_timeout_ms=600_000, client_name="busy")
    brokers[0].produce(name, 0, [b"v"])
    while not busy.next().HasField("delivery"):
        pass
    busy.call.cancel()
    other = Member(brokers[2], name, name)
    assert [other.beat(max_wait_ms=300) for _ in range(3)] == [[], [], []]
    assert {member.client_name for member in brokers[0].describe(name).members} == {"busy", ""}


def test_a_client_that_stops_acknowledging_is_told_so_and_replaced(brokers, name):
    brokers[0].create(name)
    brokers[0].produce(name, 0, [b"v"])
    stuck = Subscriber(brokers[0], name, name, processing_timeout_ms=500, session_timeout_ms=600_000)
    with refused("FENCED_MEMBER", "acknowledged nothing for 500 ms"):
        list(iter(stuck.next, None))
    eventually(Member(brokers[1], name, name).beat)
    assert brokers[0].commits(name) == {}


def test_starting_at_the_end_is_committed_so_that_the_next_owner_skips_nothing(brokers, name):
    brokers[0].create(name)
    brokers[0].produce(name, 0, [b"before"] * 2)
    first = Subscriber(brokers[0], name, name, start=group_pb2.EDGE_LATEST, manual_commit=True)
    first.expect("assigned")
    first.stop()
    brokers[0].produce(name, 0, [b"between"])
    second = Subscriber(brokers[1], name, name, start=group_pb2.EDGE_LATEST)
    second.expect("assigned")
    assert offsets(second.expect("delivery")) == [2]
    second.stop()


def test_a_batch_that_expands_past_the_message_limit_arrives_in_parts(brokers, name):
    brokers[0].create(name)
    values = [b"small", *[bytes(500_000)] * 20, bytes(3_900_000), b"small"]
    now_ms = int(time.time() * 1000)
    batch = seal_batch(encode_values(values), len(values), now_ms, now_ms, codec=Codec.ZSTD)
    request = broker_pb2.ProduceStreamRequest(batches=[broker_pb2.PartitionBatch(topic=name, batch=batch)])
    assert not next(brokers[0].broker.ProduceStream(iter([request]))).results[0].HasField("error")
    for max_bytes in (1024, 3 * 1024 * 1024):
        subscriber = Subscriber(brokers[1], f"{name}{max_bytes}", name, max_bytes=max_bytes)
        subscriber.expect("assigned")
        received = []
        while len(received) < len(values):
            records = subscriber.expect("delivery").records
            assert len(records) == 1 or sum(len(record.value) for record in records) <= max_bytes
            received += [record.value for record in records]
        assert received == values
        subscriber.stop()


def test_records_lost_to_retention_are_reported_and_skipped_only_on_request(brokers, name):
    brokers[0].create(name, config={"segment.bytes": "1024", "retention.bytes": "1024"})
    brokers[0].commit(name, name, {0: 1})
    for _ in range(6):
        brokers[0].produce(name, 0, [bytes(1100)])
    describe = admin_pb2.DescribeTopicRequest(name=name)
    eventually(lambda: brokers[0].admin.DescribeTopic(describe).offsets[0].log_start_offset == 5)

    with refused("OFFSET_OUT_OF_RANGE", "retention deleted 4 records"):
        list(iter(Subscriber(brokers[1], name, name).next, None))
    skipping = Subscriber(brokers[2], name, name, skip_deleted=True)
    while not (reply := skipping.next()).HasField("skipped"):
        pass
    assert (reply.skipped.from_offset, reply.skipped.next_offset) == (1, 5)
    assert offsets(skipping.expect("delivery")) == [5]
    skipping.stop()

    newcomer = Subscriber(brokers[0], f"{name}-new", name)
    newcomer.expect("assigned")
    assert offsets(newcomer.expect("delivery")) == [5]
    newcomer.stop()


def test_a_commit_beyond_the_end_is_reported_even_when_skipping(brokers, name):
    brokers[0].create(name)
    brokers[0].commit(name, name, {0: 9})
    with refused("OFFSET_OUT_OF_RANGE", "ends at 0"):
        list(iter(Subscriber(brokers[1], name, name, skip_deleted=True).next, None))


def test_a_subscription_follows_its_topic_through_deletion(brokers, name):
    brokers[0].create(name)
    brokers[0].produce(name, 0, [b"old"] * 2)
    subscriber = Subscriber(brokers[1], name, name)
    subscriber.expect("assigned")
    subscriber.expect("delivery", ack=False)
    brokers[0].admin.DeleteTopic(admin_pb2.DeleteTopicRequest(name=name))
    subscriber.expect("revoked")
    brokers[0].create(name)
    brokers[0].produce(name, 0, [b"new"])
    subscriber.expect("assigned")
    assert subscriber.expect("delivery").records[0].value == b"new"
    subscriber.stop()
    assert brokers[0].commits(name) == {0: 1}


def test_without_acks_the_stream_outlives_its_sending_side_and_commits_nothing(brokers, name):
    brokers[0].create(name)
    looker = Subscriber(brokers[0], name, name, no_acks=True, max_records=1, window=1)
    looker.close_sending()
    looker.expect("assigned", ack=False)
    brokers[0].produce(name, 0, [b"v"] * 3)
    assert [offsets(looker.expect("delivery", ack=False)) for _ in range(3)] == [[0], [1], [2]]
    assert brokers[0].commits(name) == {}
    looker.call.cancel()


def test_mistakes_are_named(brokers, name):
    with refused("UNKNOWN_TOPIC"):
        Subscriber(brokers[0], name, name).next()
    brokers[0].create(name)
    with refused("INVALID_ARGUMENT", "window is 65"):
        Subscriber(brokers[0], name, name, window=65).next()
    with refused("INVALID_ARGUMENT", "group name is empty"):
        Subscriber(brokers[0], "", name).next()
    with refused("INVALID_ARGUMENT", "did not begin with a subscription"):
        next(brokers[0].groups.Subscribe(iter([group_pb2.SubscribeRequest(ack=1)])))
    hasty = Subscriber(brokers[0], name, name, instance_id="a")
    hasty.expect("assigned")
    with refused("INSTANCE_IN_USE"):
        Subscriber(brokers[1], name, name, instance_id="a").next()
    hasty.send(ack=2)
    with refused("INVALID_ARGUMENT", "the last reply sent was 1"):
        hasty.next()
