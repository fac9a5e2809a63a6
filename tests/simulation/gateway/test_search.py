"""A search gives each matching record once, whatever its direction, the size of its steps and the broker it asks."""

import random
from unittest import mock

import pytest

from skidway.broker.gateway import Gateway
from skidway.broker.gateway.search import step
from skidway.v1.search_pb2 import SearchRequest
from skidway.wire.errors import Code
from tests.simulation import clients
from tests.simulation.gateway.stage import GATEWAY
from tests.simulation.story import code_of, new_partition, story


async def ask(cluster, request, through=GATEWAY):
    """One step, after which the request is ready for the next."""
    reply = await cluster.client.call(through, lambda node: Gateway(node).search.search(request, node.env.now() + 5), 9)
    if not isinstance(reply, Exception):
        request.topic_id = reply.topic_id
        del request.ranges[:]
        request.ranges.extend(reply.ranges)
    return reply


async def finish(cluster, request, through=GATEWAY):
    """The offsets that the remaining steps find."""
    found = []
    for _ in range(300):
        reply = await ask(cluster, request, through)
        found += offsets(reply)
        if reply.done:
            return found
    raise AssertionError("the search does not end")


def offsets(reply):
    return [found.record.offset for found in reply.records]


@pytest.mark.parametrize("backward", [False, True])
@story
async def test_steps_of_one_read_each_skip_nothing_among_records_of_every_size(cluster, backward):
    t, dice, keys = await new_partition(cluster), random.Random(1), []
    for size, batches, count in [(8, 6, 40), (60_000, 45, 1), (8, 3, 100), (300_000, 3, 2), (8, 30, 1)]:
        for _ in range(batches):
            records = [(dice.choice([b"a", b"ab", None]), size) for _ in range(count)]
            keys += [key for key, _ in records]
            await t.write(clients.make_batch(cluster, t.ledger, records))
    wanted = [offset for offset, key in enumerate(keys) if key == b"a" and 7 <= offset < 615]
    for fetches, max_records in [(1, 0), (256, 9), (256, 0)]:
        request = SearchRequest(topic="t", key=b"a", start={"offset": 7}, until={"offset": 615})
        request.backward, request.max_records, request.preview_bytes = backward, max_records, 4
        with mock.patch.object(step, "STEP_FETCHES", fetches):
            assert await finish(cluster, request) == sorted(wanted, reverse=backward)


@story
async def test_a_search_goes_on_through_another_broker_after_the_leader_dies(cluster):
    t = await new_partition(cluster)
    await t.write_many(6)
    request = SearchRequest(topic="t", max_records=2)
    first = await ask(cluster, request, t.leader.node_id)
    assert (offsets(first), first.searched_offsets, first.remaining_offsets, first.done) == ([0, 1], 2, 4, False)
    t.leader.kill()
    assert code_of(await ask(cluster, request)).retriable
    await t.write()
    assert await finish(cluster, request) == [2, 3, 4, 5]
    request.ranges[0].ClearField("end_offset")
    assert await finish(cluster, request) == [6]


@story
async def test_a_search_finds_nothing_that_is_not_replicated_and_counts_what_is_deleted_under_it(cluster):
    t = await new_partition(cluster)
    await t.write_many(6)
    request = SearchRequest(topic="t", max_records=1)
    assert offsets(await ask(cluster, request)) == [0]
    assert await t.delete_before(4, t.leader) == 4
    reply = await ask(cluster, request)
    assert (offsets(reply), reply.deleted_offsets) == ([4], 3)
    t.stall(t.replicas[1])
    await t.write_unreplicated(t.leader)
    assert await finish(cluster, SearchRequest(topic="t", backward=True)) == [5, 4]


@story
async def test_a_partition_without_a_leader_fails_the_search_or_is_named_in_it(cluster):
    t = await new_partition(cluster, replicas=1)
    await t.write()
    await t.stop(t.replicas[0])
    assert code_of(await ask(cluster, SearchRequest(topic="t"))) is Code.NO_LEADER
    reply = await ask(cluster, SearchRequest(topic="t", skip_failed=True))
    assert (reply.done, reply.ranges[0].error.code) == (True, Code.NO_LEADER)
    assert code_of(await ask(cluster, SearchRequest(topic="t", topic_id="old", skip_failed=True))) is Code.UNKNOWN_TOPIC
