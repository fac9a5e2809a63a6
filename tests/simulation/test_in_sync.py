"""Who is in sync, and who may be elected. A, B and C are the replicas; A leads first."""

from asyncio import sleep

from skidway.broker.replication.leadership import MAX_LAG_SECONDS
from skidway.wire.errors import Code
from tests.simulation.story import CONTROLLER, code_of, names, new_partition, story


def hold_proposals(cluster, leader):
    return cluster.network.hold("control", leader.node_id, CONTROLLER, lambda message: message.status.proposals)


@story
async def test_a_deposed_leaders_late_proposal_is_rejected(cluster):
    t = await new_partition(cluster, min_insync_replicas=1)
    a, b, c = t.replicas
    proposals = hold_proposals(cluster, a)
    cluster.network.partition([a.node_id], [b.node_id, c.node_id])
    answer = t.send(t.plain_batch(), a)
    await t.led_by(b)
    assert list(proposals.packets[0].body.status.proposals[0].isr) == [a.node_id]

    proposals.release()
    await sleep(1)
    assert (t.leader, t.isr) == (b, [b, c])
    assert code_of(await answer) is Code.OUTCOME_UNKNOWN


@story
async def test_a_replica_counts_from_the_moment_that_it_is_proposed(cluster):
    t = await new_partition(cluster)
    a, _, c = t.replicas
    await t.stop(c)
    await t.write()
    no_fetches = cluster.network.hold("fetch", c.node_id)
    c.start()
    await cluster.until(lambda: c.node_id in a.node.image.live_epochs)
    uninformed = cluster.network.hold("control", CONTROLLER, a.node_id, lambda message: message.snapshot)
    no_fetches.release()
    await cluster.until(lambda: c in t.isr)

    stalled = t.stall(c)
    answer = t.send(t.batch(), a)
    await sleep(1.5 * MAX_LAG_SECONDS)
    assert c.node_id not in a.node.image.topic("t").partitions[0].isr
    assert not answer.done()

    stalled.release()
    uninformed.release()
    assert await answer == 1


@story
async def test_a_replica_past_a_new_leaders_watermark_but_short_of_its_epoch_does_not_join(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    cluster.network.partition([c.node_id], [CONTROLLER])  # It is fenced, and goes on fetching.
    await t.in_sync(a, b)
    await t.write_many(5)
    to_b = t.stall(b)
    answers = [t.send(t.batch(), a) for _ in range(2)]
    await cluster.until(lambda: t.log(c).end_offset == 7)
    to_c = t.stall(c)
    answers += [t.send(t.batch(), a) for _ in range(3)]
    await cluster.until(lambda: t.log(a).end_offset == 10)
    to_b.release()
    hidden = t.hide_watermark(b)
    assert [await answer for answer in answers] == [5, 6, 7, 8, 9]

    a.kill()
    hidden.drop()
    cluster.network.heal()
    await t.led_by(b)
    await sleep(2)
    assert t.log(b).high_watermark <= t.log(c).end_offset == 7
    assert c.node.is_ready
    assert t.isr == [b]

    to_c.release()
    await t.in_sync(b, c)


@story
async def test_a_late_proposal_does_not_add_a_replica_that_has_since_lost_its_disk(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.stop(b)
    await t.write()
    proposals = hold_proposals(cluster, a)
    b.start()
    await cluster.until(lambda: proposals.packets)

    b.wipe()
    t.stall(b)
    await sleep(0.1)
    b.start()
    await cluster.until(lambda: b.node and b.node.is_ready)
    epoch = t.state.partition_epoch
    proposals.release()
    await cluster.until(lambda: t.state.partition_epoch > epoch)
    assert t.isr == [a, c]


@story
async def test_a_follower_that_is_always_one_batch_behind_stays_in_sync_and_gets_back_in(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas

    async def keep_c_behind():
        while True:
            stalled = t.stall(c)
            for _ in range(2):
                await t.write_unreplicated(a)
                await sleep(0.1)
            stalled.release()

    writing = cluster.spawn(keep_c_behind())
    before = t.state
    await sleep(1.5 * MAX_LAG_SECONDS)
    assert t.state == before

    c.kill()
    await t.in_sync(a, b)
    c.start()
    await t.in_sync(a, b, c)
    assert t.log(c).end_offset < t.log(a).end_offset
    writing.cancel()


@story
async def test_a_stalled_follower_leaves_by_time_and_only_once_it_lacks_something(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write()
    t.stall(c)
    await sleep(1.5 * MAX_LAG_SECONDS)
    assert t.isr == [a, b, c]

    began = cluster.now
    await t.write()
    assert t.isr == [a, b]
    assert MAX_LAG_SECONDS <= cluster.now - began < MAX_LAG_SECONDS + 2


@story
async def test_below_the_minimum_the_watermark_stands_still(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    b.kill()
    c.kill()
    await t.in_sync(a)
    assert code_of(await t.send(t.plain_batch(), a)) is Code.NOT_ENOUGH_REPLICAS
    m = await t.write_unreplicated(a)
    await sleep(1)
    assert await t.read(a) == []

    b.start()
    await t.in_sync(a, b)
    assert await t.read(a) == names(m)


@story
async def test_the_last_replica_standing_loses_its_tail_and_the_partition_waits_for_the_one_before(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.stop(c)
    m = await t.write()
    await t.stop(b)
    await t.in_sync(a)
    a.cut_power(lose_everything_unsynced=True)

    a.start()
    c.start()
    await sleep(10)
    assert a.node.is_ready
    assert t.held_by(a) == []
    assert t.leader is None

    b.start()
    await t.in_sync(a, b, c)
    assert t.held_by(a) == names(m)


@story
async def test_when_every_complete_replica_has_crashed_the_longest_is_elected(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.stop(c)
    m = await t.write()
    b.kill()
    a.cut_power(lose_everything_unsynced=True)
    a.start()
    await sleep(5)
    assert t.leader is None

    b.start()
    await t.led_by(b)
    assert t.held_by(b) == names(m)


@story
async def test_a_leader_that_restarts_unnoticed_with_a_shorter_log_does_not_carry_on(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    m = await t.write()
    epoch = t.state.leader_epoch
    a.cut_power(lose_everything_unsynced=True)
    a.start()
    await cluster.until(lambda: a.node and a.node.is_ready)
    assert t.state.leader_epoch > epoch
    assert t.leader is b

    await t.in_sync(a, b, c)
    assert t.held_by(a) == names(m)


@story(nodes=3, voters=3)
async def test_a_leader_cut_off_from_both_followers_acknowledges_nothing(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    before = await t.write()
    cluster.network.isolate(a.node_id)
    assert code_of(await t.send(t.plain_batch(), a, seconds=2)) is Code.TIMED_OUT
    assert code_of(await t.send(t.plain_batch(), a, seconds=2)) is Code.OUTCOME_UNKNOWN
    for _ in range(6):
        assert code_of(await t.send(t.plain_batch(), a, seconds=2)) is Code.UNAVAILABLE
        await sleep(2)
    a.kill()
    cluster.network.heal()
    after = await t.write()

    a.start()
    await t.in_sync(a, b, c)
    assert t.held_by(a) == t.held_by(b) == t.held_by(c) == names(before, after)
