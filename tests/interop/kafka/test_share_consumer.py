"""Java's share consumer against three brokers."""

from pathlib import Path

import pytest

from skidway.client import Admin, Producer
from tests.integration.queues.stubs import QueueStubs
from tests.interop.kafka.apache import java
from tests.interop.programs import running
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)


def test_java_accepts_releases_rejects_and_renews_before_and_after_its_dispatcher_is_killed(skidway_cluster):
    cluster = skidway_cluster
    once = ["accept 1", "reject 1", "renew 1", "renew 1", *(f"release {n}" for n in (1, 2, 3) for _ in range(2))]
    each_round = [f"{partition} {line}" for partition in range(3) for line in once]
    with Admin(cluster.address) as admin, QueueStubs(cluster.nodes[1].address) as first:
        admin.create_topic("t", partitions=3)
        first.create("t", attempts=3, backoff_ms=0)
        dispatcher = cluster.nodes[first.describe("t").queue.dispatcher]
    survivor = next(node for node in cluster.nodes.values() if node is not dispatcher)
    command = java(Path(__file__).with_name("java") / "Share.java", cluster.kafka_address, "t", log_level="error")
    with QueueStubs(survivor.address) as stubs, Producer(cluster.address) as producer, running(*command) as consumer:
        for rounds in (1, 2):
            for partition in range(3):
                for value in ("release", "accept", "release", "reject", "renew"):
                    producer.send("t", value, partition=partition)
            wait_for(lambda: len(consumer.lines) >= rounds * len(each_round) and not stubs.counts("t"), "the work")  # noqa: B023
            assert sorted(consumer.lines) == sorted(each_round * rounds)
            assert stubs.describe("t").queue.dead == 9 * rounds
            if rounds == 1:
                dispatcher.kill()
        producer.send("t", "stop", partition=0)
        wait_for(lambda: consumer.lines[-1] == "0 stop 1" and not stubs.describe("t").queue.workers, "it to leave")
        assert stubs.counts("t") == {}
