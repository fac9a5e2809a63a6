"""CreatePartitions: grows topics."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_deadline, change_each
from skidway.broker.kafka_api.session import Session
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.create_partitions import (
    CreatePartitionsRequest,
    CreatePartitionsResponse,
    CreatePartitionsTopic,
    CreatePartitionsTopicResult,
)


async def handle(session: Session, request: Request[CreatePartitionsRequest]) -> CreatePartitionsResponse:
    body = request.body
    deadline = admin_deadline(session, body.timeout_ms)

    async def grow(topic: CreatePartitionsTopic) -> None:
        assignments = [assignment.broker_ids for assignment in topic.assignments or ()]
        await session.operations.topics.add_partitions(
            session.caller, topic.name, topic.count, deadline, assignments=assignments, dry_run=body.validate_only
        )

    results = await change_each(body.topics, lambda topic: topic.name, grow)
    return CreatePartitionsResponse(
        results=[CreatePartitionsTopicResult(topic.name, error, text) for topic, error, text in results]
    )
