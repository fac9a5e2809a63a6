"""AddPartitionsToTxn: under V1, partitions join a transaction before they are written to, all or none.

From version 4 a request may name several transactions. Kafka keeps those versions for its brokers.
"""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import transaction_error, transactions
from skidway.broker.operations import Transaction, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.add_partitions_to_txn import (
    AddPartitionsToTxnPartitionResult,
    AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse,
    AddPartitionsToTxnResult,
    AddPartitionsToTxnTopicResult,
    AddPartitionsToTxnTransaction,
)

_FIRST_WITH_FENCED = 2
_FIRST_WITH_TRANSACTIONS = 4


async def handle(session: Session, request: Request[AddPartitionsToTxnRequest]) -> AddPartitionsToTxnResponse:
    body, version, deadline = request.body, request.version, session.deadline()
    if version >= _FIRST_WITH_TRANSACTIONS:
        results = [
            AddPartitionsToTxnResult(asked.transactional_id, await _add(session, asked, version, deadline))
            async for asked in paced(body.transactions)
        ]
        return AddPartitionsToTxnResponse(results_by_transaction=results)
    one = AddPartitionsToTxnTransaction(
        body.v3and_below_transactional_id,
        body.v3and_below_producer_id,
        body.v3and_below_producer_epoch,
        topics=body.v3and_below_topics,
    )
    return AddPartitionsToTxnResponse(results_by_topic_v3and_below=await _add(session, one, version, deadline))


async def _add(
    session: Session, asked: AddPartitionsToTxnTransaction, version: int, deadline: float
) -> list[AddPartitionsToTxnTopicResult]:
    name, verify_only = asked.transactional_id, asked.verify_only
    transaction = Transaction(name, asked.producer_id, asked.producer_epoch)
    partitions = [(topic.name, index) for topic in asked.topics for index in topic.partitions]
    try:
        refusals = await transactions(session).add_partitions(
            session.caller, transaction, partitions, session.number, deadline, verify_only=verify_only
        )
    except Fault as fault:
        errors, rest = {}, transaction_error(session, name, fault, knows_fenced=version >= _FIRST_WITH_FENCED)
    else:
        errors = {partitions[index]: group_error(fault) async for index, fault in paced(refusals.items())}
        only_strangers = set(errors.values()) <= {Error.INVALID_TXN_STATE}
        rest = Error.NONE if only_strangers else Error.OPERATION_NOT_ATTEMPTED
    return [
        AddPartitionsToTxnTopicResult(
            topic.name,
            [AddPartitionsToTxnPartitionResult(n, errors.get((topic.name, n), rest)) for n in topic.partitions],
        )
        async for topic in paced(asked.topics)
    ]
