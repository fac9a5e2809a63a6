"""ListTransactions: the transactional ids that this broker coordinates. A client asks every broker."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import STATES
from skidway.broker.operations import paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.list_transactions import (
    ListTransactionsRequest,
    ListTransactionsResponse,
    TransactionState,
)

_KNOWN_STATES = {*STATES.values(), "PrepareEpochFence", "Dead"}


async def handle(session: Session, request: Request[ListTransactionsRequest]) -> ListTransactionsResponse:
    body = request.body
    states, producer_ids = set(body.state_filters), set(body.producer_id_filters)
    try:
        views = await session.operations.kafka_transactions.list_ids(
            session.caller, body.transactional_id_pattern, session.deadline()
        )
    except Fault as fault:
        return ListTransactionsResponse(error_code=group_error(fault))
    return ListTransactionsResponse(
        unknown_state_filters=sorted(states - _KNOWN_STATES),
        transaction_states=[
            TransactionState(view.transaction.transactional_id, view.transaction.producer_id, STATES[view.state])
            async for view in paced(views)
            if (not states or STATES[view.state] in states)
            and (not producer_ids or view.transaction.producer_id in producer_ids)
            and (body.duration_filter < 0 or (view.age_ms or 0) > body.duration_filter)
        ],
    )
