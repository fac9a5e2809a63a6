"""`skidway.v1.AdminService`."""

from __future__ import annotations

from collections.abc import Sequence

from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.broker.operations import check_count, paced
from skidway.v1 import admin_pb2 as pb


async def _assignments(request: pb.CreateTopicRequest | pb.AlterTopicRequest) -> list[Sequence[int]]:
    check_count(len(request.assignments), "partitions")
    return [assignment.replicas async for assignment in paced(request.assignments)]


class AdminServicer(Servicer):
    @handler
    async def CreateTopic(self, request: pb.CreateTopicRequest, context: Context) -> pb.CreateTopicResponse:
        assignments = await _assignments(request)
        replicas = request.replicas if request.HasField("replicas") else None
        created = await self.operations.topics.create(
            caller_of(context),
            request.name,
            request.partitions if request.HasField("partitions") else len(assignments) or None,
            (replicas or len(assignments[0])) if assignments else replicas,
            request.config,
            deadline_of(context),
            assignments=assignments,
            if_missing=request.if_missing,
            request_id=request.request_id,
        )
        return pb.CreateTopicResponse(created=created)

    @handler
    async def AlterTopic(self, request: pb.AlterTopicRequest, context: Context) -> pb.AlterTopicResponse:
        assignments = await _assignments(request)
        replicas = request.replicas if request.HasField("replicas") else None
        await self.operations.topics.alter(
            caller_of(context),
            request.name,
            request.config,
            request.reset_config,
            deadline_of(context),
            partitions=request.partitions if request.HasField("partitions") else None,
            replicas=(replicas or None) if assignments else replicas,
            assignments=assignments,
            request_id=request.request_id,
        )
        return pb.AlterTopicResponse()

    @handler
    async def DeleteTopic(self, request: pb.DeleteTopicRequest, context: Context) -> pb.DeleteTopicResponse:
        await self.operations.topics.delete(
            caller_of(context), request.name, deadline_of(context), request_id=request.request_id
        )
        return pb.DeleteTopicResponse()

    @handler
    async def DeleteRecords(self, request: pb.DeleteRecordsRequest, context: Context) -> pb.DeleteRecordsResponse:
        return await self.operations.records.truncate(caller_of(context), request, deadline_of(context))

    @handler
    async def ListTopics(self, request: pb.ListTopicsRequest, context: Context) -> pb.ListTopicsResponse:
        return await self.operations.topics.list_topics(caller_of(context), request, deadline_of(context))

    @handler
    async def DescribeTopic(self, request: pb.DescribeTopicRequest, context: Context) -> pb.DescribeTopicResponse:
        return await self.operations.topics.describe(caller_of(context), request, deadline_of(context))

    @handler
    async def DescribeCluster(self, request: pb.DescribeClusterRequest, context: Context) -> pb.DescribeClusterResponse:
        return await self.operations.cluster.describe(caller_of(context), request, deadline_of(context))

    @handler
    async def ForceElection(self, request: pb.ForceElectionRequest, context: Context) -> pb.ForceElectionResponse:
        return await self.operations.cluster.force_election(caller_of(context), request, deadline_of(context))

    @handler
    async def ForceElections(self, request: pb.ForceElectionsRequest, context: Context) -> pb.ForceElectionsResponse:
        return await self.operations.cluster.force_elections(caller_of(context), request, deadline_of(context))

    @handler
    async def Rebalance(self, request: pb.RebalanceRequest, context: Context) -> pb.RebalanceResponse:
        return await self.operations.cluster.rebalance(caller_of(context), request, deadline_of(context))

    @handler
    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        return await self.operations.cluster.drain(caller_of(context), request, deadline_of(context))

    @handler
    async def MoveReplicas(self, request: pb.MoveReplicasRequest, context: Context) -> pb.MoveReplicasResponse:
        return await self.operations.cluster.move_replicas(caller_of(context), request, deadline_of(context))

    @handler
    async def ListMoves(self, request: pb.ListMovesRequest, context: Context) -> pb.ListMovesResponse:
        return await self.operations.cluster.list_moves(caller_of(context), request, deadline_of(context))

    @handler
    async def CancelMoves(self, request: pb.CancelMovesRequest, context: Context) -> pb.CancelMovesResponse:
        return await self.operations.cluster.cancel_moves(caller_of(context), request, deadline_of(context))

    @handler
    async def ListGroups(self, request: pb.ListGroupsRequest, context: Context) -> pb.ListGroupsResponse:
        return await self.operations.groups.list_groups(caller_of(context), request, deadline_of(context))

    @handler
    async def DescribeGroup(self, request: pb.DescribeGroupRequest, context: Context) -> pb.DescribeGroupResponse:
        return await self.operations.groups.describe(caller_of(context), request, deadline_of(context))

    @handler
    async def SeekGroup(self, request: pb.SeekGroupRequest, context: Context) -> pb.SeekGroupResponse:
        return await self.operations.groups.seek(caller_of(context), request, deadline_of(context))

    @handler
    async def DeleteGroup(self, request: pb.DeleteGroupRequest, context: Context) -> pb.DeleteGroupResponse:
        return await self.operations.groups.delete(caller_of(context), request, deadline_of(context))
