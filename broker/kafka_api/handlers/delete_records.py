"""DeleteRecords: moves the start of a log forward."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_deadline
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import LATEST, Pacer, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.delete_records import (
    DeleteRecordsPartition,
    DeleteRecordsPartitionResult,
    DeleteRecordsRequest,
    DeleteRecordsResponse,
    DeleteRecordsTopicResult,
)


async def handle(session: Session, request: Request[DeleteRecordsRequest]) -> DeleteRecordsResponse:
    response, pacer = DeleteRecordsResponse(), Pacer()
    deadline = admin_deadline(session, request.body.timeout_ms)
    async for topic in paced(request.body.topics, pacer):
        results = [
            await _delete(session, topic.name, asked, deadline) async for asked in paced(topic.partitions, pacer)
        ]
        response.topics.append(DeleteRecordsTopicResult(topic.name, results))
    return response


async def _delete(
    session: Session, topic: str, asked: DeleteRecordsPartition, deadline: float
) -> DeleteRecordsPartitionResult:
    result = DeleteRecordsPartitionResult(asked.partition_index, low_watermark=-1)
    before = None if asked.offset == LATEST else asked.offset
    try:
        result.low_watermark = await session.operations.records.delete_records(
            session.caller, topic, asked.partition_index, before, deadline
        )
    except Fault as fault:
        result.error_code = Error.POLICY_VIOLATION if fault.code is Code.INVALID_CONFIG else error_of(fault)
    return result
