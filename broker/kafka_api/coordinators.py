"""FindCoordinator, and what all requests to a coordinator share."""

from __future__ import annotations

import structlog

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.metadata import kafka_address
from skidway.broker.kafka_api.produce import NO_TRANSACTIONS, transactions_error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import ClassicGroupOperations, Rejected, RejectionReason
from skidway.wire.errors import Code, Fault

_GROUP, _TRANSACTION = 0, 1

_REJECTIONS = {
    RejectionReason.UNKNOWN_MEMBER: Error.UNKNOWN_MEMBER_ID,
    RejectionReason.OTHER_GENERATION: Error.ILLEGAL_GENERATION,
    RejectionReason.REBALANCING: Error.REBALANCE_IN_PROGRESS,
    RejectionReason.REPLACED: Error.FENCED_INSTANCE_ID,
    RejectionReason.NO_COMMON_PROTOCOL: Error.INCONSISTENT_GROUP_PROTOCOL,
    RejectionReason.BAD_SESSION_TIMEOUT: Error.INVALID_SESSION_TIMEOUT,
    RejectionReason.GROUP_FULL: Error.GROUP_MAX_SIZE_REACHED,
    RejectionReason.SUBSCRIBED: Error.GROUP_SUBSCRIBED_TO_TOPIC,
}

log = structlog.get_logger()


def group_error(fault: Fault | None) -> Error:
    """Group clients retry only on the coordinator's own codes, so every passing fault becomes one of those."""
    if isinstance(fault, Rejected):
        return _REJECTIONS[fault.reason]
    if (
        fault is not None
        and fault.code.retriable
        and fault.code not in (Code.NOT_COORDINATOR, Code.COORDINATOR_LOADING)
    ):
        return Error.NOT_COORDINATOR if fault.code is Code.OUTCOME_UNKNOWN else Error.COORDINATOR_NOT_AVAILABLE
    return error_of(fault)


def coordinator(session: Session) -> ClassicGroupOperations:
    """For a request that clients send only to a coordinator, which shows that the advertised address works."""
    session.advertised.was_reached = True
    return session.operations.classic_groups


async def find_coordinator(session: Session, request: Request) -> Struct:
    body = request.body
    try:
        if body.key_type == _TRANSACTION:
            log.warning("refused a Kafka client", client=session.host, reason=NO_TRANSACTIONS)
            raise Refusal(transactions_error(session), NO_TRANSACTIONS)
        if body.key_type != _GROUP:
            raise Refusal(
                Error.INVALID_REQUEST, f"Skidway coordinates consumer groups, not keys of type {body.key_type}"
            )
        found = await session.operations.classic_groups.find_coordinator(session.caller, body.key, session.deadline())
        address = kafka_address(found)
        if address is None:
            raise Fault(Code.UNAVAILABLE, f"broker {found.node_id} coordinates the group: start it with --kafka-listen")
    except Fault as fault:
        error = Error.COORDINATOR_NOT_AVAILABLE if fault.code.retriable else error_of(fault)
        return Struct(error_code=error, error_message=message_of(fault), node_id=-1, host="", port=-1)
    if found.node_id == session.operations.this_broker.config.node_id:
        session.advertised.expect(session.host, session.now())
    return Struct(error_message=None, node_id=found.node_id, host=address.host, port=address.port)
