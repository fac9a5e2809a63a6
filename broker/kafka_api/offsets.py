"""ListOffsets, OffsetForLeaderEpoch and DeleteRecords: where a log and its epochs begin and end."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Any

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import EARLIEST, LATEST
from skidway.wire.errors import Code, Fault

_FIRST_WITH_OFFSET_NOT_AVAILABLE = 5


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
                if asked.timestamp < EARLIEST:
                    raise Refusal(
                        Error.UNSUPPORTED_VERSION, f"timestamp {asked.timestamp} has no meaning in this version"
                    )
                offset, timestamp, epoch = await session.operations.records.find_offset(
                    session.caller, topic.name, asked.partition_index, asked.timestamp, asked.current_leader_epoch
                )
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


async def offset_for_leader_epoch(session: Session, request: Request) -> Struct:
    def end_of(name: str, asked: Any) -> Struct:
        error, epoch, end = Error.NONE, -1, -1
        try:
            epoch, end = session.operations.records.end_of_epoch(
                session.caller, name, asked.partition, asked.leader_epoch, asked.current_leader_epoch
            )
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
            before = None if asked.offset == LATEST else asked.offset
            start = await session.operations.records.delete_records(session.caller, name, asked.partition_index, before)
        except Fault as fault:
            error = Error.POLICY_VIOLATION if fault.code is Code.INVALID_CONFIG else error_of(fault)
        return Struct(partition_index=asked.partition_index, low_watermark=start, error_code=error)

    topics = []
    for topic in request.body.topics:
        topics.append(Struct(name=topic.name, partitions=[await delete(topic.name, p) for p in topic.partitions]))
    return Struct(topics=topics)
