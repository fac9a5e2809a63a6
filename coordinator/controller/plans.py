"""Which partitions should move, and where. Each plan returns the image in which its moves have begun."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from skidway.coordinator.controller import moves
from skidway.coordinator.controller.leaders import even_leaders
from skidway.coordinator.controller.placement import candidates, usable_brokers
from skidway.coordinator.controller.spread import Spread, TopicRows
from skidway.coordinator.metadata.image import BrokerState, Image, Partition, Topic
from skidway.coordinator.metadata.internal_topics import INTERNAL_TOPICS, REPLICAS
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault

DEFAULT_THROTTLE = 50 * 1024 * 1024


def carry_out(image: Image, request: pb.Move) -> Image:
    if request.cancel:
        return _cancel(image)
    return with_throttle(_drain(image, request.drain) if request.HasField("drain") else _rebalance(image), request)


def with_throttle(image: Image, request: pb.Move | pb.Reassign) -> Image:
    if request.throttle < 0:
        raise Fault(Code.INVALID_ARGUMENT, f"the throttle is {request.throttle}: use bytes a second, or 0 for no limit")
    return replace(image, move_throttle=request.throttle) if request.HasField("throttle") else image


def set_standing_throttle(image: Image, rate: int) -> Image:
    return replace(image, standing_throttle=rate, move_throttle=rate or DEFAULT_THROTTLE)


def start_moves(image: Image, change: Callable[[Topic, Partition], Partition]) -> Image:
    """New moves share the throttle of those under way, and never inherit that of moves which have ended."""
    throttle = image.move_throttle if image.moving() else image.standing_throttle or DEFAULT_THROTTLE
    begun = image.map_partitions(change)
    return image if begun is image else replace(begun, move_throttle=throttle)


def resize(image: Image, topic: Topic, replicas: int) -> Image:
    spread = Spread(image, candidates(image, replicas))
    rows = _rows(topic)
    for partition, row in zip(topic.partitions, rows.rows, strict=True):
        while len(row) > replicas:
            keep_first = [
                (
                    image.brokers[n].draining,
                    n not in partition.isr,
                    n not in partition.eligible,
                    spread.crowding(row, n),
                    n != row[0],
                    rows.holds[n],
                    n,
                )
                for n in row
            ]
            spread.remove(rows, row, max(keep_first)[-1])
        while len(row) < replicas:
            spread.add(rows, row, spread.best(rows, row))
    even_leaders([rows.rows], spread.nodes)
    return _begin(image, {topic.id: rows})


def grow_internal_topics(image: Image) -> Image:
    """They may have been made when the cluster was smaller."""
    wanted = min(REPLICAS, sum(not image.brokers[node].draining for node in image.live_epochs))
    for name in INTERNAL_TOPICS:
        if name in image.topics and image.topics[name].replica_count < wanted:
            image = resize(image, image.topics[name], wanted)
    return image


def _rebalance(image: Image) -> Image:
    nodes = [node for node, broker in image.brokers.items() if not broker.draining]
    if down := [node for node in nodes if image.brokers[node].state is not BrokerState.LIVE]:
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"broker {down[0]} is down, so the cluster cannot be evened out: start it, or `skidway cluster drain` it",
        )
    spread = Spread(image, nodes)
    topics = {topic.id: _rows(topic) for topic in image.topics.values()}
    for rows in topics.values():
        spread.separate_racks(rows)
        spread.even_topic(rows)
    spread.even_cluster(list(topics.values()))
    even_leaders([rows.rows for rows in topics.values()], nodes)
    return _begin(image, topics)


def _drain(image: Image, node: int) -> Image:
    if node not in image.brokers:
        raise Fault(Code.INVALID_ARGUMENT, f"there is no broker {node}: the brokers are {list(image.brokers)}")
    image = image.with_broker(replace(image.brokers[node], draining=True))
    left = usable_brokers(image)
    if not left:
        raise Fault(Code.INVALID_REPLICAS, f"broker {node} is the last that can hold replicas: add a broker first")
    for topic in image.topics.values():
        if topic.replica_count > left and topic.name not in INTERNAL_TOPICS:
            raise Fault(
                Code.INVALID_REPLICAS,
                f"topic {topic.name!r} has {topic.replica_count} replicas, and without broker {node} only {left} "
                "broker(s) are left: add a broker first, or lower the topic's replicas",
            )
    spread = Spread(
        image, candidates(image, min(left, max((t.replica_count for t in image.topics.values()), default=1)))
    )
    topics = {topic.id: _rows(topic) for topic in image.topics.values()}
    for rows in topics.values():
        for row in rows.rows:
            if node in row:
                position = spread.remove(rows, row, node)
                if len(row) < left:
                    spread.add(rows, row, spread.best(rows, row), position)
    even_leaders([rows.rows for rows in topics.values()], spread.nodes)
    return _begin(image, topics)


def _cancel(image: Image) -> Image:
    live = image.live_epochs
    image = replace(image, brokers={node: replace(broker, draining=False) for node, broker in image.brokers.items()})
    return image.map_partitions(lambda topic, partition: moves.cancel(topic, partition, live))


def _rows(topic: Topic) -> TopicRows:
    rows = [list(partition.destination) for partition in topic.partitions]
    return TopicRows(rows, Counter(node for row in rows for node in row))


def _begin(image: Image, topics: Mapping[str, TopicRows]) -> Image:
    return start_moves(
        image,
        lambda topic, p: moves.begin(topic, p, tuple(topics[topic.id].rows[p.index])) if topic.id in topics else p,
    )
