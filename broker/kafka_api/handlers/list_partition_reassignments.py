"""ListPartitionReassignments: the moves under way, whoever started them."""

from __future__ import annotations

from skidway.broker.kafka_api.by_topic import by_topic
from skidway.broker.kafka_api.changes import admin_deadline, admin_error
from skidway.broker.kafka_api.errors import message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Partition
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.list_partition_reassignments import (
    ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse,
    OngoingPartitionReassignment,
    OngoingTopicReassignment,
)


async def handle(
    session: Session, request: Request[ListPartitionReassignmentsRequest]
) -> ListPartitionReassignmentsResponse:
    body = request.body
    try:
        found = await session.operations.placement.moving(session.caller, admin_deadline(session, body.timeout_ms))
    except Fault as fault:
        return ListPartitionReassignmentsResponse(error_code=admin_error(fault), error_message=message_of(fault))
    moving = {(topic.name, partition.index): partition for topic, partition in found}
    if body.topics is not None:
        asked = ((topic.name, index) for topic in body.topics for index in topic.partition_indexes)
        moving = {key: moving[key] for key in asked if key in moving}
    topics = [OngoingTopicReassignment(*topic) for topic in await by_topic(moving, _ongoing)]
    return ListPartitionReassignmentsResponse(error_message=None, topics=topics)


def _ongoing(index: int, partition: Partition) -> OngoingPartitionReassignment:
    adding = sorted(node for node in partition.target if node not in partition.origin)
    removing = sorted(node for node in partition.replicas if node not in partition.target)
    return OngoingPartitionReassignment(index, [*partition.target, *removing], adding, removing)
