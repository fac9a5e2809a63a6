"""Another Skidway cluster as the source of a mirror."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import TypeVar

from google.protobuf.message import Message

from skidway.client._connection.cluster import Cluster
from skidway.client._connection.link import Reply
from skidway.client._credentials import Credentials
from skidway.client._errors import UnavailableError, UnknownTopicError, from_fault, worth_retrying
from skidway.client._mirror.source import (
    FETCH_BYTES,
    OF_THE_CLUSTER,
    PARTITION_FETCH_BYTES,
    Fetched,
    Position,
    SourceCommit,
    SourceTopic,
    take_committed,
)
from skidway.client._mirror.streams import LeaderStreams
from skidway.v1 import admin_pb2, group_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import Bytes
from skidway.wire.errors import Code, Fault
from skidway.wire.waiting import Signal

_AT_ONCE = 16
_REPLY_SECONDS = 10.0
_ROUTE_SECONDS = 1.0

_Result = TypeVar("_Result")


class SkidwaySource:
    def __init__(self, addresses: Sequence[str], credentials: Credentials | None, timeout: float) -> None:
        self.name = ",".join(addresses)
        self.cluster_id = ""
        self._timeout = timeout
        self._news = Signal()
        self._cluster = Cluster(addresses, credentials, self._news.notify)
        self._streams = LeaderStreams(self._cluster, pb.FetchStreamRequest, pb.FetchStreamResponse)
        self._overridden: dict[str, set[str]] = {}

    async def close(self) -> None:
        self._streams.close()
        await self._cluster.close()

    async def call(self, request: Message, reply: type[Reply]) -> Reply:
        return await self._cluster.call(request, reply, self._timeout)

    async def topics(self, is_wanted: Callable[[str], bool]) -> list[SourceTopic]:
        cluster = self._cluster
        if not self.cluster_id:
            self.cluster_id = (await cluster.call(pb.MetadataRequest(), pb.MetadataResponse, self._timeout)).cluster_id
        listed = await cluster.call(admin_pb2.ListTopicsRequest(), admin_pb2.ListTopicsResponse, self._timeout)
        # A listing may come from a broker that is behind. Metadata never goes back, so that has the last word.
        names = {*cluster.topics, *(topic.name for topic in listed.topics if is_wanted(topic.name))}
        await cluster.watch(sorted(names), self._timeout)
        for name in [name for name, topic in cluster.topics.items() if topic.HasField("error")]:
            del cluster.topics[name]
        return [SourceTopic(name, topic.topic_id, len(topic.partitions)) for name, topic in cluster.topics.items()]

    async def settings(self, topics: Collection[str]) -> dict[str, dict[str, str | None]]:
        async def describe(name: str) -> dict[str, str | None] | None:
            request = admin_pb2.DescribeTopicRequest(name=name)
            try:
                reply = await self._cluster.call(request, admin_pb2.DescribeTopicResponse, self._timeout)
            except UnknownTopicError:
                return None
            known = self._overridden.setdefault(name, set())
            known.update(reply.config)  # A setting without effect is listed only while it is set.
            return {
                setting: reply.config[setting] if setting in reply.overridden else None
                for setting in known.difference(OF_THE_CLUSTER)
            }

        return {name: found for name, found in (await ask_each(topics, describe)).items() if found is not None}

    async def ends(self, topics: Collection[SourceTopic]) -> dict[tuple[str, int], int]:
        return {key: end for key, (_, end) in (await self.bounds(topics)).items()}

    async def bounds(self, topics: Collection[SourceTopic]) -> dict[tuple[str, int], tuple[int, int]]:
        """The start and the high watermark of every partition."""
        keys = [(topic.name, index) for topic in topics for index in range(topic.partitions)]
        queries = [pb.OffsetQuery(topic=name, partition=index) for name, index in keys]
        request = pb.ListOffsetsRequest(queries=queries, isolation=pb.ISOLATION_UNCOMMITTED)
        reply = await self._cluster.call(request, pb.ListOffsetsResponse, self._timeout)
        for result in reply.results:
            if result.HasField("error"):
                raise from_fault(Fault.from_proto(result.error))
        return {key: (r.log_start_offset, r.high_watermark) for key, r in zip(keys, reply.results, strict=True)}

    def leader(self, topic: str, partition: int) -> int | None:
        return self._cluster.leader(topic, partition)[0]

    async def fetch(self, leader: int, positions: Sequence[Position], wait: float) -> list[Fetched]:
        cluster = self._cluster
        await self._news.until(lambda: cluster.route(leader), asyncio.get_running_loop().time() + _ROUTE_SECONDS)
        if (refusal := cluster.refusal()) is not None:
            raise from_fault(refusal, f"Cannot log in: {refusal}.")
        if (route := cluster.route(leader)) is None:
            raise UnavailableError(cluster.trouble() or "no broker can be reached")
        request = pb.FetchStreamRequest(
            max_wait_ms=round(wait * 1000), max_bytes=FETCH_BYTES, partition_max_bytes=PARTITION_FETCH_BYTES
        )
        for topic, partition, offset, last_epoch in positions:
            request.positions.add(
                topic=topic.name, topic_id=topic.id, partition=partition, offset=offset, last_epoch=last_epoch
            )
        answer = await self._streams.ask(leader, route, request, wait + _REPLY_SECONDS)
        if isinstance(answer, Fault):
            raise from_fault(answer)
        reply, beside = answer
        payloads = [result.batches for result in reply.results] if beside is None else beside
        return [self._fetched(*each) for each in zip(positions, reply.results, payloads, strict=True)]

    def _fetched(self, position: Position, result: pb.FetchedBatches, batches: Bytes) -> Fetched:
        fetched = Fetched(position.offset, result.log_start_offset, result.high_watermark, position.last_epoch)
        try:
            if result.HasField("error"):
                raise Fault.from_proto(result.error)
            take_committed(fetched, batches)
        except Fault as fault:
            fetched.fault = fault
            if worth_retrying(fault) or fault.code is Code.LIMIT_EXCEEDED:
                fetched.fault = Fault(Code.UNAVAILABLE, fault.message)
                self._cluster.refresh_soon()
        return fetched

    async def commits(
        self, is_wanted: Callable[[str], bool], *, settled: bool = False
    ) -> dict[str, list[SourceCommit]]:
        cluster = self._cluster

        async def of_group(name: str) -> list[SourceCommit]:
            request = group_pb2.ListCommitsRequest(group=name, require_stable=settled)
            reply = await cluster.call(request, group_pb2.ListCommitsResponse, self._timeout)
            return [
                SourceCommit(o.topic, o.partition, o.offset, o.metadata)
                for o in reply.offsets
                if o.topic in cluster.topics and cluster.topics[o.topic].topic_id == o.topic_id
            ]

        listed = await cluster.call(admin_pb2.ListGroupsRequest(), admin_pb2.ListGroupsResponse, self._timeout)
        names = [g.name for g in listed.groups if is_wanted(g.name) and not cluster.topics.keys().isdisjoint(g.topics)]
        return await ask_each(names, of_group)


async def ask_each(names: Iterable[str], ask: Callable[[str], Awaitable[_Result]]) -> dict[str, _Result]:
    ordered, found = list(names), dict[str, _Result]()
    for first in range(0, len(ordered), _AT_ONCE):
        some = ordered[first : first + _AT_ONCE]
        found.update(zip(some, await asyncio.gather(*map(ask, some)), strict=True))
    return found
