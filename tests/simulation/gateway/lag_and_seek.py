"""Someone who looks at a group's lag and moves it, through any broker, and checks the answers against the ledgers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import PartitionKey
from skidway.v1 import admin_pb2 as pb
from skidway.v1 import group_pb2
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.gateway.progress import GroupProgress
from tests.simulation.ledger import Ledger, Stored
from tests.simulation.loop import Violation

DEADLINE_SECONDS = 2.0


async def describe(cluster: Cluster, progress: GroupProgress, node: Node) -> pb.DescribeGroupResponse:
    asked_at, ends = cluster.now, _certain_ends(cluster)
    request = pb.DescribeGroupRequest(name=progress.group)
    response = await gateway_of(node).groups.describe(request, asked_at + DEADLINE_SECONDS)
    for shown in response.partitions:
        if not shown.HasField("lag"):
            if not shown.HasField("error"):
                raise Violation("wrong lag", f"{progress.group} has neither a lag nor an error: {shown}")
        elif (ledger := judged_ledger(cluster, shown.topic, shown.partition)) is not None:
            committed = shown.committed_offset if shown.HasField("committed_offset") else None
            progress.check_stored(ledger.key, committed, asked_at, "the lag")
            unread = list(_kept(ledger, committed or 0, ends.get(ledger.key, 0)))
            if shown.lag < len(unread) or (committed or 0) + shown.lag > max(committed or 0, ledger.watermark()):
                raise Violation("wrong lag", f"{progress.group} has {len(unread)} unread records in {ledger}: {shown}")
    return response


async def seek(cluster: Cluster, progress: GroupProgress, request: pb.SeekGroupRequest, node: Node):
    asked_at, ends = cluster.now, _certain_ends(cluster)
    response = await gateway_of(node).groups.seek(request, asked_at + DEADLINE_SECONDS)
    for result in response.results:
        if (ledger := judged_ledger(cluster, request.topic, result.partition)) is None:
            continue
        moved = result.new_offset in progress.confirmed_since(ledger.key, asked_at)
        if not (moved or request.dry_run):
            raise Violation(
                "wrong seek", f"{progress.group} is said to be at {result.new_offset} of {ledger}, unstored"
            )
        if not _is_target(request, ledger, result.new_offset, ends.get(ledger.key, 0)):
            raise Violation("wrong seek", f"{progress.group} is moved to {result.new_offset} of {ledger} by {request}")
    return response


def judged_ledger(cluster: Cluster, topic: str, partition: int) -> Ledger | None:
    """None if the partition may have lost records, or if there have been two topics of the name."""
    named = [ledger for ledger in cluster.checker.ledgers.values() if ledger.topic.name == topic]
    found = [ledger for ledger in named if ledger.index == partition]
    is_certain = len({ledger.topic.id for ledger in named}) == 1 and not found[0].exposure.was_breached
    return found[0] if is_certain else None


def _is_target(request: pb.SeekGroupRequest, ledger: Ledger, offset: int, certain_end: int) -> bool:
    if offset > ledger.watermark():
        return False
    passed = _kept(ledger, 0, min(offset, certain_end))
    if request.HasField("offset"):
        return offset == request.offset
    if request.HasField("edge"):
        return offset >= certain_end if request.edge == group_pb2.EDGE_LATEST else not any(passed)
    landed, _ = ledger.promised.get(offset, (None, None))
    is_early = offset < certain_end and landed is not None and landed.record.timestamp_ms < request.timestamp_ms
    return not is_early and all(stored.record.timestamp_ms < request.timestamp_ms for stored in passed)


def _kept(ledger: Ledger, start: int, end: int) -> Iterator[Stored]:
    """The records in the range that no retention, deletion or compaction can have taken."""
    known = [stored for stored, _ in ledger.promised.values()]
    if ledger.topic.config.compacts:
        uses = Counter(record.key for record in ledger.sent.values())
        known = [stored for stored in known if uses[stored.record.key] == 1 and not stored.record.is_tombstone]
    return (s for s in known if start <= s.offset < end and not ledger.may_be_gone(s.offset, s.record))


def _certain_ends(cluster: Cluster) -> dict[PartitionKey, int]:
    """The least that an answer may give as each high watermark: all that has been committed by now.

    Where asking the voters is not sure to tell a leader that it was replaced, it may answer for its own epoch.
    """
    images = [machine.node.image for machine in cluster.machines.values() if machine.node is not None]
    ends = {}
    for ledger in cluster.checker.live_ledgers():
        is_sure = cluster.checker.has_three_voting_replicas(ledger)
        topics = [i.topics_by_id.get(ledger.topic.id) for i in images if i.feature_level == 1 or not is_sure]
        epochs = [t.partitions[ledger.index].leader_epoch for t in topics if t and ledger.index < len(t.partitions)]
        ends[ledger.key] = ledger.watermark(min(epochs, default=math.inf))
    return ends
