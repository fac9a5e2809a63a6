"""kafkajs, franz-go, the Java client and kcat against three brokers.

The first three each have a program here. With BROKERS FROM TO COUNT it reads COUNT records of topic FROM in a group of
that name, writes each to the same partition of TO, compressed with the codec of the partition's number, and commits.
With BROKERS alone it tries what Skidway lacks, and prints the errors.
"""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from skidway.wire.compression import Codec
from tests.integration.kafka import native
from tests.integration.kafka.clients import Row
from tests.interop.kafka.apache import CACHE, java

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
    for rounds in (1, 2):
        native.write(cluster, name, [row for partition in range(count) for row in rows(partition, program)])
        run(*program(), cluster.kafka_address, name, copy, str(4 * count))
        assert native.commits(admin, name) == dict.fromkeys(range(count), 4 * rounds)
        assert native.read(cluster, copy, count) == [row for p in range(count) for row in rows(p, program) * rounds]
    batches = native.stored_batches(cluster.nodes[1], copy)
    assert {batch.codec for batch in batches} == set(codecs)
    assert all(batch.producer_id >= 0 for batch in batches)


@pytest.mark.parametrize(
    ("program", "errors"),
    [
        (kafkajs, ["Transactional Id authorization failed", "Failed to find group coordinator"]),
        (franz_go, ["UNSUPPORTED_VERSION"]),
        (java_client, ["Skidway does not support transactions", "group.protocol=classic"]),
    ],
    ids=["kafkajs", "franz-go", "java"],
)
def test_a_client_is_refused_what_is_not_built(cluster, program, errors):
    printed = run(*program(), cluster.kafka_address)
    assert all(error in printed for error in errors), printed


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
