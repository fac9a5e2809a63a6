"""`skidway.v1.AdminService`."""

from __future__ import annotations

from skidway.broker.gateway import Gateway, messages
from skidway.broker.gateway.forwarding.partitions import OffsetQuery
from skidway.broker.grpc_api import convert
from skidway.broker.grpc_api.calls import Context, deadline_of, handler
from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import Partition, Topic
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.v1 import admin_pb2 as pb


class AdminServicer:
    def __init__(self, node: Node, gateway: Gateway) -> None:
        self._node = node
        self._router = gateway.partitions
        self._groups = gateway.groups

    @handler
    async def CreateTopic(self, request: pb.CreateTopicRequest, context: Context) -> pb.CreateTopicResponse:
        created = await self._node.admin.create_topic(
            request.name,
            request.partitions if request.HasField("partitions") else 1,
            request.replicas if request.HasField("replicas") else None,
            request.config,
            deadline_of(context),
            if_missing=request.if_missing,
            request_id=request.request_id,
        )
        return pb.CreateTopicResponse(created=created)

    @handler
    async def AlterTopic(self, request: pb.AlterTopicRequest, context: Context) -> pb.AlterTopicResponse:
        await self._node.admin.alter_topic(
            request.name,
            request.config,
            request.reset_config,
            request.partitions if request.HasField("partitions") else None,
            deadline_of(context),
            replicas=request.replicas if request.HasField("replicas") else None,
            request_id=request.request_id,
        )
        return pb.AlterTopicResponse()

    @handler
    async def DeleteTopic(self, request: pb.DeleteTopicRequest, context: Context) -> pb.DeleteTopicResponse:
        await self._node.admin.delete_topic(request.name, deadline_of(context), request_id=request.request_id)
        return pb.DeleteTopicResponse()

    @handler
    async def ListTopics(self, request: pb.ListTopicsRequest, context: Context) -> pb.ListTopicsResponse:
        await self._node.admin.joined(deadline_of(context))
        topics = self._node.image.topics
        names = [name for name in sorted(topics) if request.include_internal or not is_internal(name)]
        return pb.ListTopicsResponse(topics=[convert.topic_message(topics[name]) for name in names])

    @handler
    async def DescribeTopic(self, request: pb.DescribeTopicRequest, context: Context) -> pb.DescribeTopicResponse:
        topic = await self._node.admin.find_topic(request.name, deadline_of(context))
        offsets = await self._router.list_offsets([OffsetQuery(topic.name, p.index) for p in topic.partitions])
        return pb.DescribeTopicResponse(
            topic=convert.topic_message(topic),
            offsets=map(messages.offsets_message, offsets),
            config=topic.config.as_text(),
            overridden=sorted(topic.overrides),
        )

    @handler
    async def DescribeCluster(self, request: pb.DescribeClusterRequest, context: Context) -> pb.DescribeClusterResponse:
        await self._node.admin.joined(deadline_of(context))
        image = self._node.image
        partitions = [partition for _, partition in image.partitions()]
        brokers = convert.broker_messages(self._node)
        for broker in brokers:
            broker.replicas = sum(broker.node_id in p.replicas for p in partitions)
            broker.leaders = sum(broker.node_id == p.leader for p in partitions)
        return pb.DescribeClusterResponse(
            cluster_id=image.cluster_id,
            controller=self._node.membership.controller,
            brokers=brokers,
            topics=sum(not is_internal(name) for name in image.topics),
            partitions=len(partitions),
            under_replicated_partitions=sum(p.is_under_replicated for p in partitions),
            moving_partitions=len(image.moving()),
            leaderless_partitions=sum(p.leader is None for p in partitions),
        )

    @handler
    async def ForceElection(self, request: pb.ForceElectionRequest, context: Context) -> pb.ForceElectionResponse:
        leader = await self._node.admin.force_election(
            request.topic, request.partition, deadline_of(context), request_id=request.request_id
        )
        return pb.ForceElectionResponse(leader=leader)

    @handler
    async def Rebalance(self, request: pb.RebalanceRequest, context: Context) -> pb.RebalanceResponse:
        return pb.RebalanceResponse(moves=await self._move(None, request, context))

    @handler
    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        return pb.DrainResponse(moves=await self._move(request.node_id, request, context))

    @handler
    async def ListMoves(self, request: pb.ListMovesRequest, context: Context) -> pb.ListMovesResponse:
        await self._node.admin.joined(deadline_of(context))
        return pb.ListMovesResponse(moves=await self._with_progress(self._node.image.moving()))

    @handler
    async def CancelMoves(self, request: pb.CancelMovesRequest, context: Context) -> pb.CancelMovesResponse:
        cancelled = await self._node.admin.cancel_moves(deadline_of(context), request_id=request.request_id)
        return pb.CancelMovesResponse(cancelled=cancelled)

    @handler
    async def ListGroups(self, request: pb.ListGroupsRequest, context: Context) -> pb.ListGroupsResponse:
        return await self._groups.list_groups(request, deadline_of(context))

    @handler
    async def DescribeGroup(self, request: pb.DescribeGroupRequest, context: Context) -> pb.DescribeGroupResponse:
        return await self._groups.describe(request, deadline_of(context))

    @handler
    async def SeekGroup(self, request: pb.SeekGroupRequest, context: Context) -> pb.SeekGroupResponse:
        return await self._groups.seek(request, deadline_of(context))

    @handler
    async def DeleteGroup(self, request: pb.DeleteGroupRequest, context: Context) -> pb.DeleteGroupResponse:
        return await self._groups.delete(request, deadline_of(context))

    async def _move(
        self, drain: int | None, request: pb.RebalanceRequest | pb.DrainRequest, context: Context
    ) -> list[pb.Move]:
        throttle = request.throttle if request.HasField("throttle") else None
        moving = await self._node.admin.move(
            drain, throttle, deadline_of(context), dry_run=request.dry_run, request_id=request.request_id
        )
        return await self._with_progress(moving)

    async def _with_progress(self, moving: list[tuple[Topic, Partition]]) -> list[pb.Move]:
        found = await self._router.list_offsets([OffsetQuery(topic.name, p.index) for topic, p in moving])
        return [convert.move_message(topic, p, offsets) for (topic, p), offsets in zip(moving, found, strict=True)]
