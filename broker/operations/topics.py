"""Finding, creating, altering and deleting topics.

A caller with no permission on a name is denied whether or not the topic exists, so a reply never shows that it does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from skidway.broker.gateway import Gateway
from skidway.broker.gateway.forwarding.partitions import OffsetQuery
from skidway.broker.gateway.messages import offsets_message
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer, paced, paced_map
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.messages import describe_topic_in
from skidway.broker.operations.parts import attempt_each, check_count
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Broker, Topic
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.coordinator.metadata.topic_settings import SETTINGS
from skidway.v1 import admin_pb2 as pb
from skidway.wire.errors import Code, Fault


class Metadata(NamedTuple):
    """All from one version of the cluster's metadata."""

    cluster_id: str
    version: int
    brokers: Mapping[int, Broker]
    topics: dict[str, Topic | Fault]


class TopicOperations:
    def __init__(self, node: Node, gateway: Gateway, authorizer: Authorizer, audit: AuditLog) -> None:
        self._node = node
        self._gateway = gateway
        self._authorizer = authorizer
        self._audit = audit

    async def find(self, caller: Caller, name: str, deadline: float, *, auto_create: bool = False) -> Topic:
        """`auto_create` has effect only on a broker that was started with --auto-create-topics."""
        self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, name)
        node = self._node
        if auto_create and node.config.auto_create_topics:
            await node.admin.joined(deadline)
            if name not in node.image.topics:
                await self.create(caller, name, None, None, {}, deadline, if_missing=True)
        return await node.admin.find_topic(name, deadline)

    async def metadata(
        self, caller: Caller, names: Sequence[str] | None, deadline: float, *, auto_create: bool = False
    ) -> Metadata:
        """Every user sees the brokers. With None for `names`, all the topics that the caller may see."""
        node = self._node
        await node.admin.joined(deadline)

        def is_shown(name: str) -> bool:
            return name in node.image.topics and self._authorizer.sees_topic(caller, name)

        absent = [name async for name in paced(dict.fromkeys(names or ())) if not is_shown(name)]
        found = await attempt_each(absent, lambda name: self.find(caller, name, deadline, auto_create=auto_create))
        faults = {name: fault for name, fault in zip(absent, found, strict=True) if isinstance(fault, Fault)}
        image = node.image
        topics: dict[str, Topic | Fault] = {}
        async for name in paced(sorted(image.topics) if names is None else names):
            if names is None and not is_shown(name):
                continue
            if name in faults and not is_shown(name):
                topics[name] = faults[name]
                continue
            try:  # The topic or the permission may have gone while others were being created.
                self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, name)
                topics[name] = image.topic(name)
            except Fault as fault:
                topics[name] = fault
        return Metadata(image.cluster_id, image.version, image.brokers, topics)

    async def list_topics(
        self, caller: Caller, request: pb.ListTopicsRequest, deadline: float
    ) -> pb.ListTopicsResponse:
        topics = (await self.metadata(caller, None, deadline)).topics.values()
        response, pacer = pb.ListTopicsResponse(), Pacer()
        for topic in topics:
            if isinstance(topic, Topic) and (request.include_internal or not is_internal(topic.name)):
                await describe_topic_in(response.topics.add(), topic, pacer)
        return response

    async def describe(
        self, caller: Caller, request: pb.DescribeTopicRequest, deadline: float
    ) -> pb.DescribeTopicResponse:
        topic = await self.find(caller, request.name, deadline)
        offsets = await self._gateway.partitions.list_offsets(
            [OffsetQuery(topic.name, p.index) for p in topic.partitions]
        )
        response = pb.DescribeTopicResponse(
            offsets=await paced_map(offsets_message, offsets),
            config=topic.settings,
            overridden=sorted(topic.overrides),
            without_effect=sorted(name for name in topic.overrides if not SETTINGS[name].has_effect),
        )
        await describe_topic_in(response.topic, topic, Pacer())
        return response

    async def create(
        self,
        caller: Caller,
        name: str,
        partitions: int | None,
        replicas: int | None,
        settings: Mapping[str, str],
        deadline: float,
        *,
        assignments: Sequence[Sequence[int]] = (),
        if_missing: bool = False,
        dry_run: bool = False,
        request_id: str = "",
    ) -> bool:
        """Returns whether the topic is new."""
        self._authorizer.check(caller, Action.CREATE, Resource.TOPIC, name)
        check_count(len(assignments), "partitions")
        partitions = self._node.config.default_partitions if partitions is None else partitions
        with self._audit.change(
            caller,
            "create topic",
            dry_run=dry_run,
            topic=name,
            partitions=partitions,
            replicas=replicas,
            assignments=assignments or None,
            settings=settings or None,
        ) as change:
            created = await self._node.admin.create_topic(
                name,
                partitions,
                replicas,
                settings,
                deadline,
                assignments=assignments,
                if_missing=if_missing,
                dry_run=dry_run,
                request_id=request_id,
            )
            change.is_real &= created
        return created

    async def alter(
        self,
        caller: Caller,
        name: str,
        settings: Mapping[str, str],
        reset: Sequence[str],
        deadline: float,
        *,
        partitions: int | None = None,
        replicas: int | None = None,
        assignments: Sequence[Sequence[int]] = (),
        dry_run: bool = False,
        request_id: str = "",
    ) -> None:
        self._authorizer.check(caller, Action.ADMIN, Resource.TOPIC, name)
        check_count(len(assignments), "partitions")
        with self._audit.change(
            caller,
            "alter topic",
            dry_run=dry_run,
            topic=name,
            partitions=partitions,
            replicas=replicas,
            assignments=assignments or None,
            settings=settings or None,
            reset=reset or None,
        ):
            await self._node.admin.alter_topic(
                name,
                settings,
                reset,
                partitions,
                deadline,
                replicas=replicas,
                assignments=assignments,
                dry_run=dry_run,
                request_id=request_id,
            )

    async def add_partitions(
        self,
        caller: Caller,
        name: str,
        count: int,
        deadline: float,
        *,
        assignments: Sequence[Sequence[int]],
        dry_run: bool,
    ) -> None:
        """As `alter`, but it is an error if the topic has `count` partitions already."""
        self._authorizer.check(caller, Action.ADMIN, Resource.TOPIC, name)
        if len((await self.find(caller, name, deadline)).partitions) == count:
            raise Fault(Code.INVALID_PARTITIONS, f"topic {name!r} already has {count} partition(s)")
        await self.alter(caller, name, {}, (), deadline, partitions=count, assignments=assignments, dry_run=dry_run)

    async def delete(
        self, caller: Caller, name: str, deadline: float, *, topic_id: str = "", request_id: str = ""
    ) -> None:
        """With `topic_id`, a newer topic of the same name is left alone."""
        self._authorizer.check(caller, Action.ADMIN, Resource.TOPIC, name)
        with self._audit.change(caller, "delete topic", topic=name):
            await self._node.admin.delete_topic(name, deadline, topic_id=topic_id, request_id=request_id)
