"""Kafka's share groups (KIP-932). Each is the queue of the same name, and its members are that queue's workers.

Every member is assigned every partition of its topics, so nothing about members needs to be stored.
"""

from __future__ import annotations

from collections.abc import Sequence

from skidway.broker.node.node import Node
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.queues import QueueOperations
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.queues import limits
from skidway.v1 import queue_pb2 as pb
from skidway.v1.group_pb2 import EDGE_LATEST


class ShareGroupOperations:
    def __init__(self, node: Node, authorizer: Authorizer, queues: QueueOperations) -> None:
        self._node = node
        self._authorizer = authorizer
        self._queues = queues

    def admit(self, caller: Caller, group: str) -> None:
        self._authorizer.check(caller, Action.READ, Resource.QUEUE, group)
        limits.check_queue_name(group)

    async def subscribe(self, caller: Caller, group: str, names: Sequence[str], deadline: float) -> list[Topic]:
        """Those of the topics that exist. A queue that is missing or lacks one is made or altered, as by the caller.

        It then behaves as a share group does by default: it starts at the end, and retries without a wait.
        """
        self.admit(caller, group)
        limits.check_topic_count(len(names) or 1)
        await self._authorizer.check_topics(caller, Action.READ, names)
        await self._node.admin.joined(deadline)
        known = self._node.image.topics
        topics = {name: known[name] for name in sorted(names) if name in known}
        if topics:
            settings = pb.QueueSettings(topics=topics, backoff_ms=0)
            create = pb.CreateQueueRequest(name=group, settings=settings, start=EDGE_LATEST, if_missing=True)
            found = await self._queues.create(caller, create, deadline)
            if lacking := [name for name in topics if name not in found.settings.topics]:
                alter = pb.AlterQueueRequest(name=group, add_topics=lacking, start=EDGE_LATEST)
                await self._queues.alter(caller, alter, deadline)
        return list(topics.values())
