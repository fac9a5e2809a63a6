"""Wrong clocks, on brokers and in records: nothing is deleted early, and retention still does its work."""

from asyncio import sleep

import pytest

from skidway.broker.node.health import Ailment
from tests.simulation.story import logged, names, new_partition, story

DAY_MS = 86_400_000


@story
async def test_a_follower_whose_clock_is_ahead_keeps_its_log_and_later_leads_with_it(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    written = await t.write_many(3)
    await sleep(1)
    b.move_clock(8 * DAY_MS)
    await sleep(6)
    assert "8 d 0:00:00 ahead" in b.node.health.ailments[Ailment.CLOCK_SKEWED]
    assert not a.node.health.ailments
    b.move_clock()
    await t.stop(a)
    await t.write()
    assert t.leader is b
    await cluster.recover()
    assert t.held_by(a)[:3] == names(*written)
    assert logged(cluster, b, "has recovered")


@story
async def test_a_follower_deletes_neither_records_nor_tombstones_before_its_leader(cluster):
    t = await new_partition(
        cluster, cleanup_policy="compact,delete", retention_ms=9000, delete_retention_ms=1000, segment_ms=1000
    )
    a, b, _ = t.replicas
    await t.write(t.batch(key=b"k", size=None))
    a.move_clock(DAY_MS)
    await sleep(12)
    assert t.held_by(a) == t.held_by(b) == [None]
    a.move_clock()
    await cluster.until(lambda: t.held_by(a) == t.held_by(b) == [], 5)


@pytest.mark.parametrize("restart", [False, True], ids=["running", "at start"])
@pytest.mark.parametrize("days", [8, -8])
@story(nodes=3, voters=3)
async def test_a_leader_with_a_wrong_clock_serves_on_and_loses_nothing(cluster, days, restart):
    t = await new_partition(cluster)
    a = t.leader
    cluster.backdate_ms = 30 * DAY_MS
    first = await t.write()
    a.move_clock(days * DAY_MS)
    if restart:
        a.kill()
        await t.in_sync(*t.replicas[1:])
        a.start()
        await t.in_sync(*t.replicas)
        await t.led_by(a)
    await sleep(3)
    cluster.checker.check_replicas()
    assert await t.send(first, a) == first.base_offset, "its producer must not have expired"
    cluster.backdate_ms = 0
    assert await t.send(t.batch(), a) == 1
    assert Ailment.CLOCK_SKEWED in a.node.health.ailments
    a.move_clock()
    await sleep(3)


@story
async def test_an_import_is_kept_for_its_retention_through_a_restart_a_failover_and_a_fresh_copy(cluster):
    t = await new_partition(cluster, retention_ms=30_000, segment_ms=1000)
    a, b, c = t.replicas
    cluster.backdate_ms = 30 * DAY_MS
    written, written_at = await t.write_many(3), cluster.now
    await sleep(15)
    a.wipe()
    a.start()
    await t.stop(b)
    b.start()
    await t.in_sync(a, b, c)
    await t.led_by(a)
    await sleep(written_at + 29 - cluster.now)
    cluster.checker.check_replicas()
    assert await t.read(a) == names(*written)
    await cluster.until(lambda: t.held_by(a) == t.held_by(b) == t.held_by(c) == [], 4)


@story
async def test_a_follower_with_a_full_disk_frees_it_as_its_leader_deletes(cluster):
    t = await new_partition(cluster, retention_ms=5000, segment_ms=1000)
    a, b, _ = t.replicas
    await t.write_many(3, size=200)
    await sleep(2)
    b.fill_disk()
    await t.write_unreplicated(a)
    await cluster.until(lambda: t.log(b).start_offset >= 3, 7)
