"""Models of transactional producers. Each step is repeated until it has a definite answer, as real clients do.

A step is a function of a node, so that a story or a seed can also send it again much later.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from skidway.broker.gateway.forwarding.partitions import Batch
from skidway.broker.node.node import Node
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.writes import Acks
from skidway.coordinator.groups import Offset, Verification
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from skidway.coordinator.transactions import Participant, Protocol, Transaction
from skidway.coordinator.transactions.records import transaction_from, transaction_message
from skidway.v1 import broker_pb2, group_pb2
from skidway.v1 import transaction_pb2 as pb
from skidway.wire.batch import TRANSACTIONAL, BatchHeader, assemble
from skidway.wire.errors import Code, Fault
from skidway.wire.records import encode_record
from tests.simulation.clients import Client
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.ledger import Ledger
from tests.simulation.network import CLIENTS
from tests.simulation.transactions.history import Attempt, History, Written

SECONDS = 2.0
Step = Callable[[Node], object]

_ENDED = (Code.TRANSACTION_ABORTED, Code.STALE_PRODUCER_EPOCH)


class TransactionalProducer(Client):
    """Speaks gRPC's protocol, through any broker. With `unary`, it writes with `Produce`, one request at a time."""

    protocol = Protocol.V2

    def __init__(
        self, cluster: Cluster, history: History, name: str, host: int = CLIENTS, *, timeout_ms=20_000, unary=False
    ) -> None:
        super().__init__(cluster, host)
        self.name = name
        self.transaction: Transaction | None = None
        """None until `init`, and once it is fenced."""
        self.has_rival = False
        self.sent: list[Step] = []
        self._history = history
        self._timeout_ms = timeout_ms
        self._unary = unary
        self._sequences: Counter[Ledger] = Counter()

    async def init(self) -> None:
        self.transaction = None
        while self.transaction is None:
            request_id = f"start-{next(self.cluster.serials)}"
            answer = await self.persist(partial(self._init, request_id))
            if isinstance(answer, Fault):
                await self.back_off()
            else:
                self.transaction = answer
        self._sequences.clear()

    def begin(self) -> Attempt:
        return self._history.begin(self.transaction)

    def batch(self, attempt: Attempt, ledger: Ledger, keys: Sequence[bytes | None] = (None,), size: int = 8) -> Step:
        records = [self._history.new_record(attempt, ledger, key, size) for key in keys]
        sequence = self._sequences[ledger]
        self._sequences[ledger] += len(records)
        if self._unary:
            return partial(self._produce, records, next(self.cluster.serials), self.cluster.wall_ms)
        return partial(self._send_batch, records, sequence, self.cluster.wall_ms)

    async def write(self, attempt: Attempt, ledger: Ledger, *batches: Step) -> bool:
        """Whether all were acknowledged. Without `batches`, it writes one record."""
        pending = list(batches or [self.batch(attempt, ledger)])
        self.sent += pending
        window = 5 if self.protocol is Protocol.V2 and not self._unary else 1
        while pending:
            node = await self._node_for(ledger)
            leaders = self._leader_epochs(ledger)
            answers = [await call for call in [self.call(node, step) for step in pending[:window]]]
            if isinstance(answers[0], Exception):  # A later one may only have overtaken those before it.
                # A leader that was replaced without knowing it has missed the batches before this one.
                may_see_a_gap = ledger.expires or len(leaders | self._leader_epochs(ledger)) > 1
                if self._is_final(answers[0], *([Code.OUT_OF_ORDER_SEQUENCE] if may_see_a_gap else [])):
                    return False
                await self.back_off()
            while answers and not isinstance(answers[0], Exception):
                del answers[0], pending[0]
        return True

    def commit_step(self, attempt: Attempt, commits: Sequence[group_pb2.CommitRequest] = ()) -> Step:
        self._history.asks_to_commit(attempt)
        return partial(self._commit, attempt, commits)

    def abort_step(self, attempt: Attempt) -> Step:
        return partial(self._abort, attempt)

    async def commit(self, attempt: Attempt, commits: Sequence[group_pb2.CommitRequest] = ()) -> bool | None:
        """None if it was fenced, and so does not know."""
        answer = await self.persist(self.commit_step(attempt, commits))
        if isinstance(answer, Fault) and answer.code is Code.TRANSACTION_ABORTED:
            await self.abort(attempt)
            return False
        self._go_on(answer)
        return True if self.transaction else None

    async def abort(self, attempt: Attempt) -> None:
        self._go_on(await self.persist(self.abort_step(attempt)))

    async def persist(self, step: Step):
        """The answer, or a refusal that trying again cannot cure."""
        self.sent.append(step)
        while isinstance(answer := await self.call(await self._node_for(None), step), Exception):
            if self._is_final(answer):
                break
            await self.back_off()
        return answer

    def _leader_epochs(self, ledger: Ledger) -> set[int]:
        """The present one, and those in which any node believes that it leads."""
        nodes = [machine.node for machine in self.cluster.machines.values() if machine.node]
        believed = {leader.epoch for node in nodes if (leader := node.replicas.leaders.get(ledger.key))}
        return believed | {ledger.topic.partitions[ledger.index].leader_epoch}

    def _go_on(self, answer: Transaction | Fault) -> None:
        self.transaction = None if isinstance(answer, Fault) else answer
        self._sequences.clear()

    def _is_final(self, answer: Exception, *codes: Code) -> bool:
        ledgers = self.cluster.checker.ledgers.values()
        codes += (*_ENDED, *([Code.PRODUCER_FENCED] if self.has_rival else []))
        codes += (Code.LOG_DAMAGED,) if any(ledger.exposure.has_damage for ledger in ledgers) else ()
        if not self._history.is_promised:
            codes = tuple(code for code in Code if code is not Code.INTERNAL)
        if isinstance(answer, Fault) and f"the cluster is at level {FIRST_LEVEL}" in answer.message:
            return False
        self.expect(answer, *codes)
        return isinstance(answer, Fault) and not answer.code.retriable and answer.code is not Code.UNKNOWN_TOPIC

    async def _node_for(self, ledger: Ledger | None) -> int:
        return self.rng.choice(list(self.cluster.machines))

    # These run on a node.

    async def _init(self, request_id: str, node: Node) -> Transaction:
        request = pb.InitTransactionsRequest(
            transactional_id=self.name, transaction_timeout_ms=self._timeout_ms, request_id=request_id
        )
        response = await gateway_of(node).transactions.init(request, node.env.now() + SECONDS)
        self._history.saw_init(transaction := transaction_from(response.transaction))
        return transaction

    async def _send_batch(self, records: list[Written], sequence: int, timestamp_ms: int, node: Node) -> int:
        (name, producer_id, epoch), ledger, count = records[0].attempt.transaction, records[0].ledger, len(records)
        times = timestamp_ms, timestamp_ms
        header = BatchHeader(0, 0, 0, TRANSACTIONAL, count - 1, *times, producer_id, epoch, sequence, count)
        data = assemble(header, b"".join(encode_record(n, 0, r.key, r.name) for n, r in enumerate(records)))
        deadline, claim = node.env.now() + SECONDS, TransactionClaim(name, self.protocol)
        (write,) = await gateway_of(node).partitions.produce(
            [Batch(ledger.topic.name, ledger.index, data)],
            Acks.ALL,
            deadline,
            leader_only=self.protocol is Protocol.V1,
            claim=claim,
        )
        await write.wait(deadline)
        self._history.saw_acknowledged(records, write.base_offset)
        return write.base_offset

    async def _produce(self, records: list[Written], sequence: int, timestamp_ms: int, node: Node) -> int:
        ledger = records[0].ledger
        request = broker_pb2.ProduceRequest(
            topic=ledger.topic.name,
            records=[
                {"key": r.key, "value": r.name, "partition": ledger.index, "timestamp_ms": timestamp_ms}
                for r in records
            ],
            transaction=transaction_message(records[0].attempt.transaction),
            sequence=sequence,
        )
        offset = (await gateway_of(node).records.produce(request, node.env.now() + SECONDS)).results[0].offset
        self._history.saw_acknowledged(records, offset)
        return offset

    async def _commit(self, attempt: Attempt, commits: Sequence[group_pb2.CommitRequest], node: Node) -> Transaction:
        request = pb.CommitTransactionRequest(transaction=transaction_message(attempt.transaction), commits=commits)
        try:
            response = await gateway_of(node).transactions.commit(request, node.env.now() + SECONDS)
        except Fault as fault:
            if fault.code is Code.TRANSACTION_ABORTED:
                self._history.saw_verdict(attempt, False)
            raise
        self._history.saw_verdict(attempt, True)
        return transaction_from(response.next)

    async def _abort(self, attempt: Attempt, node: Node) -> Transaction:
        request = pb.AbortTransactionRequest(transaction=transaction_message(attempt.transaction))
        response = await gateway_of(node).transactions.abort(request, node.env.now() + SECONDS)
        self._history.saw_verdict(attempt, False)
        return transaction_from(response.next)


class V1Producer(TransactionalProducer):
    """Speaks Kafka's first protocol, to leaders and coordinators. Every try comes on a new connection."""

    protocol = Protocol.V1

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self._current: Attempt | None = None
        self._in_doubt = False

    def begin(self) -> Attempt:
        earlier = self._current
        self._current, self._in_doubt = super().begin(), False
        self._current.excused = bool(earlier and earlier.excused and earlier.transaction == self.transaction)
        return self._current

    async def add(self, attempt: Attempt, participant: Participant) -> bool:
        async def add(connection: int, node: Node):
            asked = attempt.transaction, frozenset([participant]), node.env.now() + SECONDS
            return await node.transactions.coordinator.enlist(*asked, connection=connection)

        return not isinstance(await self._persist_on_new_connections(add), Fault)

    async def write(self, attempt: Attempt, ledger: Ledger, *batches: Step) -> bool:
        is_written = await self.add(attempt, Participant(*ledger.key)) and await super().write(
            attempt, ledger, *batches
        )
        self._in_doubt |= not is_written
        return is_written

    async def commit(self, attempt: Attempt, commits: Sequence[group_pb2.CommitRequest] = ()) -> bool | None:
        for commit in commits:
            is_added = await self.add(attempt, Participant(group=commit.group))
            if not is_added or not await self._stage(attempt, commit):
                self._in_doubt = True
                await self.abort(attempt)
                return False if self.transaction else None
        self._history.asks_to_commit(attempt)
        if isinstance(await self._persist_on_new_connections(partial(self.end, attempt, True)), Fault):
            self.transaction = None
        return True if self.transaction else None

    async def abort(self, attempt: Attempt) -> None:
        """After an error it gets a new epoch, as Kafka's clients do, since a write may still be on its way."""
        answer = await self._persist_on_new_connections(partial(self.end, attempt, False))
        if not isinstance(answer, Fault) and (self._in_doubt or any(r.offset is None for r in attempt.records)):
            self._go_on(await self._persist_on_new_connections(partial(self._init_as, attempt.transaction)))
        elif isinstance(answer, Fault):
            self.transaction = None

    async def end(self, attempt: Attempt, commit: bool, connection: int, node: Node) -> Transaction:
        coordinator, current = node.transactions.coordinator, self._current
        if current is not attempt and current.transaction == attempt.transaction and self._may_pass(node, connection):
            current.excused = True
        await coordinator.end(
            attempt.transaction, commit, self.protocol, node.env.now() + SECONDS, connection=connection
        )
        self._history.saw_verdict(attempt, commit)
        return attempt.transaction

    def _may_pass(self, node: Node, connection: int) -> bool:
        """A coordinator knows a request to be late only once the producer has come to it on a newer connection."""
        entry = node.transactions.coordinator._shard_of(self.name).peek(lambda shard: shard._entries.get(self.name))
        return entry is not None and entry.connection <= connection

    async def _stage(self, attempt: Attempt, commit: group_pb2.CommitRequest) -> bool:
        async def stage(node: Node) -> bool:
            deadline, group = node.env.now() + SECONDS, frozenset([Participant(group=commit.group)])
            verified = await node.transactions.peers.verify(attempt.transaction, group, self.protocol, deadline)
            if verified.strangers:
                return False
            verification = Verification(*attempt.transaction[1:], verified.number)
            offsets = [Offset(o.topic, o.partition, o.offset) for o in commit.offsets]
            await node.groups.stage(
                verification, commit.group, commit.member_id, commit.member_epoch, offsets, deadline
            )
            return True

        while isinstance(answer := await self.call(await self.find_coordinator(commit.group), stage), Exception):
            if self._is_final(answer, Code.FENCED_MEMBER):
                return False
            await self.back_off()
        return answer

    async def _persist_on_new_connections(self, step):
        while True:
            numbered = partial(step, next(self.cluster.serials))
            answer = await self.call(await self._node_for(None), numbered)
            if not isinstance(answer, Exception) or self._is_final(answer):
                return answer
            await self.back_off()

    def _is_final(self, answer: Exception, *codes: Code) -> bool:
        """A late request can open or end a transaction, or raise the epoch, behind this producer's back."""
        return super()._is_final(answer, *codes, Code.INVALID_TRANSACTION_STATE, Code.PRODUCER_FENCED)

    async def _node_for(self, ledger: Ledger | None) -> int:
        if ledger is not None:
            return await self.find_leader(ledger)
        return await self.ask_anyone(lambda node: node.transactions.coordinator.find(self.name, node.env.now() + 1), 1)

    async def _init(self, request_id: str, node: Node) -> Transaction:
        return await self._init_as(None, 0, node)

    async def _init_as(self, claimed: Transaction | None, connection: int, node: Node) -> Transaction:
        transaction = await node.transactions.coordinator.init(
            self.name,
            self._timeout_ms,
            node.env.now() + SECONDS,
            claimed=claimed and claimed.producer,
            connection=connection,
        )
        self._history.saw_init(transaction)
        return transaction
