"""Writes and reads through a broker that does not lead the partition."""

import asyncio
import itertools
from functools import partial
from unittest.mock import patch

from skidway.broker.gateway.forwarding.leaders import is_fenced
from skidway.broker.gateway.forwarding.partitions import Batch
from skidway.broker.node.pacing import ITEMS_PER_TURN
from skidway.broker.node.partitions import FetchDeadline, Position
from skidway.broker.node.writes import Acks, settle
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.gateway.stage import GATEWAY
from tests.simulation.gateway.writer import PlainWrite
from tests.simulation.story import code_of, new_partition, story


async def send_once(cluster, write):
    answer = await cluster.client.call(GATEWAY, lambda node: write.send(node, 20), 20)
    if isinstance(answer, Exception):
        write.failed(answer)
    return answer


@story
async def test_a_write_whose_answer_dies_with_the_leader_is_in_doubt_and_is_not_sent_again(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    replies = cluster.network.hold("call reply", a.node_id, GATEWAY)
    write = PlainWrite(cluster, t.ledger, [(None, 8)])
    answer = cluster.spawn(send_once(cluster, write))
    await cluster.until(lambda: replies.packets)
    a.kill()
    replies.drop()
    await answer
    await cluster.recover()
    assert code_of(answer.result()) is Code.OUTCOME_UNKNOWN
    assert t.held_by(b).count(write.records[0].name) == 1


@story
async def test_a_forwarded_write_is_not_acknowledged_until_the_followers_have_it(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    stalls = [t.stall(b), t.stall(c)]
    answer = cluster.spawn(send_once(cluster, PlainWrite(cluster, t.ledger, [(None, 8)])))
    await asyncio.sleep(0.3)
    a.kill()
    for stall in stalls:
        stall.drop()
    await t.write()
    assert code_of(await answer) is Code.OUTCOME_UNKNOWN


@story
async def test_a_write_for_a_leader_that_is_already_gone_waits_for_the_next(cluster):
    t = await new_partition(cluster)
    t.replicas[0].cut_power()
    assert await send_once(cluster, PlainWrite(cluster, t.ledger, [(None, 8)])) == 0


@story
async def test_a_write_to_a_frozen_leader_is_answered_when_that_is_fenced(cluster):
    t = await new_partition(cluster)
    assert await send_once(cluster, PlainWrite(cluster, t.ledger, [(None, 8)])) == 0
    t.replicas[0].pause()
    began = cluster.now
    assert code_of(await send_once(cluster, PlainWrite(cluster, t.ledger, [(None, 8)]))) is Code.OUTCOME_UNKNOWN
    assert cluster.now - began < 5


@story
async def test_a_forwarded_fetch_that_waits_follows_its_partition_to_a_new_leader(cluster):
    t = await new_partition(cluster)
    request = pb.FetchRequest(topic="t", max_wait_ms=20_000)
    answer = cluster.client.call(GATEWAY, lambda node: gateway_of(node).records.fetch(request, cluster.now + 30), 30)
    await asyncio.sleep(1)
    t.replicas[0].kill()
    batch = await t.write()
    assert [record.value for record in (await answer).records] == [batch.records[0].name]


@story
async def test_a_forwarded_fetch_is_answered_at_once_however_soon_its_wait_is_cut_short(cluster):
    await new_partition(cluster)

    async def cut_short(node, turns):
        deadline = FetchDeadline(cluster.now + 10)
        fetch = asyncio.create_task(gateway_of(node).partitions.fetch([Position("t", 0, 0)], 1, 1000, deadline))
        for _ in range(turns):
            await asyncio.sleep(0)
        deadline.expire()
        return (await fetch)[0].fault

    for turns in range(12):
        began = cluster.now
        assert await cluster.client.call(GATEWAY, partial(cut_short, turns=turns), 20) is None, turns
        assert cluster.now - began < 0.5, turns


@story
async def test_nothing_waits_for_a_frozen_leader_that_was_fenced_just_after_it_was_chosen(cluster):
    t = await new_partition(cluster)
    frozen = t.replicas[0]

    async def forward(node):
        router, deadline = gateway_of(node).partitions, cluster.now + 20
        chosen = router._by_leader([Position("t", 0, 0)], leader_only=False)
        frozen.pause()
        await node.membership.changed.until(lambda: is_fenced(node, frozen.node_id), deadline)
        began = cluster.now
        with patch.object(router, "_by_leader", return_value=chosen):
            (fetched,) = await router.fetch([Position("t", 0, 0)], 1, 1000, FetchDeadline(deadline))
            (write,) = await router.produce([Batch("t", 0, t.plain_batch().data)], Acks.ALL, deadline)
        await settle([write], deadline)
        return fetched.fault.code, write.fault.code, cluster.now - began

    assert await cluster.client.call(GATEWAY, forward, 30) == (Code.UNAVAILABLE, Code.UNAVAILABLE, 0)


@story
async def test_a_forwarded_write_of_many_batches_is_sent_and_answered_a_turn_at_a_time(cluster):
    await new_partition(cluster)
    count, taken, done = 8 * ITEMS_PER_TURN, [0], [0]

    class Counted(list):
        def __getitem__(self, index):
            taken[-1] += 1
            return super().__getitem__(index)

    async def forward(node):
        batches, deadline = Counted([Batch("t", 0, b"no batch")] * count), cluster.now + 20
        sending = asyncio.create_task(gateway_of(node).partitions.produce(batches, Acks.ALL, deadline))
        while not sending.done():
            await asyncio.sleep(0)
            taken.append(0)
        writes = sending.result()
        await settle(writes[:1], deadline)
        while done[-1] < count:
            done.append(sum(write.done for write in writes))
            await asyncio.sleep(0)
        return {write.fault.code for write in writes}

    assert await cluster.client.call(GATEWAY, forward, 20) == {Code.CORRUPT_BATCH}
    assert sum(taken) >= count and max(taken) <= 2 * ITEMS_PER_TURN
    assert max(after - before for before, after in itertools.pairwise(done)) <= 3 * ITEMS_PER_TURN
