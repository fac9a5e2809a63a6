"""Rare faults that must leave no partition stuck, no complete replica emptied, and no reader misled for long."""

import errno
from asyncio import sleep

from skidway.wire.errors import Code
from tests.simulation.story import new_partition, story
from tests.simulation.test_disks import flip_a_bit_mid_segment


@story
async def test_followers_get_a_batch_that_the_leader_could_not_read_at_first(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write()
    await sleep(1)
    reader = t.log(a).reader

    def fail(*arguments):
        raise OSError(errno.EMFILE, "Too many open files")

    reader.read = fail
    t.send(t.batch(), a, seconds=2)
    await sleep(0.2)
    del reader.read
    await sleep(2)
    assert [t.log(machine).end_offset for machine in (a, b, c)] == [2, 2, 2]


@story(nodes=5, voters=3)
async def test_a_leader_cut_off_from_the_controller_alone_soon_stops_saying_where_the_log_ends(cluster):
    controller = next(m for m in cluster.machines.values() if m.node.membership.controller == m.node_id)
    for number in range(5):
        t = await new_partition(cluster, f"t{number}")
        if t.leader is not controller and t.leader.node_id <= 3:
            break
    deposed = t.leader
    await t.write()
    cluster.network.partition([deposed.node_id], [controller.node_id])
    await cluster.until(lambda: t.leader not in (None, deposed))
    await sleep(1)
    refusal = deposed.node.partitions.offsets(t.ledger.topic.name, 0).fault
    assert refusal.code in (Code.OFFSET_NOT_AVAILABLE, Code.NOT_LEADER)


@story
async def test_a_damaged_leader_gives_way_to_a_follower_that_had_crashed(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write()
    await t.stop(c)
    await t.in_sync(a, b)
    b.kill()
    await t.in_sync(a)
    for _ in range(4):
        await t.write_unreplicated(a)
    await sleep(20)
    flip_a_bit_mid_segment(t, a)
    b.start()
    c.start()
    await t.in_sync(a, b, c)
    await t.write()


@story
async def test_a_leader_that_forgot_how_far_it_had_compacted_empties_no_follower(cluster):
    t = await new_partition(cluster, cleanup_policy="compact", segment_bytes=1024)
    a, b, c = t.replicas
    for number in range(40):
        await t.write(t.batch(key=b"k%d" % (number % 7), size=60))
    await sleep(70)
    stalls = [t.stall(b), t.stall(c)]
    await sleep(1)
    t.send(t.batch(key=b"z"), a, seconds=1)
    await sleep(0.3)
    await t.stop(a)
    for stall in stalls:
        stall.drop()
    a.disk.flip_bit(next(path for path in a.disk.files() if path.endswith("/state") and t.ledger.key[0] in path), 40)
    await sleep(1)
    a.start()
    await cluster.until(lambda: t.leader is a)
    await sleep(2)
    assert [t.log(machine).purged_below for machine in (b, c)] == [0, 0]


@story
async def test_a_broker_that_missed_the_making_of_a_topic_does_not_deny_that_it_exists(cluster):
    t = await new_partition(cluster)
    other, _, away = t.replicas
    cluster.network.partition([away.node_id], [node for node in cluster.machines if node != away.node_id])
    await sleep(5)
    await cluster.client.ask_anyone(
        lambda node: node.admin.create_topic("new", 1, 2, {}, node.env.now() + 2, if_missing=True)
    )
    assert away.node.partitions.offsets("new", 0).fault.code is Code.UNAVAILABLE
    assert other.node.partitions.offsets("absent", 0).fault.code is Code.UNKNOWN_TOPIC
