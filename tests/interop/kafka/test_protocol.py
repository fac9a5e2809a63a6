"""The codec and the newer versions against Kafka's own Java code."""

import random
import runpy
from pathlib import Path

import pytest

from skidway.wire.kafka import messages
from skidway.wire.kafka.writing import to_bytes
from tests.integration.kafka import native
from tests.interop.kafka.apache import jars, run_tool
from tests.kafka_samples import every_message, sample

HERE = Path(__file__).parent
pytestmark = pytest.mark.timeout(600)


def test_the_generated_messages_are_current():
    generate = runpy.run_path(HERE.parents[2] / "protos" / "kafka_schemas" / "generate.py")["generate"]
    present = {path.name: path.read_text() for path in Path(messages.__file__).parent.glob("*.py")}
    assert present == generate(next(jars().glob("kafka-clients-*.jar"))), "run make generate-kafka"


def test_java_reads_every_message_and_writes_the_same_bytes(tmp_path):
    """Also each with its defaults, since a tagged field that has its default is left out."""
    rng = random.Random(1)
    cases = [
        (kind.__name__, version, to_bytes(message, version).hex())
        for kind, version in every_message()
        for message in (kind(), *(sample(kind, version, rng) for _ in range(5)))
    ]
    (tmp_path / "cases").write_text("".join(f"{name} {version} {data}\n" for name, version, data in cases))
    written = run_tool(HERE / "java" / "Rewrite.java", tmp_path / "cases").splitlines()
    assert [case[:2] for case, data in zip(cases, written, strict=True) if data not in (case[2], "dropped")] == []
    assert written.count("dropped") < len(cases) / 8


def test_javas_idempotent_producer_carries_on_when_its_topic_is_made_again(cluster, admin, name):
    admin.create_topic(name, partitions=4)
    assert run_tool(HERE / "java" / "Remake.java", cluster.kafka_address, name) == "[0, 1, 2, 3]\n[0, 1]\n"
    assert sorted(row.value for row in native.read(cluster, name, 2)) == [b"new%d" % n for n in range(10, 40)]
