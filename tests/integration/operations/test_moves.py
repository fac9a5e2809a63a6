"""Growing, shrinking and restoring a cluster of real brokers, as the operations page describes."""

import json
import shutil
from contextlib import ExitStack

import pytest

from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.broker.version import VERSION
from skidway.client import Admin, Consumer, Producer
from tests.integration.broker.serving import refusal, running
from tests.integration.client.support import take
from tests.integration.operations.commands import skidway, voters_only
from tests.waiting import wait_for, wait_until_in_sync

VALUES = [b"%04d" % n * 250 for n in range(6000)]


def fill(address, topic="t"):
    with Producer(address, batch_bytes=16_384, timeout=90) as producer:
        producer.send_many(topic, VALUES)


def read(address, count, **options):
    with Consumer(address, ["t"], **options) as consumer:
        values = [record.value for record in take(consumer, count)]
        if "group" in options:
            consumer.commit()
    return values


@pytest.mark.slow
def test_a_throttled_rebalance_is_shown_cancelled_and_then_outlasts_its_controller(tmp_path):
    with voters_only(tmp_path, 4) as cluster, Admin(cluster.address) as admin:

        def run(*arguments):
            return skidway("cluster", *arguments, SKIDWAY_BOOTSTRAP=cluster.address)

        def layout():
            return [p.replicas for p in admin.describe_topic("t").partitions]

        admin.create_topic("t", partitions=4)
        fill(cluster.address)
        before = layout()
        cluster.nodes[4].start()
        wait_for(lambda: [b.state for b in admin.describe_cluster().brokers] == ["live"] * 4, "the new broker")
        planned = json.loads(run("rebalance", "--dry-run", "--json").stdout)
        assert sum(4 in move["to_replicas"] for move in planned) == 3
        assert planned[0].keys() == {"topic", "partition", "from_replicas", "to_replicas", "remaining_bytes"}
        assert layout() == before

        run("rebalance", "--throttle", "1KiB/s")
        copying = [move for move in admin.list_moves() if 4 in move.to_replicas]
        assert len(copying) == 3 and all(move.remaining_bytes > 1_000_000 for move in copying)
        assert admin.describe_cluster().under_replicated_partitions == 0
        assert "Cancelled 3 moves" in run("moves", "--cancel").stderr
        assert list(map(sorted, layout())) == list(map(sorted, before))

        admin.rebalance(throttle=1024)
        controller = cluster.nodes[admin.describe_cluster().controller]
        controller.kill()
        controller.start()
        wait_for(lambda: [b.state for b in admin.describe_cluster().brokers] == ["live"] * 4, "the old controller")
        assert len(admin.list_moves()) >= 3
        run("rebalance", "--throttle", "0", "--wait")
        wait_for(
            lambda: [(b.replicas, b.leaders) for b in admin.describe_cluster().brokers] == [(3, 1)] * 4, "evenness"
        )
        assert sorted(read(cluster.address, len(VALUES))) == VALUES
        for broker in cluster.nodes.values():
            wait_for(lambda b=broker: len(list(b.data_dir.glob("logs/t/*"))) == 3, "the moved log to be deleted")


@pytest.mark.slow
def test_a_dead_broker_is_drained_and_a_topic_changes_its_replica_count(tmp_path):
    with Cluster(tmp_path, brokers=4) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=4, replicas=1)
        fill(cluster.address)
        skidway("topic", "alter", "t", "--replicas", 3, SKIDWAY_BOOTSTRAP=cluster.address)
        skidway("cluster", "moves", "--wait", SKIDWAY_BOOTSTRAP=cluster.address)
        cluster.nodes[4].kill()
        assert (
            "leaves the cluster" in skidway("cluster", "drain", 4, "--wait", SKIDWAY_BOOTSTRAP=cluster.address).stderr
        )
        wait_for(lambda: len(admin.describe_cluster().brokers) == 3, "the broker to be forgotten")
        assert all(sorted(p.isr) == [1, 2, 3] for p in wait_until_in_sync(admin, "t"))
        assert sorted(read(cluster.address, len(VALUES))) == VALUES
        assert "has 3 replicas" in refusal("cluster", "drain", 3, "--bootstrap", cluster.address)


@pytest.mark.slow
def test_one_node_becomes_three_voters_with_its_records_and_commits(tmp_path):
    with Cluster(tmp_path, brokers=1) as lone, ExitStack() as stack:
        first = lone.nodes[1]
        fill(first.address)
        assert read(first.address, 1000, group="g", auto_commit=False) == VALUES[:1000]
        with Admin(first.address) as admin:
            cluster_id = admin.describe_cluster().cluster_id
        addresses = {1: first.address}
        addresses |= {node: f"127.0.0.1:{stack.enter_context(reserve_port()).getsockname()[1]}" for node in (2, 3)}
        voters = ",".join(f"{node}@{address}" for node, address in addresses.items())
        assert "in use" in refusal("set-voters", "--data-dir", first.data_dir, "--voters", voters)
        first.stop()
        for _ in range(2):
            skidway("set-voters", "--data-dir", first.data_dir, "--voters", voters)
        processes = {
            node: stack.enter_context(
                running(
                    *("serve", "--node-id", node, "--listen", address, "--voters", voters),
                    *("--data-dir", tmp_path / f"node-{node}"),
                    log=tmp_path / f"{node}.out",
                )
            )
            for node, address in addresses.items()
        }
        with Admin(addresses[2]) as admin:
            wait_for(lambda: [b.state for b in admin.describe_cluster().brokers] == ["live"] * 3, "three voters")
            assert admin.describe_cluster().cluster_id == cluster_id
            status = skidway("cluster", "status", "--bootstrap", addresses[2]).stdout
            assert "Topics with fewer replicas than the default of 3: t." in status
            assert "feature level 2" in status and status.count(f" {VERSION} ") == 3
            admin.alter_topic("t", replicas=3)
            assert admin.describe_cluster().topics_with_fewer_replicas == []
            wait_for(
                lambda: (
                    [t.replicas for t in admin.list_topics(include_internal=True)] == [3, 3] and not admin.list_moves()
                ),
                "three replicas of the records and the commits",
            )
        processes[1].kill()
        assert read(addresses[2], 5000, group="g", auto_commit=False) == VALUES[1000:]


@pytest.mark.slow
def test_a_copy_of_the_stopped_directories_restores_records_and_commits(tmp_path):
    with Cluster(tmp_path / "original") as original:
        fill(original.address)
        read(original.address, 1000, group="g", auto_commit=False)
    for node, broker in original.nodes.items():
        skidway("dump", broker.data_dir)
        shutil.copytree(broker.data_dir, tmp_path / "restored" / f"node-{node}")
    with Cluster(tmp_path / "restored") as restored:
        assert read(restored.address, 5000, group="g", auto_commit=False) == VALUES[1000:]
