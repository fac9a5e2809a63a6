"""Writes a small data directory as today's code stores it, and beside it what a client reads from it.

    python -m tests.integration.formats.make_fixture NAME

Run it when a stored format changes, and commit the two new files. Never change or remove an older pair: every later
release must open them all. Nothing in the directory expires, so its age never matters.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from skidway.broker.commands.directory import read_raft
from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer
from tests.integration.formats.fixtures import FIXTURES, observe
from tests.waiting import wait_for

_LONG_AGO_MS = 1_000_000_000_000
_FOR_EVER = {"retention.ms": -1, "delete.retention.ms": 2**62}


def fill(broker, admin):
    admin.create_topic("orders", partitions=2, config={**_FOR_EVER, "segment.bytes": 40_000})
    admin.create_topic("empty", config=_FOR_EVER)
    admin.create_topic("deleted")
    for compression in (None, "gzip", "snappy", "lz4", "zstd"):
        with Producer(broker.address, compression=compression) as producer:
            for partition in (0, 1):
                for n in range(3):
                    value = f"{compression} {n} ".encode() * 20
                    producer.send("orders", value, key=b"%d" % n, partition=partition, timestamp_ms=_LONG_AGO_MS + n)
    broker.kill()  # For a second leader epoch.
    broker.start()
    with Producer(broker.address) as producer:
        for n in range(12):  # For several segments, with indexes.
            producer.send("orders", b"%02d" % n * 2500, partition=0, timestamp_ms=_LONG_AGO_MS + 1000 * n).result()
        headers = [("twice", b"1"), ("twice", b""), ("null", None)]
        for key, value in [(None, None), (b"", b""), (b"\xff\x00", "é\x1b[2J\n".encode())]:
            producer.send("orders", value, key=key, headers=headers, partition=1, timestamp_ms=_LONG_AGO_MS)
        producer.send("deleted", b"gone").result()
        admin.delete_topic("deleted")
        _compacted(broker, admin, producer)
        _trimmed(admin, producer)

    with Consumer(broker.address, ["orders", "profiles"], group="billing", auto_commit=False) as consumer:
        wait_for(lambda: consumer.poll(timeout=1), "records")
        consumer.commit()
    admin.seek_group("audit", "orders", 7)
    admin.create_user("ada", certificate=True)
    admin.grant("ada", "read", topic="orders", group="billing")
    for n in range(520):  # Raft takes a snapshot every 500 entries.
        admin.alter_topic("empty", config={"flush.ms": 1000 + n})
    admin.create_topic("after-the-snapshot", partitions=3, config=_FOR_EVER)


def _compacted(broker, admin, producer):
    admin.create_topic("profiles", config={**_FOR_EVER, "cleanup.policy": "compact", "segment.ms": 100})
    for key, value in [(b"ada", b"stale"), (b"bob", b"stale"), (b"eve", b"only"), (b"ada", b"new"), (b"bob", None)]:
        producer.send("profiles", value, key=key, timestamp_ms=_LONG_AGO_MS).result()

    def compacted():
        try:
            return all(b"stale" not in path.read_bytes() for path in broker.data_dir.glob("logs/profiles/*/*.log"))
        except FileNotFoundError:
            return False

    wait_for(compacted, "compaction")


def _trimmed(admin, producer):
    admin.create_topic("trimmed", config={"retention.ms": 1})
    producer.send_many("trimmed", [b"expired"] * 5).result()
    wait_for(lambda: admin.describe_topic("trimmed").partitions[0].log_start_offset == 5, "retention")
    admin.alter_topic("trimmed", config=_FOR_EVER)
    producer.send("trimmed", b"kept", timestamp_ms=_LONG_AGO_MS).result()


def _anonymous(entry):
    if entry.name.endswith("raft.reserve"):  # Only blank space, which a start sets aside again.
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(name):
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        with Cluster(Path(scratch), brokers=1) as cluster, Admin(cluster.address) as admin:
            broker = cluster.nodes[1]
            fill(broker, admin)
            seen = observe(broker.address)
        raft = read_raft(broker.data_dir)
        assert raft.snapshot and raft.entries
        with tarfile.open(FIXTURES / f"{name}.tar.gz", "x:gz") as archive:
            archive.add(broker.data_dir, "node-1", filter=_anonymous)
    (FIXTURES / f"{name}.json").write_text(json.dumps(seen, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
