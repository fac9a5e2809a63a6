"""The unary calls of `GroupService`, free of any gRPC context, so that a subscription can make them too."""

from __future__ import annotations

from skidway.broker.grpc_api.groups.forwarding import Forwarder
from skidway.broker.grpc_api.router import Router
from skidway.broker.node.node import Node
from skidway.coordinator.groups import Heartbeat, Offset, Partition
from skidway.v1 import group_pb2 as pb
from skidway.v1.group_pb2_grpc import GroupServiceStub
from skidway.wire.errors import Code, Fault


class MemberCalls:
    def __init__(self, node: Node, router: Router) -> None:
        self._groups = node.groups
        self._forwarder = Forwarder(node, router)

    async def heartbeat(self, request: pb.HeartbeatRequest, deadline: float) -> pb.HeartbeatResponse:
        if request.max_wait_ms < 0:
            raise Fault(Code.INVALID_ARGUMENT, f"max_wait_ms is {request.max_wait_ms}: it cannot be negative")

        async def here() -> pb.HeartbeatResponse:
            if request.leave:
                await self._groups.leave(request.group, request.member_id, deadline, for_good=request.for_good)
                return pb.HeartbeatResponse()
            assignment = await self._groups.heartbeat(_beat(request), request.max_wait_ms / 1000, deadline)
            return pb.HeartbeatResponse(
                member_epoch=assignment.epoch,
                assignment=[
                    pb.AssignedPartition(
                        topic=p.topic, topic_id=p.topic_id, partition=p.partition, committed_offset=p.committed_offset
                    )
                    for p in assignment.partitions
                ],
                missing_topics=assignment.missing_topics,
                more_coming=assignment.more_coming,
            )

        return await self._forwarder.call(
            request.group, request, deadline, here, lambda channel: GroupServiceStub(channel).Heartbeat
        )

    async def commit(self, request: pb.CommitRequest, deadline: float) -> pb.CommitResponse:
        async def here() -> pb.CommitResponse:
            offsets = [Offset(o.topic, o.partition, o.offset, o.topic_id, o.metadata) for o in request.offsets]
            results = await self._groups.commit(
                request.group, request.member_id, request.member_epoch, offsets, deadline
            )
            faults = [fault for fault in results if fault is not None]
            if len(faults) == len(results) and len({fault.code for fault in faults}) == 1:
                raise faults[0]
            return pb.CommitResponse(
                results=[pb.CommitResult(error=None if fault is None else fault.to_proto()) for fault in results]
            )

        return await self._forwarder.call(
            request.group, request, deadline, here, lambda channel: GroupServiceStub(channel).Commit
        )

    async def list_commits(self, request: pb.ListCommitsRequest, deadline: float) -> pb.ListCommitsResponse:
        async def here() -> pb.ListCommitsResponse:
            wanted = set(request.topics)
            return pb.ListCommitsResponse(
                offsets=[
                    pb.CommittedOffset(
                        topic=o.topic, partition=o.partition, offset=o.offset, topic_id=o.topic_id, metadata=o.metadata
                    )
                    for o in await self._groups.commits(request.group, deadline)
                    if not wanted or o.topic in wanted
                ]
            )

        return await self._forwarder.call(
            request.group, request, deadline, here, lambda channel: GroupServiceStub(channel).ListCommits
        )


def _beat(request: pb.HeartbeatRequest) -> Heartbeat:
    return Heartbeat(
        group=request.group,
        member_id=request.member_id,
        epoch=request.member_epoch,
        topics=tuple(request.topics),
        owned={
            Partition(held.topic_id, held.partition): held.current_offset if held.HasField("current_offset") else None
            for held in request.owned
        },
        session_timeout_ms=request.session_timeout_ms,
        processing_timeout_ms=request.processing_timeout_ms,
        instance_id=request.instance_id,
        client_name=request.client_name,
    )
