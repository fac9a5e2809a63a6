"""FindCoordinator. Versions before 4 ask about one key."""

from __future__ import annotations

from skidway.broker.kafka_api.addresses import kafka_address
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Denied, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.find_coordinator import Coordinator, FindCoordinatorRequest, FindCoordinatorResponse

_GROUP, _TRANSACTION = 0, 1
_RETRIES_IN_SILENCE = 2
_FIRST_WITH_KEYS = 4


async def handle(session: Session, request: Request[FindCoordinatorRequest]) -> FindCoordinatorResponse:
    body, deadline = request.body, session.deadline()
    keys = body.coordinator_keys if request.version >= _FIRST_WITH_KEYS else [body.key]
    found = [await _find(session, request, key, deadline) async for key in paced(keys)]
    if request.version >= _FIRST_WITH_KEYS:
        return FindCoordinatorResponse(coordinators=found)
    (one,) = found
    return FindCoordinatorResponse(0, one.error_code, one.error_message, one.node_id, one.host, one.port)


async def _find(session: Session, request: Request[FindCoordinatorRequest], key: str, deadline: float) -> Coordinator:
    operations, kind = session.operations, request.body.key_type
    try:
        if kind not in (_GROUP, _TRANSACTION):
            raise Refusal(
                Error.INVALID_REQUEST, f"Skidway coordinates groups and transactions, not keys of type {kind}"
            )
        coordinators = operations.classic_groups if kind == _GROUP else operations.kafka_transactions
        found = await coordinators.find_coordinator(session.caller, key, deadline)
        address = kafka_address(found)
        if address is None:
            raise Fault(Code.UNAVAILABLE, f"broker {found.node_id} is the coordinator: start it with --kafka-listen")
    except Fault as fault:
        error = Error.COORDINATOR_NOT_AVAILABLE if fault.code.retriable else error_of(fault)
        if kind == _TRANSACTION and not (fault.code.retriable or isinstance(fault, Denied)):
            session.log_refusal("refused a Kafka producer", fault.message, transactional_id=key[:300])
            # librdkafka and its wrappers ask in this version, and on any other code ask again until they time out.
            error = Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED if request.version == _RETRIES_IN_SILENCE else error
        return Coordinator(key, -1, "", -1, error, message_of(fault))
    if found.node_id == operations.this_broker.config.node_id:
        session.advertised.expect(session.host, session.now())
    return Coordinator(key, found.node_id, address.host, address.port, Error.NONE, None)
