"""Keeps a shard loaded for each partition of the state topic that this node leads.

A key belongs to the partition that it hashes to, and that partition's leader is the key's coordinator.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic

from skidway.broker.node.runtime.active_shard import ActiveShard
from skidway.broker.node.runtime.definition import Machine, MachineDefinition
from skidway.broker.node.runtime.loader import ShardLoader
from skidway.broker.node.runtime.state_log import StateLog
from skidway.coordinator.metadata.image import Topic
from skidway.wire.errors import Code, Fault
from skidway.wire.partitioner import partition_for_key

if TYPE_CHECKING:
    from skidway.broker.node.node import Node


class CoordinatorRuntime(Generic[Machine]):
    def __init__(self, node: Node, definition: MachineDefinition[Machine]) -> None:
        self._node = node
        self._definition = definition
        self._tasks: asyncio.TaskGroup | None = None
        self._loaders: dict[int, tuple[ShardLoader[Machine], asyncio.Task[None]]] = {}

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._node.on_image(self._follow_image)
                self._follow_image()
                await asyncio.Event().wait()
        finally:
            self._tasks = None
            self._loaders.clear()

    def coordinator_of(self, key: str, topic: Topic) -> int:
        """The id of the node that coordinates the key. `topic` is the state topic."""
        index = _partition_of(key, topic)
        leader = topic.partitions[index].leader
        if leader is None:
            raise Fault(
                Code.COORDINATOR_LOADING,
                f"{self._definition.noun} {key!r} has no coordinator, as partition {index} of {topic.name} has no "
                "leader: try again, and see `skidway cluster status` if this lasts",
            )
        return leader

    def shard_of(self, key: str) -> ActiveShard[Machine]:
        """Does not wait: raises NOT_COORDINATOR or COORDINATOR_LOADING instead."""
        topic = self._node.image.topics.get(self._definition.topic)
        running = None if topic is None else self._loaders.get(_partition_of(key, topic))
        if running is None:
            raise Fault(
                Code.NOT_COORDINATOR,
                f"broker {self._node.node_id} does not coordinate {self._definition.noun} {key!r}: try again",
            )
        return running[0].active()

    def shards(self) -> dict[int, ActiveShard[Machine]]:
        """All that this node coordinates, by partition. Raises if any of them is not loaded."""
        return {index: loader.active() for index, (loader, _) in sorted(self._loaders.items())}

    def broadcast(self, event: Callable[[Machine], object]) -> None:
        """Apply an event to every loaded shard. One that is still loading must learn of it in its `start`."""
        for loader, _ in self._loaders.values():
            loader.apply(event)

    def _follow_image(self) -> None:
        if self._tasks is None:
            return
        topic = self._node.image.topics.get(self._definition.topic)
        partitions = () if topic is None else topic.partitions
        led = {p.index: p.leader_epoch for p in partitions if p.leader == self._node.node_id}
        for index, (loader, task) in list(self._loaders.items()):
            if led.get(index) != loader.log.epoch:
                task.cancel()
                del self._loaders[index]
        for index, epoch in led.items():
            if index not in self._loaders:
                log = StateLog(self._node, self._definition.topic, index, epoch)
                loader = ShardLoader(self._definition, log, self._node.env.now)
                self._loaders[index] = loader, self._tasks.create_task(loader.run())


def _partition_of(key: str, topic: Topic) -> int:
    return partition_for_key(key.encode(), len(topic.partitions))
