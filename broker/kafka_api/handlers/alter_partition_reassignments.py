"""AlterPartitionReassignments: starts moves to the replicas that it names, or cancels them."""

from __future__ import annotations

from skidway.broker.kafka_api.by_topic import by_topic
from skidway.broker.kafka_api.changes import admin_deadline, admin_error
from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import NothingToDo
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.alter_partition_reassignments import (
    AlterPartitionReassignmentsRequest,
    AlterPartitionReassignmentsResponse,
    ReassignablePartitionResponse,
    ReassignableTopicResponse,
)


async def handle(
    session: Session, request: Request[AlterPartitionReassignmentsRequest]
) -> AlterPartitionReassignmentsResponse:
    body, may_resize = request.body, request.body.allow_replication_factor_change
    wanted = {(topic.name, p.partition_index): p.replicas for topic in body.topics for p in topic.partitions}
    response = AlterPartitionReassignmentsResponse(allow_replication_factor_change=may_resize, error_message=None)
    try:
        faults = await session.operations.placement.reassign(
            session.caller, wanted, admin_deadline(session, body.timeout_ms), may_resize=may_resize
        )
    except Fault as fault:
        response.error_code, response.error_message = admin_error(fault), message_of(fault)
        faults = dict.fromkeys(wanted, fault)
    topics = await by_topic({key: faults.get(key) for key in wanted}, _result)
    response.responses = [ReassignableTopicResponse(*topic) for topic in topics]
    return response


def _result(index: int, fault: Fault | None) -> ReassignablePartitionResponse:
    error = Error.NO_REASSIGNMENT_IN_PROGRESS if isinstance(fault, NothingToDo) else admin_error(fault)
    return ReassignablePartitionResponse(index, error, message_of(fault))
