"""The node's group service over a log whose replication the test controls."""

import asyncio
from types import SimpleNamespace

import pytest

from skidway.broker.node.groups import Groups
from skidway.broker.node.writes import Write
from skidway.coordinator.groups import PROBE_INTERVAL, Heartbeat, Offset
from skidway.coordinator.metadata.image import Image, Partition, Topic
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.batch import read_header, seal_batch, stamp
from skidway.wire.errors import Code, Fault
from skidway.wire.records import encode_record
from tests.unit.groups.harness import refused

NEVER = float("inf")


class Node:
    """Also its own `partitions`, leader replica and log."""

    node_id = 1
    config = SimpleNamespace(commit_retention=None)

    def __init__(self):
        self.partitions = self.log = self
        self.skew = 0.0
        self.env = SimpleNamespace(now=lambda: asyncio.get_running_loop().time() + self.skew, wall_ms=lambda: 1000)
        self.batches, self.writes, self.watchers = [], [], []
        self.start_offset = self.end_offset = self.high_watermark = self.purged_below = self.epoch = 0
        self.replicating, self.refusal = True, None
        self.groups = Groups(self)
        self.elect(1)

    def elect(self, leader):
        self.epoch += 1
        commits = Topic(COMMITS_TOPIC, "c", {}, (Partition(0, (1, 2), (1, 2), leader, self.epoch),))
        topic = Topic("t", "id-t", {}, tuple(Partition(index, (1,), (1,), 1) for index in range(400)))
        self.image = Image(topics={COMMITS_TOPIC: commits, "t": topic})
        for watcher in self.watchers:
            watcher()

    def on_image(self, watcher):
        self.watchers.append(watcher)

    def leader(self, topic, partition):
        return self

    def append(self, topic, partition, batch, internal):
        if self.refusal:
            raise self.refusal
        assert len(batch) <= self.image.topics[COMMITS_TOPIC].config.max_message_bytes
        self.batches.append(stamp(batch, self.end_offset, self.epoch))
        self.writes.append(Write("", self.end_offset, read_header(self.batches[-1]).next_offset))
        self.end_offset = self.writes[-1].next_offset
        if self.replicating:
            self.replicate()
        return self.writes[-1]

    def replicate(self):
        self.replicating, self.high_watermark = True, self.end_offset
        for write in self.writes:
            write.finish()

    def read(self, offset, max_bytes):
        return next(batch for batch in self.batches if read_header(batch).next_offset > offset)

    def commit(self, offset):
        return asyncio.ensure_future(self.groups.commit("g", "", 0, [Offset("t", 0, offset)], NEVER))

    async def committed(self):
        while True:
            try:
                return [commit.offset for commit in await self.groups.commits("g", NEVER)]
            except Fault as fault:
                if not fault.code.retriable:
                    raise
            await asyncio.sleep(0.005)


async def idle():
    """Lets everything run that waits on nothing but other tasks."""
    for _ in range(50):
        await asyncio.sleep(0)


def on_a_node(test):
    async def run():
        node = Node()
        service = asyncio.create_task(node.groups.run())
        async with asyncio.timeout(30):
            await node.committed()
            await test(node)
        assert not service.done()

    return lambda: asyncio.run(run())


@on_a_node
async def test_neither_a_commit_nor_a_read_of_it_is_answered_before_replication(node):
    node.replicating = False
    commit = node.commit(5)
    join = asyncio.ensure_future(node.groups.heartbeat(Heartbeat("g", "x", 0, ("t",)), 0, NEVER))
    await idle()
    assert (commit.done(), join.done()) == (False, False)
    node.replicate()
    assert (await commit, (await join).partitions[0].committed_offset) == ([None], 5)


@on_a_node
async def test_a_new_leader_answers_nothing_while_its_high_watermark_hides_a_commit(node):
    await node.commit(5)
    node.elect(2)
    with refused(Code.NOT_COORDINATOR):
        await node.groups.commits("g", NEVER)
    node.replicating, node.high_watermark = False, 0
    node.elect(1)
    await idle()
    with refused(Code.COORDINATOR_LOADING):
        await node.groups.commits("g", NEVER)
    node.replicate()
    assert await node.committed() == [5]


@on_a_node
async def test_a_write_that_was_refused_is_forgotten(node):
    await node.commit(5)
    node.refusal = Fault(Code.NOT_ENOUGH_REPLICAS, "too few")
    with pytest.raises(Fault, match="too few"):
        await node.commit(6)
    node.refusal = None
    assert await node.committed() == [5]


@on_a_node
async def test_a_write_of_unknown_outcome_counts_if_the_log_keeps_it(node):
    node.replicating = False
    commit = node.commit(6)
    await idle()
    node.writes[-1].finish(Fault(Code.TIMED_OUT, "slow"))
    with refused(Code.OUTCOME_UNKNOWN):
        await commit
    node.replicate()
    assert await node.committed() == [6]


@on_a_node
async def test_a_coordinator_that_cannot_replicate_stops_renewing_sessions(node):
    epoch = (await node.groups.heartbeat(Heartbeat("g", "x", 0, ("t",)), 0, NEVER)).epoch
    node.replicating = False
    node.skew += PROBE_INTERVAL
    beat = asyncio.ensure_future(node.groups.heartbeat(Heartbeat("g", "x", epoch, ("t",)), 0, NEVER))
    await idle()
    assert not beat.done()
    node.elect(2)
    with refused(Code.OUTCOME_UNKNOWN):
        await beat


@on_a_node
async def test_losing_leadership_ends_a_waiting_heartbeat(node):
    join = Heartbeat("g", "x", 0, ("t",), session_timeout_ms=600_000)
    epoch = (await node.groups.heartbeat(join, 0, NEVER)).epoch
    beat = asyncio.ensure_future(node.groups.heartbeat(Heartbeat("g", "x", epoch, ("t",)), 100, NEVER))
    await idle()
    node.elect(2)
    with refused(Code.NOT_COORDINATOR):
        await beat


@on_a_node
async def test_a_commit_larger_than_one_batch_is_stored(node):
    offsets = [Offset("t", index, index, metadata="m" * 4096) for index in range(400)]
    await node.groups.commit("g", "", 0, offsets, NEVER)
    node.elect(1)
    assert await node.committed() == list(range(400))


@on_a_node
async def test_a_log_of_a_newer_format_is_refused_untouched(node):
    node.append(COMMITS_TOPIC, 0, seal_batch(encode_record(0, 0, b"\x02key", b"\x02"), 1, 0, 0), internal=True)
    end = node.end_offset
    node.elect(1)
    with refused(Code.INTERNAL, "upgrade this broker"):
        await node.committed()
    assert node.end_offset == end
