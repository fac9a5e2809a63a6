"""What readers and writers see of a broker whose memory budget is spent."""

import asyncio

import pytest

from skidway.broker.node.fetching import MEMORY_WAIT_SECONDS
from skidway.broker.node.memory import SMALL_BYTES, STALL_SECONDS
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.gateway.stage import GATEWAY, new_group, next_offsets
from tests.simulation.gateway.writer import PlainWrite
from tests.simulation.story import code_of, new_partition, story

_LARGE = 2 * SMALL_BYTES


def fill(pool):
    return pool.reserve(pool.limit_bytes)


def fetch(cluster, through, offset):
    request = pb.FetchRequest(topic="t", offset=offset)
    return cluster.client.call(through, lambda node: gateway_of(node).records.fetch(request, cluster.now + 30), 30)


@pytest.mark.parametrize("forwarded", [False, True])
@story
async def test_a_large_read_waits_for_memory_while_writes_replication_and_small_reads_go_on(cluster, forwarded):
    t = await new_partition(cluster)
    through = GATEWAY if forwarded else t.leader.node_id
    full = fill(cluster.machines[through].node.memory.replies)
    await t.write(t.batch(size=_LARGE))
    large = fetch(cluster, through, 0)
    await t.write()
    assert [record.offset for record in (await fetch(cluster, through, 1)).records] == [1]
    await asyncio.sleep(1)
    assert not large.done()
    full.release()
    assert (await large).records[0].offset == 0
    assert full.pool.used_bytes == 0


@pytest.mark.parametrize("forwarded", [False, True])
@story
async def test_a_read_that_gets_no_memory_is_refused_and_not_told_that_the_log_has_ended(cluster, forwarded):
    t = await new_partition(cluster)
    through = GATEWAY if forwarded else t.leader.node_id
    await t.write(t.batch(size=_LARGE))
    began = cluster.now
    with fill(cluster.machines[through].node.memory.replies):
        refusal = await fetch(cluster, through, 0)
    assert (code_of(refusal), "--memory-budget" in refusal.message) == (Code.UNAVAILABLE, True)
    assert cluster.now - began == pytest.approx(MEMORY_WAIT_SECONDS, abs=0.5)


@story
async def test_a_subscriber_whose_records_are_dropped_for_their_memory_misses_none_even_across_leaders(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    await t.write()
    call = await group.subscribe(max_records=1, window=1)
    await call.acknowledge(await call.stream.receive())
    from_first_leader = await call.stream.receive()
    first = t.leader
    await t.stop(first)
    first.start()
    await t.write_many(3)
    await call.acknowledge(from_first_leader)
    held_back = await call.stream.receive()
    assert [record.offset for record in held_back.delivery.records] == [1]
    replies = cluster.machines[GATEWAY].node.memory.replies
    assert replies.used_bytes
    with fill(replies) as full:
        await replies.wait_for_room(cluster.now + STALL_SECONDS + 1)
        assert replies.used_bytes == full.size
    await call.acknowledge(held_back)
    assert [await next_offsets(call), await next_offsets(call)] == [[2], [3]]


@story
async def test_a_full_pool_for_forwarding_still_lets_one_write_at_a_time_through(cluster):
    t = await new_partition(cluster)
    with fill(cluster.machines[GATEWAY].node.memory.forwarding) as full:
        writes = [PlainWrite(cluster, t.ledger, [(None, _LARGE)]) for _ in range(5)]

        async def send_all(node):
            return await asyncio.gather(*(write.send(node, 20) for write in writes))

        assert sorted(await cluster.client.call(GATEWAY, send_all, 20)) == [0, 1, 2, 3, 4]
        assert full.pool.waits
    assert full.pool.used_bytes == 0
