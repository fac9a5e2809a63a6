"""Questions that this node's own metadata answers. They change nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skidway.broker.node.node import Node
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.security.caller import Caller
from skidway.coordinator.controller import topics
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Broker, Topic
from skidway.internal.v1.peer_pb2 import CreateTopic


class Lookups:
    def __init__(self, node: Node, authorizer: Authorizer) -> None:
        self._node = node
        self._authorizer = authorizer

    def allows(self, caller: Caller, action: Action, resource: Resource, name: str | None) -> bool:
        """What the caller itself may do."""
        return self._authorizer.allows(caller, action, resource, name)

    def cluster_id(self, caller: Caller) -> str:
        """Empty until this node has metadata. Anybody may know it."""
        return self._node.image.cluster_id

    def feature_level(self, caller: Caller) -> int:
        """Anybody may know it."""
        return self._node.image.feature_level

    def topic_name(self, caller: Caller, topic_id: str) -> str | None:
        """For the operation that follows, which checks the permission. It is not to be shown before that."""
        topic = self._node.image.topics_by_id.get(topic_id)
        return None if topic is None else topic.name

    async def find_topic_names(self, caller: Caller, topic_ids: Sequence[str], deadline: float) -> dict[str, str]:
        """As `topic_name`, by id, for those that exist."""
        await self._node.admin.joined(deadline)
        known = self._node.image.topics_by_id
        return {topic_id: known[topic_id].name for topic_id in topic_ids if topic_id in known}

    def plan_topic(
        self, caller: Caller, name: str, partitions: int, replicas: int | None, settings: Mapping[str, str]
    ) -> Topic:
        """The topic that creating it would give, without an id."""
        self._authorizer.check(caller, Action.CREATE, Resource.TOPIC, name)
        request = CreateTopic(name=name, partitions=partitions, replicas=replicas, settings=settings)
        return topics.create_topic(self._node.image, request, "").topic(name)

    def leader(self, caller: Caller, name: str, index: int) -> tuple[Broker, int] | None:
        """A partition's leader and its leader epoch, if it has one and the caller may see the topic."""
        image = self._node.image
        topic = image.topics.get(name)
        if topic is None or not 0 <= index < len(topic.partitions) or not self._authorizer.sees_topic(caller, name):
            return None
        partition = topic.partitions[index]
        return None if partition.leader is None else (image.brokers[partition.leader], partition.leader_epoch)
