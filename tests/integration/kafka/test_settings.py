"""Topic settings as Skidway's own client and Kafka's see them. script_settings.py compares the rest with Kafka."""

import time
from pathlib import Path

import confluent_kafka
import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, InvalidArgumentError, Producer, SkidwayError
from skidway.coordinator.metadata.topic_settings import SETTINGS
from skidway.v1 import broker_pb2
from tests.integration.broker.serving import Stubs
from tests.integration.kafka import native
from tests.integration.kafka.wire import Wire, batch

HOUR_MS = 3_600_000
STAMPED = {"message.timestamp.type": "LogAppendTime"}


def now_ms():
    return time.time_ns() // 1_000_000


def test_producers_are_told_the_append_time_that_consumers_see(cluster, admin, name):
    admin.create_topic(name, config=STAMPED)
    began_ms, told = now_ms(), []
    with Producer(cluster.address) as producer:
        one = producer.send(name, b"one", timestamp_ms=5)
        one.result()
        many = producer.send_many(name, [b"a", b"b"], timestamps_ms=[7, began_ms + 9 * HOUR_MS])
        many.result()
    told += [one.append_time_ms, *many.append_times_ms]
    for number, node in cluster.nodes.items():  # Two of them forward it.
        request = broker_pb2.ProduceRequest(topic=name, records=[{"timestamp_ms": 5}], producer_id=f"{name}{number}")
        with Stubs(node.address) as stubs:
            first, repeat = (stubs.broker.Produce(request, timeout=30).results[0] for _ in range(2))
        assert first == repeat
        told.append(first.append_time_ms)
    kafka = confluent_kafka.Producer({"bootstrap.servers": cluster.kafka_address})
    kafka.produce(name, b"kafka", timestamp=5, on_delivery=lambda _, message: told.append(message.timestamp()[1]))
    assert kafka.flush(30) == 0

    assert [began_ms, *told, now_ms()] == sorted([began_ms, *told, now_ms()])
    assert [row.timestamp_ms for row in native.read(cluster, name)] == told
    with Consumer(cluster.address, [name], to_end=True) as consumer:
        assert [record.timestamp_ms for record in consumer] == told
    reader = confluent_kafka.Consumer({"bootstrap.servers": cluster.kafka_address, "group.id": name})
    reader.assign([confluent_kafka.TopicPartition(name, 0, 0)])
    seen = [message.timestamp() for message in reader.consume(len(told), 30)]
    reader.close()
    assert seen == [(confluent_kafka.TIMESTAMP_LOG_APPEND_TIME, timestamp) for timestamp in told]


def test_a_timestamp_out_of_bounds_fails_its_own_record_only(cluster, admin, name):
    admin.create_topic(name, config={"message.timestamp.difference.max.ms": 60_000})
    now = now_ms()
    times = [now, now - 90_000, now, now + 90_000, now]
    with Producer(cluster.address, linger=0.05) as producer:
        bulk = producer.send_many(name, [b"v"] * 5, timestamps_ms=times)
        singles = [producer.send(name, b"v", timestamp_ms=timestamp) for timestamp in times]
        with pytest.raises(SkidwayError, match=r"message\.timestamp\.before\.max\.ms"):
            producer.flush()
    failed = [isinstance(outcome, SkidwayError) for outcome in bulk.outcomes()]
    assert failed == [single.error is not None for single in singles] == [False, True, False, True, False]
    assert bulk.append_times_ms == [None] * 5


def test_a_topic_without_a_bound_still_refuses_a_timestamp_that_could_overflow(broker, name):
    with Wire(broker.kafka_address) as wire:
        assert wire.create(name, settings={"message.timestamp.after.max.ms": str(2**63 - 1)}).error_code == 0
        assert [wire.produce(name, batch(b"v", timestamp=t)).error_code for t in (2**62 - 1, 2**62)] == [0, 32]


def test_settings_without_effect_are_stored_and_marked(cluster, admin, name):
    config = {"segment.index.bytes": 4096, "message.format.version": "2.8-IV1", "min.compaction.lag.ms": 5}
    admin.create_topic(name, config=config)
    admin.alter_topic(name, config={"preallocate": True, "cleanup.policy": ""}, reset_config=["segment.index.bytes"])
    topic = admin.describe_topic(name)
    assert topic.without_effect == ["message.format.version", "preallocate"]
    assert [topic.config[setting] for setting in topic.overridden] == ["", "2.8-IV1", "5", "true"]
    with Wire(cluster.nodes[1].kafka_address) as wire:
        asked = [{"resource_type": 2, "resource_name": name, "configuration_keys": topic.overridden}]
        entries = wire.call("DescribeConfigs", 4, resources=asked, include_documentation=True).results[0].configs
    assert [entry.name for entry in entries if "no effect" in (entry.documentation or "")] == topic.without_effect


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"remote.storage.enable": "true"}, "no tiered storage"),
        ({"max.message.bytes": 100 * 2**20}, "no batch larger than 32 MiB"),
        ({"min.compaction.lag.ms": 2, "max.compaction.lag.ms": 1}, "more than max.compaction.lag.ms"),
        ({"min.cleanable.dirty.ratio": "nan"}, "from 0 to 1"),
        ({"leader.replication.throttled.replicas": "0:1," * 9000 + "0:1"}, "at most 32767 characters"),
    ],
)
def test_a_refusal_says_why(admin, name, config, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        admin.create_topic(name, config=config)


def test_default_partitions_count_wherever_no_number_is_given(tmp_path):
    with Cluster(tmp_path, brokers=1, default_partitions=4) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("python")
        admin.create_topic("given", partitions=2)
        with Producer(cluster.address) as producer:
            producer.send("first-use", b"v")
        with Wire(cluster.kafka_address) as wire:
            assert wire.create("validated", -1, version=5, validate_only=True).num_partitions == 4
            assert wire.create("kafka", -1).error_code == wire.topic("metadata", create=True).error_code == 0
            asked = [{"resource_type": 4, "resource_name": "1", "configuration_keys": ["num.partitions"]}]
            assert wire.call("DescribeConfigs", 4, resources=asked).results[0].configs[0].value == "4"
        sizes = {topic.name: topic.partitions for topic in admin.list_topics()}
    assert sizes == {"python": 4, "given": 2, "first-use": 4, "kafka": 4, "metadata": 4}


def test_the_manual_names_every_setting():
    page = (Path(__file__).parents[3] / "docs" / "topics.md").read_text()
    acting, stored = page.split("### Kafka's other settings")
    assert [
        name for name, setting in SETTINGS.items() if f"`{name}`" not in (acting if setting.has_effect else stored)
    ] == []
