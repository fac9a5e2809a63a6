"""A broker with old metadata forwards to a leader that has been replaced and does not know it yet."""

import asyncio

import pytest

from skidway.broker.node.partitions import FetchDeadline, Position
from skidway.coordinator.groups import Offset
from skidway.v1.group_pb2 import EDGE_LATEST
from tests.simulation.gateway.stage import new_group, next_offsets
from tests.simulation.story import new_partition, story


async def depose_unnoticed(cluster, commit):
    """The old leader has one record, and the new one three. The group's coordinator knows only of the old one."""
    t, group = await new_partition(cluster), await new_group(cluster, replicas=1)
    old, coordinator = t.leader, group.commits.leader
    assert coordinator not in t.replicas
    await t.write()
    await asyncio.sleep(1)
    news = [cluster.network.hold("control", target=machine.node_id) for machine in (old, coordinator)]
    old.stop()
    await t.led_by(t.replicas[1])
    await t.write_many(2)
    await cluster.client.call(
        coordinator.node_id, lambda node: node.groups.commit("g", "", 0, [Offset("t", 0, commit, t.ledger.key[0])], 99)
    )
    for hold in news:
        cluster.scheduler.world.call_later(0.5, hold.release)
    return t, group, coordinator.node_id


@story(nodes=5)
async def test_a_subscription_is_not_told_that_its_commit_is_beyond_the_end(cluster):
    t, group, coordinator = await depose_unnoticed(cluster, commit=3)
    call = await group.subscribe(coordinator)
    await t.write()
    assert await next_offsets(call) == [3]


@pytest.mark.parametrize("haste", ["another position has records", "the wait is cut short"])
@story(nodes=5)
async def test_a_fetch_that_is_in_a_hurry_is_not_told_so_either(cluster, haste):
    t, _, _ = await depose_unnoticed(cluster, commit=3)
    positions = [Position("t", 0, 3)]
    deadline = FetchDeadline(cluster.now + 10)
    if haste == "another position has records":
        positions.append(Position("t", 0, 0))
    else:
        deadline.expire()

    async def fetch(node):
        return await node.partitions.fetch(positions, 1, 1 << 20, deadline)

    fetched = (await cluster.client.call(t.replicas[0].node_id, fetch))[0]
    assert fetched.fault.code.retriable, fetched.fault


@story(nodes=5)
async def test_the_lag_is_not_measured_against_the_old_end(cluster):
    _, group, coordinator = await depose_unnoticed(cluster, commit=0)
    shown = await group.describe(coordinator)
    assert shown.lag == 3 or shown.HasField("error")


@story(nodes=5)
async def test_a_seek_to_the_end_does_not_land_on_the_old_one(cluster):
    _, group, coordinator = await depose_unnoticed(cluster, commit=0)
    assert await group.seek(coordinator, edge=EDGE_LATEST) == 3
