"""ListOffsets: where a log begins and ends, the first offset at or after a time, and that of the highest time."""

from __future__ import annotations

import math
from collections import Counter

from skidway.broker.kafka_api.errors import Error, Refusal, error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import EARLIEST, MAX_TIMESTAMP, Pacer, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.list_offsets import (
    ListOffsetsPartition,
    ListOffsetsPartitionResponse,
    ListOffsetsRequest,
    ListOffsetsResponse,
    ListOffsetsTopicResponse,
)

_READ_COMMITTED = 1
_FIRST_WITH_OFFSET_NOT_AVAILABLE = 5
_EARLIEST_LOCAL, _LATEST_TIERED, _EARLIEST_PENDING_UPLOAD = -4, -5, -6
_FIRST_VERSIONS = {MAX_TIMESTAMP: 7, _EARLIEST_LOCAL: 8, _LATEST_TIERED: 9, _EARLIEST_PENDING_UPLOAD: 11}


async def handle(session: Session, request: Request[ListOffsetsRequest]) -> ListOffsetsResponse:
    session.advertised.was_reached = True
    times = Counter((topic.name, p.partition_index) for topic in request.body.topics for p in topic.partitions)
    response, pacer, asked_at = ListOffsetsResponse(), Pacer(), session.now()
    committed = request.body.isolation_level == _READ_COMMITTED
    async for topic in paced(request.body.topics, pacer):
        response.topics.append(ListOffsetsTopicResponse(topic.name))
        async for asked in paced({p.partition_index: p for p in topic.partitions}.values(), pacer):
            result = ListOffsetsPartitionResponse(asked.partition_index)
            response.topics[-1].partitions.append(result)
            try:
                if times[topic.name, asked.partition_index] > 1:
                    raise Refusal(Error.INVALID_REQUEST, "the request names the partition twice")
                if asked.timestamp < EARLIEST and request.version < _FIRST_VERSIONS.get(asked.timestamp, math.inf):
                    raise Refusal(Error.UNSUPPORTED_VERSION, f"timestamp {asked.timestamp} has no meaning here")
                found = await _find(session, topic.name, asked, asked_at, committed)
                result.offset, result.timestamp, result.leader_epoch = found
                result.old_style_offsets = [result.offset] if result.offset >= 0 and asked.max_num_offsets > 0 else []
            except Fault as fault:
                result.error_code = error_of(fault)
                if fault.code is Code.OFFSET_NOT_AVAILABLE and request.version < _FIRST_WITH_OFFSET_NOT_AVAILABLE:
                    result.error_code = Error.LEADER_NOT_AVAILABLE
            if asked.timestamp >= 0 or asked.timestamp == MAX_TIMESTAMP:  # That read a batch, and thousands may follow.
                await pacer.give_way()
    return response


async def _find(
    session: Session, topic: str, asked: ListOffsetsPartition, asked_at: float, committed: bool
) -> tuple[int, int, int]:
    """There is no tiered storage, so the whole log is local, and nothing is uploaded or waits to be."""
    timestamp = EARLIEST if asked.timestamp <= _EARLIEST_LOCAL else asked.timestamp
    found = await session.operations.records.find_offset(
        session.caller,
        topic,
        asked.partition_index,
        timestamp,
        asked.current_leader_epoch,
        asked_at,
        committed=committed,
    )
    return (-1, -1, -1) if asked.timestamp in (_LATEST_TIERED, _EARLIEST_PENDING_UPLOAD) else found
