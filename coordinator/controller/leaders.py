"""Spreading preferred leaders, for each topic and then overall, by reordering replicas. No data moves."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from skidway.coordinator.controller.spread import Row

_Step = tuple[int, Row, int]
"""A topic's number, one of its rows, and the replica that is to lead that row."""


def even_leaders(topics: Sequence[list[Row]], nodes: Sequence[int]) -> None:
    leaders = _Leaders(topics, nodes)
    for number in range(len(topics)):
        leaders.even_topic(number)
    leaders.even_cluster()


class _Leaders:
    def __init__(self, topics: Sequence[list[Row]], nodes: Sequence[int]) -> None:
        self._nodes = nodes
        self._total: Counter[int] = Counter()
        self._in_topic: list[Counter[int]] = [Counter() for _ in topics]
        self._rows: dict[tuple[int, int], dict[int, dict[int, Row]]] = defaultdict(dict)
        """By leader and follower, then by topic."""
        for number, rows in enumerate(topics):
            for row in rows:
                self._enter(number, row)

    def even_topic(self, number: int) -> None:
        self._even(self._in_topic[number], lambda giver, taker: number if number in self._rows[giver, taker] else None)

    def even_cluster(self) -> None:
        def topic_for(giver: int, taker: int) -> int | None:
            leads = self._in_topic
            return next((n for n in self._rows[giver, taker] if leads[n][giver] > leads[n][taker]), None)

        self._even(self._total, topic_for)

    def _even(self, load: Counter[int], topic_for: Callable[[int, int], int | None]) -> None:
        while True:
            order = sorted(self._nodes, key=lambda node: (load[node], self._total[node]))
            givers = (node for node in reversed(order) if load[node] > load[order[0]] + 1)
            path = next(filter(None, (self._path(giver, order, load, topic_for) for giver in givers)), None)
            if path is None:
                return
            for number, row, leader in path:
                self._leave(number, row)
                row.insert(0, row.pop(row.index(leader)))
                self._enter(number, row)

    def _path(
        self, start: int, order: Sequence[int], load: Counter[int], topic_for: Callable[[int, int], int | None]
    ) -> list[_Step]:
        """A chain of handovers to a broker with two fewer, which may share no partition with the start."""
        paths: dict[int, list[_Step]] = {start: []}
        queue = deque([start])
        while queue:
            giver = queue.popleft()
            for taker in order:
                if taker not in paths and (number := topic_for(giver, taker)) is not None:
                    row = next(reversed(self._rows[giver, taker][number].values()))
                    paths[taker] = [*paths[giver], (number, row, taker)]
                    if load[start] > load[taker] + 1:
                        return paths[taker]
                    queue.append(taker)
        return []

    def _enter(self, number: int, row: Row) -> None:
        self._total[row[0]] += 1
        self._in_topic[number][row[0]] += 1
        for follower in row[1:]:
            self._rows[row[0], follower].setdefault(number, {})[id(row)] = row

    def _leave(self, number: int, row: Row) -> None:
        self._total[row[0]] -= 1
        self._in_topic[number][row[0]] -= 1
        for follower in row[1:]:
            by_topic = self._rows[row[0], follower]
            del by_topic[number][id(row)]
            if not by_topic[number]:
                del by_topic[number]
