"""EndTxn. From version 5 it is V2's, whose reply has the producer's next epoch."""

from __future__ import annotations

from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import transaction_error, transactions
from skidway.broker.operations import Protocol, Transaction
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.end_txn import EndTxnRequest, EndTxnResponse

_FIRST_WITH_FENCED = 2
_FIRST_OF_V2 = 5


async def handle(session: Session, request: Request[EndTxnRequest]) -> EndTxnResponse:
    body, name = request.body, request.body.transactional_id
    transaction = Transaction(name, body.producer_id, body.producer_epoch)
    protocol, connection = (Protocol.V2, 0) if request.version >= _FIRST_OF_V2 else (Protocol.V1, session.number)
    try:
        following = await transactions(session).end(
            session.caller, transaction, body.committed, protocol, connection, session.deadline()
        )
    except Fault as fault:
        knows_fenced = request.version >= _FIRST_WITH_FENCED
        return EndTxnResponse(0, transaction_error(session, name, fault, knows_fenced=knows_fenced, protocol=protocol))
    return EndTxnResponse(producer_id=following.producer_id, producer_epoch=following.epoch)
