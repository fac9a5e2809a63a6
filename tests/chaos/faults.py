"""The faults. Each takes the cluster, its nodes in a random order and `hold`, and undoes itself before it returns.

`hold()` lets the fault last for a while. No fault waits for the cluster to recover, so the next may hit it meanwhile.
"""

from tests.chaos.namespaces import both_ways
from tests.chaos.servers import CLIENT


def kill_one(servers, nodes, hold):
    _kill(servers, nodes[:1], hold)


def kill_two(servers, nodes, hold):
    _kill(servers, nodes[:2], hold)


def kill_all(servers, nodes, hold):
    _kill(servers, nodes, hold)


def kill_in_turn(servers, nodes, hold):
    """The in-sync sets shrink, and the node that is furthest behind comes back first."""
    for node in nodes:
        servers.kill([node])
        hold(1 / len(nodes))
    for node in nodes:
        servers.start([node])
        hold(1 / len(nodes))


def freeze_one(servers, nodes, hold):
    _freeze(servers, nodes[:1], hold)


def freeze_two(servers, nodes, hold):
    _freeze(servers, nodes[:2], hold)


def restart(servers, nodes, hold):
    servers.nodes[nodes[0]].stop()
    hold()
    servers.start(nodes[:1])


def rolling_restart(servers, nodes, hold):
    for node in nodes:
        restart(servers, [node], lambda: None)
        hold(1 / len(nodes))


def isolate(servers, nodes, hold):
    """From the other brokers. Clients still reach it, and it may believe that it leads."""
    minority = len(nodes) // 2
    _cut(servers, both_ways(nodes[:minority], nodes[minority:]), hold)


def isolate_and_kill(servers, nodes, hold):
    servers.network.isolate(nodes[:1], nodes[1:])
    hold()
    servers.kill(nodes[:1])
    servers.network.heal()
    servers.start(nodes[:1])


def isolate_all(servers, nodes, hold):
    _cut(servers, [(a, b) for a in nodes for b in nodes if a != b], hold)


def unplug(servers, nodes, hold):
    _cut(servers, both_ways(nodes[:1], [*nodes[1:], CLIENT]), hold)


def cut_one_link(servers, nodes, hold):
    _cut(servers, both_ways(nodes[:1], nodes[1:2]), hold)


def drop_replies(servers, nodes, hold):
    """The client's writes arrive, and it never hears so."""
    _cut(servers, [(nodes[0], CLIENT)], hold)


def one_way_deaf(servers, nodes, hold):
    servers.network.cut_dialling([(other, nodes[0]) for other in nodes[1:]])
    hold()
    servers.network.heal()


def one_way_mute(servers, nodes, hold):
    servers.network.cut_dialling([(nodes[0], other) for other in nodes[1:]])
    hold()
    servers.network.heal()


def lose_packets(servers, nodes, hold):
    servers.network.lose(both_ways(nodes[:1], [*nodes[1:], CLIENT]), percent=25)
    hold()
    servers.network.heal()


def _kill(servers, nodes, hold):
    servers.kill(nodes)
    hold()
    servers.start(nodes)


def _freeze(servers, nodes, hold):
    for node in nodes:
        servers.nodes[node].freeze()
    hold()
    for node in nodes:
        servers.nodes[node].thaw()


def _cut(servers, links, hold):
    servers.network.cut(links)
    hold()
    servers.network.heal()


PROCESS_FAULTS = (kill_one, kill_two, kill_all, kill_in_turn, freeze_one, freeze_two, restart, rolling_restart)
NETWORK_FAULTS = (
    isolate,
    isolate_and_kill,
    isolate_all,
    unplug,
    cut_one_link,
    drop_replies,
    one_way_deaf,
    one_way_mute,
    lose_packets,
)
