"""The limits on transactions, and the checks that refuse a request before it changes anything."""

from __future__ import annotations

from collections.abc import Collection

from skidway.coordinator.groups.limits import check_name
from skidway.coordinator.transactions.model import Participant
from skidway.v1 import broker_pb2
from skidway.wire.errors import Code, Fault

MAX_IDS_PER_SHARD = 10_000
MAX_PARTITIONS = 5000
MAX_GROUPS = 100
LAST_EPOCH = 32766
"""That a producer is given. Epochs have 16 bits, and its transaction's markers need the one after it."""
SKIP_AFTER_LOAD = 4096
"""By how much an id's epoch and transaction number first rise under a new coordinator. A power cut may have taken its
latest records, and the partitions would refuse a transaction that is not later than those which they have seen."""
IDLE_SECONDS = 7 * 86_400.0

DEFAULT_TIMEOUT_MS = 60_000
MAX_TIMEOUT_MS = 900_000
_TIMEOUTS_MS = range(100, MAX_TIMEOUT_MS + 1)


def check_transactional_id(name: str) -> None:
    check_name("transactional id", name)


def check_transaction(message: broker_pb2.Transaction) -> None:
    check_transactional_id(message.transactional_id)
    if message.producer_id < 0 or not 0 <= message.epoch < 2**15:
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"no transaction has producer id {message.producer_id} and epoch {message.epoch}: pass on the Transaction "
            "that the last InitTransactions, CommitTransaction or AbortTransaction returned",
        )


def check_timeout(timeout_ms: int) -> None:
    if timeout_ms not in _TIMEOUTS_MS:
        raise Fault(
            Code.INVALID_TRANSACTION_TIMEOUT,
            f"a transaction timeout of {timeout_ms} ms is not allowed: use {_TIMEOUTS_MS[0]} to {_TIMEOUTS_MS[-1]:,}",
        )


def check_room(transactional_id: str, count: int) -> None:
    if count >= MAX_IDS_PER_SHARD:
        raise Fault(
            Code.LIMIT_EXCEEDED,
            f"transactional id {transactional_id!r} cannot be created: its partition of the transactions topic holds "
            f"{count:,} ids, which is the limit; give a producer the same id at each start, as an unused one is kept "
            "for 7 days",
        )


def check_participants(participants: Collection[Participant]) -> None:
    if len(participants) <= min(MAX_GROUPS, MAX_PARTITIONS):
        return
    groups = sum(bool(participant.group) for participant in participants)
    for what, count, limit in [
        ("groups", groups, MAX_GROUPS),
        ("partitions", len(participants) - groups, MAX_PARTITIONS),
    ]:
        if count > limit:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"the transaction would cover {count:,} {what}, and the limit is {limit:,}: commit more often",
            )
