"""FindCoordinator, and what all requests to a coordinator share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.metadata import kafka_addresses
from skidway.broker.kafka_api.produce import NO_TRANSACTIONS, transactions_error
from skidway.broker.kafka_api.session import Session
from skidway.coordinator.groups import check_group_name
from skidway.coordinator.groups.classic_model import Rejected, RejectionReason
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Code, Fault

_GROUP, _TRANSACTION = 0, 1
_LOAD_SECONDS = 2.0
_RETRY_SECONDS = 0.02
_T = TypeVar("_T")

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


async def coordinate(
    session: Session, group: str | None, call: Callable[[float], Awaitable[_T]], needs: Action = Action.READ
) -> _T:
    """Calls with a deadline. A load mostly takes milliseconds, and waiting for it saves the client its back-off."""
    session.advertised.was_reached = True
    if group is not None:
        _check_name(group)
        session.require(needs, Resource.GROUP, group)
        # The broker that named this one as the coordinator may have heard of the new commits topic first.
        await session.node.admin.ensure_commits_topic(session.deadline())
    give_up_at = session.deadline(_LOAD_SECONDS)
    while True:
        try:
            return await call(session.deadline())
        except Fault as fault:
            if fault.code is not Code.COORDINATOR_LOADING or session.node.env.now() >= give_up_at:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


async def find_coordinator(session: Session, request: Request) -> Struct:
    node, body = session.node, request.body
    try:
        if body.key_type == _TRANSACTION:
            log.warning("refused a Kafka client", client=session.host, reason=NO_TRANSACTIONS)
            raise Refusal(transactions_error(session), NO_TRANSACTIONS)
        if body.key_type != _GROUP:
            raise Refusal(
                Error.INVALID_REQUEST, f"Skidway coordinates consumer groups, not keys of type {body.key_type}"
            )
        _check_name(body.key)
        session.require(Action.DESCRIBE, Resource.GROUP, body.key)
        found = await node.groups.find_coordinator(body.key, session.deadline())
        address = kafka_addresses(node.image).get(found)
        if address is None:
            raise Fault(Code.UNAVAILABLE, f"broker {found} coordinates the group: start it with --kafka-listen")
    except Fault as fault:
        error = Error.COORDINATOR_NOT_AVAILABLE if fault.code.retriable else error_of(fault)
        return Struct(error_code=error, error_message=message_of(fault), node_id=-1, host="", port=-1)
    if found == node.node_id:
        session.advertised.expect(session.host, node.env.now())
    return Struct(error_message=None, node_id=found, host=address.host, port=address.port)


def _check_name(group: str) -> None:
    try:
        check_group_name(group)
    except Fault as fault:
        raise Refusal(Error.INVALID_GROUP_ID, fault.message) from None
