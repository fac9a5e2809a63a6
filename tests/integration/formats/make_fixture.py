"""Writes a small data directory with every kind of record and file, and beside it what is read from it.

    python -m tests.integration.formats.make_fixture NAME

Run it when a stored format changes, and commit the two new files. Never change or remove an older pair: every later
release must open them all. Nothing in the directory expires, so its age never matters.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from skidway.broker.commands.set_voters import set_voters
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.files import read_checked
from skidway.broker.storage.layout import DELETED, STATE, find_logs
from skidway.broker.storage.state import LogState
from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer, Security, TopicExistsError
from skidway.coordinator.groups.consumer_protocol import write_assignment
from skidway.coordinator.groups.records import idle_record
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from tests.integration.formats import mirrors, queues, transactions
from tests.integration.formats.fixtures import BROKERS, FIXTURES, SECRET, decipher, observe
from tests.integration.groups import stubs
from tests.integration.kafka.consumer_member import ConsumerMember
from tests.integration.kafka.member import Member, await_coordinator
from tests.integration.kafka.wire import Wire
from tests.waiting import wait_for

_LONG_AGO_MS = 1_000_000_000_000
_LONGEST_SESSION_MS = 1_800_000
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
        stamped = {"cleanup.policy": "", "message.timestamp.type": "LogAppendTime", "preallocate": "true"}
        admin.create_topic("stamped", config=stamped)
        producer.send("stamped", b"dated by the broker", timestamp_ms=_LONG_AGO_MS).result()
        admin.create_topic("full-disk", config={**_FOR_EVER, "segment.bytes": 1024})
        for n in range(3):
            producer.send("full-disk", b"%d" % n * 600, timestamp_ms=_LONG_AGO_MS).result()

    admin.create_user("ada", certificate=True)
    admin.grant("ada", "read", topic="orders", group="billing")
    admin.grant("bob", "write", topic="ord*")
    admin.grant("ada", "mirror", topic="mirrored")
    for n in range(520):  # Raft takes a snapshot every 500 entries.
        admin.alter_topic("empty", config={"flush.ms": 1000 + n})
    admin.create_topic("after-the-snapshot", partitions=3, config=_FOR_EVER)
    with suppress(TopicExistsError):  # A refusal is stored too.
        admin.create_topic("orders")
    admin.delete_user("eve")
    admin.grant("ada", "admin", cluster=True)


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


def _users_with_secrets(directory):
    """A secret is sent only over TLS, so these come first, from a secured run on the same directory."""
    with _Cluster(directory, brokers=1, secure=True) as cluster:
        files = cluster.credentials_dir
        security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
        with Admin(cluster.address, security=security) as admin:
            for user in ("bob", "eve"):
                admin.create_user(user, secret=SECRET)


def _second_broker(cluster, admin):
    """It joins, crashes, is drained and is forgotten, all of which stays in Raft's log."""
    second = cluster.nodes[2]
    second.start()
    admin.create_topic("moved", replicas=2, config={**_FOR_EVER, "min.insync.replicas": 2})
    admin.create_topic("drained", partitions=8, replicas=1, config=_FOR_EVER)

    def in_sync():
        return len(admin.describe_topic("moved").partitions[0].isr)

    second.kill()
    wait_for(lambda: in_sync() == 1, "the broker to be fenced")
    second.start()
    wait_for(lambda: in_sync() == 2, "the broker to catch up")
    admin.alter_topic("moved", replicas=1, reset_config=["min.insync.replicas"])
    wait_for(lambda: not admin.list_moves(), "the move")
    admin.drain(2, throttle=1_000_000)
    wait_for(lambda: not admin.list_moves(), "the drain")
    second.stop()
    wait_for(lambda: len(admin.describe_cluster().brokers) == 1, "the broker to be forgotten")
    admin.delete_topic("drained")


def _standing_throttle(broker):
    rate = [{"name": "leader.replication.throttled.rate", "value": "2000000"}]
    with Wire(broker.kafka_address) as wire:
        reply = wire.call("IncrementalAlterConfigs", 1, resources=[{"resource_type": 4, "configs": rate}])
    assert reply.responses[0].error_code == 0


def _groups(broker, admin):
    """Returns what the members that stay need in order to carry on."""
    with Consumer(broker.address, ["orders", "profiles"], group="billing", auto_commit=False) as consumer:
        wait_for(lambda: consumer.poll(timeout=1), "records")
        consumer.commit()
    for group in ("audit", "deleted"):
        admin.seek_group(group, "orders", 7)
    admin.delete_group("deleted")
    with closing(stubs.Stubs(broker.address)) as api:
        slow = {"session_timeout_ms": _LONGEST_SESSION_MS, "processing_timeout_ms": 86_400_000, "client_name": "app"}
        away = stubs.Member(api, "static", "orders", instance_id="box", **slow)
        away.beat()
        away.beat(leave=True)
        revoking = stubs.Member(api, "rebalancing", "orders", **slow)
        revoking.beat()
        stubs.Member(api, "rebalancing", "orders", **slow).beat()
    with Wire(broker.kafka_address) as wire:
        await_coordinator(wire, "classic")
        classic = Member(wire, "classic", "orders", "box")
        classic.join(protocols=("range", "sticky"), session_timeout_ms=_LONGEST_SESSION_MS)
        classic.sync({classic.id: write_assignment({"orders": [0, 1]})})
        assert classic.commit(3, metadata="a note") == 0
        await_coordinator(wire, "consumers")
        consumer = ConsumerMember(wire, "consumers", "orders", "kafka", "box")
        assert consumer.join(subscribed_topic_regex="pro.*", server_assignor="range", rack_id="east") == 0
        assert consumer.acknowledge() == 0

    def counted():
        key = idle_record("audit", None).key
        return any(key in path.read_bytes() for path in broker.data_dir.glob(f"logs/{COMMITS_TOPIC}/*/*.log"))

    wait_for(counted, "the idle time to be stored")
    return {
        "classic": [classic.id, classic.generation],
        "rebalancing": [revoking.id, revoking.reply.member_epoch],
        "consumers": [consumer.id, consumer.epoch],
    }


def _interrupt_work(directory):
    """Leaves the files that a crash leaves only if it falls within a step of a few microseconds."""
    with closing(RealDisk(directory, read_only=True)) as disk:
        names = {name.topic: name for name in find_logs(disk)[0]}
        compacted, full = (
            LogState.decode(names[topic], read_checked(disk, f"{names[topic].directory}/{STATE}"))
            for topic in ("profiles", "full-disk")
        )
    # A compaction that is committed, but whose segment does not have its final name yet.
    (directory / compacted.segments[0].final_path).rename(directory / compacted.segments[0].staged_path)
    # Retention on a full disk.
    log = directory / full.name.directory
    (directory / full.segments[0].path).unlink()
    (log / f"{full.segments[1].base_offset:020}.{full.cuts}.start").touch()
    shutil.copytree(log, log.with_name(f"{'0' * 32}-0-0{DELETED}"))
    for leftover in ("state.next", "state.tmp", "99.trash", f"{0:020}.99.swap", f"{0:020}.99.swap.idx"):
        (log / leftover).write_bytes(b"unfinished")


def _anonymous(entry):
    if entry.name.endswith("raft.reserve"):  # Only blank space, which a start sets aside again.
        return None
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


class _Cluster(Cluster):
    def _broker(self, settings):
        return super()._broker(settings | {"rack": f"rack-{settings['node-id']}", "commit-retention": "200s"})


def main(name):
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        _users_with_secrets(scratch)
        cluster = _Cluster(scratch, brokers=2)
        broker = cluster.nodes[1]
        with ExitStack() as stack, Admin(broker.address) as admin:
            stack.push(cluster)  # Entering it would start the second broker too.
            broker.start()
            fill(broker, admin)
            _second_broker(cluster, admin)
            _standing_throttle(broker)
            members = _groups(broker, admin)
            mirrors.fill(broker, admin, _LONG_AGO_MS)
            members["lease"] = queues.fill(broker, admin, _LONG_AGO_MS)
            members["transactional"] = transactions.fill(broker, admin, _LONG_AGO_MS)
            with Producer(broker.address) as producer:
                producer.send("trimmed", b"after the last state", timestamp_ms=_LONG_AGO_MS).result()
            broker.kill()
            _interrupt_work(broker.data_dir)
            shutil.copytree(broker.data_dir, scratch / "crashed")
            broker.start()
            seen = observe(broker.address)
        assert seen["topics"]["full-disk"]["partitions"][0]["start"] > 0
        shutil.copytree(broker.data_dir, scratch / "stopped")
        set_voters(voters="1@a:1,2@b:1,3@c:1", data_dir=shutil.copytree(broker.data_dir, scratch / "seeded"))
        with tarfile.open(FIXTURES / f"{name}.tar.gz", "x:gz") as archive:
            for state in BROKERS:
                archive.add(scratch / state, state, filter=_anonymous)
        described = {"seen": seen, "unseen": decipher(broker.data_dir), "members": members}
    (FIXTURES / f"{name}.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
