"""The methods of Admin that concern transactions, and the values that they return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from skidway.client import _checks as check
from skidway.client._admin.calls import Calls
from skidway.client._admin.descriptions import optional
from skidway.client._errors import InvalidArgumentError
from skidway.client._types import TopicPartition
from skidway.v1 import transaction_pb2 as pb

TransactionState = Literal["empty", "open", "committing", "aborting", "committed", "aborted", "unknown"]

_STATES: dict[int, TransactionState] = {
    pb.TRANSACTION_STATE_EMPTY: "empty",
    pb.TRANSACTION_STATE_OPEN: "open",
    pb.TRANSACTION_STATE_COMMITTING: "committing",
    pb.TRANSACTION_STATE_ABORTING: "aborting",
    pb.TRANSACTION_STATE_COMMITTED: "committed",
    pb.TRANSACTION_STATE_ABORTED: "aborted",
}


@dataclass(frozen=True, slots=True)
class TransactionSummary:
    """A transactional id, with the state of its latest transaction. `age_seconds` is None once that has finished."""

    transactional_id: str
    state: TransactionState
    producer_id: int
    epoch: int
    age_seconds: float | None
    timeout_seconds: float
    coordinator: int


@dataclass(frozen=True, slots=True)
class TransactionDescription(TransactionSummary):
    """The same, with the partitions and groups that do not know the outcome yet."""

    partitions: list[TopicPartition]
    groups: list[str]


@dataclass(frozen=True, slots=True)
class OpenTransaction:
    """A transaction that one partition, or else one group, is waiting for.

    Readers of the partition get nothing from `first_offset` on. No coordinator will end one that is `hanging`.
    """

    transactional_id: str | None
    producer_id: int
    topic: str | None
    partition: int | None
    group: str | None
    first_offset: int | None
    age_seconds: float
    hanging: bool


class TransactionCalls(Calls):
    async def list_transactions(self, *, unfinished: bool = False) -> list[TransactionSummary]:
        """The transactional ids, by name. With `unfinished`, only those whose transaction is open or ending."""
        reply = await self._call(pb.ListTransactionsRequest(unfinished=bool(unfinished)), pb.ListTransactionsResponse)
        return [TransactionSummary(*_summary(each)) for each in reply.transactions]

    async def describe_transaction(self, transactional_id: str) -> TransactionDescription:
        """An id's latest transaction, with the partitions and groups that take part."""
        reply = await self._describe_transaction(transactional_id)
        partitions = [TopicPartition(each.topic, each.partition) for each in reply.participants if not each.group]
        groups = [each.group for each in reply.participants if each.group]
        return TransactionDescription(*_summary(reply.summary), partitions, groups)

    async def list_open_transactions(self, topic: str | None = None) -> list[OpenTransaction]:
        """What each partition and group, or each partition of one topic, is waiting for. The oldest comes first."""
        request = pb.ListOpenTransactionsRequest(topic="" if topic is None else check.text("A topic's name", topic))
        return [_open(each) for each in (await self._call(request, pb.ListOpenTransactionsResponse)).transactions]

    async def abort_transaction(self, transaction: str | OpenTransaction) -> bool:
        """Aborts the open transaction of a transactional id, or a hanging one from `list_open_transactions`.

        Returns False if it was not open. Its producer gets TransactionAbortedError, and can go on with the next.
        """
        request = pb.ForceAbortRequest()
        if not isinstance(transaction, OpenTransaction):
            request.transaction.CopyFrom((await self._describe_transaction(transaction)).summary.transaction)
        elif transaction.hanging:
            request.hanging.producer_id = transaction.producer_id
            where = request.hanging.participant
            where.topic, where.partition = transaction.topic or "", transaction.partition or 0
            where.group = transaction.group or ""
        else:
            raise InvalidArgumentError("This transaction does not hang. Abort it by its transactional id.")
        return (await self._call(request, pb.ForceAbortResponse, writes=True)).aborted

    async def _describe_transaction(self, transactional_id: str) -> pb.DescribeTransactionResponse:
        request = pb.DescribeTransactionRequest(transactional_id=check.text("A transactional id", transactional_id))
        return await self._call(request, pb.DescribeTransactionResponse)


def _summary(each: pb.TransactionSummary) -> tuple[str, TransactionState, int, int, float | None, float, int]:
    name, age = each.transaction, each.age_ms / 1000 if each.HasField("age_ms") else None
    state, timeout = _STATES.get(each.state, "unknown"), each.transaction_timeout_ms / 1000
    return name.transactional_id, state, name.producer_id, name.epoch, age, timeout, each.coordinator


def _open(each: pb.OpenTransaction) -> OpenTransaction:
    where = each.participant
    return OpenTransaction(
        transactional_id=each.transactional_id or None,
        producer_id=each.producer_id,
        topic=where.topic or None,
        partition=where.partition if where.topic else None,
        group=where.group or None,
        first_offset=optional(each, "first_offset"),
        age_seconds=each.age_ms / 1000,
        hanging=each.hanging,
    )
