"""Real brokers that are killed, frozen, stopped, wiped and damaged."""

import shutil

import grpc
import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import errors_pb2
from tests.integration.broker.serving import Stubs, reason
from tests.waiting import wait_for, wait_until_in_sync

pytestmark = pytest.mark.slow


@pytest.fixture
def admin(skidway_cluster):
    with Admin(skidway_cluster.address) as admin:
        yield admin


def write(cluster, values, topic="t"):
    with Producer(cluster.address, timeout=90) as producer:
        for value in values:
            producer.send(topic, value).result()


def values_on(broker, topic="t"):
    with Stubs(broker.address) as api:
        return [record.value for record in api.read_all(topic)]


def segments(broker):
    return sorted(broker.data_dir.rglob("*.log"))


def stored(broker):
    return b"".join(path.read_bytes() for path in segments(broker))


def numbers(start, stop):
    return [b"record %04d" % n for n in range(start, stop)]


def wait_for_isr(broker, isr):
    with Admin(broker.address) as admin:
        wait_for(lambda: sorted(admin.describe_topic("t").partitions[0].isr) == sorted(isr), f"the ISR to be {isr}")


def test_a_frozen_leader_is_fenced_and_gets_its_partition_back_when_it_thaws(skidway_cluster, admin):
    admin.create_topic("t")
    write(skidway_cluster, numbers(0, 5))
    first, second, third = admin.describe_topic("t").partitions[0].replicas
    skidway_cluster.nodes[first].pause()
    write(skidway_cluster, numbers(5, 10))
    wait_for_isr(skidway_cluster.nodes[second], [second, third])
    skidway_cluster.nodes[first].resume()
    with Admin(skidway_cluster.nodes[second].address) as witness:  # The thawed broker may still take itself for leader.
        wait_for(lambda: witness.describe_topic("t").partitions[0].leader == first, "the preferred leader to return")
        wait_until_in_sync(witness, "t")
    assert values_on(skidway_cluster.nodes[first]) == numbers(0, 10)
    assert len({stored(broker) for broker in skidway_cluster.nodes.values()}) == 1


def test_a_rolling_restart_hands_partitions_over_before_each_broker_goes(skidway_cluster, admin):
    admin.create_topic("t", partitions=6)
    with Producer(skidway_cluster.address, timeout=90) as producer:
        for node, broker in skidway_cluster.nodes.items():
            producer.send_many("t", numbers(0, 1000))
            broker.stop()
            assert f'"broker": {node}, "state": "stopping"' in broker.log()
            assert all(p.leader not in (None, node) and node not in p.isr for p in admin.describe_topic("t").partitions)
            producer.send_many("t", numbers(0, 1000))
            broker.start()
            wait_until_in_sync(admin, "t")
    assert sum(p.high_watermark for p in wait_until_in_sync(admin, "t")) == 6000
    wait_for(
        lambda: sorted(p.leader for p in admin.describe_topic("t").partitions) == [1, 1, 2, 2, 3, 3], "even leaders"
    )


def test_below_min_insync_replicas_acks_all_is_refused_and_acks_one_stays_invisible(skidway_cluster, admin):
    admin.create_topic("t", config={"min.insync.replicas": 3})
    admin.create_topic("mixed", partitions=3, replicas=1)
    leader, other, victim = admin.describe_topic("t").partitions[0].replicas
    skidway_cluster.nodes[victim].kill()
    wait_for_isr(skidway_cluster.nodes[leader], [leader, other])
    with Stubs(skidway_cluster.nodes[leader].address) as api:
        with pytest.raises(grpc.RpcError) as caught:
            api.produce("t", b"refused")
        assert reason(caught.value) == "NOT_ENOUGH_REPLICAS"
        assert api.produce("t", b"held", acks=pb.ACKS_LEADER)[0].offset == 0
        assert api.read_all("t") == []

        results = api.produce("mixed", b"a", b"b", b"c", timeout_ms=2000)
        failed = [r for r in results if not r.HasField("offset")]
        assert [(r.error.code, r.error.outcome_unknown) for r in failed] == [(errors_pb2.ERROR_CODE_NO_LEADER, False)]

        skidway_cluster.nodes[victim].start()
        assert [r.value for r in api.fetch("t", max_wait_ms=50_000).records] == [b"held"]


def test_a_wiped_voter_founds_no_cluster_and_copies_everything(skidway_cluster, admin):
    admin.create_topic("t")
    write(skidway_cluster, numbers(0, 20))
    cluster_id = admin.describe_cluster().cluster_id
    wiped = skidway_cluster.nodes[admin.describe_topic("t").partitions[0].leader]
    wiped.kill()
    shutil.rmtree(wiped.data_dir)
    wiped.start()
    with Admin(wiped.address) as through_wiped:
        assert through_wiped.describe_cluster().cluster_id == cluster_id
        wait_until_in_sync(through_wiped, "t")
    assert len({stored(broker) for broker in skidway_cluster.nodes.values()}) == 1
    assert values_on(wiped) == numbers(0, 20)


def test_a_topic_made_again_while_a_broker_was_down_has_none_of_its_old_records(skidway_cluster, admin):
    admin.create_topic("t")
    write(skidway_cluster, [b"old record"])
    away = skidway_cluster.nodes[3]
    away.stop()
    admin.delete_topic("t")
    admin.create_topic("t")
    write(skidway_cluster, [b"new record"])
    away.start()
    wait_until_in_sync(admin, "t")
    assert values_on(away) == [b"new record"]
    wait_for(lambda: len(segments(away)) == 1, "the old log to be deleted")
    assert b"new record" in stored(away)


def flip_a_bit(broker):
    (path,) = segments(broker)
    data = bytearray(path.read_bytes())
    data[data.index(b"record 0010")] ^= 1
    path.write_bytes(data)


def cut_in_half(broker):
    (path,) = segments(broker)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def damage_the_metadata(broker):
    for path in (broker.data_dir / "raft").iterdir():
        path.write_bytes(b"\xff" * path.stat().st_size)


@pytest.mark.parametrize("damage", [flip_a_bit, cut_in_half, damage_the_metadata])
def test_a_damaged_broker_repairs_itself_from_the_others(skidway_cluster, admin, damage):
    admin.create_topic("t")
    write(skidway_cluster, numbers(0, 20))
    first, second, _ = admin.describe_topic("t").partitions[0].replicas
    damaged, sound = skidway_cluster.nodes[first], stored(skidway_cluster.nodes[second])
    damaged.stop()
    damage(damaged)
    damaged.start()
    assert values_on(damaged) == numbers(0, 20)
    wait_for(lambda: admin.describe_topic("t").partitions[0].leader == first and stored(damaged) == sound, "the repair")
    skidway_cluster.nodes[second].stop()
    assert values_on(damaged) == numbers(0, 20)
    assert '"level": "error"' in damaged.log() or '"level": "warning"' in damaged.log()


def test_a_lone_broker_reports_damage_and_keeps_what_follows(skidway_broker):
    write(skidway_broker, numbers(0, 20))
    skidway_broker.stop()
    flip_a_bit(skidway_broker)
    skidway_broker.start()
    with Stubs(skidway_broker.address) as api:
        assert [r.value for r in api.fetch("t").records] == numbers(0, 10)
        with pytest.raises(grpc.RpcError) as caught:
            api.fetch("t", offset=10)
        assert (caught.value.code(), reason(caught.value)) == (grpc.StatusCode.DATA_LOSS, "LOG_DAMAGED")
        assert "11" in caught.value.details()
        assert [r.value for r in api.read_all("t", offset=11)] == numbers(11, 20)
        assert api.produce("t", b"more")[0].offset == 20


def test_a_partition_waits_for_its_last_complete_replica_unless_an_election_is_forced(tmp_path):
    with Cluster(tmp_path, brokers=4) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("spread", partitions=4, replicas=2)
        # One voter and the broker without a vote, so that the other two voters remain a majority.
        partition = next(p for p in admin.describe_topic("spread").partitions if 4 in p.replicas)
        (behind,) = set(partition.replicas) - {4}

        def state():
            return admin.describe_topic("spread").partitions[partition.partition]

        with Producer(cluster.address, timeout=90) as producer:
            producer.send("spread", b"on both", partition=partition.partition).result()
            cluster.nodes[behind].stop()
            producer.send("spread", b"on one", partition=partition.partition).result()
        cluster.nodes[4].kill()
        wait_for(lambda: state().leader is None, "the partition to lose its leader")
        cluster.nodes[behind].start()
        with Stubs(cluster.nodes[behind].address) as api:
            with pytest.raises(grpc.RpcError, match=r"waits for node\(s\) \[4\]"):
                api.produce("spread", b"v", partition=partition.partition, timeout_ms=1500)
            assert admin.force_election("spread", partition.partition) == behind
            assert [r.value for r in api.read_all("spread", partition.partition)] == [b"on both"]
        cluster.nodes[4].start()
        wait_until_in_sync(admin, "spread")
        assert state().high_watermark == 1
