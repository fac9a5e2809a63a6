"""A leader that clients still reach, and its followers do not."""

import pytest

from tests.chaos.namespaces import Network, why_unavailable
from tests.chaos.servers import CLIENT, Servers
from tests.waiting import wait_for


def test_a_leader_cut_off_from_its_followers_acknowledges_nothing_and_gives_up_what_only_it_holds(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network([1, 2, 3, CLIENT]) as network, Servers(tmp_path, 3, network) as servers:
        assert servers.run("topic", "create", "t").returncode == 0
        leader, *followers = servers.wait_until_in_sync("t")[0]["replicas"]
        assert servers.run("produce", "t", stdin="before\n", through=leader).returncode == 0

        network.isolate([leader, CLIENT], followers)
        unconfirmed = servers.run("produce", "t", "--timeout", "3s", stdin="only on the leader\n", through=leader)
        assert unconfirmed.returncode == 1, unconfirmed.stderr
        (segment,) = servers.nodes[leader].data_dir.glob("logs/t/*/*.log")
        assert b"only on the leader" in segment.read_bytes()

        network.isolate([leader], [*followers, CLIENT])
        wait_for(lambda: any(p["leader"] in followers for p in servers.partitions("t", followers[0])), "a new leader")
        assert servers.run("produce", "t", stdin="after\n", through=followers[0]).returncode == 0
        servers.kill([leader])
        network.heal()
        servers.start([leader])
        servers.wait_until_identical("t")
        assert servers.run("consume", "t", "--to-end", through=leader).stdout == "before\nafter\n"
