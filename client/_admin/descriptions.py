"""Turns the admin service's replies into the client's own values. What a reply leaves unset becomes None."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from skidway.client import _types as types
from skidway.v1 import admin_pb2, broker_pb2
from skidway.wire.errors import Code

_BROKER_STATES: dict[int, types.BrokerState] = {
    broker_pb2.BROKER_STATE_LIVE: "live",
    broker_pb2.BROKER_STATE_STOPPING: "stopping",
    broker_pb2.BROKER_STATE_FENCED: "fenced",
}
_GROUP_STATES: dict[int, types.GroupState] = {
    admin_pb2.GROUP_STATE_EMPTY: "empty",
    admin_pb2.GROUP_STATE_REBALANCING: "rebalancing",
    admin_pb2.GROUP_STATE_STABLE: "stable",
}


def optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def topic_summary(topic: broker_pb2.TopicMetadata) -> types.TopicSummary:
    return types.TopicSummary(
        name=topic.name,
        topic_id=topic.topic_id,
        partitions=len(topic.partitions),
        replicas=min((len(partition.replicas) for partition in topic.partitions), default=0),
        compacted=topic.compacted,
        under_replicated_partitions=sum(len(partition.isr) < len(partition.replicas) for partition in topic.partitions),
        leaderless_partitions=sum(not partition.HasField("leader") for partition in topic.partitions),
    )


def topic(reply: admin_pb2.DescribeTopicResponse) -> types.TopicDescription:
    return types.TopicDescription(
        name=reply.topic.name,
        topic_id=reply.topic.topic_id,
        partitions=[_partition(*pair) for pair in zip(reply.topic.partitions, reply.offsets, strict=True)],
        config=dict(sorted(reply.config.items())),
        overridden=sorted(reply.overridden),
        without_effect=list(reply.without_effect),
        mirror=_mirror(reply) if reply.topic.HasField("mirror_source") else None,
    )


def _mirror(reply: admin_pb2.DescribeTopicResponse) -> types.TopicMirror:
    known = all(offsets.mirror.HasField("source_end_offset") for offsets in reply.offsets)
    return types.TopicMirror(
        source=reply.topic.mirror_source.name,
        promoted=reply.topic.promoted,
        lag=sum(max(0, o.mirror.source_end_offset - o.high_watermark) for o in reply.offsets) if known else None,
        silent_seconds=max(offsets.mirror.silent_ms for offsets in reply.offsets) / 1000 if known else None,
    )


def _partition(
    partition: broker_pb2.PartitionMetadata, offsets: broker_pb2.PartitionOffsets
) -> types.PartitionDescription:
    known = not offsets.HasField("error") or int(offsets.error.code) == Code.OFFSET_NOT_AVAILABLE
    return types.PartitionDescription(
        partition=partition.partition,
        leader=optional(partition, "leader"),
        leader_epoch=partition.leader_epoch,
        replicas=list(partition.replicas),
        isr=list(partition.isr),
        log_start_offset=offsets.log_start_offset if known else None,
        high_watermark=offsets.high_watermark if known else None,
        log_end_offset=offsets.log_end_offset if known else None,
        size_bytes=offsets.size_bytes if known else None,
        error=offsets.error.message or None,
    )


def cluster(reply: admin_pb2.DescribeClusterResponse) -> types.ClusterDescription:
    return types.ClusterDescription(
        cluster_id=reply.cluster_id,
        controller=optional(reply, "controller"),
        brokers=[_broker(broker) for broker in reply.brokers],
        topics=reply.topics,
        partitions=reply.partitions,
        under_replicated_partitions=reply.under_replicated_partitions,
        leaderless_partitions=reply.leaderless_partitions,
        moving_partitions=reply.moving_partitions,
        feature_level=reply.feature_level or 1,
        feature_level_waits_for=list(reply.feature_level_waits_for),
        default_replicas=reply.default_replicas or None,
        topics_with_fewer_replicas=list(reply.topics_with_fewer_replicas),
        brokers_with_sick_disks=list(reply.brokers_with_sick_disks),
    )


def _broker(broker: broker_pb2.Broker) -> types.BrokerDescription:
    return types.BrokerDescription(
        node_id=broker.node_id,
        address=broker.address,
        state=_BROKER_STATES.get(broker.state, "unknown"),
        voter=broker.voter,
        rack=broker.rack or None,
        draining=broker.draining,
        replicas=broker.replicas,
        leaders=broker.leaders,
        version=broker.version or None,
    )


def elections(sent: Iterable[admin_pb2.Election]) -> list[types.Election]:
    return [
        types.Election(e.topic, e.partition, list(e.waited_for), list(e.candidates), optional(e, "leader"))
        for e in sent
    ]


def moves(sent: Iterable[admin_pb2.Move]) -> list[types.Move]:
    return [
        types.Move(m.topic, m.partition, list(m.from_replicas), list(m.to_replicas), optional(m, "remaining_bytes"))
        for m in sent
    ]


def group_summary(group: admin_pb2.GroupSummary) -> types.GroupSummary:
    state = _GROUP_STATES.get(group.state, "unknown")
    lags = group.lags
    is_whole = bool(lags) and {lag.topic for lag in lags}.issuperset(group.topics)
    records = sum(lag.lag for lag in lags) if is_whole and all(lag.HasField("lag") for lag in lags) else None
    has_seconds = is_whole and all(lag.HasField("lag_seconds") for lag in lags)
    seconds = max(lag.lag_seconds for lag in lags) if has_seconds else None
    return types.GroupSummary(group.name, state, group.members, list(group.topics), group.coordinator, records, seconds)


def group(reply: admin_pb2.DescribeGroupResponse) -> types.GroupDescription:
    summary = group_summary(reply.group)
    return types.GroupDescription(
        name=summary.name,
        state=summary.state,
        coordinator=summary.coordinator,
        topics=summary.topics,
        members=[
            types.GroupMember(m.member_id, m.instance_id or None, m.client_name, list(m.topics), m.away)
            for m in reply.members
        ],
        partitions=[_group_partition(partition) for partition in reply.partitions],
    )


def _group_partition(partition: admin_pb2.GroupPartition) -> types.GroupPartition:
    return types.GroupPartition(
        topic=partition.topic,
        partition=partition.partition,
        member_id=partition.member_id or None,
        current_offset=optional(partition, "current_offset"),
        committed_offset=optional(partition, "committed_offset"),
        log_start_offset=optional(partition, "log_start_offset"),
        high_watermark=optional(partition, "high_watermark"),
        log_end_offset=optional(partition, "log_end_offset"),
        lag=optional(partition, "lag"),
        lag_seconds=optional(partition, "lag_seconds"),
        error=partition.error.message or None,
    )
