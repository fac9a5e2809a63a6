"""FindCoordinator. Versions before 4 ask about one key."""

from __future__ import annotations

from skidway.broker.kafka_api.addresses import kafka_address
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import refuse_transactions
from skidway.broker.operations import paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.find_coordinator import Coordinator, FindCoordinatorRequest, FindCoordinatorResponse

_GROUP, _TRANSACTION = 0, 1
_RETRIES_IN_SILENCE = 2
_FIRST_WITH_KEYS = 4


async def handle(session: Session, request: Request[FindCoordinatorRequest]) -> FindCoordinatorResponse:
    body, deadline = request.body, session.deadline()
    keys = body.coordinator_keys if request.version >= _FIRST_WITH_KEYS else [body.key]
    refusal = _refusal(session, request)
    found = [_failed(key, refusal) if refusal else await _find(session, key, deadline) async for key in paced(keys)]
    if request.version >= _FIRST_WITH_KEYS:
        return FindCoordinatorResponse(coordinators=found)
    (one,) = found
    return FindCoordinatorResponse(0, one.error_code, one.error_message, one.node_id, one.host, one.port)


def _refusal(session: Session, request: Request[FindCoordinatorRequest]) -> Refusal | None:
    kind = request.body.key_type
    if kind == _TRANSACTION and request.version == _RETRIES_IN_SILENCE:
        # librdkafka and its wrappers ask in this version, and on any other code ask again until they time out.
        return refuse_transactions(session, Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
    if kind == _TRANSACTION:
        return refuse_transactions(session)
    if kind != _GROUP:
        return Refusal(Error.INVALID_REQUEST, f"Skidway coordinates consumer groups, not keys of type {kind}")
    return None


async def _find(session: Session, group: str, deadline: float) -> Coordinator:
    try:
        found = await session.operations.classic_groups.find_coordinator(session.caller, group, deadline)
        address = kafka_address(found)
        if address is None:
            raise Fault(Code.UNAVAILABLE, f"broker {found.node_id} coordinates the group: start it with --kafka-listen")
    except Fault as fault:
        return _failed(group, fault)
    if found.node_id == session.operations.this_broker.config.node_id:
        session.advertised.expect(session.host, session.now())
    return Coordinator(group, found.node_id, address.host, address.port, Error.NONE, None)


def _failed(key: str, fault: Fault) -> Coordinator:
    error = Error.COORDINATOR_NOT_AVAILABLE if fault.code.retriable else error_of(fault)
    return Coordinator(key, -1, "", -1, error, message_of(fault))
