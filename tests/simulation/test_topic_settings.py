"""Topic settings that change what a cluster does when brokers fail."""

from asyncio import sleep

import pytest

from skidway.broker.node.writes import Acks
from skidway.coordinator.metadata.levels import FIRST_LEVEL, LATEST_LEVEL
from skidway.wire.errors import Fault
from skidway.wire.records import decode_records
from tests.simulation.cluster import Cluster
from tests.simulation.story import names, new_partition, story
from tests.simulation.test_upgrades import restart

DAY_MS = 86_400_000


async def append_time(cluster, machine, batch):
    async def produce(node):
        write = await node.partitions.produce("t", 0, batch.data, Acks.ALL)
        await write.wait(node.env.now() + 5)
        return write.append_time_ms

    return await cluster.client.call(machine.node_id, produce, 10)


@story
async def test_a_new_leader_tells_a_retry_the_time_that_the_old_one_gave_whatever_its_own_clock(cluster):
    t = await new_partition(cluster, message_timestamp_type="LogAppendTime")
    a, b, c = t.replicas
    cluster.backdate_ms = 30 * DAY_MS
    a.move_clock(8 * DAY_MS)
    await sleep(3)
    began_ms = b.node.env.wall_ms()
    batch = await t.write()
    given = await append_time(cluster, a, batch)
    assert began_ms - 1000 <= given <= b.node.env.wall_ms() + 1000
    a.move_clock()
    a.kill()
    await t.in_sync(b, c)
    assert await append_time(cluster, t.leader, batch) == given
    for machine in (b, c):
        assert [r.timestamp_ms for r in decode_records(machine.read_log(t.ledger.key, 0, 1))] == [given]


@story
async def test_each_replica_keeps_replaced_records_for_the_minimum_lag(cluster):
    t = await new_partition(cluster, cleanup_policy="compact", segment_ms=500, min_compaction_lag_ms=20_000)
    a, b, c = t.replicas
    await t.stop(c)
    written = [await t.write(t.batch(key=b"k")) for _ in range(3)]
    b.move_clock(DAY_MS)
    await sleep(10)
    c.start()
    await t.in_sync(a, b, c)
    await sleep(5)
    assert [t.held_by(machine) for machine in t.replicas] == [names(*written)] * 3
    b.move_clock()
    await cluster.until(lambda: [t.held_by(machine) for machine in t.replicas] == [names(written[-1])] * 3, 20)


@pytest.mark.parametrize("enabled", [False, True])
@story
async def test_a_replica_that_lacks_records_leads_only_if_the_topic_allows_it_and_after_a_wait(cluster, enabled):
    t = await new_partition(cluster, replicas=2, unclean_leader_election_enable=enabled)
    a, b = t.replicas
    kept = await t.write()
    await t.stop(b)
    await t.in_sync(a)
    await t.write()
    await t.stop(a)
    a.wipe()
    b.start()
    await cluster.until(lambda: t.leader is None)
    await sleep(3)
    assert t.leader is None
    await sleep(12)
    assert t.leader is (b if enabled else None)
    a.start()
    await t.in_sync(a, b)
    assert t.held_by(a) == t.held_by(b) == names(kept)


def test_before_the_level_rises_only_what_the_first_release_knows_is_stored():
    cluster = Cluster(0, 3, 3)
    upgraded, _, last = cluster.machines.values()
    last.known_level = FIRST_LEVEL
    later = {
        "segment.index.bytes": "4",
        "cleanup.policy": "",
        "segment.bytes": str(2**31 - 1),
        "max.message.bytes": "0",
    }

    async def alter(settings, reset=()):
        def call(node):
            return node.admin.alter_topic("t", settings, reset, None, node.env.now() + 5)

        return await cluster.client.call(upgraded.node_id, call, 10)

    async def main():
        await cluster.start()
        t = await new_partition(cluster)
        defaults = {"message.timestamp.type": "CreateTime", "segment.index.bytes": "10485760", "flush.ms": "1000"}
        assert await alter(defaults, reset=["preallocate"]) is None
        for name, value in later.items():
            refusal = await alter({name: value})
            assert isinstance(refusal, Fault) and name in refusal.message and "needs feature level 2" in refusal.message
        assert t.ledger.topic.overrides == {"flush.ms": "1000"}
        await restart(cluster, last, LATEST_LEVEL)
        await cluster.until(lambda: upgraded.node.image.feature_level == LATEST_LEVEL)
        await alter(later)
        assert t.ledger.topic.overrides == {"flush.ms": "1000", **later}
        await alter({}, reset=list(later))
        await cluster.recover()

    cluster.run(main())
