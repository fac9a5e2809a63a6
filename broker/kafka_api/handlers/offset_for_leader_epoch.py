"""OffsetForLeaderEpoch: where an epoch ends, from which a consumer learns that the log was cut behind it."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Pacer, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.offset_for_leader_epoch import (
    EpochEndOffset,
    OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
    OffsetForLeaderPartition,
    OffsetForLeaderTopicResult,
)


async def handle(session: Session, request: Request[OffsetForLeaderEpochRequest]) -> OffsetForLeaderEpochResponse:
    response, pacer = OffsetForLeaderEpochResponse(), Pacer()
    async for topic in paced(request.body.topics, pacer):
        ends = [_end_of(session, topic.topic, asked) async for asked in paced(topic.partitions, pacer)]
        response.topics.append(OffsetForLeaderTopicResult(topic.topic, ends))
    return response


def _end_of(session: Session, topic: str, asked: OffsetForLeaderPartition) -> EpochEndOffset:
    result = EpochEndOffset(partition=asked.partition)
    try:
        result.leader_epoch, result.end_offset = session.operations.records.end_of_epoch(
            session.caller, topic, asked.partition, asked.leader_epoch, asked.current_leader_epoch
        )
    except Fault as fault:
        result.error_code = error_of(fault)
    return result
