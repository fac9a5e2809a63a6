"""Elections that may lose records: those that an operator forces, and those that a topic's setting allows.

Neither kind touches a partition that has a leader.
"""

from __future__ import annotations

from skidway.coordinator.controller import elections
from skidway.coordinator.controller.reports import Reports
from skidway.coordinator.metadata.image import Image, Partition, PartitionKey, Topic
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
    only = image.topic(request.topic) if request.HasField("topic") else None
    return image.map_partitions(lambda t, p: _force(image, t, p, reports) if only is None or t is only else p)


def elect_named(image: Image, request: pb.ElectLeaders, reports: Reports) -> Image:
    """Forces elections, or elects the preferred leaders. The sender sees in the metadata where that failed."""
    named = {(choice.topic_id, choice.partition) for choice in request.partitions}

    def elect(topic: Topic, partition: Partition) -> Partition:
        if (topic.id, partition.index) not in named:
            return partition
        return _force(image, topic, partition, reports) if request.unclean else reports.prefer(topic, partition)

    return image.map_partitions(elect)


class UncleanElections:
    """For unclean.leader.election.enable.

    A partition must be without a leader at two reviews in a row, so that a restart or a short outage loses nothing.
    """

    def __init__(self) -> None:
        self._leaderless: set[tuple[PartitionKey, int]] = set()

    def review(self, image: Image, reports: Reports) -> Image:
        topics = (topic for topic in image.topics.values() if topic.config.unclean_leader_election_enable)
        leaderless = {((t.id, p.index), p.leader_epoch) for t in topics for p in t.partitions if p.leader is None}
        due, self._leaderless = leaderless & self._leaderless, leaderless
        if not due:
            return image
        return image.map_partitions(
            lambda t, p: _force(image, t, p, reports) if ((t.id, p.index), p.leader_epoch) in due else p
        )


def _force(image: Image, topic: Topic, partition: Partition, reports: Reports) -> Partition:
    """A partition is left as it is if it has no live replica, or one that has yet to say how much it holds."""
    if partition.leader is not None:
        return partition
    ends = reports.log_ends(topic, partition)
    unheard = any(node in image.live_epochs and node not in ends for node in partition.replicas)
    return elections.force(partition, ends) if ends and not unheard else partition
