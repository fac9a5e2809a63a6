"""Stores the commits that a mirror has found in the source: never beyond the copied records, and only forward.

A consumer that has moved to this cluster may have gone further than the source knows. Putting its commit back would
have it read records twice, so that is done only when the mirror says that the group was rewound.
"""

from __future__ import annotations

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.gateway.groups.requests import GroupRequests
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced, paced_map
from skidway.coordinator.controller.mirrors import check_mirror
from skidway.v1 import group_pb2
from skidway.v1 import mirror_pb2 as pb
from skidway.wire.errors import Code, Fault


class MirroredCommits:
    def __init__(self, node: Node, partitions: PartitionRouter, groups: GroupRequests) -> None:
        self._node = node
        self._partitions = partitions
        self._groups = groups

    async def store(self, request: pb.MirrorCommitsRequest, deadline: float) -> pb.MirrorCommitsResponse:
        await self._node.admin.joined(deadline)
        ends = await self._partitions.list_offsets(
            await paced_map(lambda commit: OffsetQuery(commit.topic, commit.partition), request.commits)
        )
        listed = await self._groups.list_commits(group_pb2.ListCommitsRequest(group=request.group), deadline)
        held = {(offset.topic_id, offset.partition): offset async for offset in paced(listed.offsets)}
        response, moves = pb.MirrorCommitsResponse(), group_pb2.CommitRequest(group=request.group)
        moved: list[pb.MirroredCommitResult] = []
        async for commit, end in paced(zip(request.commits, ends, strict=True)):
            result = response.results.add(offset=min(commit.offset, end.high_watermark))
            if (fault := self._objection(commit) or end.fault) is not None:
                result.error.CopyFrom(fault.to_proto())
                continue
            # What an application keeps with an offset is true of that offset alone.
            metadata = commit.metadata if result.offset == commit.offset else ""
            old = held.get((commit.topic_id, commit.partition))
            if old is not None and old.offset > result.offset and not commit.rewind:
                result.offset = old.offset
            elif old is None or (old.offset, old.metadata) != (result.offset, metadata):
                moves.offsets.add(
                    topic=commit.topic,
                    topic_id=commit.topic_id,
                    partition=commit.partition,
                    offset=result.offset,
                    metadata=metadata,
                )
                moved.append(result)
        if moved:
            committed = await self._groups.commit(moves, deadline)
            async for result, stored in paced(zip(moved, committed.results, strict=True)):
                if stored.HasField("error"):
                    result.error.CopyFrom(stored.error)
        return response

    def _objection(self, commit: pb.MirroredCommit) -> Fault | None:
        if commit.offset < 0:
            return Fault(Code.INVALID_ARGUMENT, f"the offset is {commit.offset}: it cannot be negative")
        try:
            check_mirror(self._node.membership.topic(commit.topic), commit.topic_id, commit.epoch)
        except Fault as fault:
            return fault
        return None
