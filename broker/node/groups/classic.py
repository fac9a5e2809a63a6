"""The operations of Kafka's classic group protocol. Like all others, each is answered only once it is replicated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from skidway.broker.node.environment import Environment
from skidway.broker.node.groups.tenure import Tenure
from skidway.coordinator.groups import Offset
from skidway.coordinator.groups.classic_model import ClassicView, Join, Joined, MemberIdentity, Rejected
from skidway.wire.errors import Fault


class ClassicCalls:
    def __init__(
        self, env: Environment, tenure_of: Callable[[str], Tenure], tenures: Callable[[], Mapping[int, Tenure]]
    ) -> None:
        self._env = env
        self._tenure_of = tenure_of
        self._tenures = tenures

    async def join(self, join: Join, deadline: float) -> Joined:
        """The time that the group takes to gather its members does not count against the deadline."""
        return await self._tenure_of(join.group).hold(lambda shard: shard.join_classic(join, self._env.now()), deadline)

    async def sync(self, caller: MemberIdentity, assignments: Mapping[str, bytes], deadline: float) -> bytes:
        tenure = self._tenure_of(caller.group)
        return await tenure.hold(lambda shard: shard.classic.sync(caller, assignments, self._env.now()), deadline)

    async def heartbeat(self, caller: MemberIdentity, deadline: float) -> None:
        await self._tenure_of(caller.group).ask(
            lambda shard: shard.classic.heartbeat(caller, self._env.now()), deadline
        )

    async def leave(self, group: str, callers: Sequence[MemberIdentity], deadline: float) -> list[Rejected | None]:
        return await self._tenure_of(group).ask(lambda shard: shard.classic.leave(callers, self._env.now()), deadline)

    async def commit(self, caller: MemberIdentity, offsets: Sequence[Offset], deadline: float) -> list[Fault | None]:
        return await self._tenure_of(caller.group).ask(
            lambda shard: shard.commit_classic(caller, offsets, self._env.now(), self._env.wall_ms()), deadline
        )

    async def delete_commits(
        self, group: str, partitions: Sequence[tuple[str, int]], deadline: float
    ) -> list[Fault | None]:
        return await self._tenure_of(group).ask(lambda shard: shard.delete_commits(group, partitions), deadline)

    async def describe(self, group: str, deadline: float) -> ClassicView:
        return await self._tenure_of(group).ask(lambda shard: shard.describe_classic(group), deadline)

    async def outlines(self, deadline: float) -> list[ClassicView]:
        """The groups that this node coordinates. Their members may be left out."""
        views = []
        for tenure in self._tenures().values():
            views += await tenure.ask(lambda shard: shard.outlines(), deadline)
        return views
