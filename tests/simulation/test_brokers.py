"""Brokers that start, stop and die, and processes that do not belong."""

from asyncio import sleep
from collections import Counter

import pytest

from skidway.coordinator.controller.controller import PREFERRED_LEADER_INTERVAL
from skidway.coordinator.controller.sessions import SESSION_TIMEOUT
from tests.simulation.cluster import Cluster
from tests.simulation.machine import Machine
from tests.simulation.story import CONTROLLER, names, new_partition, story


def controller_of(cluster) -> Machine:
    return next(m for m in cluster.machines.values() if m.node and m.node.membership.controller == m.node_id)


async def restart_each(cluster, t):
    for machine in cluster.machines.values():
        await t.stop(machine)
        machine.start()
        await cluster.until(lambda: all(p.isr == p.replicas for _, p in cluster.checker.image.partitions()))


@pytest.mark.parametrize("fault", [Machine.kill, Machine.cut_power, Machine.pause])
@story(nodes=5, voters=3)
async def test_losing_the_controller_fences_no_other_broker(cluster, fault):
    controller = controller_of(cluster)
    version = cluster.checker.image.version
    fault(controller)
    await sleep(3 * SESSION_TIMEOUT)
    assert set(cluster.checker.image.live_epochs) == set(cluster.machines) - {controller.node_id}
    assert cluster.checker.image.version == version + 1


@story
async def test_a_second_process_with_a_live_brokers_id_is_refused(cluster):
    brokers = cluster.checker.image.brokers
    impostor = cluster.network.machines[9] = Machine(cluster, 9)
    impostor.claimed_id, impostor.expects_failure = 2, True
    impostor.start()
    await cluster.until(lambda: impostor.process is None)
    assert "node id 2 is in use by a live broker at node2:7400" in str(impostor.failure)
    assert cluster.checker.image.brokers == brokers


@story
async def test_late_heartbeats_from_a_dead_process_do_not_get_its_successor_refused(cluster):
    broker = cluster.machines[2]
    late = cluster.network.hold("control", broker.node_id, CONTROLLER)
    await sleep(2)
    late.matches = lambda packet: False
    broker.cut_power()
    broker.start()
    for packet in late.packets:
        await sleep(0.25)
        packet.arrive()
    await cluster.until(lambda: broker.node.is_ready)


@story(nodes=3, voters=3)
async def test_a_rolling_restart_under_load_never_waits_out_a_session(cluster):
    t = await new_partition(cluster)
    restarts = cluster.spawn(restart_each(cluster, t))
    written, longest = [], 0.0
    while not restarts.done():
        began = cluster.now
        written.append(await t.write())
        longest = max(longest, cluster.now - began)
    assert longest < SESSION_TIMEOUT / 3
    assert await t.read(t.leader) == names(*written)


@story(nodes=3, voters=3)
async def test_leaders_are_spread_evenly_again_after_a_rolling_restart(cluster):
    t = await new_partition(cluster)
    await cluster.create_topic("wide", 5, 3, {})

    def leaders():
        return Counter(partition.leader for _, partition in cluster.checker.image.partitions())

    await restart_each(cluster, t)
    assert leaders()[3] == 0
    await sleep(PREFERRED_LEADER_INTERVAL + 1)
    assert leaders() == {1: 2, 2: 2, 3: 2}


@story
async def test_the_preferred_leader_gets_its_partition_back_only_once_it_is_in_sync(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    await t.stop(a)
    await t.write()
    stalled = t.stall(a)
    a.start()
    await sleep(2 * PREFERRED_LEADER_INTERVAL)
    assert a.node.is_ready
    assert t.leader is b

    stalled.release()
    await t.led_by(a)


@story(nodes=3, voters=3)
async def test_the_first_node_wiped_founds_no_second_cluster_and_votes_only_once_it_has_caught_up(cluster):
    t = await new_partition(cluster)
    m = await t.write()
    first, cluster_id = cluster.machines[1], cluster.checker.image.cluster_id
    first.wipe()
    cluster.network.isolate(1)
    first.start()
    await sleep(10)
    assert first.node.image.cluster_id == ""
    assert not first.node.membership.voter.status.voting

    cluster.network.heal()
    await cluster.until(lambda: first.node.membership.voter.status.voting)
    await t.in_sync(*t.replicas)
    assert first.node.image.cluster_id == cluster_id
    assert t.held_by(first) == names(m)


def test_a_directory_from_another_cluster_is_refused_and_its_records_are_kept():
    other = Cluster(1, 3, 3)

    async def use_the_other_cluster():
        await other.start()
        t = await new_partition(other)
        await t.write()
        await t.stop(other.machines[1])
        return t.ledger.key

    key = other.run(use_the_other_cluster())
    foreign = other.machines[1]
    segments = foreign.segments(key)

    @story(nodes=3, voters=3)
    async def start_on_it(cluster):
        machine = cluster.machines[1]
        machine.kill()
        own = machine.disk, machine.raft_store
        machine.disk, machine.raft_store, machine.expects_failure = foreign.disk, foreign.raft_store, True
        machine.start()
        await cluster.until(lambda: machine.process is None)
        assert f"belongs to cluster {other.checker.image.cluster_id}" in str(machine.failure)
        assert segments and machine.segments(key) == segments
        (machine.disk, machine.raft_store), machine.expects_failure = own, False

    start_on_it()
