"""Real brokers on a small file system that really fills."""

import errno
import subprocess
from contextlib import contextmanager

import grpc
import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer
from tests.integration.broker.serving import Stubs, reason
from tests.waiting import wait_for, wait_until_in_sync

VALUE = bytes(500_000)


@contextmanager
def small_volume(path):
    path.mkdir(parents=True)
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"a full disk needs root and tmpfs: {error}")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def take_the_last_byte(path):
    """As another program on the volume would, the broker's reserve included."""
    with path.open("ab", buffering=0) as file, pytest.raises(OSError) as caught:
        while True:
            file.write(bytes(4096))
    assert caught.value.errno == errno.ENOSPC


def write(api, topic):
    """The offset, or None if the write is refused for want of space."""
    try:
        return api.produce(topic, VALUE)[0].offset
    except grpc.RpcError as error:
        assert reason(error) == "STORAGE_FAILED" and ("full" in error.details() or "space" in error.details()), error
        return None


@pytest.mark.parametrize(("filled_by", "relief"), [("records", "retention"), ("another program", "deletion")])
def test_a_full_disk_refuses_writes_serves_reads_restarts_and_resumes_by_itself(tmp_path, filled_by, relief):
    with small_volume(tmp_path / "node-1") as volume, Cluster(tmp_path, 1) as cluster, Admin(cluster.address) as admin:
        broker = cluster.nodes[1]
        admin.create_topic("kept")
        admin.create_topic("large", config={"segment.bytes": 2_000_000})
        with Stubs(broker.address) as api:
            assert write(api, "kept") == 0
            stored = next(n for n in range(100) if write(api, "large") is None)
            assert stored > 40
        for end in (broker.kill, broker.stop):
            if filled_by == "another program":
                take_the_last_byte(volume / "other")
            end()
            if filled_by == "another program":
                take_the_last_byte(volume / "other")
            broker.start()
            wait_until_in_sync(admin, "large")
            with Stubs(broker.address) as api:
                assert write(api, "kept") is None
                assert [record.value == VALUE for record in api.read_all("large")] == [True] * stored

        if relief == "deletion":
            admin.delete_topic("large")
        else:
            admin.alter_topic("large", config={"retention.bytes": 2_000_000})
        with Stubs(broker.address) as api:
            assert wait_for(lambda: write(api, "kept"), "writes to resume") == 1
            assert len(api.read_all("kept")) == 2
        assert "Traceback" not in broker.log()


def test_a_follower_with_a_full_disk_drops_out_of_sync_and_catches_up_once_there_is_room(tmp_path):
    with small_volume(tmp_path / "node-3") as volume, Cluster(tmp_path) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("t")
        assert wait_until_in_sync(admin, "t")[0].leader != 3
        take_the_last_byte(volume / "other")
        with Producer(cluster.address, timeout=90) as producer:
            producer.send_many("t", [VALUE] * 4)
        with Admin(cluster.nodes[1].address) as through_sound:
            wait_for(lambda: 3 not in through_sound.describe_topic("t").partitions[0].isr, "node 3 to drop out")
            (volume / "other").unlink()
            assert wait_until_in_sync(through_sound, "t")[0].high_watermark == 4
        copies = [[p.read_bytes() for p in sorted(b.data_dir.glob("logs/t/*/*.log"))] for b in cluster.nodes.values()]
        assert copies[0] == copies[1] == copies[2]
