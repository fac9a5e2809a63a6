"""Lets a batch open a transaction in a partition only once the coordinator has confirmed that the partition takes part.

Otherwise a late batch would open one that nobody is going to end. The batches behind it wait in order. A marker that
arrives meanwhile shows in the transaction's number, and voids the answer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.memory import Reservation
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.transactions.peers import TransactionPeers
from skidway.broker.node.writes import Acks, Write
from skidway.broker.storage.producers import SequenceRule
from skidway.broker.storage.transactions import Opened
from skidway.coordinator.metadata.image import PartitionKey
from skidway.coordinator.transactions import Participant, Protocol, Transaction, Verified
from skidway.wire.batch import TRANSACTIONAL, BatchHeader
from skidway.wire.errors import Code, Fault
from skidway.wire.markers import is_later

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

VERIFY_SECONDS = 5.0

_REFUSALS_KEPT = 1024


class _Waiting(NamedTuple):
    batch: bytes
    header: BatchHeader
    sequences: SequenceRule
    write: Write


@dataclass(slots=True)
class _Queue:
    """One transaction's batches for one partition."""

    leader: LeaderReplica
    memory: Reservation
    batches: list[_Waiting] = field(default_factory=list)


class Verifier:
    def __init__(self, node: Node, peers: TransactionPeers) -> None:
        self._node = node
        self._peers = peers
        self._queues: dict[tuple[LeaderReplica, Transaction], _Queue] = {}
        self._unasked: dict[tuple[Transaction, Protocol], list[_Queue]] = {}
        # A log takes any sequence from a V1 producer that it does not know, so one sent behind a refused batch could
        # overtake it. This has the sequence with which each such producer must begin.
        self._refused: dict[tuple[PartitionKey, Transaction], int] = {}

    def append(
        self,
        leader: LeaderReplica,
        batch: bytes,
        header: BatchHeader,
        acks: Acks,
        sequences: SequenceRule,
        claim: TransactionClaim | None,
    ) -> Write:
        """For a batch that is transactional, is claimed to be, or comes from a producer with an open transaction."""
        claim = _checked(claim, header, acks)
        transaction = Transaction(claim.transactional_id, header.producer_id, header.producer_epoch)
        if claim.sequence_gaps:
            sequences = SequenceRule(header.base_sequence, gaps=True)
        queue = self._queues.get((leader, transaction))
        if queue is None:
            opened = leader.log.state.transactions.open.get(header.producer_id)
            if opened is not None and opened.epoch == header.producer_epoch:
                return self._store(leader, batch, header, sequences)
            queue = self._queues[leader, transaction] = _Queue(leader, self._node.memory.requests.reserve())
            key = transaction, claim.protocol
            if key not in self._unasked:  # The rest of the request's partitions join before the task begins.
                self._node.tasks.spawn(self._verify(*key))
            self._unasked.setdefault(key, []).append(queue)
        if claim.sequence_gaps and any(each.header.base_sequence == header.base_sequence for each in queue.batches):
            # Whether it repeats that one's records is checked against the log.
            raise _busy("an earlier request with this sequence is still waiting for that")
        if claim.protocol is Protocol.V2 and not claim.sequence_gaps:
            sequences = SequenceRule(0)
        queue.batches.append(_Waiting(batch, header, sequences, Write(leader.name, -1, -1)))
        queue.memory.resize(queue.memory.size + len(batch))
        return queue.batches[-1].write

    async def _verify(self, transaction: Transaction, protocol: Protocol) -> None:
        queues = self._unasked.pop((transaction, protocol))
        counts = [len(queue.batches) for queue in queues]
        participants = frozenset(Participant(*queue.leader.key) for queue in queues)
        answer: Verified | Fault = _busy("this broker is stopping")
        try:
            deadline = self._node.env.now() + VERIFY_SECONDS
            answer = await self._peers.verify(transaction, participants, protocol, deadline)
            if stuck := [queue.leader for queue in queues if _other_transaction(queue.leader, transaction)]:
                # A leader that was replaced without knowing it has missed the marker, and must not say that it hangs.
                partitions = self._node.partitions
                await partitions.confirm_leadership()
                if any(map(partitions.may_be_replaced, stuck)):
                    answer = _busy("another broker may lead the partition by now")
        except Fault as fault:
            answer = _busy(fault.message) if fault.code.retriable or fault.outcome_unknown else fault
        finally:
            for queue, asked_for in zip(queues, counts, strict=True):
                del self._queues[queue.leader, transaction]
                queue.memory.release()
                self._release(queue, transaction, _objection(queue.leader, transaction, answer), asked_for)

    def _release(self, queue: _Queue, transaction: Transaction, objection: Fault | None, asked_for: int) -> None:
        key = queue.leader.key, transaction
        first = self._refused.pop(key, None)
        for place, (batch, header, sequences, write) in enumerate(queue.batches):
            if objection is not None and place == asked_for:  # Under V1, these may be of the next transaction.
                objection = _busy("the coordinator was asked before it came")
            if first is not None and sequences.first is None:
                sequences = SequenceRule(min(first, header.base_sequence))
            try:
                if objection is not None or write.done:
                    raise objection or _busy("its sender has given up")
                self._store(queue.leader, batch, header, sequences, write)
                first = None
            except Fault as fault:
                write.finish(fault)
                first = header.base_sequence if first is None else min(first, header.base_sequence)
        if first is not None:
            self._refused[key] = first
            if len(self._refused) > _REFUSALS_KEPT:
                del self._refused[next(iter(self._refused))]

    def _store(
        self, leader: LeaderReplica, batch: bytes, header: BatchHeader, rule: SequenceRule, write: Write | None = None
    ) -> Write:
        end = leader.log.end_offset
        write = leader.append(batch, header, Acks.ALL, rule, write)
        if records := leader.log.end_offset - end:
            self._node.meters.written(leader.topic.name, records, len(batch))
        return write


def _checked(claim: TransactionClaim | None, header: BatchHeader, acks: Acks) -> TransactionClaim:
    is_transactional = header.attributes & TRANSACTIONAL
    if claim is None and not is_transactional:
        raise Fault(
            Code.INVALID_TRANSACTION_STATE,
            f"producer {header.producer_id} has a transaction open here, and this batch is not part of it: commit or "
            "abort first",
        )
    if claim is None or not is_transactional or header.producer_id < 0:
        raise Fault(
            Code.INVALID_RECORD,
            "the batch was refused: one in a transaction needs attribute 0x10, a producer id and a request that names "
            "the transactional id, and any other batch needs a request that names none",
        )
    if acks is not Acks.ALL:
        raise Fault(Code.INVALID_ARGUMENT, "a transaction's writes must wait for all in-sync replicas: use acks=all")
    return claim


def _objection(leader: LeaderReplica, transaction: Transaction, answer: Verified | Fault) -> Fault | None:
    if leader.resigned:
        return Fault(Code.NOT_LEADER, f"the leader of {leader.name} has changed, so this try was refused: try again")
    if isinstance(answer, Fault):
        return answer
    name, producer_id, _ = transaction
    if Participant(*leader.key) in answer.strangers:
        return Fault(
            Code.INVALID_TRANSACTION_STATE,
            f"{leader.name} is not part of an open transaction of {name!r}: add it before writing to it",
        )
    marker = leader.log.state.transactions.markers.get(producer_id)
    if marker is not None and not is_later(answer.number, marker.number):
        return _busy("it ended meanwhile")
    if (opened := _other_transaction(leader, transaction)) is not None:
        return Fault(
            Code.INVALID_TRANSACTION_STATE,
            f"another transaction of {name!r} hangs in {leader.name} from offset {opened.first_offset}, as after a "
            "forced election: abort this one, which aborts that one too",
        )
    return None


def _other_transaction(leader: LeaderReplica, transaction: Transaction) -> Opened | None:
    opened = leader.log.state.transactions.open.get(transaction.producer_id)
    return opened if opened is not None and opened.epoch != transaction.epoch else None


def _busy(cause: str) -> Fault:
    return Fault(
        Code.TRANSACTION_BUSY, f"the batch's transaction could not be verified, so this try was refused: {cause}"
    )
