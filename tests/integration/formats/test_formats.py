"""Every directory that was ever written opens whole, and one from a later release is refused untouched."""

import json
import sqlite3
import struct
import zlib
from contextlib import closing

import pytest

from skidway.broker.storage.files import envelop
from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.client import Producer
from skidway.coordinator.raft.sqlite_store import _checksum
from skidway.internal.v1.metadata_pb2 import Change
from tests.integration.broker.serving import refusal
from tests.integration.formats.fixtures import FIXTURES, NAMES, contents, observe, unpack

LATER = 1000


@pytest.mark.parametrize("name", sorted({"format-1", *NAMES}))
def test_a_stored_directory_opens_whole_and_carries_on(tmp_path, name):
    unpack(tmp_path, name)
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    with Cluster(tmp_path, brokers=1) as cluster:
        broker = cluster.nodes[1]
        assert observe(broker.address) == expected
        cluster.kill()
        cluster.start()
        assert observe(broker.address) == expected
        with Producer(broker.address) as producer:
            for topic, described in expected["topics"].items():
                receipt = producer.send(topic, b"new", key=b"new", partition=0).result()
                assert receipt.offset == described["partitions"][0]["end"]
    assert {json.loads(line)["level"] for line in broker.log().splitlines()}.isdisjoint({"error", "critical"})
    assert "repair" not in broker.log() and "rebuilding" not in broker.log()


def checked_file(pattern):
    def make_newer(directory):
        path = max(directory.glob(pattern))
        path.write_bytes(envelop(b"whatever a later release stores", LATER))

    return make_newer


def raft_mark(directory):
    fields = struct.pack(">IQ", LATER, 0)
    (directory / "raft/raft.mark").write_bytes(fields + zlib.crc32(fields).to_bytes(4))


def raft_row(table, columns, change):
    def make_newer(directory):
        with closing(sqlite3.connect(directory / "raft/raft.db")) as database, database:
            row = change(*database.execute(f"SELECT {columns} FROM {table} ORDER BY 1 DESC").fetchone())
            database.execute(f"REPLACE INTO {table} VALUES (?, ?, ?, ?)", (*row, _checksum(*row)))

    return make_newer


def newer_change(index, term, payload):
    change = Change.FromString(payload)
    change.format = LATER
    return index, term, change.SerializeToString()


NEWER = {
    "identity": checked_file("identity"),
    "clean-stop": checked_file("clean-stop"),
    "checkpoint": checked_file("checkpoint"),
    "the last log's state": checked_file("logs/*/*/state"),
    "Raft mark": raft_mark,
    "Raft state": raft_row("state", "id, format, body", lambda key, _, body: (key, LATER, body)),
    "metadata snapshot": raft_row("snapshot", "log_index, term, data", newer_change),
    "metadata entry": raft_row("entries", "log_index, term, payload", newer_change),
}


@pytest.mark.parametrize("part", NEWER)
def test_a_directory_with_a_part_of_a_newer_format_is_refused_untouched(tmp_path, part):
    directory = unpack(tmp_path)
    NEWER[part](directory)
    with max(directory.glob("logs/orders/*/*.log")).open("ab") as segment:
        segment.write(b"a torn tail, which a start would cut")
    before = contents(directory)
    with reserve_port() as port:
        said = refusal("serve", "--data-dir", directory, "--listen", f"127.0.0.1:{port.getsockname()[1]}")
    assert f"has format {LATER}" in said
    assert contents(directory) == before
