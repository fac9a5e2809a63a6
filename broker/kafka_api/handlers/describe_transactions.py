"""DescribeTransactions. Groups take part as themselves, not as partitions of a topic, so they are left out."""

from __future__ import annotations

from skidway.broker.kafka_api.by_topic import by_topic
from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import STATES, transactions
from skidway.broker.operations import paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_transactions import (
    DescribeTransactionsRequest,
    DescribeTransactionsResponse,
    TopicData,
    TransactionState,
)


async def handle(session: Session, request: Request[DescribeTransactionsRequest]) -> DescribeTransactionsResponse:
    names, deadline = dict.fromkeys(request.body.transactional_ids), session.deadline()
    return DescribeTransactionsResponse(0, [await _describe(session, name, deadline) async for name in paced(names)])


async def _describe(session: Session, name: str, deadline: float) -> TransactionState:
    try:
        view, opened_ms, partitions = await transactions(session).describe(session.caller, name, deadline)
    except Fault as fault:
        is_unknown = fault.code is Code.UNKNOWN_TRANSACTIONAL_ID
        return TransactionState(Error.TRANSACTIONAL_ID_NOT_FOUND if is_unknown else group_error(fault), name)
    return TransactionState(
        Error.NONE,
        name,
        STATES[view.state],
        view.timeout_ms,
        -1 if opened_ms is None else opened_ms,
        view.transaction.producer_id,
        view.transaction.epoch,
        [TopicData(*topic) for topic in await by_topic(dict.fromkeys(partitions), lambda index, _: index)],
    )
