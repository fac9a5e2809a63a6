"""A seeded run's transactions: producers that commit, abort, stall and fence each other, and a copying pipeline."""

from __future__ import annotations

import asyncio
from collections import Counter

from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.v1 import group_pb2
from skidway.v1 import transaction_pb2 as pb
from skidway.wire.errors import Code, Fault
from tests.simulation.cluster import RECOVERY_SECONDS, Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.ledger import TRANSACTIONAL_PREFIX, Ledger
from tests.simulation.loop import Violation
from tests.simulation.transactions.history import Attempt, History
from tests.simulation.transactions.producers import SECONDS, TransactionalProducer, V1Producer
from tests.simulation.transactions.reading import GROUP, CommittedReader, check_at_rest, transactional_ledgers

_COMPACTED = {"cleanup.policy": "compact", "delete.retention.ms": "500", "segment.ms": "1000"}
_SECOND_TOPICS = {
    "plain": {},
    "compacted": _COMPACTED,
    "also-compacted": _COMPACTED,
    "bounded": {"retention.bytes": "2000"},
}


class CopyingMember:
    """A member of the copying group. Its input is only the numbers of a topic's partitions and offsets."""

    def __init__(self, producer: TransactionalProducer, topic: str) -> None:
        self._producer = producer
        self._topic = topic
        self.start_again()

    def start_again(self) -> None:
        self.positions: dict[int, int] = {}
        self._id, self._reply = f"copier-{next(self._producer.cluster.serials)}", group_pb2.HeartbeatResponse()

    async def beat(self) -> None:
        producer, reply = self._producer, self._reply
        request = group_pb2.HeartbeatRequest(
            group=GROUP,
            member_id=self._id,
            member_epoch=reply.member_epoch,
            topics=[self._topic],
            owned=[{"topic_id": given.topic_id, "partition": given.partition} for given in reply.assignment],
            session_timeout_ms=1500,
        )
        node = producer.rng.choice(list(producer.cluster.machines))
        answer = await producer.call(node, lambda n: gateway_of(n).groups.heartbeat(request, n.env.now() + SECONDS))
        if isinstance(answer, Fault) and answer.code is Code.FENCED_MEMBER:
            self.start_again()
        elif not isinstance(answer, Exception) and answer.member_epoch >= reply.member_epoch:
            self.positions = {
                p.partition: self.positions.get(p.partition, p.committed_offset) for p in answer.assignment
            }
            self._reply = answer

    def take(self, attempt: Attempt, count: int) -> list[group_pb2.CommitRequest]:
        attempt.inputs = {partition: range(at, at + count) for partition, at in self.positions.items()}
        offsets = [{"topic": self._topic, "partition": p, "offset": r.stop} for p, r in attempt.inputs.items()]
        member = {"member_id": self._id, "member_epoch": self._reply.member_epoch}
        return [group_pb2.CommitRequest(group=GROUP, offsets=offsets, **member)] if offsets else []

    def note_outcome(self, attempt: Attempt, committed: bool | None) -> None:
        if committed is None:
            self.start_again()
        elif committed:
            self.positions.update((partition, inputs.stop) for partition, inputs in attempt.inputs.items())


class TransactionWorkload:
    def __init__(self, cluster: Cluster, hosts: tuple[int, ...]) -> None:
        self._cluster = cluster
        self._hosts = hosts
        self._rng = cluster.fork_rng()
        self.history = History(cluster)
        self._ledgers: list[Ledger] = []
        self._producers: list[asyncio.Task] = []
        self._hurry = asyncio.Event()
        self._is_winding_down = False

    async def start(self) -> None:
        cluster, rng, history = self._cluster, self._rng, self.history
        common = {"segment.bytes": "1024"} | ({"flush.messages": "1"} if rng.random() < 0.3 else {})
        internal = [COMMITS_TOPIC]
        if cluster.checker.image.feature_level > FIRST_LEVEL and rng.random() < 0.95:
            internal.append(TRANSACTIONS_TOPIC)  # Otherwise the first producer has it made, at its full size.
        for name in internal:
            if name not in cluster.checker.image.topics:
                await cluster.create_topic(name, 1, 3, _COMPACTED | common, if_missing=True)
        source, kind = f"{TRANSACTIONAL_PREFIX}first", rng.choice(list(_SECOND_TOPICS))
        await cluster.create_topic(source, rng.choice((1, 2)), 3, common)
        await cluster.create_topic(TRANSACTIONAL_PREFIX + kind, 1, 3, _SECOND_TOPICS[kind] | common)
        self._ledgers = transactional_ledgers(cluster)
        for ledger in self._ledgers:
            cluster.spawn(CommittedReader(cluster, history, ledger, rng.choice(self._hosts)).run())
        copies, are_rivals = rng.random() < 0.6, rng.random() < 0.3
        for number, host in enumerate(self._hosts):
            options = {"timeout_ms": rng.choice((500, 2000, 5000))}
            model = rng.choice((TransactionalProducer, TransactionalProducer, V1Producer))
            if model is TransactionalProducer:
                options["unary"] = rng.random() < 0.3
            producer = model(cluster, history, f"producer-{0 if are_rivals else number}", host, **options)
            producer.has_rival = are_rivals
            self._producers.append(
                cluster.spawn(self._run(producer, CopyingMember(producer, source) if copies else None))
            )

    def surge(self) -> None:
        self._hurry.set()
        if self._rng.random() < 0.1:
            self._cluster.client.call(self._rng.choice(list(self._cluster.machines)), self._abort_as_an_operator)

    def wind_down(self) -> None:
        self._is_winding_down = True

    async def check(self) -> None:
        if self._cluster.checker.image.feature_level == FIRST_LEVEL:
            if self.history.attempts or TRANSACTIONS_TOPIC in self._cluster.checker.image.topics:
                raise Violation("early feature", "a transaction has begun at level 1")
            return
        _, stuck = await asyncio.wait(self._producers, timeout=RECOVERY_SECONDS)
        if stuck:
            raise Violation("no recovery", "a transactional producer cannot finish")
        await asyncio.sleep(5)  # For the requests that are still on their way.
        await check_at_rest(self._cluster, self.history)

    def totals(self) -> Counter[str]:
        history = self.history
        outcomes = Counter(attempt.committed for attempt in history.attempts)
        return Counter(
            {
                "seeds with transactions": 1,
                "seeds with transactions within the guarantee": int(history.is_promised),
                "transactions committed": outcomes[True],
                "transactions aborted": outcomes[False],
                "transactions without a verdict": outcomes[None],
                "transactions excused under V1": sum(attempt.excused for attempt in history.attempts),
                "records read as committed": history.records_read,
            }
        )

    async def _run(self, producer: TransactionalProducer, member: CopyingMember | None) -> None:
        rng = producer.rng
        while not self._is_winding_down:
            if producer.transaction is None:
                await producer.init()
            if member is not None:
                await member.beat()
            await self._transact(producer, member)
            if not isinstance(producer, V1Producer) and rng.random() < 0.3:
                self._cluster.spawn(self._repeat_late(producer, rng.choice(producer.sent[-6:])))
            self._hurry.clear()
            timer = self._cluster.scheduler.world.call_later(rng.random() * rng.choice((0.1, 1.0)), self._hurry.set)
            await self._hurry.wait()
            timer.cancel()

    async def _transact(self, producer: TransactionalProducer, member: CopyingMember | None) -> None:
        rng, attempt = producer.rng, producer.begin()
        commits = member.take(attempt, rng.randint(1, 3)) if member else []
        is_written = True
        for ledger in rng.sample(self._ledgers, rng.randint(1, len(self._ledgers))):
            batches = [
                producer.batch(attempt, ledger, self._keys(ledger), rng.choice((8, 250)))
                for _ in range(rng.choice((1, 1, 3)))
            ]
            if not (is_written := await producer.write(attempt, ledger, *batches)):
                break
            if rng.random() < 0.08:
                await asyncio.sleep(rng.random() * 2)
        fate, committed = rng.random(), None
        if fate < 0.08:  # Its process dies, perhaps with a commit on its way.
            if is_written and not isinstance(producer, V1Producer) and rng.random() < 0.7:
                producer.call(rng.choice(list(self._cluster.machines)), producer.commit_step(attempt, commits))
            producer.transaction = None
        elif is_written and fate < 0.75:
            committed = await producer.commit(attempt, commits)
        else:
            await producer.abort(attempt)
            committed = False
        if member is not None:
            member.note_outcome(attempt, committed)

    def _keys(self, ledger: Ledger) -> list[bytes | None]:
        rng = self._rng
        return [b"k%d" % rng.randrange(8) if ledger.topic.config.compacts else None for _ in range(rng.randint(1, 2))]

    async def _repeat_late(self, producer: TransactionalProducer, step) -> None:
        await asyncio.sleep(producer.rng.random() * producer.rng.choice((0.1, 1.0)))
        await producer.call(producer.rng.choice(list(self._cluster.machines)), step)

    async def _abort_as_an_operator(self, node) -> None:
        requests, deadline = gateway_of(node).transactions, node.env.now() + SECONDS
        for each in (await requests.list_open(pb.ListOpenTransactionsRequest(), deadline)).transactions:
            if each.hanging and self.history.is_promised:
                raise Violation("hanging", f"an operator is told that this hangs: {each}")
        for each in (await requests.list_ids(pb.ListTransactionsRequest(unfinished=True), deadline)).transactions:
            await requests.force_abort(pb.ForceAbortRequest(transaction=each.transaction), deadline)
