"""The sick disks that take longer to show, on real brokers."""

import errno
import shutil

import pytest

from skidway.client import Admin, Producer
from tests.chaos.sickly_cluster import SicklyCluster
from tests.chaos.sickness import Calls
from tests.integration.console.test_http import get
from tests.integration.faults.test_sick_disks import check_fault, pytestmark  # noqa: F401
from tests.waiting import wait_for, wait_until_in_sync


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with SicklyCluster(tmp_path_factory.mktemp("sick-disks")) as cluster:
        yield cluster


def controller(cluster):
    with Admin(cluster.address) as admin:
        return wait_for(lambda: admin.describe_cluster().controller, "a controller")


def test_syncs_that_hang_on_the_controller(cluster):
    check_fault(
        cluster, "hung", controller(cluster), lambda c, n: c.sickness[n].hang(Calls.SYNCS), "disk_failing", "hung"
    )


def test_a_controller_whose_disk_turns_read_only(cluster):
    def strike(cluster, node):
        cluster.sickness[node].fail(errno.EROFS, Calls.WRITES)

    check_fault(cluster, "read-only", controller(cluster), strike, "disk_failing", "failing")


def test_disk_calls_that_all_take_400_ms(cluster):
    check_fault(cluster, "slow", controller(cluster), lambda c, n: c.sickness[n].slow(0.4), "disk_slow", "slow")


def test_a_broker_whose_directory_is_removed_copies_everything_after_a_restart(cluster):
    broker = cluster.nodes[3]
    with Admin(cluster.address) as admin, Producer(cluster.address) as producer:
        admin.create_topic("removed", partitions=3)
        wait_until_in_sync(admin, "removed")
        wait_for(lambda: shutil.rmtree(broker.data_dir, ignore_errors=True) or not broker.data_dir.exists(), "removal")
        for partition in range(3):
            producer.send("removed", b"v", partition=partition).result()
        wait_for(lambda: "restart the broker" in get(f"{broker.console_url}/readyz")[1], "the reason")
        broker.stop()
        assert not broker.data_dir.exists()
        broker.start()
        assert [p.high_watermark for p in wait_until_in_sync(admin, "removed")] == [1, 1, 1]


def test_a_write_that_hangs_on_the_event_loop_is_named_in_the_log(cluster):
    with Admin(cluster.address) as admin, Producer(cluster.address) as producer:
        admin.create_topic("stuck", partitions=1)
        producer.send("stuck", b"before").result()
        node = wait_until_in_sync(admin, "stuck")[0].leader
        segment = next(cluster.nodes[node].data_dir.glob("logs/stuck/*/*.log"))
        cluster.sickness[node].hang(Calls.WRITES, under=segment.relative_to(cluster.nodes[node].data_dir))
        try:
            assert producer.send("stuck", b"during").result().offset == 1
            wait_for(lambda: f"{segment.name} hangs" in cluster.nodes[node].log(), "the log to name the call")
        finally:
            cluster.heal()
        assert wait_until_in_sync(admin, "stuck")[0].high_watermark == 2
