"""Power cuts, damage, full disks, retention and compaction in a cluster. A, B and C are the replicas; A leads first."""

from asyncio import sleep

import pytest

from skidway.broker.replication.leadership import MAX_LAG_SECONDS
from skidway.coordinator.groups import Offset
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.errors import Code
from tests.simulation.exposure import FLUSH_SLACK_SECONDS
from tests.simulation.story import code_of, logged, names, new_partition, story


async def black_out(cluster, t):
    for machine in cluster.machines.values():
        machine.cut_power(lose_everything_unsynced=True)
    for machine in cluster.machines.values():
        machine.start()
    await t.in_sync(*t.replicas)


def flip_a_bit_mid_segment(t, machine):
    path, data = next(iter(machine.segments(t.ledger.key).items()))
    machine.flip_bit(t.ledger.key, path, len(data) // 2)


def shorten_the_segment(t, machine):
    path, data = next(iter(machine.segments(t.ledger.key).items()))
    machine.cluster.checker.log_damaged(machine, t.ledger.key)
    machine.disk.truncate(path, len(data) // 2)


@story(nodes=3, voters=3)
async def test_with_flush_messages_1_a_power_cut_of_every_node_loses_nothing(cluster):
    t = await new_partition(cluster, flush_messages=1)
    written = await t.write_many(20)
    await black_out(cluster, t)
    assert [batch.base_offset for batch in written] == list(range(20))
    for machine in t.replicas:
        assert t.held_by(machine) == names(*written)


@story(nodes=3, voters=3)
async def test_by_default_a_power_cut_of_every_node_loses_only_the_last_second(cluster):
    t = await new_partition(cluster)
    written = {}
    for _ in range(50):
        batch = await t.write()
        written[batch] = cluster.now
        await sleep(0.05)
    due = [batch for batch, at in written.items() if at < cluster.now - 1 - FLUSH_SLACK_SECONDS]
    await black_out(cluster, t)

    kept = t.held_by(t.leader)
    assert len(due) <= len(kept) < len(written)
    for machine in t.replicas:
        assert t.held_by(machine) == names(*written)[: len(kept)]


@story
async def test_a_replica_flushes_the_old_records_that_it_has_copied_before_it_joins(cluster):
    t = await new_partition(cluster, replicas=2)
    a, b = t.replicas
    old = [await t.write()]
    await t.stop(b)
    old += await t.write_many(5)
    await sleep(5)
    b.start()
    await t.in_sync(a, b)
    await t.stop(a)

    for machine in (a, b):
        machine.cut_power(lose_everything_unsynced=True)
        machine.start()
    await t.in_sync(a, b)
    assert t.held_by(a) == t.held_by(b) == names(*old)


@pytest.mark.parametrize(
    ("damage", "report"),
    [
        (flip_a_bit_mid_segment, "log is damaged"),
        (shorten_the_segment, "flushed records are missing"),
        (lambda t, machine: machine.damage_raft_store(), "setting the Raft store aside"),
    ],
    ids=["flipped bit", "shortened file", "damaged metadata"],
)
@story(nodes=3, voters=3)
async def test_a_damaged_replica_reports_it_and_is_repaired_before_it_serves(cluster, damage, report):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    written = await t.write_many(20, size=100)
    await t.stop(b)
    damage(t, b)
    b.start()
    await cluster.until(lambda: logged(cluster, b, report))
    await sleep(1)
    await t.in_sync(a, b, c)

    await t.stop(a)
    await t.led_by(b)
    written.append(await t.write())
    assert await t.read(b) == names(*written)


@story
async def test_a_replica_that_leads_before_it_knows_of_its_damage_hands_over_and_serves_none_of_it(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    written = await t.write_many(20, size=100)
    flip_a_bit_mid_segment(t, b)
    await t.stop(a)
    await t.led_by(b)
    await t.write()
    assert code_of(await t.read(b)) is Code.UNAVAILABLE

    await t.led_by(c)
    await t.in_sync(b, c)
    assert t.held_by(b)[:20] == names(*written)


@story(nodes=1)
async def test_a_lone_node_reports_the_damaged_range_and_keeps_what_follows_it(cluster):
    t = await new_partition(cluster, replicas=1)
    (node,) = t.replicas
    written = await t.write_many(21, size=100)
    await t.stop(node)
    flip_a_bit_mid_segment(t, node)
    node.start()
    await t.led_by(node)
    written.append(await t.write())

    fault = await t.read(node, 10)
    assert fault.code is Code.LOG_DAMAGED
    assert tuple(t.log(node).damage) == (10, 11)
    assert await t.read(node, 11) == names(*written[11:])
    await cluster.client.call(1, lambda node: node.admin.delete_topic("t", node.env.now() + 2))


@pytest.mark.parametrize("power_cut", [False, True], ids=["killed", "power cut"])
def test_offsets_go_on_whenever_a_node_dies_while_retention_removes_the_last_segment(power_cut):
    @story(nodes=1)
    async def tell(cluster, step, died):
        t = await new_partition(cluster, replicas=1, retention_ms=3000)
        (node,) = t.replicas
        await t.write_many(10)
        commit = [Offset("t", 0, 10)]
        await cluster.create_topic(COMMITS_TOPIC, 1, 1, {"cleanup.policy": "compact"})
        await cluster.client.ask_anyone(lambda node: node.groups.commit("g", "", 0, commit, node.env.now() + 2))
        await sleep(2.5)
        node.at_disk_write(step, node.cut_power if power_cut else node.kill)
        await sleep(4)
        died.append(node.process is None)
        node.at_disk_write(1, lambda: None)
        node.start()

        m = await t.write()
        (stored,) = await cluster.client.ask_anyone(lambda node: node.groups.commits("g", node.env.now() + 2))
        assert m.base_offset == stored.offset == 10
        assert await t.read(node, stored.offset) == names(m)
        await cluster.until(lambda: t.log(node).start_offset >= 10)

    died = []
    while not died or died[-1]:
        tell(step=len(died) + 1, died=died)
    assert len(died) > 10


@story
async def test_a_key_deleted_while_a_replica_was_away_stays_deleted_when_that_replica_leads(cluster):
    t = await new_partition(cluster, cleanup_policy="compact", delete_retention_ms=1000, segment_ms=500)
    a, b, c = t.replicas
    doomed = await t.write(t.batch(b"doomed"))
    await t.stop(a)
    await t.write(t.batch(b"doomed", size=None))
    for _ in range(6):  # A producer's last five batches are kept whatever they hold.
        kept = await t.write(t.batch(b"kept"))
    await cluster.until(lambda: t.held_by(b) == t.held_by(c) == names(kept), step=0.5)

    a.start()
    await t.in_sync(a, b, c)
    await t.led_by(a)
    await cluster.recover()
    assert doomed.records[0].name not in await t.read(a)


@story
async def test_a_full_disk_refuses_writes_serves_reads_across_a_restart_and_resumes_by_itself(cluster):
    t = await new_partition(cluster, replicas=1)
    (a,) = t.replicas
    before = await t.write()
    a.fill_disk()
    m = t.batch()
    assert code_of(await t.send(m, a)) is Code.STORAGE_FAILED
    a.kill()
    a.start()
    await t.led_by(a)
    assert await t.read(a) == names(before)

    a.free_disk()
    await t.write(m)
    assert await t.read(a) == names(before, m)


@story
async def test_a_leader_alone_with_a_damaged_tail_gives_way_to_a_replica_that_is_known_to_be_complete(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    committed = await t.write()
    await t.stop(c)
    await t.stop(b)
    for _ in range(4):
        await t.write_unreplicated(a)
    await sleep(2 * MAX_LAG_SECONDS)
    flip_a_bit_mid_segment(t, a)

    b.start()
    after = await t.write()
    await t.in_sync(a, b)
    assert t.held_by(a)[0] == names(committed)[0]
    assert t.held_by(a)[-1] == names(after)[0]


@story
async def test_damage_in_a_tail_that_only_the_longest_crashed_replica_has_is_overcome_by_a_forced_election(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    committed = await t.write()
    await t.stop(c)
    b.kill()
    await t.in_sync(a)
    for _ in range(4):
        await t.write_unreplicated(a)
    a.kill()
    flip_a_bit_mid_segment(t, a)
    for machine in t.replicas:
        machine.start()
    await sleep(2 * MAX_LAG_SECONDS)
    # Nothing shows that the tail was not committed, and then lost by the others, so it is not dropped unasked.
    assert code_of(await t.send(t.plain_batch(), a)) is Code.NOT_ENOUGH_REPLICAS

    await t.stop(a)
    await cluster.client.ask_anyone(lambda node: node.admin.force_election("t", 0, node.env.now() + 2))
    after = await t.write()
    held = await t.read(t.leader)
    assert [held[0], held[-1]] == names(committed, after)


@story
async def test_a_flipped_bit_that_raises_the_epoch_of_an_unflushed_batch_is_damage(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    written = [await t.write()]
    await sleep(3)
    ((path, before),) = c.segments(t.ledger.key).items()
    written.append(await t.write())
    a.kill()
    await cluster.until(lambda: a not in t.isr)
    b.kill()
    c.kill()
    await cluster.until(lambda: c.node_id in t.state.eligible)
    cluster.checker.log_damaged(c, t.ledger.key)
    c.disk.flip_bit(path, len(before) + 15, bit=6)
    for machine in t.replicas:
        machine.start()
    written.append(await t.write())
    await t.in_sync(a, b, c)
    assert t.held_by(c) == t.held_by(b) == names(*written)
