"""Replicas that an operator chooses: for new partitions, and as the targets of moves.

The choice is taken as it is, racks and balance notwithstanding. A later rebalance may change it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from skidway.coordinator.controller import moves, plans
from skidway.coordinator.metadata.image import BrokerState, Image, Partition, Topic
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault


def check_brokers(image: Image, name: str, index: int, nodes: Sequence[int], holders: Collection[int] = ()) -> None:
    """`holders` have the partition already, so they may keep it even while they are being drained."""
    if not nodes:
        raise _refusal(name, index, "has no replicas: name at least one broker")
    seen = set()
    for node in nodes:
        if node not in image.brokers:
            raise _refusal(name, index, f"names broker {node}, and the brokers are {list(image.brokers)}")
        if node in seen:
            raise _refusal(name, index, f"names broker {node} twice: name each once")
        if image.brokers[node].draining and node not in holders:
            raise _refusal(name, index, f"names broker {node}, which is being drained: use another, or end the drain")
        seen.add(node)


def for_new_partitions(
    image: Image, topic: Topic, assignments: Sequence[pb.Assignment], count: int, replicas: int
) -> list[tuple[int, ...]]:
    if len(assignments) != count:
        raise Fault(
            Code.INVALID_ASSIGNMENT,
            f"topic {topic.name!r} is to get {count} partition(s), and {len(assignments)} are assigned: assign each",
        )
    rows = [tuple(assignment.replicas) for assignment in assignments]
    up = {node for node, broker in image.brokers.items() if broker.state is BrokerState.LIVE or not broker.epoch}
    for index, nodes in enumerate(rows, start=len(topic.partitions)):
        check_brokers(image, topic.name, index, nodes)
        if len(nodes) != replicas:
            raise _refusal(
                topic.name, index, f"has {len(nodes)} replica(s), and the topic has {replicas}: give as many"
            )
        if up.isdisjoint(nodes):
            raise _refusal(topic.name, index, "names only brokers that are down: start one, or name another")
    return rows


def check_target(image: Image, topic: Topic, partition: Partition, nodes: Sequence[int]) -> None:
    """A broker that is down may be a target. The move then waits for it."""
    check_brokers(image, topic.name, partition.index, nodes, partition.replicas)
    promised = topic.config.min_insync_replicas if "min.insync.replicas" in topic.overrides else 0
    if len(nodes) < min(promised, len(partition.destination)):
        raise _refusal(
            topic.name, partition.index, f"has fewer replicas than min.insync.replicas={promised}: lower that first"
        )


def reassign(image: Image, request: pb.Reassign) -> Image:
    """Begins every move or none. A move that is to be cancelled may have ended meanwhile, so that never fails."""
    targets = {}
    for wanted in request.partitions:
        topic = image.topics_by_id.get(wanted.topic_id)
        if topic is None:
            raise Fault(Code.UNKNOWN_TOPIC, "a topic was deleted meanwhile, so nothing was moved: ask again")
        partition = topic.partition(wanted.partition)
        if wanted.replicas:
            check_target(image, topic, partition, wanted.replicas)
        targets[topic.id, partition.index] = tuple(wanted.replicas)

    def change(topic: Topic, partition: Partition) -> Partition:
        target = targets.get((topic.id, partition.index))
        if target is None:
            return partition
        return moves.begin(topic, partition, target) if target else moves.cancel(topic, partition, image.live_epochs)

    return plans.with_throttle(plans.start_moves(image, change), request)


def _refusal(name: str, index: int, why: str) -> Fault:
    return Fault(Code.INVALID_ASSIGNMENT, f"the assignment for partition {index} of {name!r} {why}")
