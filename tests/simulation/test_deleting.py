"""Records that were deleted on request never come back, whichever replica leads next."""

from asyncio import sleep

from skidway.wire.errors import Code
from tests.simulation.story import CONTROLLER, code_of, names, new_partition, story


@story
async def test_a_deletion_waits_for_every_follower_and_then_survives_a_power_cut_of_all(cluster):
    t = await new_partition(cluster, flush_messages=1)
    a, b, _ = t.replicas
    written = await t.write_many(3)
    await sleep(1.1)
    stall = t.stall(b)
    deletion = t.delete_before(2, a)
    await sleep(2)
    assert not deletion.done()
    stall.release()
    assert await deletion == 2
    for machine in t.replicas:
        machine.cut_power(lose_everything_unsynced=True)
    await cluster.recover()
    assert [t.held_by(machine)[0] for machine in t.replicas] == names(written[2]) * 3


@story
async def test_a_replica_that_missed_a_deletion_rejoins_only_once_it_has_stored_the_start(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write_many(3)
    await t.stop(c)
    await t.in_sync(a, b)
    assert await t.delete_before(2, a) == 2
    await t.stop(a)
    await t.led_by(b)
    stall = t.stall(c)
    c.start()
    await sleep(3)
    assert c.node.is_ready and c not in t.isr
    stall.release()
    await t.in_sync(b, c)
    assert t.log(c).start_offset == 2


@story
async def test_a_deletion_that_cannot_be_made_safe_says_so(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write_many(3)
    stall = t.stall(b)
    assert code_of(await t.delete_before(1, a, seconds=1)) is Code.TIMED_OUT
    stall.release()
    await t.stop(b)
    await t.stop(c)
    await t.in_sync(a)
    assert code_of(await t.delete_before(3, a)) is Code.NOT_ENOUGH_REPLICAS
    assert t.log(a).start_offset == 1


@story
async def test_a_follower_that_is_fenced_while_it_goes_on_fetching_is_asked_for_the_start_and_rejoins(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write_many(3)
    assert await t.delete_before(2, a) == 2
    await t.stop(a)
    await t.in_sync(b, c)
    await sleep(1)

    cluster.network.partition([c.node_id], [CONTROLLER])
    await cluster.until(lambda: c not in t.isr)
    cluster.network.heal()
    await t.in_sync(b, c)
