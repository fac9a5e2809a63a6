"""The cluster as a whole. Seeing its state takes describe on the cluster, and changing it takes admin."""

from __future__ import annotations

from collections import Counter
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from skidway.broker.gateway import Gateway
from skidway.broker.gateway.forwarding.partitions import OffsetQuery
from skidway.broker.node import cluster_status
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.messages import broker_messages, move_message
from skidway.broker.operations.parts import check_count
from skidway.broker.security.caller import Caller
from skidway.coordinator.controller.topics import default_replicas
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Partition, Topic
from skidway.coordinator.metadata.topic_config import TopicConfig, effective_config, is_internal
from skidway.v1 import admin_pb2 as pb
from skidway.wire.errors import Code, Fault


class TopicDefaults(NamedTuple):
    replicas: int
    config: TopicConfig


class ClusterOperations:
    def __init__(self, node: Node, gateway: Gateway, authorizer: Authorizer, audit: AuditLog) -> None:
        self._node = node
        self._gateway = gateway
        self._authorizer = authorizer
        self._audit = audit

    async def describe(
        self, caller: Caller, request: pb.DescribeClusterRequest, deadline: float
    ) -> pb.DescribeClusterResponse:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.CLUSTER)
        await self._node.admin.joined(deadline)
        image = self._node.image
        partitions = [partition for _, partition in image.partitions()]
        brokers = broker_messages(image.brokers, self._node.config)
        replicas = Counter(chain.from_iterable(map(attrgetter("replicas"), partitions)))
        leaders = Counter(map(attrgetter("leader"), partitions))
        for broker in brokers:
            broker.replicas, broker.leaders = replicas[broker.node_id], leaders[broker.node_id]
            cluster_status.add_wellbeing(self._node, broker)
            broker.version = cluster_status.version_of(self._node, broker.node_id)
        return pb.DescribeClusterResponse(
            cluster_id=image.cluster_id,
            controller=self._node.membership.controller,
            brokers=brokers,
            topics=sum(not is_internal(name) for name in image.topics),
            partitions=len(partitions),
            under_replicated_partitions=sum(p.is_under_replicated for p in partitions),
            moving_partitions=len(image.moving()),
            leaderless_partitions=leaders[None],
            feature_level=image.feature_level,
            feature_level_waits_for=cluster_status.level_waits_for(self._node),
            default_replicas=default_replicas(image),
            topics_with_fewer_replicas=cluster_status.topics_with_fewer_replicas(image),
            brokers_with_sick_disks=cluster_status.brokers_with_sick_disks(self._node),
        )

    async def topic_defaults(self, caller: Caller, deadline: float) -> TopicDefaults:
        """What a topic that is created now gets, unless it asks for something else."""
        self._authorizer.check(caller, Action.DESCRIBE, Resource.CLUSTER)
        await self._node.admin.joined(deadline)
        replicas = default_replicas(self._node.image)
        return TopicDefaults(replicas, effective_config({}, replicas))

    async def force_election(
        self, caller: Caller, request: pb.ForceElectionRequest, deadline: float
    ) -> pb.ForceElectionResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        with self._audit.change(caller, "force election", topic=request.topic, partition=request.partition) as change:
            leader = change.details["leader"] = await self._node.admin.force_election(
                request.topic, request.partition, deadline, request_id=request.request_id
            )
        return pb.ForceElectionResponse(leader=leader)

    async def force_elections(
        self, caller: Caller, request: pb.ForceElectionsRequest, deadline: float
    ) -> pb.ForceElectionsResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        topic = request.topic if request.HasField("topic") else None
        if topic is None and not request.all_topics:
            raise Fault(Code.INVALID_ARGUMENT, "the request names no topic: set `topic`, or `all_topics` for every one")
        with self._audit.change(caller, "force elections", dry_run=request.dry_run, topic=topic) as change:
            elections = await self._node.admin.force_elections(
                topic, deadline, dry_run=request.dry_run, request_id=request.request_id
            )
            forced = [f"{e.topic}/{e.partition}" for e in elections if e.HasField("leader")]
            change.details["partitions"], change.is_real = forced, bool(forced)
        return pb.ForceElectionsResponse(elections=elections)

    async def rebalance(self, caller: Caller, request: pb.RebalanceRequest, deadline: float) -> pb.RebalanceResponse:
        return pb.RebalanceResponse(moves=await self._move(caller, None, request, deadline))

    async def drain(self, caller: Caller, request: pb.DrainRequest, deadline: float) -> pb.DrainResponse:
        return pb.DrainResponse(moves=await self._move(caller, request.node_id, request, deadline))

    async def move_replicas(
        self, caller: Caller, request: pb.MoveReplicasRequest, deadline: float
    ) -> pb.MoveReplicasResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        check_count(len(request.targets), "partitions")
        targets = {(target.topic, target.partition): target.replicas async for target in paced(request.targets)}
        if len(targets) < len(request.targets):
            raise Fault(Code.INVALID_ARGUMENT, "the request names a partition twice: name each once")
        if not all(targets.values()):
            raise Fault(Code.INVALID_ASSIGNMENT, "a partition's target has no replicas: name at least one broker")
        throttle = request.throttle if request.HasField("throttle") else None
        changes = (f"{topic}/{index} to {list(nodes)}" for (topic, index), nodes in targets.items())
        with self._audit.change(
            caller, "move replicas", dry_run=request.dry_run, partitions=changes, throttle=throttle
        ):
            moving = await self._node.admin.reassign(
                targets, throttle, deadline, dry_run=request.dry_run, request_id=request.request_id
            )
        return pb.MoveReplicasResponse(moves=await self._with_progress(moving))

    async def list_moves(self, caller: Caller, request: pb.ListMovesRequest, deadline: float) -> pb.ListMovesResponse:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.CLUSTER)
        await self._node.admin.joined(deadline)
        return pb.ListMovesResponse(moves=await self._with_progress(self._node.image.moving()))

    async def cancel_moves(
        self, caller: Caller, request: pb.CancelMovesRequest, deadline: float
    ) -> pb.CancelMovesResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        with self._audit.change(caller, "cancel moves"):
            cancelled = await self._node.admin.cancel_moves(deadline, request_id=request.request_id)
        return pb.CancelMovesResponse(cancelled=cancelled)

    async def _move(
        self, caller: Caller, drain: int | None, request: pb.RebalanceRequest | pb.DrainRequest, deadline: float
    ) -> list[pb.Move]:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        throttle = request.throttle if request.HasField("throttle") else None
        operation = "rebalance" if drain is None else "drain"
        with self._audit.change(caller, operation, dry_run=request.dry_run, broker=drain, throttle=throttle):
            moving = await self._node.admin.move(
                drain, throttle, deadline, dry_run=request.dry_run, request_id=request.request_id
            )
        return await self._with_progress(moving)

    async def _with_progress(self, moving: list[tuple[Topic, Partition]]) -> list[pb.Move]:
        found = await self._gateway.partitions.list_offsets([OffsetQuery(topic.name, p.index) for topic, p in moving])
        return [move_message(topic, p, offsets) for (topic, p), offsets in zip(moving, found, strict=True)]
