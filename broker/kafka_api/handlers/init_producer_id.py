"""InitProducerId. As in Kafka, a producer without transactions gets a new id each time, even if it has one."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import transaction_error, transactions
from skidway.broker.operations import Denied, Producer
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.init_producer_id import InitProducerIdRequest, InitProducerIdResponse

_FIRST_WITH_FENCED = 4


async def handle(session: Session, request: Request[InitProducerIdRequest]) -> InitProducerIdResponse:
    body = request.body
    if (body.producer_id == -1) != (body.producer_epoch == -1):
        return _failed(Error.INVALID_REQUEST)
    if body.transactional_id is not None:
        return await _init_transactions(session, request, body.transactional_id)
    try:
        producer_id = await session.operations.records.create_producer_id(session.caller, session.deadline())
    except Denied:  # Kafka's code, though write on any topic would do there too.
        return _failed(Error.CLUSTER_AUTHORIZATION_FAILED)
    except Fault:
        return _failed(Error.COORDINATOR_LOAD_IN_PROGRESS)
    return InitProducerIdResponse(producer_id=producer_id, producer_epoch=0)


async def _init_transactions(
    session: Session, request: Request[InitProducerIdRequest], name: str
) -> InitProducerIdResponse:
    body = request.body
    claimed = None if body.producer_id == -1 else Producer(body.producer_id, body.producer_epoch)
    try:
        first = await transactions(session).init(
            session.caller, name, body.transaction_timeout_ms, claimed, session.number, session.deadline()
        )
    except Fault as fault:
        return _failed(transaction_error(session, name, fault, knows_fenced=request.version >= _FIRST_WITH_FENCED))
    return InitProducerIdResponse(producer_id=first.producer_id, producer_epoch=first.epoch)


def _failed(error: Error) -> InitProducerIdResponse:
    return InitProducerIdResponse(error_code=error, producer_id=-1, producer_epoch=-1)
