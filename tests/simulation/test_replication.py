"""The high watermark, and how a follower's log is brought into line. A, B and C are the replicas; A leads first."""

from asyncio import sleep

from skidway.wire.errors import Code
from tests.simulation.story import CONTROLLER, code_of, names, new_partition, story


@story
async def test_a_record_that_one_in_sync_replica_lacks_is_never_read(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    stalled = t.stall(b)
    m = t.plain_batch()
    answer = t.send(m, a)
    await sleep(1)
    assert t.held_by(a) == t.held_by(c) == names(m)
    assert await t.read(a) == []
    assert not answer.done()

    a.kill()
    stalled.drop()
    await t.led_by(b)
    n = await t.write()
    assert await t.read(b) == t.held_by(c) == names(n)


@story
async def test_a_new_leader_keeps_records_above_its_own_watermark(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await sleep(0.1)
    hidden = [t.hide_watermark(b), t.hide_watermark(c)]
    m = await t.write()
    assert t.log(b).high_watermark == 0

    a.kill()
    for hold in hidden:
        hold.drop()
    await t.led_by(b)
    n = await t.write()
    assert await t.read(b) == names(m, n)


@story
async def test_a_restart_keeps_records_above_the_saved_watermark(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    c.kill()
    await t.in_sync(a, b)
    hidden = t.hide_watermark(b)
    m = await t.write()
    assert t.log(b).high_watermark == 0

    await t.stop(b)
    a.wipe()
    hidden.drop()
    b.start()
    await t.led_by(b)
    assert t.held_by(b) == names(m)


@story
async def test_a_returning_leader_replaces_a_record_although_the_logs_are_equally_long(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    first = await t.write()
    stalled = [t.stall(b), t.stall(c)]
    m = await t.write_unreplicated(a)
    a.kill()
    for hold in stalled:
        hold.drop()
    await t.led_by(b)
    n = await t.write()
    assert m.base_offset == n.base_offset == 1

    a.start()
    await t.in_sync(a, b, c)
    await cluster.recover()
    assert t.held_by(a)[:2] == names(first, n)


@story
async def test_logs_that_diverged_twice_are_cut_in_two_rounds(cluster):
    t = await new_partition(cluster, replicas=2, min_insync_replicas=2)
    a, b = t.replicas
    no_fetches = cluster.network.hold("fetch")
    await sleep(1)
    written = {a: [], b: []}
    for leader, other in [(a, b), (b, a), (a, b)]:
        written[leader].append(await t.write_unreplicated(leader))
        await t.stop(leader)
        other.start()
        await t.led_by(other)
    written[b].append(await t.write_unreplicated(b))

    cuts = []

    def note_cuts(packet):
        if packet.kind == "fetch reply":
            cuts.extend(u.divergence.end_offset for u in packet.body.response.updates if u.HasField("divergence"))

    cluster.network.on_packet = note_cuts
    no_fetches.drop()
    a.start()
    await t.in_sync(a, b)
    assert cuts == [1, 0]
    assert t.held_by(a) == names(*written[b])


@story
async def test_a_reply_from_a_deposed_leader_is_not_appended(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    to_b, to_c = (cluster.network.hold("fetch reply", a.node_id, follower.node_id) for follower in (b, c))
    await t.write_unreplicated(a)
    await cluster.until(lambda: to_c.packets)
    a.kill()
    to_b.drop()
    await t.led_by(b)
    await sleep(0.1)

    to_c.release()
    await sleep(0.1)
    assert t.held_by(c) == []


@story
async def test_a_fetch_from_an_earlier_leader_epoch_acknowledges_nothing(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    uninformed = cluster.network.hold("control", CONTROLLER, c.node_id, lambda message: message.snapshot)
    await t.stop(a)
    a.start()
    await t.in_sync(a, b, c)
    await t.led_by(a)
    assert c.node.image.topic("t").partitions[0].leader == a.node_id

    answer = t.send(t.batch(), a)
    await sleep(2)
    assert not answer.done()
    assert t.held_by(c) == []
    uninformed.release()
    assert await answer == 0


@story
async def test_old_metadata_that_arrives_late_is_ignored(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    late = cluster.network.hold("control", CONTROLLER, c.node_id, lambda message: message.snapshot)
    b.kill()
    await cluster.until(lambda: late.packets)
    late.matches = lambda packet: False
    a.kill()
    await t.led_by(c)

    late.release()
    await sleep(0.1)
    assert c.node.image.topic("t").partitions[0].leader == c.node_id


@story
async def test_a_write_that_waits_on_a_deposed_leader_fails_although_the_watermark_passes_it(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    before = await t.write_many(5)
    cluster.network.isolate(a.node_id)
    answer = t.send(t.plain_batch(), a)
    await t.write_unreplicated(a)  # With acks=1 a leader that is cut off still says yes.
    await t.led_by(b)
    after = await t.write_many(3)

    cluster.network.heal()
    await t.in_sync(a, b, c)
    assert code_of(await answer) is Code.OUTCOME_UNKNOWN
    assert t.held_by(a) == names(*before, *after)


@story
async def test_the_latest_offset_never_goes_back_and_a_consumer_keeps_its_place(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await t.write_many(9)
    hidden = t.hide_watermark(b)
    await t.write()
    assert await t.latest(a) == 10

    silent = cluster.network.hold("fetch", c.node_id, b.node_id)
    a.kill()
    hidden.drop()
    await t.led_by(b)
    assert code_of(await t.latest(b)) is Code.OFFSET_NOT_AVAILABLE
    assert t.log(b).high_watermark == 9
    assert await t.read(b, 10) == []
    assert code_of(await t.read(b, 11)) is Code.OFFSET_OUT_OF_RANGE

    silent.release()
    await sleep(0.1)
    assert await t.latest(b) == 10


@story
async def test_a_replica_that_missed_a_topic_being_deleted_and_made_again_brings_no_old_record(cluster):
    old = await new_partition(cluster, replicas=4)
    away = old.replicas[1]
    await old.write_many(3)
    away.kill()
    await cluster.client.call(CONTROLLER, lambda node: node.admin.delete_topic("t", node.env.now() + 2))
    creating = cluster.spawn(new_partition(cluster, replicas=4))
    await sleep(1)

    away.start()
    new = await creating
    m = await new.write()
    assert m.base_offset == 0
    assert new.held_by(away) == names(m)
    await cluster.until(lambda: not away.segments(old.ledger.key))


@story
async def test_a_follower_behind_the_start_of_the_log_starts_again_from_there(cluster):
    t = await new_partition(cluster, segment_bytes=1024, retention_bytes=1024)
    a, b, c = t.replicas
    await t.write()
    await t.stop(c)
    await t.write_many(20, size=200)
    await cluster.until(lambda: t.log(a).start_offset > 10)

    c.start()
    await t.in_sync(a, b, c)
    assert t.log(c).start_offset == t.log(a).start_offset
    assert t.held_by(c) == t.held_by(a)
