"""The data directories that earlier code wrote, and ways to look at a copy of one."""

import hashlib
import itertools
import json
import tarfile
from contextlib import closing
from pathlib import Path

from skidway.broker.commands.directory import read_raft
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.files import read_checked
from skidway.broker.storage.inspect import read_batches
from skidway.broker.storage.layout import STATE, find_logs
from skidway.broker.storage.state import LogState
from skidway.client import Admin
from skidway.coordinator.groups import records
from skidway.coordinator.metadata.changes import apply_change, decode_snapshot
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.coordinator.state_machine import StateRecord
from skidway.v1 import group_pb2, group_pb2_grpc
from skidway.wire.records import decode_records
from tests.integration.broker.serving import Stubs

FIXTURES = Path(__file__).with_name("directories")
NAMES = sorted(path.name.removesuffix(".tar.gz") for path in FIXTURES.glob("*.tar.gz"))
BROKERS = {"stopped": 1, "crashed": 1, "seeded": 3}
"""Each fixture holds one node's directory in these states, which open in a cluster of this size."""
SECRET = "the secret of bob"


def unpack(directory, name="format-1", state="stopped"):
    """Returns the copy, which is where `Cluster(directory)` keeps the data of its first broker."""
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it since 3.11.4.
        archive.extractall(directory, [m for m in archive if m.name.split("/")[0] == state])
    return (directory / state).rename(directory / "node-1")


def expected(name="format-1"):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def contents(directory):
    """Every name under the directory, with its bytes and when it was last changed."""
    paths = [directory, *directory.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def observe(address):
    """All that clients can read. What a later release may add to a description is left out."""
    with Admin(address) as admin, Stubs(address) as api:
        topics = {}
        for summary in admin.list_topics():
            topic = admin.describe_topic(summary.name)
            topics[topic.name] = {
                "id": topic.topic_id,
                "config": {name: topic.config[name] for name in topic.overridden},
                "partitions": [
                    {
                        "start": p.log_start_offset,
                        "end": p.high_watermark,
                        "records": list(map(_line, api.read_all(topic.name, p.partition, p.log_start_offset))),
                    }
                    for p in topic.partitions
                ],
            }
        groups = {group.name: _group(admin, api, group) for group in admin.list_groups()}
        users = {
            user.name: {
                "secret": user.has_secret,
                "certificate": user.certificate,
                "permissions": sorted(f"{p.action} {p.resource} {p.pattern}" for p in user.permissions),
            }
            for user in admin.list_users()
        }
        cluster_id = admin.describe_cluster().cluster_id
    return {"cluster_id": cluster_id, "topics": topics, "groups": groups, "users": users}


def decipher(directory):
    """What a stopped broker's directory holds that no client can read."""
    changes = map(records.decode, {record.key: record for record in group_records(directory)}.values())
    idle_ms = {change.group: change.idle_ms for change in changes if isinstance(change, records.IdleChange)}
    with closing(RealDisk(directory, read_only=True)) as disk:
        name = min(name for name in find_logs(disk)[0] if name.topic == "orders")
        state = LogState.decode(name, read_checked(disk, f"{name.directory}/{STATE}"))
    return {
        "idle_ms": idle_ms,
        "epochs": [list(entry) for entry in state.epochs.entries],
        "retriable_offsets": sorted(state.producers.retriable_offsets()),
        "history": [line for line, _ in itertools.groupby(map(_placement, images(directory)))],
    }


def group_records(directory, topic=COMMITS_TOPIC):
    with closing(RealDisk(directory, read_only=True)) as disk:
        names = [name for name in find_logs(disk)[0] if name.topic == topic]
        batches = [batch for name in names for _, batch in read_batches(disk, name)]
    return [StateRecord(record.key, record.value) for batch in batches for record in decode_records(batch)]


def images(directory):
    """The metadata as of Raft's snapshot, and after each entry."""
    raft = read_raft(directory)
    payloads = [entry.payload for entry in raft.entries if entry.payload is not None]
    return list(itertools.accumulate(payloads, apply_change, initial=decode_snapshot(raft.snapshot.data)))


def _placement(image):
    brokers = [f"{b.node_id} {b.state.name} in {b.rack}{' draining' * b.draining}" for b in image.brokers.values()]
    fields = ("leader", "replicas", "isr", "eligible", "crashed", "origin", "target")
    partitions = [
        " ".join(f"{field}={value}" for field in fields if (value := getattr(partition, field)))
        for topic, partition in image.partitions()
        if topic.name == "moved"
    ]
    return "; ".join([*brokers, *partitions, f"throttle {image.move_throttle}"])


def _group(admin, api, summary):
    group = admin.describe_group(summary.name)
    request = group_pb2.ListCommitsRequest(group=summary.name)
    commits = group_pb2_grpc.GroupServiceStub(api.channel).ListCommits(request, timeout=60).offsets
    return {
        "state": summary.state,
        "members": [[m.member_id, m.instance_id, m.client_name, m.topics, m.away] for m in group.members],
        "owners": {f"{p.topic}/{p.partition}": p.member_id for p in group.partitions if p.member_id},
        "commits": {f"{c.topic}/{c.partition}": [c.offset, c.metadata] for c in commits},
    }


def _line(record):
    def shown(message, field):
        data = getattr(message, field)
        if len(data) > 40:
            return f"{data[:12]!r}, {len(data)} bytes, SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"
        return repr(data) if message.HasField(field) else "null"

    headers = "".join(f" {header.name}={shown(header, 'value')}" for header in record.headers)
    return f"{record.offset} at {record.timestamp_ms}: {shown(record, 'key')} {shown(record, 'value')}{headers}"
