"""Real firewalls round the leader of a partition. Clients reach every broker throughout."""

import pytest

from tests.chaos.namespaces import Network, both_ways, why_unavailable
from tests.chaos.servers import CLIENT, Servers
from tests.waiting import wait_for

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))

FIREWALLS = {
    "reject both": lambda network, node, others: network.reject_dialling(both_ways([node], others)),
    "reject in": lambda network, node, others: network.reject_dialling([(other, node) for other in others]),
    "drop out": lambda network, node, others: network.cut_dialling([(node, other) for other in others]),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("firewalls")
    with Network([1, 2, 3, CLIENT]) as network, Servers(directory, 3, network, all_ports=True) as servers:
        yield servers


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_the_old_leader_never_ends_the_log_early_says_what_is_wrong_and_comes_back(servers, firewall):
    topic = firewall.replace(" ", "-")
    assert servers.run("topic", "create", topic).returncode == 0
    old, *others = servers.wait_until_in_sync(topic)[0]["replicas"]
    assert servers.run("produce", topic, stdin="0\n").returncode == 0
    console = f"http://{servers.nodes[old].http_address}"

    FIREWALLS[firewall](servers.network, old, others)
    try:
        assert servers.run("produce", topic, stdin="1\n2\n3\n4\n5\n", through=old).returncode == 0
        read = servers.run("consume", topic, "--to-end", through=old)
        assert (read.returncode, read.stdout.split()) == (0, list("012345")), read.stderr
        wait_for(lambda: "cut off from its cluster" in servers.errand("get", f"{console}/readyz"), "the reason")
        assert servers.errand("get", f"{console}/readyz").startswith("503")
        assert 'skidway_unhealthy{reason="cut_off"} 1.0' in servers.errand("get", f"{console}/metrics")
        assert '"reason": "cut_off"' in servers.nodes[old].log()
    finally:
        servers.network.heal()
    servers.wait_until_identical(topic)
    wait_for(lambda: servers.errand("get", f"{console}/readyz").startswith("200"), "the broker to be ready again")
