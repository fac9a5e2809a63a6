"""Every directory that was ever written opens whole, and one from a later release is refused untouched."""

import json
import sqlite3
import struct
import zlib
from contextlib import closing

import pytest
from google.protobuf.message import Message

from skidway.broker.commands.directory import read_raft
from skidway.broker.storage.files import envelop
from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, AuthenticationError, Producer, Security
from skidway.coordinator.groups.consumer_protocol import assigned_partitions
from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.metadata.scram import derive
from skidway.coordinator.raft.sqlite_store import _checksum
from skidway.internal.v1 import group_state_pb2 as groups
from skidway.internal.v1.metadata_pb2 import Change
from skidway.internal.v1.transaction_state_pb2 import StoredTransaction
from skidway.v1 import admin_pb2
from tests.integration.broker.serving import refusal
from tests.integration.formats import mirrors, queues, transactions
from tests.integration.formats.fixtures import (
    BROKERS,
    NAMES,
    SECRET,
    contents,
    decipher,
    expected,
    group_records,
    images,
    observe,
    unpack,
)
from tests.integration.groups import stubs
from tests.integration.kafka.consumer_member import ConsumerMember, describe
from tests.integration.kafka.member import Member, await_coordinator, fetch_commits
from tests.integration.kafka.wire import Wire

LATER = 1000
LASTING = [
    *("identity", "clean-stop", "checkpoint", "raft/raft.db", "raft/raft.mark", "raft.one-voter"),
    *(f"logs/*/*/{name}" for name in ("state", "*.log", "*.idx", "*.aborts", "*.start")),
]
UNFINISHED = [
    *("seed", "logs/*/*.deleted"),
    *(f"logs/*/*/*.{end}" for end in ("tmp", "next", "swap", "swap.idx", "trash")),
]
GROUP_VALUES = {
    "commit": groups.StoredCommit,
    "member": groups.StoredMember,
    "classic_member": groups.StoredClassicMember,
    "idleness": groups.StoredIdleness,
    "producer": groups.StoredPending,
    "probe": None,
}


every_fixture = pytest.mark.parametrize("name", sorted({"format-1", *NAMES}))


@every_fixture
@pytest.mark.parametrize("state", BROKERS)
def test_a_stored_directory_opens_whole_and_carries_on(tmp_path, name, state):
    unpack(tmp_path, name, state)
    seen = expected(name)["seen"]
    with Cluster(tmp_path, brokers=BROKERS[state]) as cluster:
        broker = cluster.nodes[1]
        assert observe(broker.address) == seen
        cluster.kill()
        cluster.start()
        assert observe(broker.address) == seen
        with Producer(broker.address) as producer, Admin(broker.address) as admin:
            for topic, described in seen["topics"].items():
                if topic == "mirrored":
                    assert admin.promote_topic(topic)
                receipt = producer.send(topic, b"new", key=b"new", partition=0).result()
                assert receipt.offset == described["partitions"][0]["end"]
    assert [line for line in broker.log().splitlines() if json.loads(line)["level"] in ("error", "critical")] == []
    assert "repair" not in broker.log() and "rebuilding" not in broker.log()
    assert [path for pattern in UNFINISHED for path in broker.data_dir.glob(pattern)] == []


@every_fixture
def test_what_no_client_can_read_is_understood_as_it_was(tmp_path, name):
    assert decipher(unpack(tmp_path, name)) == expected(name)["unseen"]


@every_fixture
def test_stored_members_carry_on_where_they_were(tmp_path, name):
    unpack(tmp_path, name)
    members = expected(name)["members"]
    with Cluster(tmp_path, brokers=1) as cluster:
        with Wire(cluster.kafka_address) as wire:
            await_coordinator(wire, "classic")
            classic = Member(wire, "classic", "orders", "box")
            classic.id, classic.generation = members["classic"]
            error, assignment = classic.sync()
            assert (error, assigned_partitions(assignment)) == (0, [("orders", 0), ("orders", 1)])
            assert fetch_commits(wire, "classic") == (0, [("orders", 0, 3, 0, "a note", 0)])
            group = wire.call("DescribeGroups", 4, groups=["classic"]).groups[0]
            assert (group.protocol_data, group.members[0].client_host) == ("range", "/127.0.0.1")
            if name != "format-1":
                await_coordinator(wire, "consumers")
                consumer = ConsumerMember(wire, "consumers", "orders", None, "box")
                consumer.id, consumer.epoch = members["consumers"]
                assert (consumer.beat(), consumer.reply.assignment) == (0, None)
                (shown,) = describe(wire, "consumers").members
                assert {topic.topic_name for topic in shown.assignment.topic_partitions} == {"orders", "profiles"}
                with Admin(cluster.address) as admin:
                    queues.check(cluster.nodes[1], admin, members["lease"])
                    mirrors.check(cluster.nodes[1], admin)
        with closing(stubs.Stubs(cluster.address)) as api:
            revoking = stubs.Member(api, "rebalancing", "orders")
            revoking.id, revoking.reply.member_epoch = members["rebalancing"]
            assert len(revoking.beat()) == 1
            assert api.describe("rebalancing").group.state == admin_pb2.GROUP_STATE_REBALANCING
            revoking.beat()
            assert api.describe("rebalancing").group.state == admin_pb2.GROUP_STATE_STABLE
        if name != "format-1":
            transactions.check(cluster.nodes[1], *members["transactional"])


@every_fixture
def test_a_stored_secret_still_logs_in_and_permissions_still_hold(tmp_path, name):
    verifiers = images(unpack(tmp_path, name))[-1].users["bob"].verifiers
    assert [v.hash for v in verifiers] == ["sha256", "sha512"]
    assert all(v == derive(v.hash, SECRET.encode(), v.salt, v.iterations) for v in verifiers)
    with Cluster(tmp_path, brokers=1, secure=True) as cluster:

        def topics_of(user, secret):
            security = Security(ca_file=cluster.credentials_dir / "ca.crt", user=user, secret=secret)
            with Admin(cluster.address, security=security) as admin:
                return [topic.name for topic in admin.list_topics()]

        assert topics_of("bob", SECRET) == ["orders"]
        for user, secret in [("bob", "another secret"), ("eve", SECRET)]:
            with pytest.raises(AuthenticationError):
                topics_of(user, secret)


def test_the_fixtures_hold_every_kind_of_file(tmp_path):
    directories = [unpack(tmp_path / name / state, name, state) for name in NAMES for state in BROKERS]
    patterns = [*LASTING, *UNFINISHED]
    assert [pattern for pattern in patterns if not any(any(d.glob(pattern)) for d in directories)] == []


def test_the_fixtures_hold_every_stored_field(tmp_path):
    """After adding one, have `make_fixture` store it, and make another fixture."""
    stored = []
    for name in NAMES:
        directory = unpack(tmp_path / name, name)
        raft = read_raft(directory)
        stored += map(Change.FromString, [raft.snapshot.data, *(e.payload for e in raft.entries if e.payload)])
        for key, value in group_records(directory):
            stored.append(groups.GroupKey.FromString(key[1:]))
            if value and (kind := GROUP_VALUES[stored[-1].WhichOneof("kind")]):
                stored.append(kind.FromString(value[1:]))
        values = [value for key, value in group_records(directory, TRANSACTIONS_TOPIC) if key[1:]]
        stored += (StoredTransaction.FromString(value[1:]) for value in values)
    kinds = [Change, StoredTransaction, groups.GroupKey, *filter(None, GROUP_VALUES.values())]
    declared = {field for kind in kinds for field in declared_fields(kind.DESCRIPTOR)}
    assert declared - {field for message in stored for field in filled_fields(message)} == set()


def is_nested(field):
    return field.message_type is not None and not field.message_type.GetOptions().map_entry


def declared_fields(descriptor):
    for field in descriptor.fields:
        yield field.full_name
        if is_nested(field):
            yield from declared_fields(field.message_type)


def filled_fields(message):
    for field, value in message.ListFields():
        yield field.full_name
        if is_nested(field):
            for inner in [value] if isinstance(value, Message) else value:
                yield from filled_fields(inner)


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
