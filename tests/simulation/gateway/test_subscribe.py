"""`Subscribe` across the loss of its broker, its coordinator or a leader."""

import asyncio

import pytest

from skidway.v1.group_pb2 import EDGE_LATEST
from tests.simulation.gateway.stage import new_group, next_offsets
from tests.simulation.story import new_partition, story


@story
async def test_what_was_not_acknowledged_comes_again_after_the_broker_dies(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    await t.write_many(5)
    broker = group.bystander
    first = await group.subscribe(broker.node_id, max_records=2, session_timeout_ms=1000)
    assert await next_offsets(first) == [0, 1]
    assert await next_offsets(first, acknowledge=False) == [2, 3]
    await asyncio.sleep(0.5)
    broker.kill()
    assert await next_offsets(await group.subscribe()) == [2, 3, 4]


@story
async def test_a_subscription_outlives_its_coordinator_and_its_leader(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    call = await group.subscribe()
    for offset, partition in enumerate((group.commits, t)):
        victim = partition.leader
        victim.kill()
        await t.write()
        assert await next_offsets(call) == [offset]
        victim.start()
        await t.in_sync(*t.replicas)
    call.stream.finish_sending()
    with pytest.raises(EOFError):
        await call.stream.receive()
    assert (await group.describe()).committed_offset == 2


@story
async def test_a_group_that_starts_at_the_end_has_stored_that_place_before_its_client_is_told(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    await t.write_many(2)
    broker = group.bystander
    commits = cluster.network.hold("call", broker.node_id, where=lambda request: hasattr(request, "offsets"))
    first = await group.subscribe(broker.node_id, start=EDGE_LATEST, session_timeout_ms=1000)
    assigned = cluster.spawn(first.stream.receive())
    await cluster.until(lambda: commits.packets)
    await asyncio.wait([assigned], timeout=0.2)
    if not assigned.done():
        commits.release()
    assert (await assigned).assigned.partitions
    await t.write()
    broker.kill()
    commits.drop()
    second = await group.subscribe(start=EDGE_LATEST)
    await asyncio.sleep(5)
    await t.write()
    assert (await next_offsets(second))[0] == 2


@story
async def test_a_fetch_that_is_split_into_deliveries_loses_no_record(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    await t.write_many(3)
    call = await group.subscribe(max_records=2, window=1)
    assert await next_offsets(call) == [0, 1]
    await t.write()
    assert [await next_offsets(call), await next_offsets(call)] == [[2], [3]]


@pytest.mark.parametrize("fault", ["pause", "cut_power"])
@story
async def test_a_subscription_leaves_a_silent_leader_as_soon_as_that_is_replaced(cluster, fault):
    t, group = await new_partition(cluster), await new_group(cluster, replicas=1)
    call = await group.subscribe()
    await t.write()
    assert await next_offsets(call) == [0]
    await asyncio.sleep(0.5)
    getattr(t.leader, fault)()
    await t.led_by(t.replicas[1])
    await t.write()
    written_at = cluster.now
    assert await next_offsets(call) == [1]
    assert cluster.now - written_at < 0.5
