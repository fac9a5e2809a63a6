"""ElectLeaders: preferred leaders now, instead of within a few seconds; or forced elections, which can lose records."""

from __future__ import annotations

from skidway.broker.kafka_api.by_topic import by_topic
from skidway.broker.kafka_api.changes import admin_deadline, admin_error
from skidway.broker.kafka_api.errors import Error, Refusal, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import NothingToDo
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.elect_leaders import (
    ElectLeadersRequest,
    ElectLeadersResponse,
    PartitionResult,
    ReplicaElectionResult,
)

_PREFERRED, _UNCLEAN = 0, 1


async def handle(session: Session, request: Request[ElectLeadersRequest]) -> ElectLeadersResponse:
    body, unclean, response = request.body, request.body.election_type == _UNCLEAN, ElectLeadersResponse()
    asked = body.topic_partitions
    wanted = None if asked is None else [(topic.topic, index) for topic in asked for index in topic.partitions]
    try:
        if body.election_type not in (_PREFERRED, _UNCLEAN):
            raise Refusal(Error.INVALID_REQUEST, f"there is no election of type {body.election_type}")
        results = await session.operations.placement.elect_leaders(
            session.caller, wanted, admin_deadline(session, body.timeout_ms), unclean=unclean
        )
    except Fault as fault:
        response.error_code, results = admin_error(fault), dict.fromkeys(wanted or (), fault)

    def result(index: int, fault: Fault | None) -> PartitionResult:
        return PartitionResult(index, _error(fault, unclean), message_of(fault))

    response.replica_election_results = [ReplicaElectionResult(*topic) for topic in await by_topic(results, result)]
    return response


def _error(fault: Fault | None, unclean: bool) -> Error:
    if isinstance(fault, NothingToDo):
        return Error.ELECTION_NOT_NEEDED
    if fault is not None and fault.code is Code.NO_LEADER:
        return Error.ELIGIBLE_LEADERS_NOT_AVAILABLE if unclean else Error.PREFERRED_LEADER_NOT_AVAILABLE
    return admin_error(fault)
