"""A Kafka Streams application that counts the words of topic NAME into NAME-counts, in the group NAME.

It has a repartition topic, and the changelogs of a plain and a windowed store. On Ctrl-C it closes, and
prints the state in which it ended.
"""

from pathlib import Path

from skidway.client import Consumer, Producer
from tests.interop.kafka.apache import java
from tests.interop.programs import running

_QUICK = {"commit.interval.ms": 100, "repartition.purge.interval.ms": 100, "session.timeout.ms": 6000}


def create_topics(admin, name, partitions=2):
    for topic in (name, f"{name}-counts"):
        admin.create_topic(topic, partitions=partitions)


def word_count(cluster, name, state_directory, settings=None):
    """For a `with` block, which ends with `kill -9`. Being a static member, its successor takes over at once."""
    own = {"bootstrap.servers": cluster.kafka_address, "application.id": name, "state.dir": state_directory}
    every = _QUICK | own | {"group.instance.id": "only"} | (settings or {})
    return running(*java(Path(__file__).parent / "java" / "WordCount.java", *(f"{k}={v}" for k, v in every.items())))


def write_lines(cluster, name, lines):
    with Producer(cluster.address, partitioner="round_robin") as producer:
        producer.send_many(name, lines)


def counts(cluster, name):
    """The latest of each word."""
    with Consumer(cluster.address, [f"{name}-counts"], to_end=True) as consumer:
        return {record.key.decode(): int(record.value) for record in consumer}
