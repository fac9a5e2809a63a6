"""Real brokers whose disk calls fail, hang or lag. How soon the others take over is checked in the simulator."""

import re

import pytest

from skidway.client import Admin, Consumer, Producer
from tests.chaos.sickly_cluster import SicklyCluster
from tests.chaos.sickness import why_unavailable
from tests.integration.client.support import take
from tests.integration.console.test_http import get, samples, total
from tests.waiting import wait_for, wait_until_in_sync

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SicklyCluster(tmp_path_factory.mktemp("sick-disks")) as cluster:
        yield cluster


def move_away(cluster, node):
    directory = cluster.nodes[node].data_dir
    directory.rename(directory.with_name("unmounted"))
    return lambda: directory.with_name("unmounted").rename(directory)


def check_fault(cluster, topic, node, strike, reason, words):
    """`strike` may return what undoes it."""
    broker, written = cluster.nodes[node], []
    with Admin(cluster.address) as admin, Producer(cluster.address) as producer:

        def write():
            values = [b"%d" % (len(written) + number) for number in range(3)]
            for delivery in [producer.send(topic, value, partition=p) for p, value in enumerate(values)]:
                delivery.result()
            written.extend(values)

        def is_out():
            write()
            return all(node not in p.isr for p in admin.describe_topic(topic).partitions)

        admin.create_topic(topic, partitions=3)
        write()
        wait_until_in_sync(admin, topic)
        pid, undo = broker.pid, strike(cluster, node)
        try:
            wait_for(is_out, "the broker to leave the in-sync sets", step=0.1)
            write()
            admin.create_topic(f"{topic}-made-meanwhile")
            with Consumer(cluster.address, [topic], start="earliest") as consumer:
                assert sorted(record.value for record in take(consumer, len(written))) == sorted(written)
            status, text = get(f"{broker.console_url}/readyz")
            assert status == 503 and re.search(words, text), text
            assert admin.describe_cluster().brokers_with_sick_disks == [node]
            assert total(samples(broker), "unhealthy", reason=reason) == 1
            assert f'"reason": "{reason}"' in broker.log()
        finally:
            (undo or cluster.heal)()
        wait_for(lambda: get(f"{broker.console_url}/readyz")[0] == 200, "the broker to come back", step=0.1)
        write()
        assert sum(p.high_watermark for p in wait_until_in_sync(admin, topic)) == len(written)
        assert broker.pid == pid and "Traceback" not in broker.log()


def test_a_disk_that_returns_errors(cluster):
    words = "Input/output error|disk I/O error"  # The second is SQLite's, when the Raft store meets the fault last.
    check_fault(cluster, "eio", 1, lambda c, node: c.sickness[node].fail(), "disk_failing", words)


def test_a_directory_that_vanishes_and_returns(cluster):
    check_fault(cluster, "gone", 2, move_away, "disk_failing", "removed, emptied or unmounted")
