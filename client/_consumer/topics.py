"""The topics that a consumer reads at present. Lives on the I/O thread.

A pattern is matched here and not by a broker, so it has Python's syntax and means the same with and without a group.
A listing only adds names, because the broker that gave it may be behind. Metadata, which never goes back in time, says
when a topic has gone.
"""

from __future__ import annotations

import asyncio
import contextlib

from skidway.client._connection import io_thread
from skidway.client._connection.cluster import Cluster
from skidway.client._consumer.settings import Settings
from skidway.client._errors import SkidwayError, UnknownTopicError
from skidway.v1 import broker_pb2 as pb
from skidway.v1.admin_pb2 import ListTopicsRequest, ListTopicsResponse
from skidway.wire.errors import Code

# A listing describes every partition, so it is asked for only when the metadata has changed, and seldom otherwise.
_LOOK_INTERVAL = 0.5
_LOOKS_BETWEEN_LISTINGS = 60


class Topics:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._selection = settings.selection
        self._timeout = settings.timeout
        self._cluster = cluster

    def names(self) -> list[str]:
        """Once it is open, the cluster has metadata for each."""
        if self._selection.pattern is None:
            return list(self._selection.names)
        return [name for name, topic in self._cluster.topics.items() if topic.topic_id]

    def partitions(self) -> list[tuple[pb.TopicMetadata, int]]:
        topics = [self._cluster.topics[name] for name in self.names()]
        pairs = ((topic, each.partition) for topic in topics for each in topic.partitions)
        return [(topic, number) for topic, number in pairs if self._selection.has_partition(topic.name, number)]

    async def open(self) -> None:
        selection = self._selection
        if selection.pattern is not None:
            await self._add_matches()
            if not self.names():
                io_thread.warn("no topic matches the pattern yet", pattern=selection.pattern.pattern)
            return
        await self._cluster.describe(selection.names, self._timeout)
        for topic, number in sorted(selection.partitions or ()):
            if number >= (count := len(self._cluster.topics[topic].partitions)):
                raise UnknownTopicError(
                    f"Topic {topic!r} has no partition {number}. Use 0 to {count - 1}.",
                    code=Code.UNKNOWN_PARTITION.name,
                )

    async def follow(self) -> None:
        """For a pattern: takes in the topics that are made from now on."""
        listed_at, looks = -1, 0
        while True:
            await asyncio.sleep(_LOOK_INTERVAL)
            looks += 1
            if (version := self._cluster.version) != listed_at or looks >= _LOOKS_BETWEEN_LISTINGS:
                with contextlib.suppress(SkidwayError):  # The next look tries again.
                    await self._add_matches()
                    listed_at, looks = version, 0

    async def _add_matches(self) -> None:
        cluster = self._cluster
        listing = await cluster.call(ListTopicsRequest(), ListTopicsResponse, self._timeout)
        for name in cluster.topics.keys() - self.names():
            del cluster.topics[name]  # Deleted. Keeping its name would make every refresh ask for it.
        new = [t.name for t in listing.topics if t.name not in cluster.topics and self._selection.has_topic(t.name)]
        await cluster.watch(new, self._timeout)
