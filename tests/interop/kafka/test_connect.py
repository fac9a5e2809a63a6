"""Kafka Connect in distributed mode, which keeps its connectors, their offsets and their status in topics."""

import json
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest

from skidway.broker.testing._ports import reserve_port
from tests.integration.kafka import native
from tests.interop.kafka.apache import CONNECT, java, write_properties
from tests.interop.programs import running
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)

STRINGS = "org.apache.kafka.connect.storage.StringConverter"


@contextmanager
def worker(cluster, name, directory):
    """Yields the program, and a function that calls its REST API and gives None while that is not ready."""

    def call(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers, method = {"Content-Type": "application/json"}, "GET" if body is None else "PUT"
        try:
            with urllib.request.urlopen(urllib.request.Request(url + path, data, headers, method=method)) as reply:
                return json.load(reply)
        except OSError:
            return None

    with reserve_port() as reserved:
        port = reserved.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        settings = {
            "bootstrap.servers": cluster.kafka_address,
            "group.id": name,
            "listeners": url,
            "key.converter": STRINGS,
            "value.converter": STRINGS,
            **{f"{kind}.storage.topic": f"{name}-{kind}" for kind in ("config", "offset", "status")},
            "offset.flush.interval.ms": 200,
            "scheduled.rebalance.max.delay.ms": 0,
            "plugin.discovery": "service_load",
        }
        properties = write_properties(directory / f"worker-{port}.properties", settings)
        with running(*java("org.apache.kafka.connect.cli.ConnectDistributed", properties, pom=CONNECT)) as program:
            yield program, call


def test_a_second_worker_takes_over_the_connectors_and_resumes_from_their_offsets(cluster, admin, name, tmp_path):
    source, sink = tmp_path / "source", tmp_path / "sink"
    connectors = {
        "source": {"connector.class": "FileStreamSource", "file": str(source), "topic": name}
        | {"topic.creation.default.partitions": 1, "topic.creation.default.replication.factor": 3},
        "sink": {"connector.class": "FileStreamSink", "file": str(sink), "topics": name},
    }
    source.write_text("one\ntwo\n")
    with ExitStack() as stack:
        (first, ask_first), (_, ask_second) = (stack.enter_context(worker(cluster, name, tmp_path)) for _ in range(2))
        wait_for(lambda: len(admin.describe_group(name).members) == 2, "both workers to join", 180, 0.2)
        for connector, config in connectors.items():
            wait_for(lambda c=connector, s=config: ask_first(f"/connectors/{c}/config", s), "the connector", step=0.2)
        wait_for(lambda: sink.read_text() == "one\ntwo\n", "the lines to arrive", 120)
        wait_for(lambda: native.commits(admin, "connect-sink") == {0: 2}, "the sink's commit", step=0.1)
        first.interrupt()

        with source.open("a") as file:
            file.write("three\n")
        wait_for(lambda: sink.read_text().endswith("three\n"), "the line after the takeover", 120)
        assert sink.read_text() == "one\ntwo\nthree\n"

        def offsets():
            return [entry["offset"] for entry in (ask_second("/connectors/source/offsets") or {}).get("offsets", ())]

        wait_for(lambda: offsets() == [{"position": len("one\ntwo\nthree\n")}], "the source's offset", step=0.1)
    for kind in ("config", "offset", "status"):
        assert admin.describe_topic(f"{name}-{kind}").config["cleanup.policy"] == "compact"
