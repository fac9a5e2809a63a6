"""Kafka Streams, at least once."""

import pytest

from tests.interop.kafka import streams
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)


def test_streams_counts_and_after_a_crash_restores_its_state_from_the_changelog(cluster, admin, name, tmp_path):
    def internal(suffix):
        found = [topic.name for topic in admin.list_topics() if topic.name.startswith(name)]
        return [admin.describe_topic(topic) for topic in found if topic.endswith(suffix)]

    def has_caught_up():
        partitions = admin.describe_group(name).partitions
        return all(p.committed_offset == p.high_watermark for p in partitions if p.high_watermark)

    def is_purged():
        return all(
            p.log_start_offset == p.high_watermark for topic in internal("-repartition") for p in topic.partitions
        )

    streams.create_topics(admin, name)
    streams.write_lines(cluster, name, ["a b", "b c", "c", "c"])
    with streams.word_count(cluster, name, tmp_path / "first"):
        wait_for(lambda: streams.counts(cluster, name) == {"a": 1, "b": 2, "c": 3}, "the counts", 120, 0.2)
        wait_for(has_caught_up, "the commits", step=0.1)
        wait_for(is_purged, "Streams to delete what it has repartitioned", step=0.1)
    assert {topic.config["retention.ms"] for topic in internal("-repartition")} == {"-1"}
    assert sorted(topic.config["cleanup.policy"] for topic in internal("-changelog")) == ["compact", "compact,delete"]

    streams.write_lines(cluster, name, ["a c", "d"])
    with streams.word_count(cluster, name, tmp_path / "second") as application:
        wait_for(lambda: streams.counts(cluster, name) == {"a": 2, "b": 2, "c": 4, "d": 1}, "the counts", 120, 0.2)
        application.interrupt()
    assert application.lines == ["NOT_RUNNING"]
