"""For stories about a gateway. Node 1 holds no replica of a story's first topic, so it forwards what concerns that."""

from __future__ import annotations

from functools import partial

from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.v1 import admin_pb2, group_pb2
from tests.simulation.cluster import Cluster
from tests.simulation.gateway import lag_and_seek
from tests.simulation.gateway.progress import GroupProgress
from tests.simulation.gateway.subscriber import SubscribeCall
from tests.simulation.machine import Machine
from tests.simulation.story import CONTROLLER, Actor

GATEWAY = CONTROLLER


async def new_group(cluster: Cluster, *, replicas: int = 3) -> Group:
    topic = await cluster.create_topic(COMMITS_TOPIC, 1, replicas, {"cleanup.policy": "compact"})
    commits = Actor(cluster, cluster.checker.ledgers[topic.id, 0], -1)
    await commits.in_sync(*commits.replicas)
    return Group(cluster, commits)


class Group:
    """A group that reads the topic "t". Each method gives the answer or the error."""

    def __init__(self, cluster: Cluster, commits: Actor) -> None:
        self.commits = commits
        """Its partition of the commits topic, whose leader is its coordinator."""
        self.progress = GroupProgress(cluster, "g")
        self._cluster = cluster

    @property
    def bystander(self) -> Machine:
        """A broker that is neither the coordinator nor the controller."""
        return next(m for m in self.commits.replicas if m is not self.commits.leader and m.node_id != CONTROLLER)

    async def subscribe(self, through: int = GATEWAY, **options) -> SubscribeCall:
        asked = group_pb2.Subscription(group="g", topics=["t"], **options)
        self.progress.starts_at_end = asked.start == group_pb2.EDGE_LATEST
        call = SubscribeCall(self._cluster, self.progress, through, asked)
        await call.begin()
        return call

    async def describe(self, through: int = GATEWAY):
        """Of the first partition."""
        operation = partial(lag_and_seek.describe, self._cluster, self.progress)
        answer = await self._cluster.client.call(through, operation)
        return answer if isinstance(answer, Exception) else answer.partitions[0]

    async def seek(self, through: int = GATEWAY, **target):
        """The new offset of the first partition."""
        request = admin_pb2.SeekGroupRequest(name="g", topic="t", **target)
        operation = partial(lag_and_seek.seek, self._cluster, self.progress, request)
        answer = await self._cluster.client.call(through, operation)
        return answer if isinstance(answer, Exception) else answer.results[0].new_offset


async def next_offsets(call: SubscribeCall, *, acknowledge: bool = True) -> list[int]:
    """Of the next delivery. The replies before it are acknowledged."""
    while not (reply := await call.stream.receive()).HasField("delivery"):
        await call.acknowledge(reply)
    if acknowledge:
        await call.acknowledge(reply)
    return [record.offset for record in reply.delivery.records]
