"""A firewall on one broker of three that rejects or drops connections, in one direction or both."""

from asyncio import sleep

import pytest

from skidway.broker.node.health import Ailment
from skidway.wire.errors import Code
from tests.simulation.story import code_of, names, new_partition, story

FIREWALLS = ["reject both", "reject in", "reject out", "drop in", "drop out"]


def put_up(cluster, firewall, machine):
    action, direction = firewall.split()
    block = cluster.network.reject if action == "reject" else cluster.network.cut
    if direction != "out":
        block(cluster.machines, [machine.node_id])
    if direction != "in":
        block([machine.node_id], cluster.machines)


async def partition_with(cluster, leader_is_controller):
    for number in range(6):
        t = await new_partition(cluster, f"t{number}")
        if (t.leader.node.membership.controller == t.leader.node_id) == leader_is_controller:
            return t
    raise AssertionError("no topic got such a leader")


@pytest.mark.parametrize("role", ["leader", "leader and controller", "follower"])
@pytest.mark.parametrize("firewall", FIREWALLS)
@story(nodes=3, voters=3)
async def test_writes_resume_within_five_seconds_and_the_broker_says_that_it_is_cut_off(cluster, firewall, role):
    t = await partition_with(cluster, role == "leader and controller")
    victim = t.replicas[role == "follower"]
    await t.write()
    put_up(cluster, firewall, victim)
    began = cluster.now
    while not isinstance(await t.send(t.plain_batch(), t.leader, seconds=0.1), int) or victim in t.isr:
        assert cluster.now < began + 4.5
        await sleep(0.05)
    await sleep(began + 5 - cluster.now)
    assert [m for m in t.replicas if Ailment.CUT_OFF in m.node.health.ailments] == [victim]
    settled = t.state
    await sleep(8)
    assert t.state == settled and t.leader is not victim


@pytest.mark.parametrize("firewall", FIREWALLS)
@story(nodes=3, voters=3)
async def test_a_replaced_leader_serves_what_it_has_and_never_says_that_the_log_ends(cluster, firewall):
    t = await partition_with(cluster, False)
    old = t.leader
    first = await t.write()
    put_up(cluster, firewall, old)
    await cluster.until(lambda: t.leader not in (None, old))
    await t.write_many(2)
    refusals = (Code.OFFSET_NOT_AVAILABLE, Code.UNAVAILABLE, Code.NOT_LEADER)
    for _ in range(2):  # At once, when its lease may still run, and long after.
        at_end, beyond = (t.fetch(old, offset) for offset in (1, 2))
        assert code_of(await t.latest(old)) in refusals
        assert code_of(await at_end) in refusals
        assert code_of(await beyond) in refusals
        await sleep(5)
    if t.ledger.key in old.node.replicas.leaders:
        stored, _ = await t.fetch(old, 0)
        assert [entry.record.name for entry in stored] == names(first)


@story(nodes=3, voters=3)
async def test_a_leader_behind_a_rejecting_firewall_is_replaced_at_once_and_knows_its_lease_is_over(cluster):
    t = await partition_with(cluster, False)
    old = t.leader
    await t.write()
    put_up(cluster, "reject both", old)
    await cluster.until(lambda: t.leader not in (None, old), 0.5)
    await t.write()
    await sleep(0.3)
    assert code_of(await t.latest(old)) is Code.OFFSET_NOT_AVAILABLE
    assert not old.node.membership.has_lease, "it would let in a user who has since been deleted"


@story(nodes=3, voters=3)
async def test_a_leader_whose_port_alone_is_blocked_asks_the_voters_before_it_gives_the_end(cluster):
    t = await partition_with(cluster, False)
    old = t.leader
    await t.write()
    put_up(cluster, "reject in", old)
    await cluster.until(lambda: t.leader not in (None, old), 0.5)
    await t.write()
    assert old.node.membership.has_lease
    assert code_of(await t.latest(old)) is Code.OFFSET_NOT_AVAILABLE


@story(nodes=3, voters=3)
async def test_one_blocked_link_between_a_leader_and_a_follower_holds_writes_up_for_under_five_seconds(cluster):
    t = await partition_with(cluster, False)
    leader = t.leader
    follower = next(m for m in t.replicas[1:] if m.node_id != leader.node.membership.controller)
    await t.write()
    cluster.network.reject([follower.node_id], [leader.node_id])
    assert await t.send(t.batch(), leader, seconds=4.5) == 1


@story(nodes=3, voters=3)
async def test_waiting_for_a_change_outlasts_the_lease_of_a_broker_that_cannot_hear_of_it(cluster):
    deaf, other, _ = cluster.machines.values()
    await sleep(1)
    put_up(cluster, "reject in", deaf)
    await cluster.until(lambda: deaf.node_id not in other.node.image.live_epochs)
    assert deaf.node.membership.has_lease
    assert await cluster.client.call(other.node_id, lambda node: node.membership.outlast_leases(node.env.now() + 9), 9)
    assert not deaf.node.membership.has_lease
