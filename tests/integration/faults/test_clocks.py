"""Wrong clocks and old timestamps on real brokers, and a deletion that must outlive its leader."""

import pytest

from skidway.client import Admin, Producer
from skidway.v1 import broker_pb2
from tests.chaos import errands
from tests.chaos.sickly_cluster import SicklyCluster
from tests.chaos.sickness import why_unavailable
from tests.integration.broker.serving import Stubs
from tests.waiting import wait_for

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))

DAY = 86_400


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SicklyCluster(tmp_path_factory.mktemp("clocks")) as cluster:
        yield cluster


def partition(cluster, topic):
    with Admin(cluster.address) as admin:
        return wait_for(lambda: [p for p in admin.describe_topic(topic).partitions if not p.error], "a leader")[0]


def new_topic(cluster, topic, **settings):
    with Admin(cluster.address) as admin:
        admin.create_topic(topic, config=settings)
    wait_for(lambda: len(partition(cluster, topic).isr) == 3, "every replica to be in sync")
    return partition(cluster, topic).replicas


def await_retention_round(cluster, topic):
    """Until every broker has applied retention once more, which it shows by emptying a topic that keeps nothing."""
    with Stubs(cluster.nodes[1].address) as api:
        api.produce(topic, b"passing")
    segments = [f"node-{node}/logs/{topic}/*/*.log" for node in cluster.nodes]
    root = cluster.nodes[1].data_dir.parent

    def emptied():
        try:
            return not any(path.stat().st_size for pattern in segments for path in root.glob(pattern))
        except FileNotFoundError:
            return False

    wait_for(emptied, "a round of retention")


def test_an_import_outlives_a_wrong_clock_on_each_broker_in_turn(cluster):
    leader, successor, third = new_topic(cluster, "kept")
    new_topic(cluster, "passing", **{"retention.bytes": 0})
    errands.write_old_records(cluster.address, "kept", 1000)

    for node, seconds, words in [
        (successor, 8 * DAY, "ahead of"),
        (leader, 8 * DAY, "ahead of"),
        (leader, -8 * DAY, "behind"),
    ]:
        url = cluster.nodes[node].console_url
        cluster.sickness[node].move_clock(seconds)
        wait_for(lambda url=url: errands.get(f"{url}/readyz").startswith("503"), "the broker to notice")
        assert f"{words} the other brokers'" in errands.get(f"{url}/readyz")
        assert 'skidway_unhealthy{reason="clock_skewed"} 1.0' in errands.get(f"{url}/metrics")
        assert '"reason": "clock_skewed"' in cluster.nodes[node].log()
        await_retention_round(cluster, "passing")
        with Producer(cluster.address) as producer:
            producer.send("kept", b"new").result()
        cluster.heal()
        wait_for(lambda url=url: errands.get(f"{url}/readyz").startswith("200"), "the broker to recover")
        await_retention_round(cluster, "passing")

    cluster.nodes[leader].stop()
    with Stubs(cluster.nodes[third].address) as api:
        api.produce("kept", b"last")
        cluster.start()
        assert len(api.read_all("kept")) == 1004


def test_a_deletion_is_answered_only_once_a_paused_follower_has_it_or_is_out_of_sync(cluster):
    leader, successor, _ = new_topic(cluster, "trimmed")
    errands.write_old_records(cluster.address, "trimmed", 10)
    cluster.nodes[successor].pause()
    assert errands.delete_records(cluster.nodes[leader].kafka_address, "trimmed", 7) == 0
    with Stubs(cluster.nodes[leader].address) as api:
        (topic,) = api.broker.Metadata(broker_pb2.MetadataRequest(topics=["trimmed"]), timeout=30).topics
    assert successor not in topic.partitions[0].isr
    cluster.nodes[leader].kill()
    cluster.nodes[successor].resume()
    assert partition(cluster, "trimmed").log_start_offset == 7
    cluster.start()
