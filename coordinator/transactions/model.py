"""The values that go into and come out of the transaction coordinator, and the one thing that it stores."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from skidway.v1 import transaction_pb2 as pb
from skidway.wire.errors import Code, Fault


class Protocol(Enum):
    V1 = 1
    """Kafka's first. The producer adds participants itself, and one epoch serves many transactions."""
    V2 = 2
    """KIP-890's, and gRPC's. A write enlists its participant, and every transaction has an epoch of its own."""


class TransactionState(IntEnum):
    """`skidway.v1.TransactionState`. The values are stored."""

    EMPTY = pb.TRANSACTION_STATE_EMPTY
    OPEN = pb.TRANSACTION_STATE_OPEN
    COMMITTING = pb.TRANSACTION_STATE_COMMITTING
    ABORTING = pb.TRANSACTION_STATE_ABORTING
    COMMITTED = pb.TRANSACTION_STATE_COMMITTED
    ABORTED = pb.TRANSACTION_STATE_ABORTED


class Producer(NamedTuple):
    id: int
    epoch: int


class Transaction(NamedTuple):
    """A transaction as its producer names it."""

    transactional_id: str
    producer_id: int
    epoch: int

    @property
    def producer(self) -> Producer:
        return Producer(self.producer_id, self.epoch)


class Participant(NamedTuple):
    """A partition, named by topic id so that nothing carries over to a later topic of the same name; or a group."""

    topic_id: str = ""
    partition: int = 0
    group: str = ""


class Outcome(NamedTuple):
    producer_id: int
    epoch: int
    marker_epoch: int
    number: int
    committed: bool


class Ending(NamedTuple):
    """A decision that its participants must be told, once it is replicated."""

    transactional_id: str
    outcome: Outcome
    participants: frozenset[Participant]


class Verified(NamedTuple):
    number: int
    strangers: frozenset[Participant] = frozenset()
    """Those of the participants asked about that do not take part."""


class TransactionView(NamedTuple):
    transaction: Transaction
    state: TransactionState
    timeout_ms: int
    age_ms: int | None
    participants: frozenset[Participant]


@dataclass(slots=True)
class Entry:
    """All that is known of one transactional id. `StoredTransaction` explains the fields."""

    producer: Producer
    timeout_ms: int
    previous: Producer | None = None
    state: TransactionState = TransactionState.EMPTY
    number: int = 0
    participants: frozenset[Participant] = frozenset()
    outcome: Outcome | None = None
    opened_ms: int = 0
    changed_ms: int = 0
    takeovers: tuple[int, ...] = ()
    abort_reason: str = ""
    # The rest is not stored.
    connection: int = 0
    epoch_step: int = 1
    number_step: int = 1

    @property
    def committed(self) -> bool | None:
        """None unless its latest transaction is decided."""
        if self.state in (TransactionState.EMPTY, TransactionState.OPEN):
            return None
        return self.state in (TransactionState.COMMITTING, TransactionState.COMMITTED)


class Busy(Fault):
    """The same event can succeed once the id's last transaction has reached all its participants."""

    def __init__(self, transactional_id: str) -> None:
        super().__init__(
            Code.TRANSACTION_BUSY,
            f"the last transaction of {transactional_id!r} has yet to end in all its partitions: try again, and if "
            "this lasts, see which they are with `skidway transaction describe`",
        )


class OldConnection(Fault):
    """The client must use a new connection."""

    def __init__(self, transactional_id: str) -> None:
        super().__init__(
            Code.TRANSACTION_BUSY,
            f"the producer of {transactional_id!r} has used a newer connection, so this request may be a late one",
        )


class NeedsProducerId(Exception):
    """Repeat the event with a producer id that has never been used."""
