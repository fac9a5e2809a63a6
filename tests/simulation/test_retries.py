"""Idempotent producers and group commits, across a change of leader. A, B and C are the replicas; A leads first."""

from asyncio import sleep, timeout

from skidway.broker.storage.producers import EXPIRY_MS
from skidway.coordinator.groups import Offset, Partition
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.errors import Code, Fault
from tests.simulation.story import Actor, code_of, names, new_partition, story


@story
async def test_a_retry_waits_for_the_followers_like_its_original(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    stalled = t.stall(b)
    m = t.batch()
    assert code_of(await t.send(m, a, seconds=1)) is Code.TIMED_OUT
    retry = t.send(m, a)
    await sleep(2)
    assert not retry.done()

    stalled.release()
    assert await retry == 0
    assert t.held_by(a) == names(m)


@story
async def test_five_batches_whose_replies_are_lost_with_the_leader_are_stored_once_at_their_offsets(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    first = await t.write()
    replies = cluster.network.hold("call reply", a.node_id)
    batches = [t.batch() for _ in range(5)]
    for batch in batches:
        t.send(batch, a)
    await cluster.until(lambda: len(replies.packets) == 5)
    a.kill()
    replies.drop()

    await t.led_by(b)
    retries = [t.send(batch, b) for batch in batches]
    assert [await retry for retry in retries] == [1, 2, 3, 4, 5]
    assert await t.read(b) == names(first, *batches)


@story
async def test_a_batch_that_overtakes_one_that_died_with_the_leader_is_refused(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    await t.write()
    earlier, later = t.batch(), t.batch()
    a.kill()
    assert isinstance(await t.send(earlier, a), ConnectionError)
    await t.led_by(b)
    overtaking = await t.send(later, b)

    await t.write(earlier)
    await t.write(later)
    await cluster.recover()
    assert code_of(overtaking) is Code.OUT_OF_ORDER_SEQUENCE


@story
async def test_a_retry_is_recognised_after_every_replica_has_been_killed(cluster):
    t = await new_partition(cluster)
    m = await t.write()
    for machine in t.replicas:
        machine.kill()
        machine.start()
    assert (await t.write(m)).base_offset == 0
    assert t.held_by(t.leader) == names(m)


@story
async def test_a_batch_that_was_cut_is_appended_again_and_not_taken_for_a_duplicate(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    first = await t.write()
    cluster.network.isolate(a.node_id)
    s = t.batch()
    assert code_of(await t.send(s, a, seconds=1)) is Code.TIMED_OUT
    assert t.held_by(a) == names(first, s)
    await t.led_by(b)
    other = await t.write(t.plain_batch())
    cluster.network.heal()
    await t.in_sync(a, b, c)

    await t.led_by(a)
    assert (await t.write(s)).base_offset == 2
    assert await t.read(a) == names(first, other, s)


@story
async def test_a_producer_that_was_idle_until_it_was_forgotten_carries_on(cluster):
    t = await new_partition(cluster)
    before = await t.write_many(3)
    for machine in cluster.machines.values():
        machine.skew_ms += EXPIRY_MS
    await cluster.until(lambda: not t.log(t.leader).state.producers.to_stored())
    after = await t.write()
    assert await t.read(t.leader) == names(*before, after)


@story(nodes=3, voters=3)
async def test_no_producer_id_is_handed_out_again_after_the_cluster_loses_power(cluster):
    ids = []
    for _ in range(3):
        ids += [await cluster.client.new_producer_id() for _ in range(5)]
        for machine in cluster.machines.values():
            machine.cut_power(lose_everything_unsynced=True)
            machine.start()
    assert len(set(ids)) == 15


@story(nodes=3, voters=3)
async def test_right_after_its_coordinator_dies_a_group_has_its_commit_or_a_retriable_error(cluster):
    t = await new_partition(cluster)
    client, commits, partition = cluster.client, cluster.checker.commits, Partition(*t.ledger.key)
    coordinator = cluster.machines[await client.find_coordinator("g")]
    value = await client.ask_anyone(lambda node: commits.commit(node, "g", "", 0, "t", partition))
    coordinator.kill()

    answer, refusals = None, set()
    async with timeout(10):
        while not isinstance(answer, dict):
            asked = client.rng.choice([node for node in cluster.machines if node != coordinator.node_id])
            answer = await client.call(asked, lambda node: commits.read(node, "g", node.env.now() + 2))
            if isinstance(answer, Fault):
                refusals.add(answer.code)
    assert answer == {partition: value}
    assert refusals and all(code.retriable for code in refusals)


@story
async def test_a_commit_is_not_confirmed_until_the_followers_have_it(cluster):
    topic = await cluster.create_topic(COMMITS_TOPIC, 1, 3, {"cleanup.policy": "compact"})
    state = Actor(cluster, cluster.checker.ledgers[topic.id, 0], -1)
    a, b, c = state.replicas
    t = await new_partition(cluster)
    client, commits, partition = cluster.client, cluster.checker.commits, Partition(*t.ledger.key)

    def commit(node):
        return commits.commit(node, "g", "", 0, "t", partition)

    value = await client.ask_anyone(commit)
    stalled = [state.stall(b), state.stall(c)]
    unconfirmed = await client.call(a.node_id, commit)
    a.kill()
    for hold in stalled:
        hold.drop()
    assert await client.ask_anyone(lambda node: commits.read(node, "g", node.env.now() + 2)) == {partition: value}
    assert code_of(unconfirmed) is Code.TIMED_OUT


@story
async def test_a_tombstone_that_is_purged_while_a_coordinator_loads_still_counts(cluster):
    settings = {"cleanup.policy": "compact", "segment.ms": "100", "delete.retention.ms": "0"}
    topic = await cluster.create_topic(COMMITS_TOPIC, 1, 3, settings)
    state = Actor(cluster, cluster.checker.ledgers[topic.id, 0], -1)
    a, b, c = state.replicas
    await new_partition(cluster)
    client = cluster.client
    await client.ask_anyone(lambda node: node.groups.commit("g", "", 0, [Offset("t", 0, 7)], node.env.now() + 2))
    hidden = state.hide_watermark(b)
    assert await client.call(a.node_id, lambda node: node.groups.delete("g", node.env.now() + 2)) is None
    await sleep(1.5)

    fetches, stalled = cluster.network.hold("fetch", c.node_id, b.node_id), state.stall(c)
    a.kill()
    hidden.drop()
    await state.led_by(b)
    await sleep(0.1)  # B reads as far as its watermark: the commit, but not its tombstone.
    fetches.release()
    await cluster.until(lambda: state.log(b).purged_below)
    stalled.release()
    assert await client.ask_anyone(lambda node: node.groups.commits("g", node.env.now() + 2)) == []
