"""What the requests about transactions share."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import KafkaTransactionOperations, OldConnection, Protocol, TransactionState
from skidway.wire.errors import Code, Fault

STATES = {
    TransactionState.EMPTY: "Empty",
    TransactionState.OPEN: "Ongoing",
    TransactionState.COMMITTING: "PrepareCommit",
    TransactionState.ABORTING: "PrepareAbort",
    TransactionState.COMMITTED: "CompleteCommit",
    TransactionState.ABORTED: "CompleteAbort",
}


def transactions(session: Session) -> KafkaTransactionOperations:
    """For a request that clients send only to a coordinator, which shows that the advertised address works."""
    session.advertised.was_reached = True
    return session.operations.kafka_transactions


def transaction_error(
    session: Session, name: str, fault: Fault, *, knows_fenced: bool, protocol: Protocol = Protocol.V1
) -> Error:
    """These replies have no room for a message, so what a client cannot get over by itself is logged.

    `knows_fenced` says whether the request's version has PRODUCER_FENCED.
    """
    if isinstance(fault, OldConnection):
        raise Hangup(f"it tried to end a transaction, but {fault}")
    if fault.code is Code.TRANSACTION_BUSY:
        return Error.CONCURRENT_TRANSACTIONS
    if not fault.code.retriable:
        session.log_refusal("refused a Kafka producer", fault.message, transactional_id=name[:300])
    if fault.code is Code.TRANSACTION_ABORTED and protocol is Protocol.V2:
        return Error.TRANSACTION_ABORTABLE
    if fault.code in (Code.PRODUCER_FENCED, Code.TRANSACTION_ABORTED) and knows_fenced:
        return Error.PRODUCER_FENCED
    return group_error(fault)
