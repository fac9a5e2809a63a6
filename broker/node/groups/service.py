"""The group operations that front ends call. Each is answered here only if this node coordinates the group.

A group belongs to the partition of the commits topic that its name hashes to, whose leader coordinates it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skidway.broker.node.groups.classic import ClassicCalls
from skidway.broker.node.groups.coordinator import Coordinator
from skidway.broker.node.groups.state_log import StateLog
from skidway.broker.node.groups.tenure import Tenure
from skidway.coordinator.groups import Assignment, GroupView, Heartbeat, Offset, Summary, TopicShape, check_group_name
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.errors import Code, Fault
from skidway.wire.partitioner import partition_for_key

if TYPE_CHECKING:
    from skidway.broker.node.node import Node


class Groups:
    """Deadlines are on the clock of `node.env.now()`. A call does not wait for a load: see COORDINATOR_LOADING."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._tasks: asyncio.TaskGroup | None = None
        self._coordinators: dict[int, tuple[Coordinator, asyncio.Task[None]]] = {}
        self._topics: Mapping[str, TopicShape] = {}
        self.classic = ClassicCalls(node.env, self._tenure, self._tenures)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._node.on_image(self._follow_image)
                self._follow_image()
                await asyncio.Event().wait()
        finally:
            self._tasks = None
            self._coordinators.clear()

    async def find_coordinator(self, group: str, deadline: float) -> int:
        """Its node id. Creates the commits topic on first use."""
        check_group_name(group)
        topic = await self._node.admin.ensure_commits_topic(deadline)
        index = _partition_of(group, topic)
        leader = topic.partitions[index].leader
        if leader is None:
            raise Fault(
                Code.COORDINATOR_LOADING,
                f"group {group!r} has no coordinator, as partition {index} of the commits topic has no leader: "
                "try again, and see `skidway cluster status` if this lasts",
            )
        return leader

    async def heartbeat(self, beat: Heartbeat, max_wait: float, deadline: float) -> Assignment:
        return await self._tenure(beat.group).heartbeat(beat, max_wait, deadline)

    async def leave(self, group: str, member_id: str, deadline: float, *, for_good: bool = False) -> None:
        now = self._node.env.now()
        await self._tenure(group).ask(lambda shard: shard.leave(group, member_id, now, for_good=for_good), deadline)

    async def commit(
        self, group: str, member_id: str, epoch: int, offsets: Sequence[Offset], deadline: float, *, whole: bool = False
    ) -> list[Fault | None]:
        wall_ms = self._node.env.wall_ms()
        return await self._tenure(group).ask(
            lambda shard: shard.commit(group, member_id, epoch, offsets, wall_ms, whole=whole), deadline
        )

    async def commits(self, group: str, deadline: float) -> list[Offset]:
        return await self._tenure(group).ask(lambda shard: shard.commits(group), deadline, newest=True)

    async def describe(self, group: str, deadline: float) -> GroupView:
        return await self._tenure(group).ask(lambda shard: shard.describe(group), deadline)

    async def delete(self, group: str, deadline: float) -> None:
        await self._tenure(group).ask(lambda shard: shard.delete(group), deadline)

    async def summaries(self, deadline: float) -> dict[int, list[Summary]]:
        """The groups that this node coordinates, by partition of the commits topic."""
        tenures = self._tenures()
        return {index: await tenure.ask(lambda shard: shard.summaries(), deadline) for index, tenure in tenures.items()}

    def _tenures(self) -> dict[int, Tenure]:
        return {index: coordinator.tenure() for index, (coordinator, _) in sorted(self._coordinators.items())}

    def _tenure(self, group: str) -> Tenure:
        check_group_name(group)
        topic = self._node.image.topics.get(COMMITS_TOPIC)
        running = None if topic is None else self._coordinators.get(_partition_of(group, topic))
        if running is None:
            raise Fault(
                Code.NOT_COORDINATOR, f"broker {self._node.node_id} does not coordinate group {group!r}: try again"
            )
        return running[0].tenure()

    def _follow_image(self) -> None:
        if self._tasks is None:
            return
        image = self._node.image
        commits = image.topics.get(COMMITS_TOPIC)
        partitions = () if commits is None else commits.partitions
        led = {p.index: p.leader_epoch for p in partitions if p.leader == self._node.node_id}
        for index, (coordinator, task) in list(self._coordinators.items()):
            if led.get(index) != coordinator.log.epoch:
                task.cancel()
                del self._coordinators[index]

        topics = {name: TopicShape(topic.id, len(topic.partitions)) for name, topic in image.topics.items()}
        if topics != self._topics:
            self._topics = topics
            for coordinator, _ in self._coordinators.values():
                coordinator.set_topics(topics)

        for index, epoch in led.items():
            if index not in self._coordinators:
                log = StateLog(self._node, index, epoch)
                coordinator = Coordinator(log, topics, self._node.env.now, self._node.config.commit_retention)
                self._coordinators[index] = coordinator, self._tasks.create_task(coordinator.run())


def _partition_of(group: str, commits: Topic) -> int:
    return partition_for_key(group.encode(), len(commits.partitions))
