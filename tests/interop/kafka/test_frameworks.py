"""FastStream and Quix Streams. They pin their own Kafka clients, so they get an environment of their own."""

import hashlib
import json
import sys
from pathlib import Path

import pytest

from skidway.client import Consumer, Producer
from tests.integration.kafka import native
from tests.interop.kafka.apache import CACHE
from tests.interop.kafka.test_other_clients import run
from tests.interop.programs import running
from tests.waiting import wait_for

PROGRAMS = Path(__file__).parent / "python"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def python():
    requirements = PROGRAMS / "requirements.txt"
    home = CACHE / f"frameworks-{hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]}"
    if not (home / "installed").exists():
        run(sys.executable, "-m", "venv", "--clear", "--without-pip", home)
        pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
        run(*pip, "install", "--quiet", "--no-compile", "--requirement", requirements, timeout=400)
        (home / "installed").touch()
    return home / "bin" / "python"


def write(cluster, topic, values):
    with Producer(cluster.address) as producer:
        producer.send_many(topic, values)


def read(cluster, topic):
    with Consumer(cluster.address, [topic], to_end=True) as consumer:
        return [(record.key, record.value) for record in consumer]


@pytest.mark.parametrize("client", ["kafka", "confluent"])
def test_a_faststream_service_handles_records_publishes_and_commits(cluster, admin, name, python, client):
    for topic in (name, f"{name}-out"):
        admin.create_topic(topic)
    write(cluster, name, ["one", "two"])
    with running(python, PROGRAMS / "shout.py", cluster.kafka_address, name, client) as service:
        wait_for(lambda: [value for _, value in read(cluster, f"{name}-out")] == [b"ONE", b"TWO"], "replies", step=0.2)
        assert service.interrupt() == 0
    assert native.commits(admin, name) == {0: 2}


def test_quix_streams_regroups_sums_and_restores_its_state_from_the_changelog(cluster, admin, name, python, tmp_path):
    def totals(state, *orders):
        write(cluster, name, [json.dumps({"item": item, "amount": amount}) for item, amount in orders])
        run(python, PROGRAMS / "totals.py", cluster.kafka_address, name, tmp_path / state, str(len(orders)))
        return {key: json.loads(value)["total"] for key, value in read(cluster, f"{name}-out")}

    admin.create_topic(name, partitions=2)
    assert totals("first", ("tea", 1), ("jam", 2), ("tea", 4)) == {b"tea": 5, b"jam": 2}
    assert totals("second", ("jam", 8)) == {b"tea": 5, b"jam": 10}
