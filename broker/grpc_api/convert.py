"""Between the node's values and the public messages."""

from __future__ import annotations

from skidway.broker.node.node import Node
from skidway.broker.node.partitions import Fetched, Offsets, Position
from skidway.broker.node.writes import Acks
from skidway.coordinator.metadata.image import Partition, Topic
from skidway.v1 import admin_pb2, errors_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault

_ACKS = {pb.ACKS_UNSPECIFIED: Acks.ALL, pb.ACKS_ALL: Acks.ALL, pb.ACKS_LEADER: Acks.LEADER, pb.ACKS_NONE: Acks.NONE}
_ACKS_MESSAGES = {acks: number for number, acks in _ACKS.items()}


def acks_from(number: pb.Acks.ValueType) -> Acks:
    if number not in _ACKS:
        raise Fault(Code.INVALID_ARGUMENT, f"acks is {number}: use ACKS_ALL, ACKS_LEADER or ACKS_NONE")
    return _ACKS[number]


def acks_message(acks: Acks) -> pb.Acks.ValueType:
    return _ACKS_MESSAGES[acks]


def error_message(fault: Fault | None) -> errors_pb2.Error | None:
    return None if fault is None else fault.to_proto()


def broker_messages(node: Node) -> list[pb.Broker]:
    return [
        pb.Broker(
            node_id=broker.node_id,
            address=broker.address,
            state=pb.BrokerState.ValueType(broker.state),
            voter=broker.node_id in node.config.voters,
            rack=broker.rack,
            draining=broker.draining,
        )
        for broker in node.image.brokers.values()
    ]


def topic_message(topic: Topic) -> pb.TopicMetadata:
    message = pb.TopicMetadata(
        name=topic.name,
        topic_id=topic.id,
        max_message_bytes=topic.config.max_message_bytes,
        compacted=topic.config.compacts,
    )
    for p in topic.partitions:
        message.partitions.add(
            partition=p.index, leader=p.leader, leader_epoch=p.leader_epoch, replicas=p.replicas, isr=p.isr
        )
    return message


def position_message(position: Position) -> pb.FetchPosition:
    return pb.FetchPosition(
        topic=position.topic, partition=position.partition, offset=position.offset, topic_id=position.topic_id
    )


def fetched_from(message: pb.FetchedBatches) -> Fetched:
    fault = Fault.from_proto(message.error) if message.HasField("error") else None
    return Fetched(message.batches, message.high_watermark, message.log_start_offset, fault)


def offsets_message(offsets: Offsets) -> pb.PartitionOffsets:
    offset, timestamp_ms = offsets.found or (None, 0)
    return pb.PartitionOffsets(
        log_start_offset=offsets.log_start_offset,
        high_watermark=offsets.high_watermark,
        log_end_offset=offsets.log_end_offset,
        size_bytes=offsets.size_bytes,
        offset=offset,
        timestamp_ms=timestamp_ms,
        error=error_message(offsets.fault),
        follower_end_offsets=offsets.follower_ends,
    )


def offsets_from(message: pb.PartitionOffsets) -> Offsets:
    return Offsets(
        message.log_start_offset,
        message.high_watermark,
        message.log_end_offset,
        message.size_bytes,
        (message.offset, message.timestamp_ms) if message.HasField("offset") else None,
        Fault.from_proto(message.error) if message.HasField("error") else None,
        dict(message.follower_end_offsets),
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
