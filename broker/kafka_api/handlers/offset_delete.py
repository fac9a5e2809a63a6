"""OffsetDelete: removes some of a group's commits."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import paced_map
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.offset_delete import (
    OffsetDeleteRequest,
    OffsetDeleteRequestTopic,
    OffsetDeleteResponse,
    OffsetDeleteResponsePartition,
    OffsetDeleteResponseTopic,
)


async def handle(session: Session, request: Request[OffsetDeleteRequest]) -> OffsetDeleteResponse:
    body = request.body
    partitions = [(topic.name, p.partition_index) for topic in body.topics for p in topic.partitions]
    try:
        faults = await coordinator(session).delete_commits(
            session.caller, body.group_id, partitions, session.deadline()
        )
    except Fault as fault:
        return OffsetDeleteResponse(error_code=group_error(fault))
    errors = iter(await paced_map(group_error, faults))

    def results_of(topic: OffsetDeleteRequestTopic) -> OffsetDeleteResponseTopic:
        results = [OffsetDeleteResponsePartition(p.partition_index, next(errors)) for p in topic.partitions]
        return OffsetDeleteResponseTopic(topic.name, results)

    return OffsetDeleteResponse(topics=await paced_map(results_of, body.topics))
