"""Half a million lines of real text through three brokers, a killed leader and a killed cluster."""

import itertools
import sysconfig
from pathlib import Path

import pytest

from skidway.client import Admin, Consumer, Producer
from tests.waiting import wait_for, wait_until_in_sync

LINES = 500_000


def source_lines():
    """(file name, line) for the standard library's sources, again from the top if there are too few."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in root.rglob("*.py") if "site-packages" not in path.relative_to(root).parts)
    for path in itertools.cycle(files):
        key = str(path.relative_to(root)).encode()
        for line in path.read_bytes().splitlines():
            yield key, line


def read(consumer, count):
    records = []

    def enough():
        while len(records) < count and (more := consumer.poll(timeout=1.0, max_records=count - len(records))):
            records.extend(more)
        return len(records) == count

    wait_for(enough, f"{count} records", timeout=120)
    return [((r.partition, r.offset), (r.key, r.value)) for r in records]


@pytest.mark.timeout(600)
def test_every_acknowledged_line_survives_a_killed_leader_and_a_killed_cluster(skidway_cluster):
    cluster = skidway_cluster
    lines = list(itertools.islice(source_lines(), LINES))
    with Admin(cluster.address) as admin:
        admin.create_topic("source", partitions=6, replicas=3)
        with Producer(cluster.address, acks="all", timeout=120) as producer:
            deliveries = [producer.send("source", line, key=key) for key, line in lines[: LINES // 2]]
            deliveries[0].result()
            victim = admin.describe_cluster().controller
            assert victim in {p.leader for p in admin.describe_topic("source").partitions}
            deliveries += [producer.send("source", line, key=key) for key, line in lines[LINES // 2 : LINES * 3 // 5]]
            cluster.nodes[victim].kill()
            deliveries += [producer.send("source", line, key=key) for key, line in lines[LINES * 3 // 5 :]]
        receipts = [tuple(delivery.result()) for delivery in deliveries]
        written = dict(zip(receipts, lines, strict=True))
        assert len(written) == LINES

        last_of_key = {}
        for (key, _), (partition, offset) in zip(lines, receipts, strict=True):
            last_partition, last_offset = last_of_key.get(key, (partition, -1))
            assert (partition, offset > last_offset) == (last_partition, True)
            last_of_key[key] = (partition, offset)

        cluster.nodes[victim].start()
        assert sum(p.high_watermark for p in wait_until_in_sync(admin, "source")) == LINES

    with Consumer(cluster.address, ["source"], group="reader", auto_commit=False) as consumer:
        first = read(consumer, 200_000)
        consumer.commit()
    with Consumer(cluster.address, ["source"], group="reader", auto_commit=False) as consumer:
        second = read(consumer, 100_000)
        consumer.commit()

    cluster.kill()
    cluster.start()

    with Consumer(cluster.address, ["source"], group="reader", auto_commit=False) as consumer:
        third = read(consumer, LINES - 300_000)
    assert dict(first + second + third) == written
    with Admin(cluster.address) as admin, Consumer(cluster.address, ["source"]) as consumer:
        assert sum(p.high_watermark for p in wait_until_in_sync(admin, "source")) == LINES
        assert dict(read(consumer, LINES)) == written
