"""What needs a real Apache Kafka: the check of its recorded answers, and MirrorMaker 2."""

import pytest

from tests.integration.kafka import native, script
from tests.integration.kafka.member import await_coordinator
from tests.integration.kafka.script_admin import TOPIC, create
from tests.integration.kafka.wire import Wire, batch
from tests.interop.kafka.apache import CONNECT, ApacheKafka, java, write_properties
from tests.interop.programs import running
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with ApacheKafka(tmp_path_factory.mktemp("apache"), settings=script.KAFKA_SETTINGS) as started:
        yield started


def test_the_recorded_answers_are_those_of_apache_kafka(kafka):
    assert script.run(kafka.kafka_address) == script.kafkas_answers()


def test_mirrormaker_copies_topics_with_their_settings_and_a_groups_commits(kafka, cluster, admin, tmp_path):
    topics = {
        "mirrored-plain": {},
        "mirrored-table": {
            "cleanup.policy": "compact",
            "min.compaction.lag.ms": "60000",
            "segment.index.bytes": "4096",
        },
        "mirrored-tuned": {"retention.ms": "99999999", "compression.type": "zstd", "preallocate": "true"},
    }
    periodic = ("emit.checkpoints", "refresh.topics", "sync.group.offsets", "sync.topic.configs")
    settings = {
        "clusters": "kafka, skidway",
        "kafka.bootstrap.servers": kafka.kafka_address,
        "skidway.bootstrap.servers": cluster.kafka_address,
        "kafka->skidway.enabled": "true",
        "kafka->skidway.topics": "mirrored-.*",
        "kafka->skidway.groups": "mirrored",
        "replication.policy.class": "org.apache.kafka.connect.mirror.IdentityReplicationPolicy",
        "replication.factor": 3,
        "offset-syncs.topic.location": "target",
        "offset.lag.max": 0,
        "emit.heartbeats.enabled": "false",
        "sync.group.offsets.enabled": "true",
        **{f"{task}.interval.seconds": 1 for task in periodic},
        "offset.flush.interval.ms": 200,
        "skidway.plugin.discovery": "service_load",
    }

    def copied(name):
        topic = admin.describe_topic(name)
        return {setting: topic.config[setting] for setting in topic.overridden}

    def records(name):
        return [(row.partition, row.key, row.value) for row in native.read(cluster, name, 2)]

    with Wire(kafka.kafka_address) as wire:
        for name, overrides in topics.items():
            create(wire, name, 2, overrides)
            for partition in range(2):
                assert wire.produce(name, batch(b"a", None, keys=[b"1", b"2"]), partition).error_code == 0
        await_coordinator(wire, "mirrored")
        commit = [{"name": "mirrored-plain", "partitions": [{"partition_index": 0, "committed_offset": 2}]}]
        assert not wire.call("OffsetCommit", 8, group_id="mirrored", topics=commit).topics[0].partitions[0].error_code

        properties = write_properties(tmp_path / "mm2.properties", settings)
        with running(
            *java("org.apache.kafka.connect.mirror.MirrorMaker", properties, "--clusters", "skidway", pom=CONNECT)
        ):
            for name, overrides in topics.items():
                wait_for(
                    lambda n=name: sum(p.high_watermark for p in admin.describe_topic(n).partitions) == 4, name, 180
                )
                assert records(name) == [(p, *record) for p in range(2) for record in ((b"1", b"a"), (b"2", None))]
                assert copied(name) == overrides
            change = [{"name": "retention.bytes", "config_operation": 0, "value": "7000000"}]
            resources = [{"resource_type": TOPIC, "resource_name": "mirrored-plain", "configs": change}]
            assert wire.call("IncrementalAlterConfigs", 1, resources=resources).responses[0].error_code == 0
            wait_for(
                lambda: copied("mirrored-plain") == {"retention.bytes": "7000000"}, "the changed setting", step=0.2
            )
            wait_for(lambda: native.commits(admin, "mirrored") == {0: 2}, "the group's commit", step=0.2)
