"""The group operations that front ends call. Each is answered here only if this node coordinates the group.

A group belongs to the partition of the commits topic that its name hashes to, whose leader coordinates it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Container, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from skidway.broker.node.groups.classic import ClassicCalls, each_group
from skidway.broker.node.groups.consumers import ConsumerCalls
from skidway.broker.node.pacing import Pacer
from skidway.broker.node.runtime import ActiveShard, CoordinatorRuntime, MachineDefinition
from skidway.coordinator.groups import (
    PROBE,
    Assignment,
    GroupView,
    Heartbeat,
    Offset,
    OpenInGroup,
    Shard,
    Summary,
    TopicShape,
    Verification,
    check_group_name,
    stability_key,
)
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.errors import Code, Fault

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

_REPLY_SECONDS = 0.1
_PARTITIONS_PER_PAGE = 20_000
_PARTITIONS_PER_ITEM = 16  # Viewing so many costs about as much as viewing a group.


class Groups:
    """Deadlines are on the clock of `node.env.now()`. A call does not wait for a load: see COORDINATOR_LOADING."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._topics: Mapping[str, TopicShape] = {}
        self._image_topics: Mapping[str, Topic] = {}
        definition = MachineDefinition(
            topic=COMMITS_TOPIC,
            noun="group",
            probe=PROBE,
            create=lambda: Shard(node.config.commit_retention),
            start=lambda shard, end_offset: shard.start(self._topics, end_offset, node.env.now()),
        )
        self._runtime = CoordinatorRuntime(node, definition)
        self.classic = ClassicCalls(node.env, self._runtime)
        self.consumers = ConsumerCalls(node, self._runtime)

    async def run(self) -> None:
        self._node.on_image(self._follow_topics)
        self._follow_topics()
        await self._runtime.run()

    async def find_coordinator(self, group: str, deadline: float) -> int:
        """Its node id. Creates the commits topic on first use."""
        check_group_name(group)
        topic = await self._node.admin.ensure_internal_topic(COMMITS_TOPIC, deadline)
        return self._runtime.coordinator_of(group, topic)

    async def heartbeat(self, beat: Heartbeat, max_wait: float, deadline: float) -> Assignment:
        """If the member has nothing new to learn, waits up to `max_wait` for that to change."""
        active, now, member = self._shard_of(beat.group), self._node.env.now, (beat.group, beat.member_id)

        def renew(shard: Shard) -> float:
            if shard.heartbeat(beat, now()) != beat.epoch:
                return 0.0
            return min(max_wait, shard.member(*member).session_timeout_ms / 1000 / 3, (deadline - now()) / 2)

        if (seconds := await active.decide(renew, deadline)) > 0:
            await active.await_change(member, seconds)
        return await active.ask(lambda shard: shard.assignment(*member), deadline)

    async def leave(self, group: str, member_id: str, deadline: float, *, for_good: bool = False) -> None:
        now = self._node.env.now()
        await self._shard_of(group).ask(lambda shard: shard.leave(group, member_id, now, for_good=for_good), deadline)

    async def commit(
        self, group: str, member_id: str, epoch: int, offsets: Sequence[Offset], deadline: float, *, whole: bool = False
    ) -> list[Fault | None]:
        wall_ms = self._node.env.wall_ms()

        def commit(shard: Shard, some: Sequence[Offset] = offsets) -> list[Fault | None]:
            return shard.commit(group, member_id, epoch, some, wall_ms, whole=whole)

        active = self._shard_of(group)
        return await (active.ask(commit, deadline) if whole else active.ask_in_slices(commit, offsets, deadline))

    async def commits(self, group: str, deadline: float) -> list[Offset]:
        return await self._shard_of(group).ask(lambda shard: shard.commits(group), deadline, newest=True)

    async def commits_and_unstable(self, group: str, deadline: float) -> tuple[list[Offset], set[tuple[str, int]]]:
        """With the partitions whose commit an unfinished transaction may yet change."""
        return await self._shard_of(group).ask(
            lambda shard: (shard.commits(group), shard.unstable(group)), deadline, newest=True
        )

    async def stable_commits(self, group: str, topics: Container[str] | None, deadline: float) -> list[Offset]:
        """Waits until no transaction may change a commit in these topics. None stands for all."""
        active, now = self._shard_of(group), self._node.env.now

        def look(shard: Shard) -> list[Offset] | None:
            is_unstable = any(topics is None or topic in topics for topic, _ in shard.unstable(group))
            return None if is_unstable else shard.commits(group)

        while (commits := await active.decide(look, deadline, newest=True)) is None:
            if now() + _REPLY_SECONDS >= deadline:
                raise Fault(
                    Code.UNSTABLE_OFFSETS,
                    f"an unfinished transaction may yet change the commits of group {group!r}: try again, and see "
                    "`skidway transaction list` if this lasts",
                )
            await active.await_change(stability_key(group), deadline - _REPLY_SECONDS / 2 - now())
        await active.await_replication(deadline)
        return commits

    async def stage(
        self,
        transaction: Verification,
        group: str,
        member_id: str,
        epoch: int,
        offsets: Sequence[Offset],
        deadline: float,
    ) -> None:
        wall_ms = self._node.env.wall_ms()
        await self._shard_of(group).ask(
            lambda shard: shard.stage(transaction, group, member_id, epoch, offsets, wall_ms), deadline
        )

    async def end_transaction(self, group: str, transaction: Verification, commit: bool, deadline: float) -> None:
        now = self._node.env.now()
        await self._shard_of(group).ask(lambda shard: shard.end_transaction(group, transaction, commit, now), deadline)

    def open_transactions(self) -> list[OpenInGroup]:
        """Of the groups that are loaded here. Some may not be replicated yet."""
        found: list[OpenInGroup] = []
        self._runtime.broadcast(lambda shard: found.extend(shard.pending.open_transactions()))
        return found

    async def describe(self, group: str, deadline: float) -> GroupView:
        return await self._shard_of(group).ask(lambda shard: shard.describe(group), deadline)

    async def delete(self, group: str, deadline: float) -> None:
        await self._shard_of(group).ask(lambda shard: shard.delete(group), deadline)

    async def summaries(self, deadline: float) -> dict[int, list[Summary]]:
        """The groups that this node coordinates, by partition of the commits topic."""
        shards = self._runtime.shards()
        return {index: await each_group(active, Shard.summaries, deadline) for index, active in shards.items()}

    async def views(self, deadline: float) -> AsyncIterator[list[GroupView]]:
        """The groups that this node coordinates, in pages. It waits for replication once a page, not once a group."""
        shards, pacer = list(self._runtime.shards().values()), Pacer()
        page: list[GroupView] = []
        size = 0

        async def replicated(page: list[GroupView]) -> list[GroupView]:
            for active in shards:
                await active.await_replication(deadline)
            return page

        for active in shards:
            for name in await active.decide(Shard.group_names, deadline):
                if (view := await active.decide(partial(_view_if_present, name), deadline)) is None:
                    continue
                page.append(view)
                size += 1 + len(view.partitions)
                if size >= _PARTITIONS_PER_PAGE:
                    yield await replicated(page)
                    page, size = [], 0
                if pacer.spend(1 + len(view.partitions) // _PARTITIONS_PER_ITEM):
                    await pacer.give_way()
        yield await replicated(page)

    def _shard_of(self, group: str) -> ActiveShard[Shard]:
        check_group_name(group)
        return self._runtime.shard_of(group)

    def _follow_topics(self) -> None:
        before, self._image_topics = self._image_topics, self._node.image.topics
        topics = {
            name: self._topics[name] if before.get(name) is topic else TopicShape(topic.id, len(topic.partitions))
            for name, topic in self._image_topics.items()
        }
        if topics != self._topics:
            self._topics = topics
            self._runtime.broadcast(lambda shard: shard.set_topics(topics, self._node.env.now()))


def _view_if_present(group: str, shard: Shard) -> GroupView | None:
    return shard.describe(group) if shard.summaries([group]) else None
