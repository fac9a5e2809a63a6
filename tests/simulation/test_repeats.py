"""A unary `Produce` with a producer id: what is said of a repeat, and of other records under the same sequence."""

import asyncio

from skidway.wire.errors import Code
from tests.simulation.gateway.stage import GATEWAY
from tests.simulation.gateway.writer import PlainWrite
from tests.simulation.story import new_partition, story


def write_of(cluster, t, sequence=0, producer_id="me"):
    return PlainWrite(cluster, t.ledger, [(None, 8), (None, 8)], producer_id, sequence)


async def send(cluster, write, through=GATEWAY):
    return await cluster.client.call(through, lambda node: write.send(node, 5), 10)


def assert_in_doubt(fault, code):
    assert (fault.code, fault.to_proto().outcome_unknown) == (code, True)
    assert "may be stored" in fault.message and "written" not in fault.message


@story
async def test_a_repeat_that_is_refused_for_now_is_in_doubt_and_gets_its_offsets_later(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    write = write_of(cluster, t)
    assert await send(cluster, write) == 0
    for machine in (b, c):
        machine.kill()
    await t.in_sync(a)
    assert_in_doubt(await send(cluster, write), Code.OUTCOME_UNKNOWN)
    plain = await send(cluster, write_of(cluster, t, producer_id=""))
    assert (plain.code, plain.outcome_unknown) == (Code.NOT_ENOUGH_REPLICAS, False)
    await cluster.recover()
    assert await send(cluster, write) == 0


@story
async def test_a_repeat_that_a_later_request_has_overtaken_is_in_doubt(cluster):
    t = await new_partition(cluster)
    first = write_of(cluster, t)
    assert [await send(cluster, write) for write in (first, write_of(cluster, t, 1))] == [0, 2]
    assert_in_doubt(await send(cluster, first), Code.STALE_PRODUCER_EPOCH)


@story
async def test_other_records_under_a_used_sequence_are_refused(cluster):
    t = await new_partition(cluster)
    for sequence, offset in ((0, 0), (7, 2)):
        first = write_of(cluster, t, sequence)
        assert await send(cluster, first) == offset
        for through in (GATEWAY, t.leader.node_id):
            refusal = await send(cluster, write_of(cluster, t, sequence), through)
            assert refusal.code is Code.OUT_OF_ORDER_SEQUENCE
            assert f"sequence {sequence} has been used for other records" in refusal.message
            assert await send(cluster, first, through) == offset


@story
async def test_a_repeat_is_known_although_the_broker_gives_its_records_another_time(cluster):
    t = await new_partition(cluster)
    write = write_of(cluster, t)
    write._request.records[1].ClearField("timestamp_ms")
    assert await send(cluster, write) == 0
    await asyncio.sleep(1)
    assert await send(cluster, write) == 0
