"""Moves a group's commits in one topic to an edge, an offset or a time. All the partitions move, or none does."""

from __future__ import annotations

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.broker.node.partitions import Offsets
from skidway.coordinator.groups import Offset
from skidway.v1 import admin_pb2 as pb
from skidway.v1 import group_pb2
from skidway.wire.errors import Code, Fault


def check_seek(request: pb.SeekGroupRequest) -> None:
    if request.WhichOneof("to") is None or (
        request.HasField("edge") and request.edge not in (group_pb2.EDGE_EARLIEST, group_pb2.EDGE_LATEST)
    ):
        raise Fault(Code.INVALID_ARGUMENT, "the seek has no target: give an edge, an offset or a timestamp")


async def seek_group(
    node: Node, router: PartitionRouter, request: pb.SeekGroupRequest, deadline: float
) -> pb.SeekGroupResponse:
    """Runs on the group's coordinator."""
    topic = await node.admin.find_topic(request.topic, deadline)
    named = request.partitions or range(len(topic.partitions))
    indexes = sorted({topic.partition(index).index async for index in paced(named)})
    commits = await node.groups.commits(request.name, deadline)
    before = {commit.partition: commit.offset for commit in commits if commit.topic_id == topic.id}
    timestamp_ms = request.timestamp_ms if request.HasField("timestamp_ms") else None
    found = await router.list_offsets([OffsetQuery(topic.name, index, timestamp_ms) for index in indexes])
    moves = [
        Offset(topic.name, index, _seek_target(request, index, offsets), topic.id)
        async for index, offsets in paced(zip(indexes, found, strict=True))
    ]
    if not request.dry_run:
        await node.groups.commit(request.name, "", 0, moves, deadline, whole=True)
    return pb.SeekGroupResponse(
        results=[
            pb.SeekResult(partition=move.partition, old_offset=before.get(move.partition), new_offset=move.offset)
            async for move in paced(moves)
        ]
    )


def _seek_target(request: pb.SeekGroupRequest, index: int, offsets: Offsets) -> int:
    if offsets.fault is not None:
        raise offsets.fault
    start, end = offsets.log_start_offset, offsets.high_watermark
    if request.HasField("edge"):
        return start if request.edge == group_pb2.EDGE_EARLIEST else end
    if request.HasField("timestamp_ms"):
        return end if offsets.found is None else offsets.found[0]
    if not start <= request.offset <= end:
        raise Fault(
            Code.OFFSET_OUT_OF_RANGE,
            f"partition {index} of {request.topic!r} has no offset {request.offset}, so nothing was moved: "
            f"use {start} to {end}, or name only the partitions that have it",
        )
    return request.offset
