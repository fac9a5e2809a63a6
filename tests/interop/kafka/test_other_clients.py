"""kafkajs, franz-go, the Java client and kcat against three brokers.

The first three each have a program here. With BROKERS FROM TO COUNT it reads COUNT records of topic FROM in a group of
that name, writes each to the same partition of TO, compressed with the codec of the partition's number, and commits.
A fifth argument is the group protocol.
"""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from skidway.client import Admin, Producer
from skidway.wire.compression import Codec
from tests.integration.kafka import native
from tests.integration.kafka.clients import Row
from tests.integration.kafka.consumer_member import describe
from tests.integration.kafka.wire import Wire
from tests.interop.kafka.apache import CACHE, java
from tests.interop.programs import running
from tests.waiting import wait_for

HERE = Path(__file__).parent
pytestmark = pytest.mark.timeout(600)


def run(*command, timeout=90, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def kafkajs():
    directory = shutil.copytree(HERE / "kafkajs", CACHE / "kafkajs", dirs_exist_ok=True)
    run("npm", "install", "--no-audit", "--no-fund", "--prefer-offline", cwd=directory, timeout=400)
    return ["node", directory / "copy.js"]


@cache
def franz_go():
    run("go", "build", "-o", CACHE / "franz-go", cwd=HERE / "franz-go", timeout=400)
    return [CACHE / "franz-go"]


def java_client():
    return java(HERE / "java" / "Copy.java")


def rows(partition, program):
    null = () if program is kafkajs else (("null", None),)  # kafkajs cannot send one.
    padding = b"compressible " * 50  # Some clients send a batch as it is if compression does not shrink it.
    return [
        Row(partition, None, padding),
        Row(partition, b"", b""),
        Row(partition, b"null value", None),
        Row(partition, b"k", b"\x00\xff", (("h", b"1"), ("h", b"2"), ("empty", b""), ("ünï", b"\xff"), *null)),
    ]


@pytest.mark.parametrize(
    ("program", "codecs"),
    [(kafkajs, [Codec.NONE, Codec.GZIP]), (franz_go, list(Codec)), (java_client, list(Codec))],
    ids=["kafkajs", "franz-go", "java"],
)
def test_a_client_copies_records_exactly_and_resumes_from_its_commits(cluster, admin, name, program, codecs):
    copy, count = name + "-copy", len(codecs)
    for topic in (name, copy):
        admin.create_topic(topic, partitions=count)
    for rounds, protocol in enumerate(["classic", "classic" if program is kafkajs else "consumer"], 1):
        native.write(cluster, name, [row for partition in range(count) for row in rows(partition, program)])
        run(*program(), cluster.kafka_address, name, copy, str(4 * count), protocol)
        assert native.commits(admin, name) == dict.fromkeys(range(count), 4 * rounds)
        assert native.read(cluster, copy, count) == [row for p in range(count) for row in rows(p, program) * rounds]
    batches = native.stored_batches(cluster.nodes[1], copy)
    assert {batch.codec for batch in batches} == set(codecs)
    assert all(batch.producer_id >= 0 for batch in batches)


def test_java_and_franz_go_share_a_group_of_the_consumer_protocol_while_its_coordinator_is_killed(skidway_cluster):
    cluster, count = skidway_cluster, 4
    arguments = (cluster.kafka_address, "t", "copy", "1000", "consumer")

    def members():
        with Wire(cluster.nodes[admin.describe_group("t").coordinator].kafka_address) as wire:
            found = describe(wire, "t").members
        return [(m.member_id, [p for topic in m.assignment.topic_partitions for p in topic.partitions]) for m in found]

    def copy(offset):
        with Producer(cluster.address) as producer:
            for partition in range(count):
                producer.send("t", b"%d" % offset, partition=partition).result()
        wait_for(lambda: native.commits(admin, "t") == dict.fromkeys(range(count), offset + 1), "the commits")

    with Admin(cluster.address) as admin:
        for topic in ("t", "copy"):
            admin.create_topic(topic, partitions=count)
        admin.seek_group("t", "t", "earliest")
        with running(*java_client(), *arguments), running(*franz_go(), *arguments):
            wait_for(lambda: [len(held) for _, held in members()] == [2, 2], "both to have partitions")
            copy(0)
            before = members()
            coordinator = cluster.nodes[admin.describe_group("t").coordinator]
            coordinator.kill()
            copy(1)
            assert members() == before
        coordinator.start()
        assert [row.value for row in native.read(cluster, "copy", count)] == [b"0", b"1"] * count


def test_kcat_compresses_reads_in_a_group_and_commits(cluster, admin, name):
    kcat = [shutil.which("kcat") or pytest.fail("kcat is not on the PATH: install it"), "-b", cluster.kafka_address]
    admin.create_topic(name, partitions=len(Codec))
    assert "3 brokers" in run(*kcat, "-L", "-t", name)
    value = "compressible " * 50
    for codec in Codec:
        options = ["-p", str(codec.value), "-X", f"compression.codec={codec.name.lower()}", "-H", "h=1", "-H", "h=2"]
        run(*kcat, "-P", "-t", name, "-K:", "-X", "enable.idempotence=true", *options, input=f"k:{value}\n")
    written = [row[:4] for row in native.read(cluster, name, len(Codec))]
    assert written == [(codec.value, b"k", value.encode(), (("h", b"1"), ("h", b"2"))) for codec in Codec]
    assert [batch.codec for batch in native.stored_batches(cluster.nodes[1], name)] == list(Codec)

    consume = [*kcat, "-G", name, "-X", "auto.offset.reset=earliest", "-e", "-Z", "-f", r"%p %o %k %S %h\n", name]
    assert sorted(run(*consume).splitlines()) == [f"{codec.value} 0 k {len(value)} h=1,h=2" for codec in Codec]
    assert native.commits(admin, name) == dict.fromkeys(range(len(Codec)), 1)
    native.write(cluster, name, [Row(2, None, None, (("null", None),))])
    assert run(*consume) == "2 1 NULL -1 null=NULL\n"
