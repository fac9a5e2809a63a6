"""Lag and seek, when a leader or a coordinator is slow to answer or knows less than it will."""

import asyncio

from skidway.v1.group_pb2 import EDGE_EARLIEST, EDGE_LATEST
from skidway.wire.errors import Code
from tests.simulation.gateway.stage import new_group, next_offsets
from tests.simulation.story import code_of, new_partition, story


@story
async def test_lag_counts_from_the_commit_and_not_from_what_a_member_has_in_hand(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    await t.write_many(3)
    assert await next_offsets(await group.subscribe(manual_commit=True)) == [0, 1, 2]
    await asyncio.sleep(3)
    shown = await group.describe()
    assert (shown.current_offset, shown.HasField("committed_offset"), shown.lag) == (3, False, 3)
    assert 2.5 < shown.lag_seconds < 4


@story
async def test_lag_is_unknown_and_nothing_is_moved_while_a_partition_has_no_leader(cluster):
    group = await new_group(cluster, replicas=4)
    t = await new_partition(cluster, replicas=1)
    await t.write_many(3)
    assert await group.seek(offset=1) == 1
    await t.stop(t.replicas[0])
    through = group.commits.leader.node_id
    shown = await group.describe(through)
    assert (shown.committed_offset, shown.HasField("lag"), shown.error.code) == (1, False, Code.NO_LEADER)
    assert code_of(await group.seek(through, edge=EDGE_LATEST)) is Code.NO_LEADER
    assert (await group.describe(through)).committed_offset == 1


@story
async def test_a_seek_lands_on_committed_records_only(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    batches = await t.write_many(3)
    t.stall(t.replicas[1])
    await t.write_unreplicated(t.leader)
    through = group.commits.leader.node_id
    assert await group.seek(through, edge=EDGE_LATEST, dry_run=True) == 3
    assert await group.seek(through, edge=EDGE_EARLIEST, dry_run=True) == 0
    assert await group.seek(through, timestamp_ms=batches[1].records[0].timestamp_ms, dry_run=True) == 1
    assert await group.seek(through, timestamp_ms=batches[2].records[0].timestamp_ms + 1, dry_run=True) == 3
    assert code_of(await group.seek(through, offset=4)) is Code.OFFSET_OUT_OF_RANGE


@story
async def test_a_subscriber_starts_where_a_seek_left_the_group_although_the_coordinator_has_changed(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    await t.write_many(3)
    assert await group.seek(offset=2) == 2
    group.commits.leader.kill()
    assert await next_offsets(await group.subscribe()) == [2]
    assert code_of(await group.seek(offset=0)) is Code.GROUP_NOT_EMPTY
