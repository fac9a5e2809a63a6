"""The faults. Each takes the cluster, its nodes in a random order and `hold`, and undoes itself before it returns.

`hold()` lets the fault last for a while. No fault waits for the cluster to recover, so the next may hit it meanwhile.
"""

import errno
import time

from tests.chaos.namespaces import both_ways
from tests.chaos.servers import CLIENT, DIRECT_PORT
from tests.chaos.sickness import Calls
from tests.waiting import wait_for

_DAY = 86_400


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


def block_direct_port(servers, nodes, hold):
    """Clients and followers must go on over gRPC, from the middle of their streams."""
    servers.network.cut_port([(other, nodes[0]) for other in [*nodes[1:], CLIENT]], DIRECT_PORT)
    hold()
    servers.network.heal()


def reject_in(servers, nodes, hold):
    """To the others, the broker looks as if it had been killed."""
    _reject(servers, [(other, nodes[0]) for other in nodes[1:]], hold)


def reject_out(servers, nodes, hold):
    """To the broker, the others look as if they had been killed."""
    _reject(servers, [(nodes[0], other) for other in nodes[1:]], hold)


def reject_both_ways(servers, nodes, hold):
    _reject(servers, both_ways(nodes[:1], nodes[1:]), hold)


def clock_ahead(servers, nodes, hold):
    """By more than the topic's retention. Another broker then restarts, so that this one leads more of the logs."""
    _move_clock(servers, nodes[0], 8 * _DAY, hold)
    restart(servers, nodes[1:], lambda: None)


def clock_behind(servers, nodes, hold):
    _move_clock(servers, nodes[0], -8 * _DAY, hold)


def start_with_clock_ahead(servers, nodes, hold):
    _move_clock(servers, nodes[0], 8 * _DAY, lambda: (_kill(servers, nodes[:1], lambda: None), hold()))


def import_and_kill_leader(servers, nodes, hold):
    """Records with old timestamps, on a topic of their own."""
    before = _write_old_records(servers, "imported")
    after = _after_killing_the_leader(servers, "imported", before["leader"], hold)
    assert after["log_start_offset"] == 0 and after["high_watermark"] == before["high_watermark"], (before, after)


def delete_records_and_kill_leader(servers, nodes, hold):
    _write_old_records(servers, "trimmed")

    def delete():
        (partition,) = servers.wait_until_in_sync("trimmed")
        address = servers.nodes[partition["leader"]].kafka_address
        return servers.errand("delete_records", address, "trimmed", partition["high_watermark"]) == "0" and partition

    before = wait_for(delete, "the records to be deleted")
    after = _after_killing_the_leader(servers, "trimmed", before["leader"], hold)
    assert after["log_start_offset"] == before["high_watermark"] > 0, (before, after)


def disk_errors(servers, nodes, hold):
    _sicken(servers, nodes[0], hold, lambda disk: disk.fail())


def disk_read_errors(servers, nodes, hold):
    _sicken(servers, nodes[0], hold, lambda disk: disk.fail(calls=Calls.READS))


def disk_sync_errors(servers, nodes, hold):
    _sicken(servers, nodes[0], hold, lambda disk: disk.fail(calls=Calls.SYNCS))


def disk_read_only(servers, nodes, hold):
    _sicken(servers, nodes[0], hold, lambda disk: disk.fail(errno.EROFS, Calls.WRITES))


def disk_slow(servers, nodes, hold):
    _sicken(servers, nodes[0], hold, lambda disk: disk.slow(0.4))


def disk_syncs_hang(servers, nodes, hold):
    _sicken(servers, nodes[0], lambda: hold(2), lambda disk: disk.hang(Calls.SYNCS))


def disk_hangs(servers, nodes, hold):
    _sicken(servers, nodes[0], hold, lambda disk: disk.hang())


def disk_vanishes(servers, nodes, hold):
    server = servers.nodes[nodes[0]]
    server.wait_until_recovered()
    elsewhere = server.data_dir.rename(server.data_dir.with_name("unmounted"))
    hold()
    elsewhere.rename(server.data_dir)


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


def _sicken(servers, node, hold, strike):
    server = servers.nodes[node]
    server.wait_until_recovered()  # A broker that is starting refuses such a disk, and exits.
    strike(server.sickness)
    hold()
    server.sickness.heal()


def _reject(servers, links, hold):
    servers.network.reject_dialling(links)
    hold()
    servers.network.heal()


def _move_clock(servers, node, seconds, hold):
    servers.nodes[node].sickness.move_clock(seconds)
    hold()
    servers.nodes[node].sickness.move_clock(0)
    time.sleep(1)  # Until heartbeats have shown it right again, a second wrong clock would be a majority.


def _write_old_records(servers, topic):
    wait_for(lambda: servers.run("topic", "create", topic, "--if-missing").returncode == 0, f"{topic} to exist")
    servers.errand("write_old_records", servers.bootstrap, topic, 10)
    return servers.wait_until_in_sync(topic)[0]


def _after_killing_the_leader(servers, topic, leader, hold):
    """The partition as its next leader describes it."""
    servers.kill([leader])
    hold()
    (after,) = wait_for(
        lambda: [p for p in servers.partitions(topic) if p["leader"] not in (None, leader) and not p["error"]],
        f"{topic} to get another leader",
    )
    servers.start([leader])
    return after


def _cut(servers, links, hold):
    servers.network.cut(links)
    hold()
    servers.network.heal()


PROCESS_FAULTS = (kill_one, kill_two, kill_all, kill_in_turn, freeze_one, freeze_two, restart, rolling_restart)
CLOCK_FAULTS = (clock_ahead, clock_behind, start_with_clock_ahead)
DISK_FAULTS = (
    disk_errors,
    disk_read_errors,
    disk_sync_errors,
    disk_read_only,
    disk_slow,
    disk_syncs_hang,
    disk_hangs,
    disk_vanishes,
)
RETENTION_FAULTS = (import_and_kill_leader, delete_records_and_kill_leader)
NETWORK_FAULTS = (
    isolate,
    isolate_and_kill,
    isolate_all,
    unplug,
    cut_one_link,
    drop_replies,
    one_way_deaf,
    one_way_mute,
    block_direct_port,
    reject_in,
    reject_out,
    reject_both_ways,
    lose_packets,
)
