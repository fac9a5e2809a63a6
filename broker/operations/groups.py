"""Consumer groups, through any broker: a call is checked here, and then goes to the group's coordinator.

A permission on a group does not show which topics it reads. Replies leave out the topics that the caller may not see.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from skidway.broker.gateway import Gateway
from skidway.broker.operations.audit import AuditLog, offset_text
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.parts import check_count, keep_only
from skidway.broker.operations.topics import TopicOperations
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.v1 import admin_pb2
from skidway.v1 import group_pb2 as pb


class GroupOperations:
    def __init__(self, gateway: Gateway, authorizer: Authorizer, audit: AuditLog, topics: TopicOperations) -> None:
        self._gateway = gateway
        self._authorizer = authorizer
        self._audit = audit
        self._topics = topics

    async def heartbeat(self, caller: Caller, request: pb.HeartbeatRequest, deadline: float) -> pb.HeartbeatResponse:
        self._authorizer.check(caller, Action.READ, Resource.GROUP, request.group)
        await self._authorizer.check_topics(caller, Action.READ, () if request.leave else request.topics)
        response = await self._gateway.groups.heartbeat(request, deadline)
        keep_only(response.assignment, lambda assigned: self._authorizer.sees_topic(caller, assigned.topic))
        return response

    async def commit(self, caller: Caller, request: pb.CommitRequest, deadline: float) -> pb.CommitResponse:
        self._authorizer.check(caller, Action.READ, Resource.GROUP, request.group)
        await self._authorizer.check_topics(caller, Action.READ, (offset.topic for offset in request.offsets))
        if request.member_id:
            return await self._gateway.groups.commit(request, deadline)
        with self._audit.outside_commit(caller, request.group, request.offsets) as change:
            response = await self._gateway.groups.commit(request, deadline)
            stored = [o for o, r in zip(request.offsets, response.results, strict=True) if not r.HasField("error")]
            change.details["offsets"] = (offset_text(o.topic, o.partition, o.offset) for o in stored)
            change.is_real &= bool(stored)
        return response

    async def list_commits(
        self, caller: Caller, request: pb.ListCommitsRequest, deadline: float
    ) -> pb.ListCommitsResponse:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.GROUP, request.group)
        # Leaving out a topic that was asked for would say that it has no commits.
        await self._authorizer.check_topics(caller, Action.DESCRIBE, request.topics)
        response = await self._gateway.groups.list_commits(request, deadline)
        keep_only(response.offsets, lambda offset: self._authorizer.sees_topic(caller, offset.topic))
        return response

    async def subscribe(
        self,
        caller: Caller,
        asked: pb.Subscription,
        acks: AsyncIterator[pb.SubscribeRequest],
        write: Callable[[pb.SubscribeResponse], Awaitable[None]],
        deadline: float,
        on_start: Callable[[], Awaitable[None]],
    ) -> None:
        """Runs until the stream ends, or the caller loses one of the permissions."""
        check_count(len(asked.topics), "topics")

        def check() -> None:
            self._authorizer.check(caller, Action.READ, Resource.GROUP, asked.group)
            for topic in asked.topics:
                self._authorizer.check(caller, Action.READ, Resource.TOPIC, topic)

        async def write_checked(response: pb.SubscribeResponse) -> None:
            if response.HasField("delivery"):
                self._authorizer.check(caller, Action.READ, Resource.TOPIC, response.delivery.topic)
            await write(response)

        find_topic = partial(self._topics.find, caller, auto_create=True)
        with self._authorizer.enforcing(check):
            await self._gateway.subscriptions.serve(asked, acks, write_checked, deadline, on_start, find_topic)

    async def list_groups(
        self, caller: Caller, request: admin_pb2.ListGroupsRequest, deadline: float
    ) -> admin_pb2.ListGroupsResponse:
        """Every user may ask, and gets the groups that it may see."""
        response = await self._gateway.groups.list_groups(request, deadline)
        keep_only(response.groups, lambda g: self._authorizer.allows(caller, Action.DESCRIBE, Resource.GROUP, g.name))
        for group in response.groups:
            keep_only(group.topics, partial(self._authorizer.sees_topic, caller))
            keep_only(group.lags, lambda lag: self._authorizer.sees_topic(caller, lag.topic))
        return response

    async def describe(
        self, caller: Caller, request: admin_pb2.DescribeGroupRequest, deadline: float
    ) -> admin_pb2.DescribeGroupResponse:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.GROUP, request.name)
        response = await self._gateway.groups.describe(request, deadline)
        sees = partial(self._authorizer.sees_topic, caller)
        keep_only(response.partitions, lambda partition: sees(partition.topic))
        for topics in (response.group.topics, *(member.topics for member in response.members)):
            keep_only(topics, sees)
        return response

    async def seek(
        self, caller: Caller, request: admin_pb2.SeekGroupRequest, deadline: float
    ) -> admin_pb2.SeekGroupResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.GROUP, request.name)
        self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, request.topic)
        with self._audit.change(
            caller, "seek group", dry_run=request.dry_run, group=request.name, topic=request.topic
        ) as change:
            response = await self._gateway.groups.seek(request, deadline)
            moved = response.results
            change.details["offsets"] = (offset_text(request.topic, r.partition, r.new_offset) for r in moved)
        return response

    async def delete(
        self, caller: Caller, request: admin_pb2.DeleteGroupRequest, deadline: float
    ) -> admin_pb2.DeleteGroupResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.GROUP, request.name)
        with self._audit.change(caller, "delete group", group=request.name):
            return await self._gateway.groups.delete(request, deadline)
