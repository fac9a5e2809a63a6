"""What a real broker makes of the files that a crash leaves."""

import json

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer
from skidway.wire.batch import stamp
from tests.integration.broker.serving import Stubs
from tests.integration.limits.lowered import batch_of
from tests.waiting import wait_for, wait_until_in_sync

pytestmark = pytest.mark.slow

VALUES = [b"%04d" % n + bytes(2000) for n in range(30)]


def log_file(broker, topic, suffix):
    (path,) = broker.data_dir.glob(f"logs/{topic}/*/*{suffix}")
    return path


def test_torn_tails_and_bad_indexes_are_repaired_and_logged_at_the_start(skidway_broker):
    broker = skidway_broker
    unacknowledged = stamp(batch_of(b"never acknowledged"), len(VALUES), 0)
    tails = {f"cut-{size}": unacknowledged[:size] for size in (1, 11, 12, 17, 60, 61, len(unacknowledged) - 1)}
    tails["zeros"] = bytes(5000)
    indexes = {
        "index-empty": lambda path: path.write_bytes(b""),
        "index-missing": lambda path: path.unlink(),
        "index-scrambled": lambda path: path.write_bytes(path.read_bytes()[:8] + path.read_bytes()[:7:-1]),
    }
    with Stubs(broker.address) as api:
        for topic in [*tails, *indexes]:
            for value in VALUES:
                api.produce(topic, value)
    broker.stop()  # Which writes the indexes out.
    broker.start()
    broker.kill()
    sizes = {topic: log_file(broker, topic, ".log").stat().st_size for topic in tails}
    for topic, tail in tails.items():
        with log_file(broker, topic, ".log").open("ab") as segment:
            segment.write(tail)
    for topic, spoil in indexes.items():
        spoil(log_file(broker, topic, ".idx"))
    earlier = len(broker.log())

    broker.start()
    assert {topic: log_file(broker, topic, ".log").stat().st_size for topic in tails} == sizes
    with Stubs(broker.address) as api:
        for topic in [*tails, *indexes]:
            assert api.produce(topic, b"next")[0].offset == len(VALUES), topic
            for offset in (25, 0):
                assert [record.value for record in api.read_all(topic, offset=offset)] == [*VALUES[offset:], b"next"]
    warnings = [line for line in broker.log()[earlier:].splitlines() if json.loads(line)["level"] == "warning"]
    assert [topic for topic in [*tails, *indexes] if not any(f"logs/{topic}/" in line for line in warnings)] == []


def test_offsets_and_a_group_carry_on_after_a_kill_as_retention_removes_the_last_segment(skidway_broker):
    broker = skidway_broker
    with Admin(broker.address) as admin:
        admin.create_topic("t")
        with Producer(broker.address) as producer:
            producer.send_many("t", [b"old"] * 1000)
        with Consumer(broker.address, ["t"], group="g") as consumer:
            seen = []
            wait_for(lambda: seen.extend(consumer.poll(timeout=1)) or len(seen) == 1000, "the records")
            consumer.commit()
        segment = log_file(broker, "t", ".log")
        admin.alter_topic("t", config={"retention.ms": 1})
        wait_for(lambda: not segment.exists(), "retention")
        broker.kill()
        broker.start()
        admin.alter_topic("t", reset_config=["retention.ms"])
    with Producer(broker.address) as producer:
        assert producer.send("t", b"new").result().offset == 1000
    with Consumer(broker.address, ["t"], group="g") as consumer:
        records = wait_for(lambda: consumer.poll(timeout=1), "the new record")
        assert [(record.offset, record.value) for record in records] == [(1000, b"new")]


def test_a_key_deleted_while_a_replica_was_away_stays_deleted_when_that_replica_leads(tmp_path):
    with Cluster(tmp_path) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("t", config={"cleanup.policy": "compact", "delete.retention.ms": 500, "segment.ms": 200})
        preferred, *others = (cluster.nodes[node] for node in admin.describe_topic("t").partitions[0].replicas)
        with Producer(cluster.address, timeout=90) as producer:
            producer.send("t", b"stays", key=b"kept").result()
            producer.send("t", b"secret", key=b"deleted key").result()
            preferred.stop()
            producer.send("t", None, key=b"deleted key").result()

        def holds_the_key(broker):
            return any(b"deleted key" in path.read_bytes() for path in broker.data_dir.glob("logs/t/*/*.log"))

        wait_for(lambda: not any(map(holds_the_key, others)), "the tombstone to be dropped")
        assert holds_the_key(preferred)
        preferred.start()
        wait_for(lambda: wait_until_in_sync(admin, "t")[0].leader == preferred.node_id, "the replica to lead")
        with Stubs(preferred.address) as api:
            assert [(record.key, record.value) for record in api.read_all("t")] == [(b"kept", b"stays")]
