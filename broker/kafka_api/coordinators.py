"""What all requests to a group's coordinator share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import (
    ClassicGroupOperations,
    ConsumerGroupOperations,
    MemberIdentity,
    Rejected,
    RejectionReason,
)
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request

if TYPE_CHECKING:
    from skidway.wire.kafka.messages.heartbeat import HeartbeatRequest
    from skidway.wire.kafka.messages.sync_group import SyncGroupRequest

_MAX_CLIENT_ID = 100
_ROUTINE = frozenset(
    {
        Error.UNKNOWN_MEMBER_ID,
        Error.ILLEGAL_GENERATION,
        Error.FENCED_MEMBER_EPOCH,
        Error.REBALANCE_IN_PROGRESS,
        Error.NOT_COORDINATOR,
        Error.COORDINATOR_NOT_AVAILABLE,
        Error.COORDINATOR_LOAD_IN_PROGRESS,
    }
)
_REJECTIONS = {
    RejectionReason.UNKNOWN_MEMBER: Error.UNKNOWN_MEMBER_ID,
    RejectionReason.OTHER_GENERATION: Error.ILLEGAL_GENERATION,
    RejectionReason.REBALANCING: Error.REBALANCE_IN_PROGRESS,
    RejectionReason.REPLACED: Error.FENCED_INSTANCE_ID,
    RejectionReason.NO_COMMON_PROTOCOL: Error.INCONSISTENT_GROUP_PROTOCOL,
    RejectionReason.BAD_SESSION_TIMEOUT: Error.INVALID_SESSION_TIMEOUT,
    RejectionReason.GROUP_FULL: Error.GROUP_MAX_SIZE_REACHED,
    RejectionReason.SUBSCRIBED: Error.GROUP_SUBSCRIBED_TO_TOPIC,
    RejectionReason.NO_GROUP: Error.ILLEGAL_GENERATION,
    RejectionReason.FENCED_EPOCH: Error.FENCED_MEMBER_EPOCH,
    RejectionReason.STALE_EPOCH: Error.STALE_MEMBER_EPOCH,
    RejectionReason.UNKNOWN_ASSIGNOR: Error.UNSUPPORTED_ASSIGNOR,
    RejectionReason.BAD_PATTERN: Error.INVALID_REGULAR_EXPRESSION,
    RejectionReason.NOT_UPGRADED: Error.UNSUPPORTED_VERSION,
}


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


def consumers(session: Session) -> ConsumerGroupOperations:
    """The same for the consumer protocol."""
    session.advertised.was_reached = True
    return session.operations.consumer_groups


def client_id_of(request: Request[Any]) -> str:
    """Fit to be stored and shown."""
    return "".join(c if c.isprintable() else "?" for c in request.client_id[:_MAX_CLIENT_ID])


def member_of(body: HeartbeatRequest | SyncGroupRequest) -> MemberIdentity:
    return MemberIdentity(body.group_id, body.member_id, body.generation_id, body.group_instance_id or "")


def member_error(session: Session, group: str, fault: Fault) -> Error:
    """What a client cannot get over by itself is logged, as the reply or the client may drop the message."""
    error = group_error(fault)
    if error not in _ROUTINE:
        session.log_refusal("refused a Kafka group member", fault.message, group=group[:300])
    return error
