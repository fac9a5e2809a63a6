"""Elections that an operator forces, which may lose records. A partition that has a leader is never touched."""

from __future__ import annotations

from skidway.coordinator.controller import elections
from skidway.coordinator.controller.reports import Reports
from skidway.coordinator.metadata.image import Image, Partition, Topic
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault


def force_one(image: Image, request: pb.ForceElection, reports: Reports) -> tuple[Image, int]:
    """Returns the new leader too."""
    topic = image.topic(request.topic)
    partition = topic.partition(request.partition)
    name = f"partition {partition.index} of {topic.name!r}"
    if partition.leader is not None:
        raise Fault(Code.INVALID_ARGUMENT, f"{name} is led by node {partition.leader}: there is nothing to force")
    ends = reports.log_ends(topic, partition)
    if not ends:
        raise Fault(Code.INVALID_ARGUMENT, f"{name} has no live replica: start one of nodes {list(partition.replicas)}")
    forced = elections.force(partition, ends)
    return image.map_partitions(lambda _, p: forced if p is partition else p), forced.isr[0]


def force_all(image: Image, request: pb.ForceElections, reports: Reports) -> Image:
    """A partition is left as it is if it has no live replica, or one that has yet to say how much it holds."""
    only = image.topic(request.topic) if request.HasField("topic") else None

    def force(topic: Topic, partition: Partition) -> Partition:
        if partition.leader is not None or (only is not None and topic is not only):
            return partition
        ends = reports.log_ends(topic, partition)
        unheard = any(node in image.live_epochs and node not in ends for node in partition.replicas)
        return elections.force(partition, ends) if ends and not unheard else partition

    return image.map_partitions(force)
