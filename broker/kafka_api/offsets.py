"""ListOffsets, OffsetForLeaderEpoch and DeleteRecords: where a log and its epochs begin and end."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Any

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.node.log_bounds import delete_records_before, epoch_at
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Topic
from skidway.wire.errors import Code, Fault

_LATEST, _EARLIEST = -1, -2
_FIRST_WITH_OFFSET_NOT_AVAILABLE = 5


def check_epoch(session: Session, name: str, index: int, leader_epoch: int) -> Topic:
    """Refuses a client whose idea of the leader is older or newer than ours. An epoch of -1 claims none."""
    session.require(Action.DESCRIBE, Resource.TOPIC, name)
    topic, partition = session.node.partitions.locate(name, index)
    if leader_epoch not in (-1, partition.leader_epoch):
        error = Error.FENCED_LEADER_EPOCH if leader_epoch < partition.leader_epoch else Error.UNKNOWN_LEADER_EPOCH
        raise Refusal(error, f"the leader epoch is {partition.leader_epoch}, not {leader_epoch}")
    return topic


async def list_offsets(session: Session, request: Request) -> Struct:
    session.advertised.was_reached = True
    times = Counter((topic.name, p.partition_index) for topic in request.body.topics for p in topic.partitions)
    topics = []
    for topic in request.body.topics:
        topics.append(Struct(name=topic.name, partitions=[]))
        for asked in {p.partition_index: p for p in topic.partitions}.values():
            error, offset, timestamp, epoch = Error.NONE, -1, -1, -1
            try:
                if times[topic.name, asked.partition_index] > 1:
                    raise Refusal(Error.INVALID_REQUEST, "the request names the partition twice")
                offset, timestamp, epoch = _look_up(session, topic.name, asked)
            except Fault as fault:
                error = error_of(fault)
                if fault.code is Code.OFFSET_NOT_AVAILABLE and request.version < _FIRST_WITH_OFFSET_NOT_AVAILABLE:
                    error = Error.LEADER_NOT_AVAILABLE
            topics[-1].partitions.append(
                Struct(
                    partition_index=asked.partition_index,
                    error_code=error,
                    timestamp=timestamp,
                    offset=offset,
                    leader_epoch=epoch,
                )
            )
            if asked.timestamp >= 0:  # That read a batch, and thousands may follow.
                await asyncio.sleep(0)
    return Struct(topics=topics)


def _look_up(session: Session, name: str, asked: Any) -> tuple[int, int, int]:
    """The offset, its timestamp and its leader epoch."""
    if asked.timestamp < _EARLIEST:
        raise Refusal(Error.UNSUPPORTED_VERSION, f"timestamp {asked.timestamp} has no meaning in this version")
    partitions, index = session.node.partitions, asked.partition_index
    check_epoch(session, name, index, asked.current_leader_epoch)
    leader = partitions.leader(name, index)
    if asked.timestamp == _EARLIEST:
        return leader.log.start_offset, -1, epoch_at(leader, leader.log.start_offset)
    offsets = partitions.offsets(name, index, None if asked.timestamp == _LATEST else asked.timestamp)
    if offsets.fault is not None:
        raise offsets.fault
    if asked.timestamp == _LATEST:
        return offsets.high_watermark, -1, leader.epoch
    return (-1, -1, -1) if offsets.found is None else (*offsets.found, epoch_at(leader, offsets.found[0]))


async def offset_for_leader_epoch(session: Session, request: Request) -> Struct:
    def end_of(name: str, asked: Any) -> Struct:
        error, epoch, end = Error.NONE, -1, -1
        try:
            check_epoch(session, name, asked.partition, asked.current_leader_epoch)
            epoch, end = session.node.partitions.leader(name, asked.partition).log.end_of_epoch(asked.leader_epoch)
        except Fault as fault:
            error = error_of(fault)
        return Struct(error_code=error, partition=asked.partition, leader_epoch=epoch, end_offset=end)

    return Struct(
        topics=[
            Struct(topic=topic.topic, partitions=[end_of(topic.topic, asked) for asked in topic.partitions])
            for topic in request.body.topics
        ]
    )


async def delete_records(session: Session, request: Request) -> Struct:
    async def delete(name: str, asked: Any) -> Struct:
        error, start = Error.NONE, -1
        try:
            session.require(Action.ADMIN, Resource.TOPIC, name)
            before = None if asked.offset == _LATEST else asked.offset
            start = await delete_records_before(session.node, name, asked.partition_index, before)
        except Fault as fault:
            error = Error.POLICY_VIOLATION if fault.code is Code.INVALID_CONFIG else error_of(fault)
        return Struct(partition_index=asked.partition_index, low_watermark=start, error_code=error)

    topics = []
    for topic in request.body.topics:
        topics.append(Struct(name=topic.name, partitions=[await delete(topic.name, p) for p in topic.partitions]))
    return Struct(topics=topics)
