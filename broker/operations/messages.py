"""The metadata as public messages."""

from __future__ import annotations

from collections.abc import Mapping

from skidway.broker.config import NodeConfig
from skidway.broker.node.pacing import Pacer
from skidway.broker.node.partitions import Offsets
from skidway.coordinator.metadata.image import Broker, Partition, Topic
from skidway.v1 import admin_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.wire.timestamps import DEFAULT_BOUNDS


def broker_messages(brokers: Mapping[int, Broker], config: NodeConfig) -> list[pb.Broker]:
    return [
        pb.Broker(
            node_id=broker.node_id,
            address=broker.address,
            state=pb.BrokerState.ValueType(broker.state),
            voter=broker.node_id in config.voters,
            rack=broker.rack,
            draining=broker.draining,
        )
        for broker in brokers.values()
    ]


async def describe_topic_in(message: pb.TopicMetadata, topic: Topic, pacer: Pacer) -> None:
    message.name, message.topic_id = topic.name, topic.id
    message.max_message_bytes, message.compacted = topic.config.max_message_bytes, topic.config.compacts
    if topic.config.timestamp_bounds != DEFAULT_BOUNDS:
        message.timestamp_behind_ms, message.timestamp_ahead_ms = topic.config.timestamp_bounds
    if (mirror := topic.mirror) is not None:
        source = pb.MirrorSource(
            name=mirror.source, cluster_id=mirror.source_cluster_id, topic_id=mirror.source_topic_id
        )
        message.mirror_source.CopyFrom(source)
        message.promoted = mirror.promoted
    for p in topic.partitions:
        if pacer.spend():
            await pacer.give_way()
        message.partitions.add(
            partition=p.index, leader=p.leader, leader_epoch=p.leader_epoch, replicas=p.replicas, isr=p.isr
        )


def move_message(topic: Topic, partition: Partition, offsets: Offsets) -> admin_pb2.Move:
    start, end = offsets.log_start_offset, offsets.log_end_offset
    added = [node for node in partition.target if node not in partition.origin and node not in partition.isr]
    missing = sum(end - max(start, offsets.follower_ends.get(node, start)) for node in added)
    return admin_pb2.Move(
        topic=topic.name,
        partition=partition.index,
        from_replicas=partition.origin,
        to_replicas=partition.target,
        remaining_bytes=None if offsets.fault and not end else offsets.size_bytes * missing // max(1, end - start),
    )
