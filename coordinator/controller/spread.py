"""Spreading replicas over brokers and racks. A row is one partition's replicas, and is changed in place.

Different racks come first, then evenness within the topic, then evenness over the cluster. A replica changes broker
only if that makes one of them strictly better, so a layout that is even already is left alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from skidway.coordinator.metadata.image import Image

Row = list[int]


@dataclass(slots=True)
class TopicRows:
    rows: list[Row]
    holds: Counter[int]
    """The topic's replicas on each broker, those of partitions that are not among `rows` too."""


class Spread:
    def __init__(self, image: Image, nodes: Sequence[int]) -> None:
        """`nodes` are the brokers that may be given replicas."""
        self.nodes = nodes
        self.layouts = Counter([p.destination for topic in image.topics.values() for p in topic.partitions])
        """How many of the image's partitions have each list of replicas."""
        self.holds: Counter[int] = Counter()
        for layout, partitions in self.layouts.items():
            for node in layout:
                self.holds[node] += partitions
        # A broker that names no rack is a rack of its own.
        self._racks = {node: broker.rack or node for node, broker in image.brokers.items()}

    def crowding(self, row: Row, node: int) -> int:
        """How many of the row's other replicas share the node's rack."""
        return sum(other != node and self._racks[other] == self._racks[node] for other in row)

    def best(self, topic: TopicRows, row: Row) -> int:
        """The broker for one more replica. Looking onwards from the leader breaks ties differently for each row."""
        after = row[0] if row else -1
        return min(
            (node for node in self.nodes if node not in row),
            key=lambda node: (self.crowding(row, node), topic.holds[node], self.holds[node], node < after),
        )

    def add(self, topic: TopicRows, row: Row, node: int, position: int | None = None) -> None:
        row.insert(len(row) if position is None else position, node)
        topic.holds[node] += 1
        self.holds[node] += 1

    def remove(self, topic: TopicRows, row: Row, node: int) -> int:
        position = row.index(node)
        del row[position]
        topic.holds[node] -= 1
        self.holds[node] -= 1
        return position

    def separate_racks(self, topic: TopicRows) -> None:
        for row in topic.rows:
            for node in sorted(row, key=lambda node: -topic.holds[node]):
                if crowding := self.crowding(row, node):
                    position = self.remove(topic, row, node)
                    other = self.best(topic, row)
                    self.add(topic, row, other if self.crowding(row, other) < crowding else node, position)

    def even_topic(self, topic: TopicRows, *, keep_leaders: bool = False) -> None:
        def candidates(giver: int, _: int) -> Iterator[tuple[TopicRows, Row]]:
            return ((topic, row) for row in topic.rows if not (keep_leaders and row[0] == giver))

        self._even(topic.holds, candidates)

    def even_cluster(self, topics: Sequence[TopicRows]) -> None:
        def candidates(giver: int, taker: int) -> Iterator[tuple[TopicRows, Row]]:
            return ((t, row) for t in topics for row in t.rows if t.holds[giver] > t.holds[taker])

        self._even(self.holds, candidates)

    def _even(self, load: Counter[int], candidates: Callable[[int, int], Iterator[tuple[TopicRows, Row]]]) -> None:
        """Shift replicas from the most loaded brokers to the least, in one pass over the rows for each pair."""
        cursors: dict[tuple[int, int], Iterator[tuple[TopicRows, Row]]] = {}
        while True:
            order = sorted(self.nodes, key=lambda node: (load[node], self.holds[node]))
            pairs = ((giver, taker) for giver in reversed(order) for taker in order if load[giver] > load[taker] + 1)
            for giver, taker in pairs:
                if (giver, taker) not in cursors:
                    cursors[giver, taker] = candidates(giver, taker)
                found = next((c for c in cursors[giver, taker] if self._may_swap(c[1], giver, taker)), None)
                if found is not None:
                    self.add(*found, taker, self.remove(*found, giver))
                    break
            else:
                return

    def _may_swap(self, row: Row, giver: int, taker: int) -> bool:
        if giver not in row or taker in row:
            return False
        return self.crowding([node for node in row if node != giver], taker) <= self.crowding(row, giver)
