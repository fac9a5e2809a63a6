"""Seeded nonsense for the ports of a cluster that this module starts: peer, Raft and replication messages, and batches.

    python -m tests.integration.limits.fuzz SEED ROUNDS

It speaks as voter 3, which is down, and as nodes that do not exist. Nodes trust one another, so it tells no lie that
only a leader could: its appends are from past terms, and its snapshots are not this cluster's.
"""

import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import grpc
from google.protobuf.descriptor import FieldDescriptor as Field

from skidway.broker.commands.directory import read_raft
from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer
from skidway.coordinator.metadata.levels import LATEST_LEVEL
from skidway.internal.v1 import metadata_pb2, peer_pb2, raft_pb2
from skidway.v1 import broker_pb2, replication_pb2
from skidway.wire.batch import HEADER_BYTES, assemble, read_header
from skidway.wire.compression import Codec
from skidway.wire.records import decode_records
from tests.integration.broker.serving import Stubs
from tests.integration.limits.lowered import batch_of
from tests.waiting import wait_for, wait_until_in_sync

LINK = "/skidway.internal.v1.PeerService/Link"
REPLICATE = "/skidway.v1.ReplicationService/Replicate"

_RANGES = {
    Field.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT32: (0, 2**32 - 1),
    Field.CPPTYPE_UINT64: (0, 2**64 - 1),
}


class Nonsense:
    def __init__(self, seed, words, own_address):
        self.rng = random.Random(seed)
        self._words = ["", "..", "a/b", "\x00\n", "é" * 3000, "retention.ms", "-1", "__skidway_x", *words]
        # Nodes dial the addresses that they are told, so each is the test's own or cannot be dialled at all.
        self._addresses = [own_address] * 6 + ["", ":", "127.0.0.1:99999"]

    def fill(self, message, leave=()):
        for field in message.DESCRIPTOR.fields:
            if field.name in leave or self.rng.random() < (0.75 if field.containing_oneof else 0.2):
                continue
            held = getattr(message, field.name)
            if field.message_type and field.message_type.GetOptions().map_entry:
                key, value = field.message_type.fields
                held.update({self._value(key): self._value(value) for _ in range(self.rng.randrange(3))})
            elif field.is_repeated:
                for _ in range(self.rng.randrange(4)):
                    self.fill(held.add()) if field.message_type else held.append(self._value(field))
            elif field.message_type:
                held.SetInParent()
                self.fill(held)
            else:
                setattr(message, field.name, self._value(field))
        return message

    def mangle(self, data):
        data = bytearray(data)
        for _ in range(self.rng.randint(1, 3)):
            at = self.rng.randrange(len(data) + 1)
            data[at : at + self.rng.choice([0, 1, 1, 1, 8, len(data)])] = self.rng.randbytes(self.rng.choice([0, 1, 1]))
        return bytes(data)

    def _value(self, field):
        rng = self.rng
        if field.cpp_type in _RANGES:
            low, high = _RANGES[field.cpp_type]
            return rng.choice([low, high, max(low, -1), rng.randrange(100), *[rng.randrange(5)] * 6])
        if field.type == Field.TYPE_STRING:
            return rng.choice(self._addresses if field.name.endswith("address") else self._words)
        if field.type == Field.TYPE_BYTES:
            return rng.randbytes(rng.randrange(12))
        if field.type == Field.TYPE_DOUBLE:
            return rng.choice([0.0, -1.0, 1e300, float("inf"), float("nan")])
        return rng.random() < 0.3 if field.type == Field.TYPE_BOOL else rng.randrange(5)


def deliver(broker, path, messages):
    """On one stream. Returns once the broker has taken them, or has ended the stream."""
    with Stubs(broker.address) as api, suppress(grpc.RpcError):
        list(api.channel.stream_stream(path)(iter(messages), timeout=30))


def check_unharmed(cluster, nodes):
    for node in nodes:
        log = cluster.nodes[node].log()
        assert cluster.nodes[node].pid and "Traceback" not in log, f"node {node}:\n{log[-4000:]}"


def fuzz(directory, seed, rounds):
    with Cluster(directory, brokers=4) as cluster, Admin(cluster.address, timeout=60) as admin:
        for topic in ("kept", "target", "batches"):
            admin.create_topic(topic, partitions=4 if topic == "target" else 1, replicas=3)
        with Producer(cluster.address) as producer:
            producer.send_many("kept", [b"before"])
            producer.send_many("target", [b"before"] * 8)
        cluster_id, topic_id = admin.describe_cluster().cluster_id, admin.describe_topic("target").topic_id
        cluster.nodes[3].stop()
        voter = read_raft(cluster.nodes[3].data_dir).state
        nonsense = Nonsense(seed, ["target", "other", topic_id, topic_id], cluster.nodes[3].address)
        for turn in range(rounds):
            for node in (1, 2, 4):
                messages = [_link(nonsense, cluster_id, voter, node, 100 * turn + n) for n in range(100)]
                deliver(cluster.nodes[node], LINK, [*messages, b"\xff" + nonsense.rng.randbytes(20) + b"\xff" * 11])
                deliver(cluster.nodes[node], REPLICATE, list(_replicates(nonsense, cluster, node, turn)))
                check_unharmed(cluster, (1, 2, 4))
        cluster.nodes[3].start()
        wait_until_in_sync(admin, "kept")
        admin.create_topic("afterwards", replicas=1)
        with Stubs(cluster.nodes[1].address) as api:
            assert api.produce("kept", b"after")[0].offset == 1
            assert [record.value for record in api.read_all("kept")] == [b"before", b"after"]
            _fuzz_batches(nonsense, api, admin, rounds)
        check_unharmed(cluster, cluster.nodes)


def _link(nonsense, cluster_id, voter, receiver, sequence):
    rng = nonsense.rng
    sender = rng.choice([3] * 8 + [-1, 2**31 - 1])
    message = peer_pb2.LinkRequest(cluster_id=cluster_id, sender=sender, incarnation="fuzz", receiver=receiver)
    message.known_level = LATEST_LEVEL
    match rng.choice(["raft", "raft", "status", "request", "request", "snapshot", "rejection"]):
        case "raft":
            raft = raft_pb2.RaftMessage(voters=voter.voters, recipient=receiver, founders=voter.founders, voting=True)
            nonsense.fill(raft, leave=("voters", "recipient", "founders", "term", "voting"))
            if raft.WhichOneof("body") not in ("append", "snapshot_chunk"):
                raft.term = voter.term + rng.randrange(2)
            message.raft = raft.SerializeToString() if rng.random() < 0.8 else rng.randbytes(rng.randrange(40))
        case "status":
            nonsense.fill(message.status).sequence = sequence + 1
        case "request":
            nonsense.fill(message.request, leave=("move",)).id = rng.choice([f"{sequence}"] * 9 + ["", "x" * 100_000])
        case "snapshot":
            change = nonsense.fill(metadata_pb2.Change(), leave=("base_version",))
            message.snapshot = change.SerializeToString() if rng.random() < 0.8 else rng.randbytes(20)
        case "rejection":
            nonsense.fill(message.rejection)
    return message.SerializeToString()


def _replicates(nonsense, cluster, leader, turn):
    check_unharmed(cluster, [leader])
    with Stubs(cluster.nodes[leader].address) as api:
        metadata = api.broker.Metadata(broker_pb2.MetadataRequest(), timeout=30)
    for number in range(20):
        request = nonsense.fill(replication_pb2.ReplicateRequest())
        request.cluster_id, request.leader, request.follower = metadata.cluster_id, leader, 3
        request.broker_epoch = metadata.version
        request.session, request.sequence = divmod(20 * turn + number, 4)  # A wrong count of replies ends a session.
        request.replies_applied = min(request.replies_applied, request.sequence - 1)
        request.max_wait_ms = min(request.max_wait_ms, 0)
        yield request.SerializeToString()


def _fuzz_batches(nonsense, api, admin, rounds):
    """Most have a valid checksum. Each is refused, or else can be read back."""
    rng, accepted = nonsense.rng, 0
    wait_until_in_sync(admin, "batches")
    for _ in range(rounds):
        request = broker_pb2.ProduceStreamRequest()
        for _ in range(200):
            batch = nonsense.mangle(batch_of(b"value" * 3, [("h", b"v"), ("", None)], codec=rng.choice(list(Codec))))
            if len(batch) > HEADER_BYTES and batch[16] == 2 and batch[8:12] < b"\x80" and rng.random() < 0.9:
                batch = assemble(read_header(batch[:8] + len(batch).to_bytes(4) + batch[12:]), batch[HEADER_BYTES:])
            request.batches.add(topic="batches", batch=batch)
        (reply,) = api.broker.ProduceStream(iter([request]), timeout=60)
        for sent, result in zip(request.batches, reply.results, strict=True):
            assert not result.error.outcome_unknown, result
            accepted += 0 if result.HasField("error") else len(decode_records(sent.batch))
    assert 0 < accepted < 100 * rounds
    wait_for(lambda: len(api.read_all("batches")) == accepted, "the accepted batches")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fuzz(Path(scratch), *map(int, sys.argv[1:]))
    print("passed")
