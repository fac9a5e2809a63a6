"""The node's group service over a log whose replication the test controls."""

import asyncio

import pytest

from skidway.broker.node.groups import Groups
from skidway.coordinator.groups import Heartbeat, Offset
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.coordinator.state_machine import PROBE_INTERVAL
from skidway.wire.batch import seal_batch
from skidway.wire.errors import Code, Fault
from skidway.wire.records import encode_record
from tests.unit.groups.harness import refused
from tests.unit.node.fake_node import NEVER, FakeNode, idle


class Node(FakeNode):
    def __init__(self):
        super().__init__()
        self.groups = Groups(self)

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
