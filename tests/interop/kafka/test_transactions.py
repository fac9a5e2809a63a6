"""Transactions with the Java client, franz-go, kafkajs and Kafka Streams, against three brokers.

Given BROKERS NAME, each client's program commits a record to NAME-out with offset 1 of topic NAME in group NAME, aborts
a second, is fenced in a third by another producer, and commits a last. It then prints what it reads as committed.
"""

from collections import Counter
from contextlib import closing

import pytest

from skidway.client import Admin, Consumer
from tests.integration.transactions.stubs import UNCOMMITTED, Stubs
from tests.interop.kafka import streams
from tests.interop.kafka.apache import java, run_tool
from tests.interop.kafka.test_other_clients import HERE, franz_go, kafkajs, run
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)

EPOCHS = {"V1": 2, "V2": 5}
"""Two for the fencing and, under V2, one for each of the three transactions that their producer ended."""


def java_client():
    return java(HERE / "java" / "Transact.java")


@pytest.mark.parametrize(
    ("program", "options", "protocol"),
    [(java_client, [], "V2"), (franz_go, [], "V2"), (franz_go, ["v1"], "V1"), (kafkajs, [], "V1")],
    ids=["java", "franz-go", "franz-go as of Kafka 3.6", "kafkajs"],
)
def test_a_client_commits_aborts_and_is_fenced(cluster, name, program, options, protocol):
    with closing(Stubs(cluster.nodes[1].address)) as api:
        for topic in (name, f"{name}-out"):
            api.create(topic)
        api.produce(name, 0, [b"input"])
        printed = run(*program(), cluster.kafka_address, name, *options).splitlines()
        assert [line for line in printed if not line.startswith("{")] == ["was fenced", "committed", "last"]
        assert api.values(f"{name}-out", **UNCOMMITTED) == [b"committed", b"aborted", b"fenced", b"last"]
        assert (api.values(f"{name}-out"), api.commits(name)) == ([b"committed", b"last"], {0: 1})
        assert api.describe_id(name).summary.transaction.epoch == EPOCHS[protocol]
    if program is java_client:
        listed = run_tool("TransactionsCommand", "--bootstrap-server", cluster.kafka_address, "list")
        assert any(name in line and "CompleteCommit" in line for line in listed.splitlines())


def test_streams_counts_exactly_through_a_killed_instance_and_a_killed_broker(skidway_cluster, tmp_path):
    """Without a cache every word gives one output, so each word's outputs must be 1, 2, 3 and so on."""
    cluster, name, expected = skidway_cluster, "words", Counter()
    settings = {"processing.guarantee": "exactly_once_v2", "statestore.cache.max.bytes": 0}

    def write():
        lines = [f"w{n % 7} w{n % 3}" for n in range(100)]
        streams.write_lines(cluster, name, lines)
        expected.update(word for line in lines for word in line.split())

    def outputs():
        with Consumer(cluster.address, [f"{name}-counts"], to_end=True) as consumer:
            return sorted((record.key.decode(), int(record.value)) for record in consumer)

    def is_writing():
        write()
        return api.open_in(f"{name}-counts")

    def has_caught_up():
        return len(outputs()) >= expected.total()

    with Admin(cluster.address) as admin, closing(Stubs(cluster.nodes[1].address)) as api:
        streams.create_topics(admin, name)
        # It commits so seldom that it is killed with a transaction open.
        with streams.word_count(cluster, name, tmp_path / "first", settings | {"commit.interval.ms": 3000}):
            write()
            wait_for(has_caught_up, "the first counts", 120, 0.2)
            wait_for(is_writing, "an open transaction", 60, 0.1)
        with streams.word_count(cluster, name, tmp_path / "second", settings):
            wait_for(has_caught_up, "the second instance", 120, 0.2)
            (transaction, *_) = wait_for(is_writing, "an open transaction", 60)
            cluster.nodes[api.describe_id(transaction.transactional_id).summary.coordinator].kill()
            write()
            wait_for(has_caught_up, "the counts after the failover", 120, 0.2)
    assert outputs() == sorted((word, n) for word, count in expected.items() for n in range(1, count + 1))
