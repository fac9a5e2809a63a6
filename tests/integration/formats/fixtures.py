"""The data directories that earlier code wrote, and ways to look at a copy of one."""

import hashlib
import tarfile
from pathlib import Path

from skidway.client import Admin
from tests.integration.broker.serving import Stubs

FIXTURES = Path(__file__).with_name("directories")
NAMES = sorted(path.name.removesuffix(".tar.gz") for path in FIXTURES.glob("*.tar.gz"))


def unpack(directory, name="format-1"):
    """Returns the copy, which is where `Cluster(directory, brokers=1)` keeps its data."""
    with tarfile.open(FIXTURES / f"{name}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory / "node-1"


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
        commits = {
            group.name: {
                f"{p.topic}/{p.partition}": p.committed_offset for p in admin.describe_group(group.name).partitions
            }
            for group in admin.list_groups()
        }
        users = {
            user.name: sorted(f"{p.action} {p.resource} {p.pattern}" for p in user.permissions)
            for user in admin.list_users()
        }
        cluster_id = admin.describe_cluster().cluster_id
    return {"cluster_id": cluster_id, "topics": topics, "commits": commits, "users": users}


def _line(record):
    def shown(message, field):
        data = getattr(message, field)
        if len(data) > 40:
            return f"{data[:12]!r}, {len(data)} bytes, SHA-256 {hashlib.sha256(data).hexdigest()[:16]}"
        return repr(data) if message.HasField(field) else "null"

    headers = "".join(f" {header.name}={shown(header, 'value')}" for header in record.headers)
    return f"{record.offset} at {record.timestamp_ms}: {shown(record, 'key')} {shown(record, 'value')}{headers}"
