"""AddOffsetsToTxn: under V1, a group joins a transaction before its offsets are sent."""

from __future__ import annotations

from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import transaction_error, transactions
from skidway.broker.operations import Transaction
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.add_offsets_to_txn import AddOffsetsToTxnRequest, AddOffsetsToTxnResponse

_FIRST_WITH_FENCED = 2


async def handle(session: Session, request: Request[AddOffsetsToTxnRequest]) -> AddOffsetsToTxnResponse:
    body = request.body
    transaction = Transaction(body.transactional_id, body.producer_id, body.producer_epoch)
    try:
        await transactions(session).add_group(
            session.caller, transaction, body.group_id, session.number, session.deadline()
        )
    except Fault as fault:
        knows_fenced = request.version >= _FIRST_WITH_FENCED
        error = transaction_error(session, body.transactional_id, fault, knows_fenced=knows_fenced)
        return AddOffsetsToTxnResponse(error_code=error)
    return AddOffsetsToTxnResponse()
