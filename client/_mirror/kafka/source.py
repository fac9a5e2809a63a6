"""The questions that a mirror asks of Kafka. It joins no group, and changes nothing there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from skidway.client._errors import UnavailableError
from skidway.client._mirror.kafka import errors
from skidway.client._mirror.kafka.connection import Connection
from skidway.client._mirror.kafka.login import Login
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
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.messages import describe_configs, fetch, list_groups, list_offsets, metadata, offset_fetch
from skidway.wire.kafka.schema import NO_ID

_LATEST, _EARLIEST = -1, -2
_READ_COMMITTED = 1
_TOPIC_RESOURCE = 2
_BUILT_IN_DEFAULT = 5
_DEFAULTS_IN_HOURS = {"retention.ms": "604800000", "segment.ms": "604800000"}
"""Kafka calls these defaults even if log.retention.hours or log.roll.hours has changed them."""
_LAST_FETCH_BY_NAME = 12
_CONSUMERS = ("consumer", "streams", "")
"""The protocol types of groups that commit. One whose consumers choose their own partitions has none."""

_Key = tuple[str, int]


class KafkaSource:
    def __init__(self, addresses: Sequence[str], login: Login) -> None:
        self.name = f"kafka://{','.join(addresses)}"
        self.cluster_id = ""
        self._bootstrap = list(addresses)
        self._login = login
        self._nearest = addresses[0]
        """The broker that last answered for the whole cluster."""
        self._brokers: dict[int, str] = {}
        self._leaders: dict[_Key, int | None] = {}
        """Of every partition that is wanted."""
        self._connections: dict[tuple[str, bool], Connection] = {}

    async def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _at(self, address: str, *, for_fetches: bool = False) -> Connection:
        """A fetch waits for records, so it has a connection of its own."""
        if (address, for_fetches) not in self._connections:
            self._connections[address, for_fetches] = Connection(address, self._login)
        return self._connections[address, for_fetches]

    # Topics

    async def topics(self, is_wanted: Callable[[str], bool]) -> list[SourceTopic]:
        reply = await self._metadata()
        self._brokers = {
            b.node_id: f"[{b.host}]:{b.port}" if ":" in b.host else f"{b.host}:{b.port}" for b in reply.brokers
        }
        found, self._leaders = [], {}
        for topic in reply.topics:
            if topic.name and topic.partitions and not topic.is_internal and is_wanted(topic.name):
                topic_id = "" if topic.topic_id == NO_ID else topic.topic_id.hex()
                found.append(SourceTopic(topic.name, topic_id, len(topic.partitions)))
                for p in topic.partitions:
                    self._leaders[topic.name, p.partition_index] = p.leader_id if p.leader_id in self._brokers else None
        return found

    async def _metadata(self) -> metadata.MetadataResponse:
        request, troubles = metadata.MetadataRequest(topics=None, allow_auto_topic_creation=False), []
        for address in dict.fromkeys([self._nearest, *self._brokers.values(), *self._bootstrap]):
            try:
                reply = await self._at(address).call(request, metadata.MetadataResponse)
            except UnavailableError as error:
                troubles.append(str(error))
                continue
            if not reply.brokers or not reply.cluster_id:
                troubles.append(f"{address}: it is still starting")
            elif self.cluster_id not in ("", reply.cluster_id):
                troubles.append(f"{address}: it now belongs to another cluster, {reply.cluster_id}")
            else:
                self.cluster_id, self._nearest = reply.cluster_id, address
                return reply
        raise UnavailableError(f"no broker of the source answers ({'; '.join(troubles)})")

    async def settings(self, topics: Collection[str]) -> dict[str, dict[str, str | None]]:
        """What a topic has from its brokers' settings counts as its own, or the copy could expire sooner."""
        if not topics:
            return {}
        resources = [
            describe_configs.DescribeConfigsResource(
                resource_type=_TOPIC_RESOURCE, resource_name=name, configuration_keys=None
            )
            for name in topics
        ]
        request = describe_configs.DescribeConfigsRequest(resources=resources)
        reply = await self._at(self._nearest).call(request, describe_configs.DescribeConfigsResponse)
        found = {}
        for result in reply.results:
            if result.error_code != errors.UNKNOWN_TOPIC:
                errors.raise_for(
                    result.error_code, f"read the settings of topic {result.resource_name!r} at {self.name}"
                )
                found[result.resource_name] = {
                    each.name: None if _is_default(each) else each.value
                    for each in result.configs
                    if each.name not in OF_THE_CLUSTER
                }
        return found

    def leader(self, topic: str, partition: int) -> int | None:
        return self._leaders.get((topic, partition))

    # Records

    async def ends(self, topics: Collection[SourceTopic]) -> dict[_Key, int]:
        names = {topic.name for topic in topics}
        await self.topics(names.__contains__)  # For the leaders.
        return await self._offsets([(t.name, index) for t in topics for index in range(t.partitions)], _LATEST)

    async def _offsets(self, keys: Iterable[_Key], which: int) -> dict[_Key, int]:
        by_broker: dict[str, dict[str, list[list_offsets.ListOffsetsPartition]]] = {}
        for name, index in keys:
            if (leader := self.leader(name, index)) is None:
                raise UnavailableError(f"partition {index} of {name!r} has no leader at {self.name}")
            query = list_offsets.ListOffsetsPartition(partition_index=index, timestamp=which)
            by_broker.setdefault(self._brokers[leader], {}).setdefault(name, []).append(query)
        found = {}
        for address, queries in by_broker.items():
            topics = [list_offsets.ListOffsetsTopic(name=name, partitions=some) for name, some in queries.items()]
            request = list_offsets.ListOffsetsRequest(replica_id=-1, topics=topics)
            for topic in (await self._at(address).call(request, list_offsets.ListOffsetsResponse)).topics:
                for result in topic.partitions:
                    errors.raise_for(result.error_code, f"find the offsets of topic {topic.name!r} at {self.name}")
                    found[topic.name, result.partition_index] = result.offset
        return found

    async def fetch(self, leader: int, positions: Sequence[Position], wait: float) -> list[Fetched]:
        if leader not in self._brokers:
            raise UnavailableError(f"broker {leader} has left the cluster")
        connection = self._at(self._brokers[leader], for_fetches=True)
        newest = None if all(position.topic.id for position in positions) else _LAST_FETCH_BY_NAME
        reply = await connection.call(_fetch_request(positions, wait), fetch.FetchResponse, newest=newest)
        errors.raise_for(reply.error_code, f"fetch from {self.name}")
        names = {position.topic.id: position.topic.name for position in positions}
        answers = {
            (topic.topic or names.get(topic.topic_id.hex()), data.partition_index): data
            for topic in reply.responses
            for data in topic.partitions
        }
        results = {
            (p.topic.name, p.partition): _fetched(p, answers.get((p.topic.name, p.partition))) for p in positions
        }
        # Kafka does not say where a log begins and ends when it refuses an offset.
        if outside := [key for key, f in results.items() if f.fault and f.fault.code is Code.OFFSET_OUT_OF_RANGE]:
            starts, ends = await self._offsets(outside, _EARLIEST), await self._offsets(outside, _LATEST)
            for key in outside:
                results[key].start_offset, results[key].end_offset = starts[key], ends[key]
        return list(results.values())

    # Groups

    async def commits(
        self, is_wanted: Callable[[str], bool], *, settled: bool = False
    ) -> dict[str, list[SourceCommit]]:
        """Each broker lists the groups that it coordinates."""
        found = {}
        for address in list(self._brokers.values()):
            connection = self._at(address)
            listed = await connection.call(list_groups.ListGroupsRequest(), list_groups.ListGroupsResponse)
            errors.raise_for(listed.error_code, f"list the groups at {self.name}")
            for group in listed.groups:
                if group.protocol_type in _CONSUMERS and is_wanted(group.group_id):
                    found[group.group_id] = await self._commits_of(connection, group.group_id, settled)
        return found

    async def _commits_of(self, coordinator: Connection, group: str, settled: bool) -> list[SourceCommit]:
        request = offset_fetch.OffsetFetchRequest(group_id=group, topics=None, require_stable=settled)
        reply = await coordinator.call(request, offset_fetch.OffsetFetchResponse)
        if reply.error_code == errors.UNKNOWN_GROUP:
            return []
        action, commits = f"read the commits of group {group!r} at {self.name}", []
        errors.raise_for(reply.error_code, action)
        for topic in reply.topics:
            for p in topic.partitions:
                if (topic.name, p.partition_index) in self._leaders:
                    errors.raise_for(p.error_code, action)
                    if p.committed_offset >= 0:
                        commits.append(
                            SourceCommit(topic.name, p.partition_index, p.committed_offset, p.metadata or "")
                        )
        return commits


def _is_default(setting: describe_configs.DescribeConfigsResourceResult) -> bool:
    is_unchanged = _DEFAULTS_IN_HOURS.get(setting.name, setting.value) == setting.value
    return setting.config_source == _BUILT_IN_DEFAULT and is_unchanged


def _fetch_request(positions: Sequence[Position], wait: float) -> fetch.FetchRequest:
    """Kafka serves partitions in the order given, so only neighbours share a topic's entry."""
    topics: list[fetch.FetchTopic] = []
    for topic, partition, offset, last_epoch in positions:
        if not topics or topics[-1].topic != topic.name:
            topics.append(fetch.FetchTopic(topic=topic.name, topic_id=bytes.fromhex(topic.id) or NO_ID))
        topics[-1].partitions.append(
            fetch.FetchPartition(
                partition=partition,
                fetch_offset=offset,
                last_fetched_epoch=-1 if last_epoch is None else last_epoch,
                partition_max_bytes=PARTITION_FETCH_BYTES,
            )
        )
    return fetch.FetchRequest(
        max_wait_ms=round(wait * 1000),
        min_bytes=1,
        max_bytes=FETCH_BYTES,
        isolation_level=_READ_COMMITTED,
        topics=topics,
    )


def _fetched(position: Position, data: fetch.PartitionData | None) -> Fetched:
    if data is None:
        return Fetched(position.offset, fault=Fault(Code.UNAVAILABLE, "the user's quota is used up"))
    fetched = Fetched(position.offset, max(0, data.log_start_offset), data.high_watermark, position.last_epoch)
    if data.error_code == errors.OFFSET_OUT_OF_RANGE:
        fetched.fault = Fault(Code.OFFSET_OUT_OF_RANGE, f"it has no offset {position.offset}")
    elif data.error_code:
        fetched.fault = errors.fault_of(data.error_code)
    elif data.diverging_epoch is not None and data.diverging_epoch.end_offset >= 0:
        fetched.fault = Fault(Code.LOG_TRUNCATED, f"it differs from offset {data.diverging_epoch.end_offset} on")
    elif data.records:
        aborted = [(each.first_offset, each.producer_id) for each in data.aborted_transactions or ()]
        try:
            take_committed(fetched, data.records, aborted)
        except Fault as fault:
            fetched.fault = fault
    return fetched
