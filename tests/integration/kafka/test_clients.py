"""The three Python clients against three brokers."""

import pytest

from skidway.wire.compression import Codec
from tests.integration.kafka import native
from tests.integration.kafka.clients import CLIENTS, Confluent, Row
from tests.waiting import wait_for

each_client = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)

AWKWARD = [
    Row(0, None, b"no key"),
    Row(0, b"", b"empty key"),
    Row(0, b"null value", None),
    Row(0, b"empty value", b""),
    Row(0, b"k", b"\x00\xff", (("h", b"1"), ("h", b"2"), ("empty", b""), ("ünï", b"\xff"))),
    Row(0, b"large", bytes(range(256)) * 2000, timestamp_ms=1),
]
NULLS = [Row(0, None, None), Row(0, b"k", b"v", (("null", None), ("null", b"")))]


@each_client
def test_a_group_reads_what_was_produced_and_resumes_from_its_commits(cluster, admin, name, client):
    admin.create_topic(name, partitions=6)
    first = [Row(n % 6, b"k%d" % n, b"v%d" % n) for n in range(600)]
    assert client.produce(cluster.kafka_address, name, first) == [(n % 6, n // 6) for n in range(600)]
    read = client.consume(cluster.kafka_address, name, name, 600)
    assert sorted(read, key=lambda row: row.partition) == sorted(first, key=lambda row: row.partition)
    assert native.commits(admin, name) == dict.fromkeys(range(6), 100)

    second = [Row(partition, None, b"later") for partition in range(6)]
    native.write(cluster, name, second)
    assert sorted(client.consume(cluster.kafka_address, name, name, 6)) == second


@each_client
def test_records_read_the_same_over_either_protocol(cluster, name, client):
    written = AWKWARD + NULLS if client is Confluent else AWKWARD  # The others refuse to send these.
    client.produce(cluster.kafka_address, name, written)  # Creates the topic.
    native.write(cluster, name, AWKWARD + NULLS)
    expected = written + AWKWARD + NULLS
    assert native.read(cluster, name) == expected
    assert client.consume(cluster.kafka_address, name, name, len(expected)) == expected


@each_client
def test_every_codec_really_compresses(cluster, admin, name, client):
    admin.create_topic(name, partitions=1)
    rows = [Row(0, b"%d" % n, b"compressible " * 100) for n in range(20)]
    codecs = [codec for codec in Codec if codec is not Codec.NONE]
    for codec in codecs:
        client.produce(cluster.kafka_address, name, rows, codec.name.lower())
    batches = native.stored_batches(cluster.nodes[1], name)
    assert all(batch.codec is codecs[batch.base_offset // 20] for batch in batches)
    assert all(batch.producer_id >= 0 for batch in batches)
    assert sum(batch.size for batch in batches) < len(codecs) * 20 * 1300 / 4
    assert native.read(cluster, name) == rows * len(codecs)
    assert client.consume(cluster.kafka_address, name, name, 20 * len(codecs)) == rows * len(codecs)


def test_every_client_sends_a_key_to_the_same_partition(cluster, admin, name):
    admin.create_topic(name, partitions=12)
    keys = [b"", "ключ".encode(), *(b"key-%d" % n for n in range(998))]
    rows = [Row(None, key, b"v") for key in keys]
    expected = native.write(cluster, name, rows)
    for client in CLIENTS.values():
        assert [partition for partition, _ in client.produce(cluster.kafka_address, name, rows)] == expected


def test_every_client_reads_across_what_compaction_removed(cluster, admin, name):
    settings = {"cleanup.policy": "compact", "segment.bytes": 1024, "segment.ms": 100}
    admin.create_topic(name, partitions=1, config=settings)
    kept = [Row(0, b"first", b"1"), Row(0, b"empty", b""), Row(0, b"same", b"x" * 600), Row(0, b"last", b"2")]
    for row in [*kept[:2], *[kept[2]] * 10, kept[3]]:
        native.write(cluster, name, [row])
    wait_for(lambda: native.read(cluster, name) == kept, "compaction")
    for label, client in CLIENTS.items():
        assert client.consume(cluster.kafka_address, name, name + label, len(kept)) == kept
