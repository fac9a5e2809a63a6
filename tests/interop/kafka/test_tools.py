"""Apache Kafka's own tools against Skidway, and the script of requests against Apache Kafka."""

import json
import re

import pytest

from skidway.client import Admin
from skidway.wire.compression import Codec
from tests.integration.kafka import native, script
from tests.integration.kafka.clients import NOW_MS, Row
from tests.integration.kafka.reader import Reader
from tests.integration.kafka.wire import Wire, batch
from tests.interop.kafka.apache import ApacheKafka, java, run_tool
from tests.interop.programs import running
from tests.waiting import wait_for, wait_until_in_sync

pytestmark = pytest.mark.timeout(600)


def test_the_recorded_answers_are_those_of_apache_kafka(tmp_path):
    with ApacheKafka(tmp_path) as kafka:
        assert script.run(kafka.kafka_address) == script.kafkas_answers()


def test_the_verifiable_clients_lose_and_repeat_nothing_while_a_leader_is_killed(skidway_cluster, tmp_path):
    cluster, count = skidway_cluster, 6000
    common = ["--bootstrap-server", cluster.kafka_address, "--topic", "t"]
    (tmp_path / "producer").write_text("retries=2147483647\nenable.idempotence=true\n")
    produce = ["--max-messages", count, "--throughput", 1000, "--acks", -1, "--command-config", tmp_path / "producer"]
    consume = ["--group-id", "g", "--group-protocol", "classic", "--reset-policy", "earliest", "--verbose"]

    def events(program, name):
        return [json.loads(line) for line in program.lines if f'"name":"{name}"' in line]

    with Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=3)
        with running(*java("VerifiableConsumer", *common, *consume)) as consumer:
            wait_for(lambda: events(consumer, "partitions_assigned"), "the consumer to join")
            victim = admin.describe_group("g").coordinator
            assert victim in [partition.leader for partition in admin.describe_topic("t").partitions]
            with running(*java("VerifiableProducer", *common, *produce)) as producer:
                wait_for(lambda: len(producer.lines) > 500, "the first acknowledgements")
                cluster.nodes[victim].kill()
                assert not events(producer, "tool_data"), "the producer finished before the kill"
                wait_for(lambda: events(producer, "tool_data"), "the producer to finish")
            wait_for(lambda: sum(native.commits(admin, "g").values()) >= count, "the consumer to commit everything")
            consumer.interrupt()

    def places(program, name):
        return sorted((int(event["value"]), event["partition"], event["offset"]) for event in events(program, name))

    acknowledged = places(producer, "producer_send_success")
    assert [value for value, _, _ in acknowledged] == list(range(count))
    assert places(consumer, "record_data") == acknowledged
    assert len(events(consumer, "partitions_assigned")) == 1


def test_the_topic_and_settings_tools_work(cluster, admin, name):
    def topics(*arguments):
        return run_tool("TopicCommand", "--bootstrap-server", cluster.kafka_address, *arguments)

    topics("--create", "--topic", name, "--partitions", 2, "--replication-factor", 3, "--config", "retention.ms=5000")
    topics("--alter", "--topic", name, "--partitions", 3)
    change = ["--topic", name, "--alter", "--add-config", "flush.messages=1"]
    run_tool("ConfigCommand", "--bootstrap-server", cluster.kafka_address, *change)
    described = topics("--describe", "--topic", name)
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 3\s+Configs: \S*flush.messages=1", described)
    assert "retention.ms=5000" in described
    leaders = [str(partition.leader) for partition in admin.describe_topic(name).partitions]
    assert re.findall(r"Leader: (\d)", described) == leaders
    assert name in topics("--list").split()
    topics("--delete", "--topic", name)
    assert name not in [topic.name for topic in admin.list_topics()]


def test_the_consumer_group_tool_works(cluster, admin, name):
    def groups(*arguments):
        tool = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand"
        return run_tool(tool, "--bootstrap-server", cluster.kafka_address, *arguments)

    admin.create_topic(name, partitions=1)
    native.write(cluster, name, [Row(0, None, b"v")] * 5)
    groups("--reset-offsets", "--group", name, "--topic", name, "--to-offset", 3, "--execute")
    assert native.commits(admin, name) == {0: 3}
    with Reader(cluster.kafka_address, name, client="billing") as reader:
        wait_for(lambda: reader.poll() or len(reader.rows) == 2, "the records after the commit")
        assert re.search(rf"{name} +Stable", groups("--list", "--state"))
        assert re.search(
            rf"{name} +{name} +0 +3 +5 +2 +billing-\S+ +/127.0.0.1 +billing", groups("--describe", "--group", name)
        )
    with Reader(cluster.kafka_address, name, client="newer", protocol="consumer") as reader:
        wait_for(lambda: reader.poll() or len(reader.rows) == 2, "the records after the commit")
        assert re.search(rf"{name} +{name} +0 +3 +5 +2 +\S+ +/127.0.0.1 +newer", groups("--describe", "--group", name))
    groups("--delete", "--group", name)
    assert name not in [group.name for group in admin.list_groups()]


def test_the_dump_tool_reads_our_segments_compacted_ones_too(cluster, admin, name):
    compacted = name + "-compacted"
    admin.create_topic(name, partitions=1)
    admin.create_topic(compacted, config={"cleanup.policy": "compact", "segment.bytes": 1024, "segment.ms": 100})
    leader = cluster.nodes[admin.describe_topic(name).partitions[0].leader]
    with Wire(leader.kafka_address) as wire:
        for codec in Codec:
            assert (
                wire.produce(name, batch(codec.name.encode(), key=b"k", codec=codec, timestamp=NOW_MS)).error_code == 0
            )
    native.write(cluster, name, [Row(0, b"grpc", b"native", (("h", b"1"),))])
    for key, value in [(b"kept", b"first"), *[(b"same", b"%d" % n * 600) for n in range(6)], (b"same", b"last")]:
        native.write(cluster, compacted, [Row(0, key, value)])
    wait_until_in_sync(admin, compacted)
    wait_for(lambda: sum(header.count for header in native.stored_batches(leader, compacted)) == 2, "compaction")

    files = ",".join(str(path) for topic in (name, compacted) for path in native.segments(leader, topic))
    dump = run_tool("DumpLogSegments", "--files", files, "--print-data-log")
    payloads = [*(codec.name for codec in Codec), "native", "first", "last"]
    offsets = [0, 1, 2, 3, 4, 5, 0, 7]
    assert re.findall(r"\| offset: (\d+) .* payload: (\S+)", dump) == list(
        zip(map(str, offsets), payloads, strict=True)
    )
    assert set(re.findall(r"isvalid: (\w+)", dump)) == {"true"}
    assert "invalid bytes" not in dump
