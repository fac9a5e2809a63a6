import signal

import pytest

from skidway.client import Producer, Queue
from tests.integration.client.support import read_all, write
from tests.waiting import wait_for

JOBS = """
import os, sys
from skidway.client import Worker

worker = Worker()

@worker.handle({0!r}, queue={0!r}, attempts=3, lease=0.5, backoff=0)
def handle(task):
    if task.value == b"150":
        os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_operator_sees_what_a_key_waits_for_and_redrives(skidway, admin, new_topic):
    name = new_topic()
    skidway("queue", "create", name, name, "--key-order", "--lease", "2m")
    with Producer(skidway.address) as producer, Queue(skidway.address, name) as queue:
        producer.send_many(name, ["1", "2", "3"], keys=["dead", "\x1b[2J", "\x1b[2J"]).result()
        dead, stuck = wait_for(lambda: queue.take(2), "tasks")
        dead.reject("no")
        stuck.retry(3600, "the mail server is down")
    shown = skidway("queue", "describe", name)[0].decode()
    assert "Ready 1, leased 0, waiting 1, dead 1" in shown and "lease 2m" in shown and "\x1b" not in shown
    assert "offset 1: backing off" in shown and "the mail server is down" in shown
    wait_for(lambda: admin.describe_queue(name).partitions[0].finished_below == 1, "the dead letter")
    assert skidway.json("queue", "redrive", name)["records"] == 1
    assert "nothing to change" in skidway("queue", "alter", name, code=2)[1]


@pytest.mark.slow
def test_a_record_that_kills_its_worker_dies_alone(skidway, admin, new_topic, tmp_path):
    name = new_topic()
    (tmp_path / "jobs.py").write_text(JOBS.format(name))
    write(skidway.address, name, 300)
    supervisor = skidway.start("worker", "jobs:worker", "--processes", 2)
    wait_for(lambda: admin.describe_queue(name).partitions[0].finished_below == 300, "every task", timeout=120)
    supervisor.send_signal(signal.SIGTERM)
    assert "was killed by signal 9. Starting another." in skidway.finish(supervisor)[1]
    (letter,) = read_all(skidway.address, f"{name}.dead")
    headers = dict(letter.headers)
    assert (letter.value, headers["__dlq.errors.offset"]) == (b"150", b"150")
    assert b"lease" in headers["__dlq.errors.message"]


@pytest.mark.parametrize(
    ("target", "said", "code"),
    [("jobs", "MODULE:NAME", 2), ("absent:worker", "no module absent", 1), ("json:dumps", "no Worker called", 1)],
)
def test_a_worker_that_cannot_be_loaded_is_not_started_again(skidway, target, said, code):
    assert said in skidway("worker", target, code=code)[1]
