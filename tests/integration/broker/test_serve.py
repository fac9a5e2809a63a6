"""`skidway serve` and `skidway dev` from the command line."""

import json
import os
import re
import signal
from contextlib import ExitStack, closing

import pytest

from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, Producer, SkidwayError
from tests.integration.broker.serving import refusal, running
from tests.integration.groups.stubs import Member, Stubs
from tests.waiting import wait_for


@pytest.fixture
def free_address():
    with ExitStack() as stack:
        yield lambda: f"127.0.0.1:{stack.enter_context(reserve_port()).getsockname()[1]}"


def live(address):
    with Admin(address) as admin:
        return [broker.node_id for broker in admin.describe_cluster().brokers if broker.state == "live"]


def voters_of(cluster):
    return ",".join(f"{node}@{broker.address}" for node, broker in cluster.nodes.items())


def records_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.log")}


def test_flags_beat_variables_beat_the_file_and_the_log_is_json(tmp_path, free_address):
    address, config, log = free_address(), tmp_path / "skidway.toml", tmp_path / "log"
    text = f'Node_Id = 5\r\nlisten = "127.0.0.1:1"\r\ndata-dir = "{tmp_path}/data"\r\nauto-create-topics = true\r\n'
    config.write_text(text, encoding="utf-16", newline="")
    arguments = ("serve", "--config", config, "--listen", address)
    with running(*arguments, log=log, SKIDWAY_NODE_ID="7", SKIDWAY_LISTEN="127.0.0.1:2") as process:
        assert wait_for(lambda: live(address), "the broker") == [7]
        with Producer(address) as producer:
            assert producer.send("new", b"v").result().offset == 0
    assert process.returncode == 0
    assert [json.loads(line)["event"] for line in log.read_text().splitlines()][-1] == "stopped"


def test_a_path_that_the_locale_cannot_spell_is_refused_with_the_remedy(tmp_path):
    config = tmp_path / "skidway.toml"
    config.write_text(f'data-dir = "{tmp_path}/données"', encoding="utf-8")
    said = refusal("serve", "--config", config, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "data-dir" in said and "set PYTHONUTF8=1" in said


def test_with_a_commit_retention_an_idle_group_expires_and_one_with_a_member_does_not(tmp_path, free_address):
    address, log = free_address(), tmp_path / "log"
    arguments = ("serve", "--data-dir", tmp_path / "data", "--listen", address)
    with running(*arguments, log=log, SKIDWAY_COMMIT_RETENTION="1s"), closing(Stubs(address)) as stubs:
        wait_for(lambda: live(address), "the broker")
        stubs.create("t")
        member = Member(stubs, "live", "t", session_timeout_ms=600_000)
        member.beat()
        member.commit({0: 7})
        stubs.commit("idle", "t", {0: 7})
        wait_for(lambda: not stubs.commits("idle"), "the commit to expire")
        assert stubs.commits("live") == {0: 7}
    events = map(json.loads, log.read_text().splitlines())
    assert [event["group"] for event in events if event["event"] == "commits expired"] == ["idle"]


def test_a_variable_can_name_the_config_file(tmp_path, free_address):
    address, config = free_address(), tmp_path / "skidway.toml"
    config.write_text("node-id = 5\n")
    arguments = ("serve", "--listen", address, "--data-dir", tmp_path / "data")
    with running(*arguments, log=tmp_path / "log", SKIDWAY_CONFIG=str(config)):
        assert wait_for(lambda: live(address), "the broker") == [5]


@pytest.mark.slow
def test_voters_start_in_any_order_and_say_whom_they_wait_for(tmp_path, free_address):
    addresses = {node: free_address() for node in (3, 1, 4, 2)}
    voters = ",".join(f"{node}@{addresses[node]}" for node in (1, 2, 3))
    with ExitStack() as stack:

        def start(node):
            flags = ("--node-id", node, "--listen", addresses[node], "--voters", voters)
            stack.enter_context(
                running("serve", *flags, "--data-dir", tmp_path / str(node), log=tmp_path / f"{node}.out")
            )

        for node in (4, 3, 1):
            start(node)
        wait_for(lambda: f"(2 at {addresses[2]})" in (tmp_path / "3.out").read_text(), "the reminder")
        with pytest.raises(SkidwayError, match=f"2 at {addresses[2]}"), Admin(addresses[3], timeout=5) as admin:
            admin.list_topics()
        start(2)
        wait_for(lambda: live(addresses[4]) == [1, 2, 3, 4], "all four brokers")


def test_a_port_or_directory_in_use_is_refused(skidway_broker, tmp_path, free_address):
    message = refusal("serve", "--listen", skidway_broker.address, "--data-dir", tmp_path / "new")
    assert f"{skidway_broker.address} is in use" in message
    assert not (tmp_path / "new").exists()
    assert "in use by another broker" in refusal(
        "serve", "--listen", free_address(), "--data-dir", skidway_broker.data_dir
    )
    (tmp_path / "file").touch()
    assert "cannot use the data directory" in refusal(
        "serve", "--listen", free_address(), "--data-dir", tmp_path / "file"
    )
    assert live(skidway_broker.address) == [1]


@pytest.mark.slow
def test_a_directory_of_another_node_or_cluster_is_refused_with_its_records_kept(
    skidway_cluster, tmp_path, free_address
):
    with Cluster(tmp_path) as other, Producer(other.address) as producer:
        producer.send("theirs", b"v").result()
    foreign = other.nodes[3].data_dir
    before = records_in(foreign)
    assert before
    skidway_cluster.nodes[3].stop()
    place = ("--listen", skidway_cluster.nodes[3].address, "--data-dir", foreign)
    assert "belongs to node 3" in refusal("serve", *place)
    assert "voters are [1, 2, 3]" in refusal("serve", "--node-id", 3, *place)
    assert "belongs to cluster" in refusal("serve", "--node-id", 3, "--voters", voters_of(skidway_cluster), *place)
    assert records_in(foreign) == before
    skidway_cluster.nodes[3].start()

    twin = free_address()
    flags = ("--listen", twin, "--advertise", twin, "--data-dir", tmp_path / "twin")
    assert "node id 2 is in use" in refusal("serve", "--node-id", 2, "--voters", voters_of(skidway_cluster), *flags)
    assert live(skidway_cluster.address) == [1, 2, 3]


def test_dev_prints_its_address_restarts_a_killed_broker_and_takes_it_along_when_killed(tmp_path, free_address):
    address, log = free_address(), tmp_path / "out"
    with running("dev", "--port", address.split(":")[1], "--data-dir", tmp_path / "data", log=log) as dev:
        pid = wait_for(lambda: re.search(rf"gRPC {address} .*pid (\d+)", log.read_text()), "the welcome")[1]
        assert "skidway topic create" in log.read_text()
        assert "pure Python build" in log.read_text() and "takes a C compiler" in log.read_text()
        with Producer(address, timeout=90) as producer:
            assert producer.send("t", b"before").result().offset == 0
            os.kill(int(pid), signal.SIGKILL)
            assert producer.send("t", b"after").result().offset == 1
        dev.kill()
        wait_for((tmp_path / "data" / "node-1" / "clean-stop").exists, "the orphaned broker to stop cleanly")
