"""Several replies in flight to one follower. A, B and C are the replicas; A leads first."""

from asyncio import create_task, gather, sleep

import pytest

from skidway.broker.node import follower_sessions
from skidway.broker.node.writes import Acks
from skidway.broker.replication.leadership import MAX_LAG_SECONDS
from skidway.broker.replication.positions import WINDOW
from skidway.broker.replication.recent_batches import MAX_RECENT_BYTES
from tests.simulation.story import logged, names, new_partition, story

LARGE = follower_sessions._AHEAD_BYTES


async def send_apart(t, count, size):
    """Each comes after the leader has dealt with the one before."""
    batches, answers = [t.batch(size=size) for _ in range(count)], []
    for batch in batches:
        answers.append(t.send(batch, t.leader))
        await sleep(0.01)
    return batches, answers


def with_batches(hold):
    return sum(any(packet.body.batches) for packet in hold.packets)


@pytest.mark.parametrize(("size", "replies"), [(LARGE, WINDOW), (8, 1)])
@story
async def test_large_writes_go_ahead_up_to_the_window_and_small_ones_share_a_reply(cluster, size, replies):
    t = await new_partition(cluster)
    first, b = await t.write(), t.replicas[1]
    stalled = t.stall(b)
    batches, answers = await send_apart(t, WINDOW + 3, size)
    assert with_batches(stalled) == replies

    stalled.release()
    assert await gather(*answers) == list(range(1, len(batches) + 1))
    assert t.held_by(b) == names(first, *batches)
    await sleep(0.1)
    assert t.leader.node.replicas._recent.free_bytes == MAX_RECENT_BYTES


@story
async def test_only_what_a_follower_has_confirmed_is_acknowledged_or_read(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    first = await t.write()
    stalled = t.stall(b)
    batches, answers = await send_apart(t, 3, LARGE)
    assert await t.read(a, 1) == []
    waiting = create_task(t.wait_for_records(a, 1))
    await sleep(0.01)

    cluster.network.deliver(stalled.packets.pop(0))
    await sleep(0.1)
    acknowledged, read = [answer.done() for answer in answers], await waiting

    a.kill()
    stalled.drop()
    await t.led_by(b)
    last = await t.write(t.plain_batch())
    assert await t.read(b) == names(first, batches[0], last)
    assert acknowledged == [True, False, False]
    assert read == names(batches[0])


@story
async def test_a_follower_that_cannot_store_a_reply_ignores_those_behind_it_and_is_sent_them_again(cluster):
    t = await new_partition(cluster)
    b = t.replicas[1]
    first = await t.write()
    stalled = t.stall(b)
    batches, answers = await send_apart(t, 4, LARGE)
    b.fill_disk()
    await sleep(0.3)
    stalled.release()
    await sleep(0.1)
    assert logged(cluster, b, "cannot replicate")
    assert t.held_by(b) == names(first)

    watched = t.stall(b, lambda reply: any(reply.batches))
    more, later = await send_apart(t, 3, LARGE)
    assert not watched.packets, "a follower that has not asked again is sent nothing"
    watched.release()
    b.free_disk()
    assert await gather(*answers, *later) == list(range(1, 8))
    assert t.held_by(b) == names(first, *batches, *more)


@story
async def test_a_follower_that_is_always_a_few_replies_behind_stays_in_sync(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    await t.write()
    epoch, stalled = t.state.partition_epoch, t.stall(b)
    for _ in range(round(MAX_LAG_SECONDS * 1.5 / 0.25)):
        await t.send(t.batch(size=LARGE), a, Acks.LEADER)
        await sleep(0.25)
        while len(stalled.packets) > 3:
            cluster.network.deliver(stalled.packets.pop(0))
    assert t.log(b).end_offset < t.log(a).end_offset
    assert t.state.partition_epoch == epoch
    stalled.release()


@story
async def test_a_follower_learns_the_watermark_of_a_quiet_partition_beside_a_busy_one(cluster):
    quiet = await new_partition(cluster)
    busy = await new_partition(cluster, "busy")
    while busy.replicas[0] is not quiet.leader:
        busy = await new_partition(cluster, busy.ledger.topic.name + "r")
    await busy.write()
    await quiet.write()
    until = cluster.now + 0.2
    while cluster.now < until:
        await busy.write()
    assert [quiet.log(machine).high_watermark for machine in quiet.replicas] == [1, 1, 1]


@story
async def test_a_request_that_overtakes_another_waits_for_it(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    first = await t.write()
    await sleep(0.01)
    requests = cluster.network.hold("fetch", source=b.node_id, target=a.node_id)
    batches, answers = await send_apart(t, 2, LARGE)
    earlier, later = requests.packets
    requests.packets.clear()
    requests.release()
    lost = t.stall(b, lambda reply: reply.response.session_lost)
    cluster.network.deliver(later)
    await sleep(0.1)
    assert not any(answer.done() for answer in answers)

    cluster.network.deliver(earlier)
    await gather(*answers)
    await sleep(2)
    assert not lost.packets
    assert t.held_by(b) == names(first, *batches)
    lost.release()


@story
async def test_a_follower_hears_at_once_that_its_session_is_lost_though_earlier_replies_are_owed(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    await t.write()
    await sleep(0.01)
    requests = cluster.network.hold("fetch", source=b.node_id, target=a.node_id)
    _, answers = await send_apart(t, 2, LARGE)
    _, later = requests.packets
    requests.packets.clear()
    requests.release()
    cluster.network.deliver(later)
    await sleep(follower_sessions._OVERTAKING_SECONDS + 0.5)
    assert [answer.done() for answer in answers] == [True, True]


@story
async def test_a_leader_that_stops_serving_answers_every_open_request(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    await t.write()
    await sleep(0.01)
    stalled = t.stall(b, lambda reply: reply.response.session_lost)
    a.node._halt()
    await sleep(0.05)
    assert len(stalled.packets) == WINDOW
    stalled.release()
    a.kill()
