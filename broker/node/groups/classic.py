"""The operations of Kafka's classic group protocol. Like all others, each is answered only once it is replicated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from skidway.broker.node.environment import Environment
from skidway.broker.node.runtime import ActiveShard, CoordinatorRuntime
from skidway.coordinator.groups import Offset, Shard, Verification
from skidway.coordinator.groups.classic_model import ClassicView, Join, Joined, MemberIdentity, Rejected, Ticket
from skidway.wire.errors import Fault

_Reply = TypeVar("_Reply")


async def each_group(
    active: ActiveShard[Shard], view: Callable[[Shard, Sequence[str]], list[_Reply]], deadline: float
) -> list[_Reply]:
    """A view of each of a shard's groups, of which there can be too many for one turn of the event loop."""
    views = []
    for found in await active.ask_in_slices(view, await active.decide(Shard.group_names, deadline), deadline):
        if isinstance(found, Fault):
            raise found
        views.append(found)
    return views


class ClassicCalls:
    def __init__(self, env: Environment, runtime: CoordinatorRuntime[Shard]) -> None:
        self._env = env
        self._runtime = runtime

    async def join(self, join: Join, deadline: float) -> Joined:
        """The time that the group takes to gather its members does not count against the deadline."""
        return await self._hold(join.group, lambda shard: shard.join_classic(join, self._env.now()), deadline)

    async def sync(self, caller: MemberIdentity, assignments: Mapping[str, bytes], deadline: float) -> bytes:
        return await self._hold(
            caller.group, lambda shard: shard.classic.sync(caller, assignments, self._env.now()), deadline
        )

    async def heartbeat(self, caller: MemberIdentity, deadline: float) -> None:
        await self._runtime.shard_of(caller.group).ask(
            lambda shard: shard.classic.heartbeat(caller, self._env.now()), deadline
        )

    async def leave(self, group: str, callers: Sequence[MemberIdentity], deadline: float) -> list[Fault | None]:
        return await self._runtime.shard_of(group).ask_in_slices(
            lambda shard, some: shard.classic.leave(some, self._env.now()), callers, deadline
        )

    async def commit(self, caller: MemberIdentity, offsets: Sequence[Offset], deadline: float) -> list[Fault | None]:
        return await self._runtime.shard_of(caller.group).ask_in_slices(
            lambda shard, some: shard.commit_classic(caller, some, self._env.now(), self._env.wall_ms()),
            offsets,
            deadline,
        )

    async def stage(
        self, transaction: Verification, caller: MemberIdentity, offsets: Sequence[Offset], deadline: float
    ) -> list[Fault | None]:
        return await self._runtime.shard_of(caller.group).ask(
            lambda shard: shard.stage_classic(transaction, caller, offsets, self._env.now(), self._env.wall_ms()),
            deadline,
        )

    async def delete_commits(
        self, group: str, partitions: Sequence[tuple[str, int]], deadline: float
    ) -> list[Fault | None]:
        started = False

        def delete(shard: Shard, some: Sequence[tuple[str, int]]) -> list[Fault | None]:
            nonlocal started
            must_exist, started = not started, True  # An earlier slice may have deleted the group's last commit.
            return shard.delete_commits(group, some, must_exist=must_exist)

        return await self._runtime.shard_of(group).ask_in_slices(delete, partitions, deadline)

    async def describe(self, group: str, deadline: float) -> ClassicView:
        return await self._runtime.shard_of(group).ask(lambda shard: shard.describe_classic(group), deadline)

    async def outlines(self, deadline: float) -> list[ClassicView]:
        """The groups that this node coordinates. Their members may be left out."""
        views = []
        for active in self._runtime.shards().values():
            views += await each_group(active, Shard.outlines, deadline)
        return views

    async def _hold(self, group: str, event: Callable[[Shard], Ticket[_Reply]], deadline: float) -> _Reply:
        """For a reply that a later event gives. The group's own timeouts bound the wait for that event."""
        active = self._runtime.shard_of(group)
        allowed = deadline - self._env.now()
        ticket = await active.decide(event, deadline)
        while ticket.reply is None:
            active.check()
            await active.await_change((ticket.group, ticket.member_id))
        await active.await_replication(self._env.now() + allowed)
        if isinstance(ticket.reply, Rejected):
            raise ticket.reply
        return ticket.reply
