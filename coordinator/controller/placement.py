"""Where new partitions go: replicas and leaders are spread evenly within the topic first, then over the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from skidway.coordinator.controller.spread import Spread, TopicRows
from skidway.coordinator.metadata.image import BrokerState, Image, Partition


def place(image: Image, existing: Sequence[Partition], count: int, replicas: int) -> list[tuple[int, ...]]:
    """The replicas, preferred leader first, of `count` partitions to be added to `existing`."""
    spread = Spread(image, candidates(image, replicas))
    topic = TopicRows([[] for _ in range(count)], Counter(node for p in existing for node in p.destination))
    leads: Counter[int] = Counter()
    heirs: Counter[tuple[int, ...]] = Counter()
    for nodes, partitions in spread.layouts.items():
        leads[nodes[0]] += partitions
        heirs[nodes[:2]] += partitions
    topic_leads = Counter(p.destination[0] for p in existing)
    for row in topic.rows:
        leader = min(spread.nodes, key=lambda node: (topic_leads[node], leads[node], spread.holds[node]))
        spread.add(topic, row, leader)
        leads[leader] += 1
        topic_leads[leader] += 1
    for row in topic.rows:
        while len(row) < replicas:
            spread.add(topic, row, spread.best(topic, row))
    spread.even_topic(topic, keep_leaders=True)
    # The second replica inherits the lead, so vary it: a dead broker's partitions should not all go to one other.
    for row in topic.rows:
        row[1:] = sorted(row[1:], key=lambda node: heirs[row[0], node])
        heirs[tuple(row[:2])] += 1
    return [tuple(row) for row in topic.rows]


def usable_brokers(image: Image) -> int:
    return sum(not broker.draining for broker in image.brokers.values())


def candidates(image: Image, replicas: int) -> list[int]:
    """The live brokers and the voters that are still starting; those that are down only if these are too few."""
    usable = [broker for broker in image.brokers.values() if not broker.draining]
    up = [broker.node_id for broker in usable if broker.state is BrokerState.LIVE or broker.epoch == 0]
    down = [broker.node_id for broker in usable if broker.node_id not in up]
    return sorted(up + down[: max(0, replicas - len(up))])
