"""What one node can say of the whole cluster, from its metadata and the heartbeats that it hears."""

from __future__ import annotations

from skidway.broker.node.node import Node
from skidway.coordinator.controller import upgrades
from skidway.coordinator.controller.topics import default_replicas
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.metadata.levels import LATEST_LEVEL
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.v1 import broker_pb2

_FIRST_VERSION = "0.1.0"


def version_of(node: Node, broker: int) -> str:
    """Empty for a broker that has not been heard since this node started. The first release reports no version."""
    session = node.membership.peers.sessions.get(broker)
    return (session.status.release or _FIRST_VERSION) if session is not None and session.status.sequence else ""


def add_wellbeing(node: Node, broker: broker_pb2.Broker) -> None:
    sessions, number = node.membership.peers.sessions, broker.node_id
    broker.silent = number != node.node_id and not _is_heard(node, number)
    if not broker.silent and (session := sessions.get(number)) is not None:
        reported = session.status.wellbeing
        broker.problems.extend(reported.problems)
        if reported.disk_total_bytes:
            broker.disk_free_bytes, broker.disk_total_bytes = reported.disk_free_bytes, reported.disk_total_bytes


def level_waits_for(node: Node) -> list[int]:
    level = node.image.feature_level
    if level >= LATEST_LEVEL:
        return []
    return list(upgrades.awaited(node.image, node.membership.peers.sessions, level + 1, node.env.now()))


def brokers_with_sick_disks(node: Node) -> list[int]:
    """The last word of a broker that has since stopped or gone silent does not count."""
    sessions = node.membership.peers.sessions
    running = [n for n in node.image.brokers if _is_heard(node, n)]
    return [n for n in running if (session := sessions.get(n)) is not None and session.status.disk_trouble]


def _is_heard(node: Node, broker: int) -> bool:
    sessions = node.membership.peers.sessions
    return not sessions.is_refusing(broker) and not sessions.is_silent(broker, node.env.now())


def topics_with_fewer_replicas(image: Image) -> list[str]:
    """Than a new topic would get. Skidway's own topics gain replicas by themselves."""
    default = default_replicas(image)
    return sorted(
        name
        for name, topic in image.topics.items()
        if not is_internal(name) and any(len(partition.destination) < default for partition in topic.partitions)
    )
