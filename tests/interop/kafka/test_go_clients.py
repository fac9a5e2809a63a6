"""Sarama and kafka-go. test_other_clients.py has franz-go."""

from functools import cache
from pathlib import Path

import pytest

from skidway.wire.compression import Codec
from tests.integration.kafka import native
from tests.interop.kafka.apache import CACHE
from tests.interop.kafka.test_other_clients import run

pytestmark = pytest.mark.timeout(600)


@cache
def build(directory, modules="go.mod"):
    program = CACHE / f"{directory}-{modules.removesuffix('.mod')}"
    run("go", "build", "-modfile", modules, "-o", program, cwd=Path(__file__).parent / directory, timeout=400)
    return program


@pytest.mark.parametrize(
    ("modules", "release"), [*(("old.mod", r) for r in ("1.1.0", "2.4.0", "2.8.0", "3.6.0")), ("go.mod", "newest")]
)
def test_sarama_writes_reads_in_a_group_and_administers(cluster, name, modules, release):
    printed = run(build("sarama", modules), cluster.kafka_address, release, name)
    assert printed == "read a b c, committed 3, retention.ms=5000000\n"


def test_kafka_go_writes_with_every_codec_reads_in_a_group_and_administers(cluster, admin, name):
    values = ["uncompressed", "gzip", "snappy", "lz4", "zstd"]
    printed = run(build("kafka-go"), cluster.kafka_address, name).splitlines()
    assert printed == [*(f"{offset} k {value} 1" for offset, value in enumerate(values)), "Stable [0]", "0 5"]
    assert [batch.codec for batch in native.stored_batches(cluster.nodes[1], name)] == list(Codec)
    assert native.commits(admin, name) == {0: 5}
    assert admin.describe_topic(name).config["retention.ms"] == "5000000"
