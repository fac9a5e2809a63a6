"""One broker of three has a disk that fails, hangs or is slow. Each broker leads one topic and follows two."""

import asyncio
import errno
from asyncio import sleep
from functools import partial
from itertools import pairwise

import pytest

from skidway.broker.node.disk_monitor import HANG_SECONDS
from skidway.broker.node.health import Ailment
from skidway.broker.replication.leadership import MAX_LAG_SECONDS
from skidway.coordinator.controller import brokers
from skidway.coordinator.metadata.image import BrokerState
from skidway.wire.errors import Code
from tests.simulation import clients
from tests.simulation.loop import Violation
from tests.simulation.sick_disk import FAULTS, DiskFault
from tests.simulation.story import code_of, logged, names, new_partition, story

three_brokers = story(nodes=3, voters=3)


class Traffic:
    """Writes a record to each topic and reads it back, again and again, and notes when that worked."""

    def __init__(self, cluster, topics):
        self._cluster = cluster
        self._times = {t: [cluster.now] for t in topics}
        self._tasks = [cluster.spawn(self._run(t)) for t in topics]

    async def _run(self, t):
        while True:
            batch = t.batch()
            while not isinstance(
                offset := await self._ask(t, partial(clients.produce, batch, clients.Acks.ALL, 1)), int
            ):
                await sleep(0.05)
            while isinstance(await self._ask(t, partial(clients.fetch, t.ledger, offset, 0)), Exception):
                await sleep(0.05)
            self._times[t].append(self._cluster.now)
            await sleep(0.25)

    async def _ask(self, t, request):
        leader = await self._cluster.until(lambda: t.leader)
        return await self._cluster.client.call(leader.node_id, request, 1)

    def stop(self, longest_gap):
        for task in self._tasks:
            task.cancel()
        for t, times in self._times.items():
            gap = max(later - earlier for earlier, later in pairwise([*times, self._cluster.now]))
            if gap > longest_gap:
                raise Violation("outage", f"{t.ledger} served nobody for {gap:.1f} s")


async def three_topics(cluster):
    topics = [await new_partition(cluster, name) for name in "tuv"]
    assert len({t.leader for t in topics}) == 3
    return topics


def controller(cluster):
    return next(m for m in cluster.machines.values() if m.node.membership.controller == m.node_id)


def state_of(cluster, machine):
    return cluster.checker.image.brokers[machine.node_id].state


async def stays_out(cluster, machine, seconds):
    until = cluster.now + seconds
    while cluster.now < until:
        if state_of(cluster, machine) is BrokerState.LIVE:
            raise Violation("flapping", f"{machine} is live although its disk is sick")
        await sleep(0.05)


async def is_back(cluster, machine, topics):
    def is_well():
        return machine.node.is_in_sync and not machine.node.health.ailments and all(machine in t.isr for t in topics)

    try:
        await cluster.until(is_well, 20, step=0.05)
    except TimeoutError:
        raise Violation("no recovery", f"{machine} is not back: {machine.node.health.ailments}") from None


@pytest.mark.parametrize("is_controller", [True, False], ids=["controller", "other"])
@pytest.mark.parametrize("fault", FAULTS)
@three_brokers
async def test_the_others_carry_on_and_the_broker_says_why_and_comes_back(cluster, fault, is_controller):
    topics = await three_topics(cluster)
    sick = next(m for m in cluster.machines.values() if (m is controller(cluster)) == is_controller)
    other, process = next(m for m in cluster.machines.values() if m is not sick), sick.process
    limit = 10 if FAULTS[fault].hangs else 5
    traffic = Traffic(cluster, topics)
    await sleep(1)

    sick.sicken_disk(fault)
    creation = cluster.client.call(
        other.node_id, lambda node: node.admin.create_topic("new", 1, 3, {}, deadline=node.env.now() + limit), limit
    )
    await sleep(limit + 0.5)
    traffic.stop(longest_gap=limit)
    if isinstance(await creation, Exception):
        raise Violation("outage", f"no topic can be made: {await creation!r}")

    traffic = Traffic(cluster, topics)
    await stays_out(cluster, sick, 6)
    if fault != "hung":  # There the loop is stuck in a write, as if the process were frozen.
        expected = Ailment.DISK_SLOW if fault == "slow" else Ailment.DISK_FAILING
        assert list(sick.node.health.ailments) == [expected] and logged(cluster, sick, expected)
        assert not sick.node.replicas.leaders and not sick.node.is_in_sync

    sick.heal_disk()
    await is_back(cluster, sick, topics)
    traffic.stop(longest_gap=1.5)
    assert sick.process is process


@pytest.mark.parametrize("evicted", [False, True], ids=["still cached", "evicted"])
@story
async def test_records_whose_sync_failed_are_written_again_or_copied_again(cluster, evicted):
    t = await new_partition(cluster, flush_messages=1)
    a, b, c = t.replicas
    written = await t.write_many(3)
    await sleep(2)  # Past the scrub, which would find the damage too.
    b.sicken_disk("failed syncs")
    written += await t.write_many(3)
    await t.in_sync(a, c)
    if evicted:
        b.disk.evict_pages(next(iter(b.segments(t.ledger.key))))
    b.heal_disk()
    await t.in_sync(a, b, c)
    written.append(await t.write())

    b.cut_power(lose_everything_unsynced=True)
    b.start()
    await cluster.until(lambda: b.logs)
    if t.log(b).damage or t.held_by(b) != names(*written):
        raise Violation("lost record", f"{b} was in sync, and its disk lacks what it had synced")


@story(nodes=1)
async def test_a_record_that_a_failed_sync_lost_is_not_acknowledged(cluster):
    t = await new_partition(cluster, replicas=1, flush_messages=1)
    (a,) = t.replicas
    await t.write_many(3)
    await sleep(2)
    a.sicken_disk("failed syncs")
    lost = t.batch()
    waiting = t.send(lost, a)
    await cluster.until(lambda: t.log(a).failed)
    cluster.checker.log_damaged(a, t.ledger.key)
    a.disk.evict_pages(next(iter(a.segments(t.ledger.key))))
    a.heal_disk()
    assert code_of(await waiting) is Code.OUTCOME_UNKNOWN
    await cluster.until(lambda: not a.node.health.ailments)
    assert code_of(await t.send(lost, a)) is Code.OUTCOME_UNKNOWN
    after = await t.write(t.plain_batch())
    assert await t.delete_before(after.base_offset, a) == after.base_offset  # The one way past the damage.


@story(nodes=1)
async def test_a_log_that_a_full_disk_kept_from_being_restored_is_restored_later(cluster, monkeypatch):
    monkeypatch.setitem(FAULTS, "no room to overwrite", DiskFault(frozenset({"write"}), errno.ENOSPC))
    t = await new_partition(cluster, replicas=1)
    (a,) = t.replicas
    await t.write()
    a.sicken_disk("failed syncs")
    await cluster.until(lambda: t.log(a).failed)
    a.sicken_disk("no room to overwrite")
    await sleep(10)
    a.heal_disk()
    await t.write()


@story
async def test_brokers_that_recover_take_over_from_the_last_to_fall_sick(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    written = await t.write_many(3)
    for follower, rest in ((c, [a, b]), (b, [a])):
        follower.sicken_disk("failed reads")
        await t.in_sync(*rest)
    await t.write_unreplicated(a)
    a.sicken_disk("failed reads")
    await sleep(2 * MAX_LAG_SECONDS)
    b.heal_disk()
    c.heal_disk()
    written.append(await t.write())
    assert await t.read(t.leader) == names(*written)
    a.heal_disk()


@story(nodes=2)
async def test_a_leader_that_cannot_read_does_not_blame_its_follower(cluster):
    t = await new_partition(cluster, replicas=2)
    a, b = t.replicas
    await t.write()
    # With both disks failing neither steps aside, so only the leader's own restraint keeps the follower in.
    b.sicken_disk("failed reads")
    a.sicken_disk("failed reads")
    await cluster.until(lambda: all(m.node.health.ailments for m in (a, b)))
    await sleep(2)
    await t.in_sync(a, b)
    leader = t.leader
    leader.node.replicas._recent.free_bytes = 0  # Or the follower would be served from memory.
    await t.write_unreplicated(leader)
    await sleep(2 * MAX_LAG_SECONDS)
    if set(t.isr) != {a, b}:
        raise Violation("healthy follower dropped", f"the in-sync set is {t.isr}")


@three_brokers
async def test_disks_that_are_all_slow_keep_their_partitions(cluster):
    t = await new_partition(cluster)
    for machine in t.replicas:
        machine.sicken_disk("slow")
    await cluster.until(lambda: all(Ailment.DISK_SLOW in m.node.health.ailments for m in t.replicas), step=0.1)
    await sleep(5)
    await t.in_sync(*t.replicas)
    for _ in range(5):
        await t.write()
        assert len(t.isr) == 3


@three_brokers
async def test_a_slow_broker_comes_back_while_it_is_needed(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    a.sicken_disk("slow")
    await t.write_many(5)
    await t.in_sync(b, c)
    await t.stop(b)
    await t.write()
    assert set(t.isr) == {a, c}


@three_brokers
async def test_a_disk_that_fails_only_under_its_leader_stays_out_for_longer_each_time(cluster):
    t = await new_partition(cluster)
    a = t.leader
    absences = []
    for _ in range(3):
        await t.led_by(a)
        a.sicken_disk("errors in segments")
        await t.write()
        a.heal_disk()
        healed_at = cluster.now
        await t.in_sync(*t.replicas)
        absences.append(cluster.now - healed_at)
    assert absences[0] + 2 < absences[1] < absences[2] - 4


@three_brokers
async def test_a_sick_broker_serves_what_only_it_has_and_never_waits_for_a_hung_disk(cluster):
    t = await new_partition(cluster, replicas=1)
    (a,) = t.replicas
    written = await t.write_many(3)
    a.sicken_disk("read-only")
    assert code_of(await t.send(t.plain_batch(), a)) is Code.STORAGE_FAILED
    await cluster.until(lambda: state_of(cluster, a) is BrokerState.STOPPING)
    assert await t.read(a) == names(*written)

    a.sicken_disk("hung reads")
    reading = cluster.client.call(a.node_id, partial(clients.fetch, t.ledger, 0, 0), 60)
    assert code_of(await asyncio.wait_for(reading, HANG_SECONDS + 1)) is Code.STORAGE_FAILED


@three_brokers
async def test_a_log_whose_files_are_removed_is_copied_again(cluster):
    t = await new_partition(cluster)
    a = t.leader
    written = await t.write_many(5)
    cluster.checker.log_damaged(a, t.ledger.key)
    for path in a.disk.files(t.log(a).state.name.directory):
        a.disk.remove(path)
    written.append(await t.write())
    assert t.leader is not a
    await is_back(cluster, a, [t])
    assert t.held_by(a) == names(*written)


@three_brokers
async def test_a_broker_whose_directory_is_emptied_stays_out_until_it_is_restarted(cluster):
    t = await new_partition(cluster)
    a = t.leader
    written = await t.write_many(5)
    cluster.checker.disk_lost(a)
    a.disk.wipe()
    written.append(await t.write())
    await stays_out(cluster, a, 10)
    assert "restart the broker" in a.node.health.ailments[Ailment.DISK_FAILING]
    await t.stop(a)
    assert a.disk.files() == {}
    a.start()
    await t.in_sync(*t.replicas)
    assert t.held_by(a) == names(*written)


def test_a_controller_of_the_first_release_relieves_a_broker_and_takes_it_back(monkeypatch):
    unfence = brokers.unfence
    monkeypatch.setattr(brokers, "unfence", lambda i, b: unfence(i, b) if b.state is BrokerState.FENCED else i)

    @three_brokers
    async def tell(cluster):
        topics = await three_topics(cluster)
        old = controller(cluster)
        sick = next(m for m in cluster.machines.values() if m is not old)
        record = sick.node.membership.peers.sessions.record

        def as_from_the_first_release(node, status, now):
            seen = type(status)()
            seen.CopyFrom(status)
            seen.known_level *= node != old.node_id
            record(node, seen, now)

        monkeypatch.setattr(sick.node.membership.peers.sessions, "record", as_from_the_first_release)
        traffic = Traffic(cluster, topics)
        sick.sicken_disk("errors")
        await sleep(3)
        sick.heal_disk()
        await is_back(cluster, sick, topics)
        traffic.stop(longest_gap=5)

    tell()
