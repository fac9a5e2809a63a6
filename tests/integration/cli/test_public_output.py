"""Scripts and dashboards written against a release keep working. `public_output.txt` lists what they may read.

Add a line when something becomes public, and never remove or change one.
"""

import json
from pathlib import Path

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer, Queue
from skidway.v1 import queue_pb2
from tests.integration.client.support import take
from tests.integration.console.test_http import get, samples, total
from tests.integration.operations.commands import skidway
from tests.integration.queues.stubs import QueueStubs
from tests.waiting import wait_for

RECORDED = Path(__file__).with_name("public_output.txt")


def keys(document, path=""):
    """Every key, as jq writes its path. The names of a topic's settings are recorded with the other settings."""
    if isinstance(document, list):
        for item in document:
            yield from keys(item, f"{path}[]")
    elif isinstance(document, dict) and not path.endswith(".config"):
        for key, value in document.items():
            yield f"{path}.{key}"
            yield from keys(value, f"{path}.{key}")


def output(broker, directory):
    found = set()

    def run(command, *arguments):
        printed = skidway(*command.split(), *arguments, SKIDWAY_BOOTSTRAP=broker.address).stdout
        found.update(f"{command} {key}" for key in keys(json.loads(printed)))

    run("topic create --json", "t")
    with Producer(broker.address) as producer:
        producer.send("t", "text", key="text", headers=[("text", b"text"), ("binary", b"\xff")])
        producer.send("t", b"\xff", key=b"\xff")
    for offset in (0, 1):
        run("consume --format jsonl", "t", "--from", offset, "--max", 1)
    (directory / "lines").write_text("line\n")
    run("produce --json", "t", directory / "lines")
    with Admin(broker.address) as admin:
        admin.create_user("u", certificate=True)
        admin.grant("u", "read", topic="t")
    for command in ("topic list", "cluster status", "user list", "permission list"):
        run(f"{command} --json")
    run("topic describe --json", "t")
    run("topic alter --json", "t", "--partitions", 2)
    with Consumer(broker.address, ["t"], group="g") as consumer:
        take(consumer, 1)
        run("group describe --json", "g")
    run("group list --json")
    run("group seek --json", "g", "--to", "earliest")
    with Producer(broker.address, transactional_id="x") as producer, producer.transaction():
        producer.send("t", "open").result()
        run("transaction list --json")
        run("transaction describe --json", "x")
        run("transaction blocking --json")
        run("transaction abort --json", "--hanging")
    run("verify --transactions --json", "--records", 10, "--partitions", 1)
    run("queue create --json", "q", "t", "--key-order")
    with Producer(broker.address) as producer, Queue(broker.address, "q") as queue:
        producer.send_many("t", ["stuck", "behind"], keys=["k", "k"]).result()
        wait_for(lambda: any(task.value == b"stuck" for task in queue.take(100)), "the task")
    run("queue list --json")
    for command in ("describe", "pause", "resume", "redrive"):
        run(f"queue {command} --json", "q")
    run("queue alter --json", "q", "--attempts", 2)
    run("verify --queue --json", "--records", 10, "--partitions", 1)
    run("verify --json", "--records", 10, "--partitions", 1)
    run("bench --json", "--duration", "200ms", "--partitions", 1)
    with QueueStubs(broker.address) as stubs:
        stubs.queues.CreateQueue(queue_pb2.CreateQueueRequest(name="measured", settings={"topics": ["t"]}))

    with Cluster(directory / "source", brokers=1) as source, Admin(source.address) as admin:
        for name in ("mirrored", "promoted"):
            admin.create_topic(name)
        run("mirror --json", source.address, "--to-end")
    run("backup --json", directory / "backup", "--topic", "t")
    run("restore --json", directory / "backup", "--rename", "t=restored")
    run("backup --check --json", directory / "backup")
    run("topic truncate --json", "restored", "--before", "latest")
    run("topic describe --json", "mirrored")
    run("topic promote --json", "promoted")

    get(f"{broker.console_url}/api/DescribeTopic?request=%7B%7D")  # So that there is an error to count.
    for sample in wait_for(lambda: total(seen := samples(broker), "group_lag_complete") and seen, "the group's lag"):
        if not sample.name.startswith("skidway_process_"):
            found.add(f"metric {sample.name}{{{','.join(sorted(sample.labels))}}}")
    for path in ("/", "/metrics", "/healthz", "/readyz"):
        found.add(f"GET {path} {get(broker.console_url + path)[0]}")

    run("queue delete --json", "q")
    run("group delete --json", "g")
    run("topic delete --json", "t")
    return sorted(found)


@pytest.mark.slow
def test_json_keys_metrics_and_routes_are_those_recorded(skidway_broker, tmp_path):
    found, recorded = set(output(skidway_broker, tmp_path)), set(RECORDED.read_text().splitlines())
    assert {"gone": sorted(recorded - found), "unrecorded": sorted(found - recorded)} == {"gone": [], "unrecorded": []}
