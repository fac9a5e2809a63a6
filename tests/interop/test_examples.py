import subprocess
import threading
from contextlib import closing

import pytest

from skidway.client import Consumer
from skidway.v1 import admin_pb2
from tests.integration.groups.stubs import Stubs, eventually
from tests.interop.programs import PATIENCE, ROOT, run, running

GO = [str(ROOT / "examples/go/example")]
NODE = ["node", str(ROOT / "examples/node/example.js")]
each_language = pytest.mark.parametrize("example", [GO, NODE], ids=["go", "node"])


@pytest.fixture
def stubs(cluster):
    with closing(Stubs(cluster.nodes[1].address)) as opened:
        yield opened


@pytest.fixture
def name(request):
    return request.node.name.replace("[", "-").replace("]", "")


@each_language
def test_an_example_produces_fetches_and_resumes_from_its_commit(cluster, stubs, name, example):
    stubs.create(name)
    through = [[*example, node.address] for node in cluster.nodes.values()]
    assert [run(*program, "produce", name, "k", f"v{n}") for n, program in enumerate(through)] == [
        "0 0\n",
        "0 1\n",
        "0 2\n",
    ]
    expected = ['0 0 "v0"', '0 1 "v1"', '0 2 "v2"']
    assert run(*through[0], "fetch", name, "0").splitlines() == expected

    for program, wanted in ((through[1], expected), (through[2], ['0 3 "more"'])):
        with running(*program, "consume", name, name) as consumer:
            eventually(lambda: len(consumer.lines) >= len(wanted))  # noqa: B023
            assert (consumer.interrupt(), consumer.lines) == (0, wanted)
        assert stubs.describe(name).group.members == 0
        stubs.produce(name, 0, [b"more"])
    assert stubs.commits(name) == {0: 4}


@each_language
def test_an_example_shows_the_brokers_reason_for_failing(cluster, example):
    command = [*example, cluster.nodes[1].address, "consume", "missing", "g"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert "there is no topic 'missing'" in done.stderr


def test_node_commits_for_a_group_without_members(cluster, stubs, name):
    stubs.create(name, 2)
    run(*NODE, cluster.nodes[2].address, "commit", name, name, "1", "0")
    assert stubs.commits(name) == {1: 0}


def test_go_and_python_share_a_group_and_read_each_record_once(cluster, stubs, name):
    stubs.create(name, 4)
    in_python, stop = [], threading.Event()

    def consume():
        with Consumer(cluster.address, [name], group=name) as consumer:
            while not stop.is_set():
                in_python.extend((record.partition, record.offset) for record in consumer.poll(timeout=0.1))

    def produce():
        for partition in range(4):
            stubs.produce(name, partition, [b"v"] * 25)

    def settled(members):
        group = stubs.describe(name).group
        return (group.state, group.members) == (admin_pb2.GROUP_STATE_STABLE, members)

    python = threading.Thread(target=consume)
    python.start()
    try:
        produce()
        eventually(lambda: len(in_python) >= 100)
        with running(*GO, cluster.nodes[3].address, "consume", name, name) as go:
            eventually(lambda: settled(2))
            produce()
            eventually(lambda: len(in_python) + len(go.lines) >= 200)
            assert go.interrupt() == 0
        produce()
        eventually(lambda: len(in_python) + len(go.lines) >= 300)
    finally:
        stop.set()
        python.join()

    in_go = [(int(line.split()[0]), int(line.split()[1])) for line in go.lines]
    assert len(in_go) == 50
    assert sorted(in_python + in_go) == [(partition, offset) for partition in range(4) for offset in range(75)]
    assert stubs.commits(name) == dict.fromkeys(range(4), 75)
