"""How a transactional id is stored in the transactions topic, and its parts as messages between nodes.

One record holds all that is known of an id, so compaction changes nothing that a coordinator reads.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from google.protobuf.message import DecodeError

from skidway.coordinator.state_machine import StateRecord
from skidway.coordinator.transactions.model import Entry, Outcome, Participant, Producer, Transaction, TransactionState
from skidway.internal.v1 import transaction_peer_pb2 as peer_pb
from skidway.internal.v1 import transaction_state_pb2 as pb
from skidway.v1 import broker_pb2, transaction_pb2
from skidway.wire.errors import Code, Fault

_VERSION = b"\x01"

PROBE = StateRecord(_VERSION, _VERSION)


def encode(transactional_id: str, entry: Entry | None) -> StateRecord:
    key = _VERSION + transactional_id.encode()
    if entry is None:
        return StateRecord(key, None)
    value = pb.StoredTransaction(
        producer=pb.StoredProducer(id=entry.producer.id, epoch=entry.producer.epoch),
        previous=entry.previous and pb.StoredProducer(id=entry.previous.id, epoch=entry.previous.epoch),
        timeout_ms=entry.timeout_ms,
        state=transaction_pb2.TransactionState.ValueType(entry.state),
        number=entry.number,
        participants=participants_message(entry.participants),
        outcome=entry.outcome and outcome_message(entry.outcome),
        opened_ms=entry.opened_ms,
        changed_ms=entry.changed_ms,
        takeovers=entry.takeovers,
        abort_reason=entry.abort_reason,
    )
    return StateRecord(key, _VERSION + value.SerializeToString())


def decode(record: StateRecord) -> tuple[str, Entry | None]:
    """The id is empty for a record that holds no state. Raises rather than guess at one that cannot be read."""
    try:
        transactional_id = _body(record.key).decode()
        if not transactional_id or record.value is None:
            return transactional_id, None
        stored = pb.StoredTransaction.FromString(_body(record.value))
        return transactional_id, Entry(
            producer=Producer(stored.producer.id, stored.producer.epoch),
            previous=Producer(stored.previous.id, stored.previous.epoch) if stored.HasField("previous") else None,
            timeout_ms=stored.timeout_ms,
            state=TransactionState(stored.state),
            number=stored.number,
            participants=participants_from(stored.participants),
            outcome=outcome_from(stored.outcome) if stored.HasField("outcome") else None,
            opened_ms=stored.opened_ms,
            changed_ms=stored.changed_ms,
            takeovers=tuple(stored.takeovers),
            abort_reason=stored.abort_reason,
        )
    except (DecodeError, ValueError) as error:
        raise Fault(Code.LOG_DAMAGED, f"a record of the transactions topic cannot be decoded: {error}") from error


def _body(stored: bytes) -> bytes:
    if stored[:1] > _VERSION:
        raise Fault(
            Code.INTERNAL,
            f"the transactions topic holds a record of format {stored[0]}, and this release reads only format "
            f"{_VERSION[0]}: upgrade this broker",
        )
    if stored[:1] != _VERSION:
        raise ValueError("it has no format version")
    return stored[1:]


def transaction_message(transaction: Transaction) -> broker_pb2.Transaction:
    transactional_id, producer_id, epoch = transaction
    return broker_pb2.Transaction(transactional_id=transactional_id, producer_id=producer_id, epoch=epoch)


def transaction_from(message: broker_pb2.Transaction) -> Transaction:
    return Transaction(message.transactional_id, message.producer_id, message.epoch)


def participants_message(participants: Iterable[Participant]) -> peer_pb.Participants:
    message = peer_pb.Participants()
    for topic_id, some in groupby(sorted(participants), key=attrgetter("topic_id")):
        if topic_id:
            message.topics.add(topic_id=topic_id, partitions=[participant.partition for participant in some])
        else:
            message.groups.extend(participant.group for participant in some)
    return message


def participants_from(message: peer_pb.Participants) -> frozenset[Participant]:
    partitions = [Participant(topic.topic_id, index) for topic in message.topics for index in topic.partitions]
    return frozenset([*partitions, *(Participant(group=group) for group in message.groups)])


def outcome_message(outcome: Outcome) -> peer_pb.Outcome:
    return peer_pb.Outcome(**outcome._asdict())


def outcome_from(message: peer_pb.Outcome) -> Outcome:
    return Outcome(message.producer_id, message.epoch, message.marker_epoch, message.number, message.committed)
