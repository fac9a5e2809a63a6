"""The dispatchers of one node. A queue belongs to the partition of the state topic that its name hashes to."""

from __future__ import annotations

from collections.abc import Mapping

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.queues.dispatcher import Dispatcher
from skidway.broker.node.node import Node
from skidway.broker.node.runtime import ActiveShard, CoordinatorRuntime, MachineDefinition
from skidway.broker.node.waiting import Signal, StreamTasks
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.metadata.internal_topics import INTERNAL_TOPICS, QUEUES_TOPIC
from skidway.coordinator.queues import PROBE, Budgets, QueueShard, TopicInfo, Usage, unknown_queue
from skidway.coordinator.queues.limits import check_queue_name
from skidway.wire.errors import Code, Fault

BUDGETS = Budgets()


class Dispatchers:
    """Until the cluster has its first queue, this does nothing but look at each new image."""

    def __init__(self, node: Node, router: PartitionRouter) -> None:
        self.usage = Usage(BUDGETS)
        self.image_changed = Signal()
        self._node = node
        self._router = router
        self._serving: dict[ActiveShard[QueueShard], Dispatcher] = {}
        self._topics: Mapping[str, TopicInfo] = {}
        self._image_topics: Mapping[str, Topic] = {}
        definition = MachineDefinition(
            topic=QUEUES_TOPIC,
            noun="queue",
            probe=PROBE,
            create=lambda: QueueShard(self.usage),
            start=lambda shard, end_offset: None,  # That takes too long for one turn, so the dispatcher does it.
            background=self._dispatch,
        )
        self._runtime = CoordinatorRuntime(node, definition)
        self._is_running = False
        node.on_image(self._follow_image)

    async def find(self, name: str, deadline: float) -> int:
        """The id of the node that dispatches the queue."""
        node = self._node
        await node.admin.joined(deadline)
        check_queue_name(name)
        if QUEUES_TOPIC not in node.image.topics:
            feature, level = INTERNAL_TOPICS[QUEUES_TOPIC]
            node.admin.require_level(level, feature)
            if node.membership.is_current:
                raise unknown_queue(name)
        return self._runtime.coordinator_of(name, node.membership.topic(QUEUES_TOPIC))

    def of(self, name: str) -> Dispatcher:
        """Does not wait: raises NOT_COORDINATOR or COORDINATOR_LOADING instead."""
        try:
            return self._dispatcher(self._runtime.shard_of(name))
        except Fault as fault:
            if fault.code is Code.LOG_DAMAGED:  # A replica repairs it, and workers should wait for that.
                raise Fault(Code.COORDINATOR_LOADING, fault.message) from None
            raise

    def all(self) -> dict[int, Dispatcher]:
        """By partition of the state topic. Raises if any of them is not loaded."""
        return {index: self._dispatcher(active) for index, active in self._runtime.shards().items()}

    def _dispatcher(self, active: ActiveShard[QueueShard]) -> Dispatcher:
        dispatcher = self._serving.get(active)
        if dispatcher is None or not dispatcher.is_loaded:
            raise Fault(Code.COORDINATOR_LOADING, f"broker {self._node.node_id} is loading its queues: try again")
        return dispatcher

    async def _dispatch(self, active: ActiveShard[QueueShard]) -> None:
        shard = active.peek(lambda shard: shard)
        dispatcher = self._serving[active] = Dispatcher(self._node, self._router, shard, active, self._current_topics)
        try:
            async with StreamTasks() as tasks:
                running = tasks.create_task(dispatcher.run())
                await active.await_change(None)  # No key ever changes, so this waits until the shard fails.
                running.cancel()
        finally:
            del self._serving[active]

    def _follow_image(self) -> None:
        if not self._is_running and QUEUES_TOPIC in self._node.image.topics:
            self._is_running = True
            self._node.tasks.spawn(self._runtime.run())
        self.image_changed.notify()
        for dispatcher in self._serving.values():
            if dispatcher.shard.queues:
                dispatcher.wake()

    def _current_topics(self) -> Mapping[str, TopicInfo]:
        before, self._image_topics = self._image_topics, self._node.image.topics
        if before is not self._image_topics:
            self._topics = {
                name: self._topics[name] if before.get(name) is topic else _info_of(topic)
                for name, topic in self._image_topics.items()
            }
        return self._topics


def _info_of(topic: Topic) -> TopicInfo:
    config = topic.config
    retention_ms = config.retention_ms if config.deletes else -1
    return TopicInfo(topic.id, len(topic.partitions), retention_ms, config.max_message_bytes, config.compacts)
