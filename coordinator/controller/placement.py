"""Where new partitions go: replicas and leaders are spread evenly within the topic first, then over the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from skidway.coordinator.metadata.image import BrokerState, Image, Partition


def place(image: Image, existing: Sequence[Partition], count: int, replicas: int) -> list[tuple[int, ...]]:
    """The replicas, preferred leader first, of `count` partitions to be added to `existing`."""
    nodes = _candidates(image, replicas)
    leads = Counter(p.replicas[0] for _, p in image.partitions())
    holds = Counter(node for _, p in image.partitions() for node in p.replicas)
    topic_leads = Counter(p.replicas[0] for p in existing)
    topic_holds = Counter(node for p in existing for node in p.replicas)
    heirs = Counter(p.replicas[:2] for _, p in image.partitions())

    def take(node: int) -> int:
        holds[node] += 1
        topic_holds[node] += 1
        return node

    rows = []
    for _ in range(count):
        leader = take(min(nodes, key=lambda node: (topic_leads[node], leads[node], holds[node])))
        leads[leader] += 1
        topic_leads[leader] += 1
        rows.append([leader])
    for row in rows:
        # Looking onwards from the leader breaks ties differently for each row.
        start = nodes.index(row[0])
        others = nodes[start + 1 :] + nodes[:start]
        chosen = sorted(others, key=lambda node: (topic_holds[node], holds[node]))[: replicas - 1]
        # The second replica inherits the lead, so vary it: a dead broker's partitions should not all go to one other.
        row += sorted(map(take, chosen), key=lambda node: heirs[row[0], node])
        heirs[tuple(row[:2])] += 1
    return [tuple(row) for row in rows]


def _candidates(image: Image, replicas: int) -> list[int]:
    """The live brokers and the voters that are still starting; the others only if those are too few."""
    up = [b.node_id for b in image.brokers.values() if b.state is BrokerState.LIVE or b.epoch == 0]
    down = [node for node in image.brokers if node not in up]
    return sorted(up + down[: max(0, replicas - len(up))])
