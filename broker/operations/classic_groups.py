"""Groups as Kafka's classic protocol sees them. Its clients find the coordinator themselves, so nothing is forwarded.

The permissions are those of `groups.py`: deleting a commit takes admin on the group, and a description leaves out the
topics that the caller may not see.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from skidway.broker.node.node import Node
from skidway.broker.operations.audit import AuditLog, Change
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.groups import GroupOperations
from skidway.broker.operations.parts import with_refusals, without
from skidway.broker.security.caller import Caller
from skidway.coordinator.groups import Offset, check_group_name, consumer_protocol
from skidway.coordinator.groups.classic_model import (
    ClassicMemberView,
    ClassicView,
    Join,
    Joined,
    MemberIdentity,
)
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Broker
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.v1.admin_pb2 import DeleteGroupRequest
from skidway.wire.errors import Code, Fault

_LOAD_SECONDS = 2.0
_RETRY_SECONDS = 0.02
_T = TypeVar("_T")


class InvalidGroupName(Fault):
    pass


class ClassicGroupOperations:
    def __init__(self, node: Node, authorizer: Authorizer, audit: AuditLog, groups: GroupOperations) -> None:
        self._node = node
        self._authorizer = authorizer
        self._audit = audit
        self._groups = groups

    async def find_coordinator(self, caller: Caller, group: str, deadline: float) -> Broker:
        if not self._authorizer.allows(caller, Action.DESCRIBE, Resource.QUEUE, group):  # It may be a share group.
            self._check(caller, Action.DESCRIBE, group)
        node_id = await self._node.groups.find_coordinator(group, deadline)
        return self._node.image.brokers[node_id]

    async def join(self, caller: Caller, join: Join, deadline: float) -> Joined:
        await self.admit(caller, Action.READ, join.group, deadline)
        return await self.when_loaded(partial(self._node.groups.classic.join, join, deadline))

    async def sync(
        self, caller: Caller, member: MemberIdentity, assignments: Mapping[str, bytes], deadline: float
    ) -> bytes:
        await self.admit(caller, Action.READ, member.group, deadline)
        return await self.when_loaded(partial(self._node.groups.classic.sync, member, assignments, deadline))

    async def heartbeat(self, caller: Caller, member: MemberIdentity, deadline: float) -> None:
        await self.admit(caller, Action.READ, member.group, deadline)
        await self.when_loaded(partial(self._node.groups.classic.heartbeat, member, deadline))

    async def leave(
        self, caller: Caller, group: str, members: Sequence[MemberIdentity], deadline: float
    ) -> list[Fault | None]:
        await self.admit(caller, Action.READ, group, deadline)
        return await self.when_loaded(partial(self._node.groups.classic.leave, group, members, deadline))

    async def commit(
        self, caller: Caller, member: MemberIdentity, offsets: Sequence[Offset], deadline: float
    ) -> list[Fault | None]:
        """A negative offset deletes the partition's commit."""
        await self.admit(caller, Action.READ, member.group, deadline)
        refusals = await self._authorizer.topic_denials(caller, Action.READ, (offset.topic for offset in offsets))
        deletions = [index for index, offset in enumerate(offsets) if offset.offset < 0 and index not in refusals]
        if deletions and (denied := self._authorizer.denial(caller, Action.ADMIN, Resource.GROUP, member.group)):
            refusals |= dict.fromkeys(deletions, denied)
        allowed = without(offsets, refusals)
        results: list[Fault | None] = [None] * len(allowed)

        def stored(*, deletions: bool) -> Iterator[Offset]:
            """Lazy, so that the audit log reads it after the results are in."""
            for o, fault in zip(allowed, results, strict=True):
                if fault is None and (o.offset < 0) == deletions:
                    yield o

        with ExitStack() as audited:
            changes: dict[bool, Change] = {}
            if any(stored(deletions=True)):
                partitions = (f"{o.topic}:{o.partition}" for o in stored(deletions=True))
                line = self._audit.change(caller, "delete commits", group=member.group, partitions=partitions)
                changes[True] = audited.enter_context(line)
            if member.generation < 0 and any(stored(deletions=False)):
                line = self._audit.outside_commit(caller, member.group, stored(deletions=False))
                changes[False] = audited.enter_context(line)
            results = await self.when_loaded(partial(self._node.groups.classic.commit, member, allowed, deadline))
            for are_deletions, change in changes.items():
                change.is_real &= any(stored(deletions=are_deletions))
        return await with_refusals(results, refusals, lambda fault: fault)

    async def list_commits(
        self, caller: Caller, group: str, topics: Sequence[str], deadline: float
    ) -> tuple[list[Offset], set[tuple[str, int]], dict[str, Fault]]:
        """The commits that the caller may see, the partitions whose commit a transaction may yet change, and a denial
        for each of `topics` that it may not see."""
        await self.admit(caller, Action.DESCRIBE, group, deadline)
        commits, unstable = await self.when_loaded(partial(self._node.groups.commits_and_unstable, group, deadline))
        denials = await self._authorizer.topic_denials(caller, Action.DESCRIBE, topics)
        shown = [commit for commit in commits if self._authorizer.sees_topic(caller, commit.topic)]
        return shown, unstable, {topics[index]: denied for index, denied in denials.items()}

    async def delete_commits(
        self, caller: Caller, group: str, partitions: Sequence[tuple[str, int]], deadline: float
    ) -> list[Fault | None]:
        await self.admit(caller, Action.ADMIN, group, deadline)
        refusals = await self._authorizer.topic_denials(caller, Action.DESCRIBE, (topic for topic, _ in partitions))
        allowed = without(partitions, refusals)
        with self._audit.change(caller, "delete commits", group=group) as change:
            results = await self.when_loaded(
                partial(self._node.groups.classic.delete_commits, group, allowed, deadline)
            )
            deleted = [f"{topic}:{index}" for (topic, index), fault in zip(allowed, results, strict=True) if not fault]
            change.details["partitions"], change.is_real = deleted, bool(deleted)
        return await with_refusals(results, refusals, lambda fault: fault)

    async def list_groups(self, caller: Caller, deadline: float) -> list[ClassicView]:
        """Those that this node coordinates and the caller may see, without their members."""
        await self._node.admin.joined(deadline)
        views = await self.when_loaded(partial(self._node.groups.classic.outlines, deadline))
        may_see = partial(self._authorizer.allows, caller, Action.DESCRIBE, Resource.GROUP)
        return [replace(view, members=()) for view in views if may_see(view.name)]

    async def describe(self, caller: Caller, group: str, deadline: float) -> ClassicView:
        await self.admit(caller, Action.DESCRIBE, group, deadline)
        view = await self.when_loaded(partial(self._node.groups.classic.describe, group, deadline))
        sees_all = self._authorizer.allows(caller, Action.DESCRIBE, Resource.CLUSTER)
        if sees_all or view.protocol_type != consumer_protocol.CONSUMER:
            return view
        sees = partial(self._authorizer.sees_topic, caller)
        return replace(view, members=tuple(_only_visible(member, sees) for member in view.members))

    async def delete(self, caller: Caller, group: str, deadline: float) -> None:
        await self.admit(caller, Action.ADMIN, group, deadline)
        request = DeleteGroupRequest(name=group, leader_only=True)
        await self.when_loaded(partial(self._groups.delete, caller, request, deadline))

    def _check(self, caller: Caller, action: Action, group: str) -> None:
        try:
            check_group_name(group)
        except Fault as fault:
            raise InvalidGroupName(fault.code, fault.message) from None
        self._authorizer.check(caller, action, Resource.GROUP, group)

    async def admit(self, caller: Caller, action: Action, group: str, deadline: float) -> None:
        self._check(caller, action, group)
        # The broker that named this one as the coordinator may have heard of the new commits topic first.
        await self._node.admin.ensure_internal_topic(COMMITS_TOPIC, deadline)

    async def when_loaded(self, call: Callable[[], Awaitable[_T]]) -> _T:
        """A new coordinator mostly loads its groups in milliseconds. Waiting for that saves the client its back-off."""
        now = self._node.env.now
        give_up_at = now() + _LOAD_SECONDS
        while True:
            try:
                return await call()
            except Fault as fault:
                if fault.code is not Code.COORDINATOR_LOADING or now() >= give_up_at:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)


def _only_visible(member: ClassicMemberView, sees: Callable[[str], bool]) -> ClassicMemberView:
    """Written anew, since the assignor's own data, which follows the fields that we read, can name topics too."""
    topics = [topic for topic in consumer_protocol.subscribed_topics(member.metadata) if sees(topic)]
    assigned: dict[str, list[int]] = {}
    for topic, partition in consumer_protocol.assigned_partitions(member.assignment):
        if sees(topic):
            assigned.setdefault(topic, []).append(partition)
    return member._replace(
        metadata=member.metadata and consumer_protocol.write_subscription(topics),
        assignment=member.assignment and consumer_protocol.write_assignment(assigned),
    )
