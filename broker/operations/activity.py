"""What can only be known by watching over time: elections, event-loop delay, and the cluster's recent throughput."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from skidway.broker.node.meters import Timings
from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import Topic

_PROBE_SECONDS = 0.25
_SAMPLE_SECONDS = 2.0
_SAMPLES = 150
_FIELDS = ("records_in", "bytes_in", "records_out", "bytes_out")


class _Reading(NamedTuple):
    incarnation: str
    at: float
    totals: tuple[int, ...]


class Activity:
    def __init__(self, node: Node) -> None:
        self.elections = 0
        self.isr_shrinks = 0
        self.isr_expansions = 0
        self.loop_delay = Timings()
        self.rates: deque[dict[str, float]] = deque(maxlen=_SAMPLES)
        """For the whole cluster, by the second, from the totals in the brokers' heartbeats."""
        self._node = node
        self._topics: Mapping[str, Topic] = {}
        self._readings: dict[int, _Reading] = {}

    def start(self) -> None:
        self._topics = self._node.image.topics_by_id
        self._node.on_image(self._follow_image)
        self._node.tasks.spawn(self._run())

    async def _run(self) -> None:
        now = self._node.env.now
        sample_at = now()
        while True:
            due = now() + _PROBE_SECONDS
            await asyncio.sleep(_PROBE_SECONDS)
            self.loop_delay.observe(max(0.0, now() - due))
            if now() >= sample_at:
                sample_at = now() + _SAMPLE_SECONDS
                self._sample()

    def _sample(self) -> None:
        sessions, rates = self._node.membership.peers.sessions, dict.fromkeys(_FIELDS, 0.0)
        before, self._readings = self._readings, {}
        for node in sessions.nodes():
            session = sessions.get(node)
            if session is None or not session.status.sequence:
                continue
            totals = tuple(getattr(session.status.traffic, field) for field in _FIELDS)
            new = self._readings[node] = _Reading(session.incarnation, session.status.sent_at, totals)
            old = before.get(node, new)
            if old.incarnation == new.incarnation and new.at > old.at:
                for field, earlier, later in zip(_FIELDS, old.totals, new.totals, strict=True):
                    rates[field] += (later - earlier) / (new.at - old.at)
        self.rates.append({"time_ms": self._node.env.wall_ms(), **rates})

    def _follow_image(self) -> None:
        """Each change is counted by the partition's leader alone, so that the counts of all brokers add up."""
        image, counted = self._node.image, self._node.meters.topics
        before, self._topics = self._topics, image.topics_by_id
        for name in [name for name in counted if name not in image.topics]:
            del counted[name]
        for topic in image.topics.values():
            if (old := before.get(topic.id, topic)) is topic:
                continue
            for was, now in zip(old.partitions, topic.partitions, strict=False):
                if now.leader == self._node.node_id and now is not was:
                    self.elections += now.leader != was.leader
                    self.isr_shrinks += any(node not in now.isr for node in was.isr)
                    self.isr_expansions += any(node not in was.isr for node in now.isr)
