"""The three Python clients' admin calls."""

import asyncio
from contextlib import closing

import aiokafka
import aiokafka.admin
import kafka
import pytest
from confluent_kafka import ConsumerGroupState, ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka import admin as confluent

from skidway.broker.testing import Cluster
from tests.integration.kafka import native
from tests.integration.kafka.clients import NOW_MS, Row
from tests.integration.kafka.wire import PATIENCE, Wire, batch
from tests.waiting import wait_for


def result(futures):
    (future,) = futures.values()
    return future.result(PATIENCE)


def topics(admin):
    return [topic.name for topic in admin.list_topics()]


def test_confluent_kafka_manages_topics_records_and_groups(cluster, admin, name):
    client = confluent.AdminClient({"bootstrap.servers": cluster.kafka_address})
    result(client.create_topics([confluent.NewTopic(name, 2, 3, config={"retention.ms": "-1"})]))
    with pytest.raises(KafkaException, match="already exists: choose another name"):
        result(client.create_topics([confluent.NewTopic(name, 2, 3)]))
    result(client.create_partitions([confluent.NewPartitions(name, 4)]))
    change = confluent.ConfigEntry("flush.messages", "1", incremental_operation=confluent.AlterConfigOpType.SET)
    result(client.incremental_alter_configs([confluent.ConfigResource("topic", name, incremental_configs=[change])]))
    settings = result(client.describe_configs([confluent.ConfigResource("topic", name)]))
    assert {key: s.value for key, s in settings.items() if not s.is_default} == {
        "flush.messages": "1",
        "retention.ms": "-1",
    }
    theirs, ours = client.list_topics(name, PATIENCE).topics[name].partitions, admin.describe_topic(name).partitions
    assert [(theirs[n].leader, theirs[n].replicas) for n in range(4)] == [(p.leader, list(p.replicas)) for p in ours]
    assert sorted(node.id for node in client.describe_cluster().result(PATIENCE).nodes) == [1, 2, 3]

    native.write(cluster, name, [Row(1, None, b"v", timestamp_ms=1000 * n) for n in range(1, 11)])
    assert result(client.list_offsets({TopicPartition(name, 1): confluent.OffsetSpec.for_timestamp(6500)})).offset == 6
    assert result(client.delete_records([TopicPartition(name, 1, 4)])).low_watermark == 4
    assert admin.describe_topic(name).partitions[1].log_start_offset == 4

    result(client.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(name, [TopicPartition(name, 1, 7)])]))
    assert native.commits(admin, name) == {1: 7}
    admin.seek_group(name, name, "latest")
    commits = result(client.list_consumer_group_offsets([ConsumerGroupTopicPartitions(name)])).topic_partitions
    assert [(commit.partition, commit.offset) for commit in commits] == [(0, 0), (1, 10), (2, 0), (3, 0)]
    listed = client.list_consumer_groups().result(PATIENCE)
    assert not listed.errors
    assert [group.state for group in listed.valid if group.group_id == name] == [ConsumerGroupState.EMPTY]
    assert result(client.describe_consumer_groups([name])).state == ConsumerGroupState.EMPTY
    result(client.delete_consumer_groups([name]))
    assert name not in [group.name for group in admin.list_groups()]
    result(client.delete_topics([name]))
    assert name not in topics(admin)


def test_kafka_python_manages_topics_and_groups(cluster, admin, name):
    with closing(kafka.KafkaAdminClient(bootstrap_servers=cluster.kafka_address)) as client:
        client.create_topics([kafka.admin.NewTopic(name, 2, 3)])
        client.create_partitions({name: kafka.admin.NewPartitions(3)})
        client.alter_configs([kafka.admin.ConfigResource("TOPIC", name, {"retention.bytes": "12345"})])
        described = admin.describe_topic(name)
        assert (len(described.partitions), described.config["retention.bytes"]) == (3, "12345")
        assert len(client.describe_topics([name])[0]["partitions"]) == 3
        admin.seek_group(name, name, "earliest")
        assert name in [group["group_id"] for group in client.list_groups()]
        assert [commit.offset for commit in client.list_group_offsets(name)[name].values()] == [0, 0, 0]
        client.delete_groups([name])
        assert name not in [group.name for group in admin.list_groups()]
        client.delete_topics([name])
    assert name not in topics(admin)


def test_aiokafka_manages_topics_and_records(cluster, admin, name):
    async def manage():
        client = aiokafka.admin.AIOKafkaAdminClient(bootstrap_servers=cluster.kafka_address.split(","))
        await client.start()
        try:
            await client.create_topics([aiokafka.admin.NewTopic(name, 2, 3)])
            await client.create_partitions({name: aiokafka.admin.NewPartitions(3)})
            assert len((await client.describe_topics([name]))[0]["partitions"]) == 3
            native.write(cluster, name, [Row(2, None, b"v")] * 5)
            partition = aiokafka.TopicPartition(name, 2)
            assert await client.delete_records({partition: aiokafka.admin.RecordsToDelete(3)}) == {partition: 3}
            admin.seek_group(name, name, "earliest")
            assert (name, "consumer") in await client.list_consumer_groups()
            assert (await client.list_consumer_group_offsets(name))[partition].offset == 3
            await client.delete_topics([name])
        finally:
            await client.close()

    asyncio.run(asyncio.wait_for(manage(), PATIENCE))
    assert name not in topics(admin)


def test_only_leaders_and_coordinators_answer_and_nothing_is_forwarded(cluster, admin, name):
    admin.create_topic(name, partitions=1)
    admin.seek_group(name, name, "earliest")
    leader, coordinator = admin.describe_topic(name).partitions[0].leader, admin.describe_group(name).coordinator
    for node, broker in cluster.nodes.items():
        with Wire(broker.kafka_address) as wire:
            found = wire.call("FindCoordinator", 2, key=name)
            assert f"{found.host}:{found.port}" == cluster.nodes[coordinator].kafka_address
            assert wire.call("OffsetFetch", 5, group_id=name).error_code == (0 if node == coordinator else 16)
            results = [
                wire.produce(name, batch(b"v", timestamp=NOW_MS)),
                wire.fetch(name, 0),
                wire.list_offset(name, -1),
            ]
            assert [result.error_code for result in results] == [0 if node == leader else 6] * 3
    wait_for(lambda: len(native.read(cluster, name)) == 1, "the one write that was accepted")


def test_a_coordinator_that_has_not_heard_of_the_commits_topic_takes_a_commit(tmp_path):
    with Cluster(tmp_path, brokers=1) as cluster, Wire(cluster.kafka_address) as wire:
        assert wire.create("t", 1).error_code == 0
        topics = [{"name": "t", "partitions": [{"partition_index": 0, "committed_offset": 7}]}]
        reply = wire.call("OffsetCommit", 7, group_id="g", generation_id_or_member_epoch=-1, topics=topics)
        assert reply.topics[0].partitions[0].error_code == 0
