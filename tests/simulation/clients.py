"""Models of clients. They call the nodes across the faulty network, and tell the ledgers what they see.

An answer counts from the moment that a node gives it, whether or not it gets back to the client.
"""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from skidway.broker.node.log_bounds import delete_records_before
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import FetchDeadline, Position
from skidway.broker.node.writes import Acks
from skidway.coordinator.groups import Assigned, Heartbeat, Partition
from skidway.wire.batch import iter_batches, seal_batch
from skidway.wire.errors import Code, Fault
from skidway.wire.records import encode_record
from tests.simulation.ledger import Ledger, Sent, Stored
from tests.simulation.loop import Violation
from tests.simulation.network import CLIENTS, Call

if TYPE_CHECKING:
    from tests.simulation.cluster import Cluster

MAX_IN_FLIGHT = 5
_DEADLINE_SECONDS = 2.0


@dataclass(eq=False)
class Batch:
    ledger: Ledger
    records: list[Sent]
    data: bytes
    base_offset: int | None = None
    """Once it is acknowledged."""


def make_batch(cluster: Cluster, ledger: Ledger, contents, producer_id: int = -1, sequence: int = -1) -> Batch:
    """`contents` holds a key and a size for each record, or a key and None for a tombstone."""
    records, encoded = [], []
    for delta, (key, size) in enumerate(contents):
        name = (b"r%d" % next(cluster.serials)).ljust(size or 0, b".")
        records.append(
            Sent(name, key, size is None, cluster.now, producer_id, sequence + delta, backdated_ms=cluster.backdate_ms)
        )
        ledger.sent[name] = records[-1]
        encoded.append(encode_record(delta, 0, key, *((None, [("name", name)]) if size is None else (name,))))
    identity = {"producer_id": producer_id, "producer_epoch": 0, "base_sequence": sequence} if producer_id >= 0 else {}
    timestamp_ms = cluster.wall_ms - cluster.backdate_ms
    data = seal_batch(b"".join(encoded), len(records), timestamp_ms, timestamp_ms, **identity)
    return Batch(ledger, records, data)


# These run on a node.


async def produce(batch: Batch, acks: Acks, seconds: float, node: Node) -> int:
    ledger = batch.ledger
    leader = node.partitions.leader(ledger.topic.name, ledger.index, ledger.topic.id)
    write = await node.partitions.produce(ledger.topic.name, ledger.index, batch.data, acks)
    await write.wait(node.env.now() + seconds)
    if acks is Acks.ALL:
        if not leader.resigned and write.next_offset > leader.log.high_watermark:
            raise Violation("early acknowledgement", f"{ledger}: offset {write.base_offset} is above the watermark")
        ledger.saw_acknowledged(batch.records, write.base_offset, leader.epoch)
    return write.base_offset


async def fetch(ledger: Ledger, offset: int | None, seconds: float, node: Node) -> tuple[list[Stored], int]:
    """The records from `offset`, or from the start of the log, and the offset to ask for next."""
    if offset is None:
        offset = node.partitions.leader(ledger.topic.name, ledger.index, ledger.topic.id).log.start_offset
    position = Position(ledger.topic.name, ledger.index, offset, topic_id=ledger.topic.id)
    (fetched,) = await node.partitions.fetch([position], 1, 1 << 20, FetchDeadline(node.env.now() + seconds))
    if fetched.fault is not None:
        raise fetched.fault
    stored = ledger.saw_read(fetched.batches, offset, f"was read from node {node.node_id}")
    return stored, max((header.next_offset for _, header in iter_batches(fetched.batches)), default=offset)


async def latest_offset(ledger: Ledger, node: Node) -> int:
    _, placed = node.partitions.locate(ledger.topic.name, ledger.index, ledger.topic.id)
    offsets = node.partitions.offsets(ledger.topic.name, ledger.index)
    if offsets.fault is not None:
        raise offsets.fault
    if offsets.high_watermark < (reached := ledger.watermark(placed.leader_epoch)):
        raise Violation("offset went back", f"{ledger}: the latest offset is {offsets.high_watermark} after {reached}")
    return offsets.high_watermark


async def confirmed_end(cluster: Cluster, ledger: Ledger, node: Node) -> int:
    """`latest_offset` as the front ends ask for it. Not even a leader that has been replaced may answer too low."""
    reached, is_probed = ledger.watermark(), node.image.feature_level >= 2
    await node.partitions.confirm_leadership()
    end = await latest_offset(ledger, node)
    if end < reached and is_probed and cluster.checker.has_three_voting_replicas(ledger):
        raise Violation("early end", f"{ledger}: node {node.node_id} says that it ends at {end}, after {reached}")
    return end


async def delete_records(cluster: Cluster, ledger: Ledger, offset: int, seconds: float, node: Node) -> int:
    node.partitions.leader(ledger.topic.name, ledger.index, ledger.topic.id)
    ledger.deletable_below = max(ledger.deletable_below, offset)
    start = await delete_records_before(node, ledger.topic.name, ledger.index, offset, node.env.now() + seconds)
    cluster.checker.saw_deletion(ledger, start)
    return start


async def _find_leader(ledger: Ledger, node: Node) -> int | None:
    return node.partitions.locate(ledger.topic.name, ledger.index, ledger.topic.id)[1].leader


async def _new_producer_id(cluster: Cluster, node: Node) -> int:
    producer_id = await node.admin.new_producer_id(node.env.now() + _DEADLINE_SECONDS)
    cluster.checker.saw_producer_id(producer_id)
    return producer_id


class Client:
    def __init__(self, cluster: Cluster, host: int = CLIENTS) -> None:
        self.cluster = cluster
        self.rng = cluster.fork_rng()
        self._host = host

    def call(self, node: int, operation, seconds: float = _DEADLINE_SECONDS) -> asyncio.Future:
        """Its result is the operation's, or else the `Fault`, `ConnectionError` or `TimeoutError`. It never raises."""
        world = self.cluster.scheduler.world
        call, outcome = Call(self.cluster.network, world, "call", self._host, node, operation), world.create_future()
        timer = world.call_later(seconds + 0.2, call.abandon)

        def finish(reply: asyncio.Future) -> None:
            timer.cancel()
            if not outcome.done():
                outcome.set_result(TimeoutError() if reply.cancelled() else reply.result())

        call.reply.add_done_callback(finish)
        return outcome

    async def ask_anyone(self, operation, seconds: float = _DEADLINE_SECONDS):
        """Tries nodes at random until one gives an answer."""
        while True:
            answer = await self.call(self.rng.choice(list(self.cluster.machines)), operation, seconds)
            if answer is not None and not isinstance(answer, Exception):
                return answer
            await self.back_off()

    async def find_leader(self, ledger: Ledger) -> int:
        return await self.ask_anyone(partial(_find_leader, ledger), 0.2)

    async def find_coordinator(self, group: str) -> int:
        return await self.ask_anyone(lambda node: node.groups.find_coordinator(group, node.env.now() + 0.3), 0.3)

    async def new_producer_id(self) -> int:
        return await self.ask_anyone(partial(_new_producer_id, self.cluster))

    async def back_off(self) -> None:
        await asyncio.sleep(0.01 + self.rng.random() * self.rng.choice((0.1, 0.6, 1.2)))

    def expect(self, answer: Exception, *codes: Code) -> None:
        """A client that does nothing wrong gets only errors that trying again can cure."""
        if any(machine.clock_error_ms < 0 for machine in self.cluster.machines.values()):
            codes = (*codes, Code.INVALID_TIMESTAMP)  # From a leader that hears no other clock.
        if isinstance(answer, Fault) and not answer.code.retriable and answer.code not in (Code.UNKNOWN_TOPIC, *codes):
            raise Violation("wrong error", f"{type(self).__name__} got {answer.code.name}: {answer}")


class Writer(Client):
    def __init__(self, cluster: Cluster, ledger: Ledger, host: int = CLIENTS) -> None:
        super().__init__(cluster, host)
        self.ledger = ledger
        self.backlog = 0
        """Batches that it has been told to write, and is not done with."""
        self._wanted = asyncio.Event()

    def write(self, batches: int) -> None:
        self.backlog = min(self.backlog + batches, 2 * MAX_IN_FLIGHT)
        self._wanted.set()

    async def _await_work(self) -> None:
        while not self.backlog:
            self._wanted.clear()
            await self._wanted.wait()

    def _contents(self) -> list[tuple[bytes | None, int | None]]:
        rng, sizes = self.rng, [self.rng.choice((8, 60, 250)) for _ in range(self.rng.randint(1, 3))]
        if not self.ledger.topic.config.compacts:
            return [(None, size) for size in sizes]
        # Some keys are rare, so that a tombstone is often the last word.
        return [(b"k%d" % rng.randrange(rng.choice((4, 16))), None if rng.random() < 0.3 else size) for size in sizes]


class Producer(Writer):
    """Idempotent, with acks=all and up to five batches in flight. It sends each again until it is acknowledged."""

    async def run(self) -> None:
        while True:
            await self._run_as(await self.new_producer_id())

    async def _run_as(self, producer_id: int) -> None:
        ledger, pending, sequence, leader = self.ledger, deque(), 0, None
        # A log takes any sequence from a producer that it does not know, so the first batch must go alone.
        window = 1
        while True:
            await self._await_work()
            while len(pending) < min(window, self.backlog):
                pending.append(make_batch(self.cluster, ledger, self._contents(), producer_id, sequence))
                sequence += len(pending[-1].records)
            leader = leader or await self.find_leader(ledger)
            calls = [self.call(leader, partial(produce, batch, Acks.ALL, _DEADLINE_SECONDS)) for batch in pending]
            answers = [await call for call in calls]
            for batch, answer in zip(pending, answers, strict=True):
                if isinstance(answer, int):
                    batch.base_offset = answer
                else:
                    self.expect(answer, Code.OUT_OF_ORDER_SEQUENCE, Code.UNKNOWN_PARTITION)
            while pending and pending[0].base_offset is not None:
                pending.popleft()
                self.backlog, window = self.backlog - 1, MAX_IN_FLIGHT
            if pending:
                gap = isinstance(answers[0], Fault) and answers[0].code is Code.OUT_OF_ORDER_SEQUENCE
                if gap and (ledger.exposure.was_breached or ledger.expires):
                    return
                leader = None
                await self.back_off()


class HastyProducer(Writer):
    """With acks=1 and no retries. Its records may be lost, but one that was refused must never appear."""

    async def run(self) -> None:
        leader = None
        while True:
            await self._await_work()
            leader = leader or await self.find_leader(self.ledger)
            batch = make_batch(self.cluster, self.ledger, self._contents())
            answer = await self.call(leader, partial(produce, batch, Acks.LEADER, _DEADLINE_SECONDS))
            self.backlog -= 1
            if isinstance(answer, Exception):
                self.expect(answer, Code.UNKNOWN_PARTITION)
                for record in batch.records:
                    record.refused = isinstance(answer, Fault) and not answer.code.outcome_unknown
                leader = None
                await self.back_off()


class Reader(Client):
    """Follows the end of a partition, and now and then reads it again from the start."""

    def __init__(self, cluster: Cluster, ledger: Ledger, host: int = CLIENTS) -> None:
        super().__init__(cluster, host)
        self.ledger = ledger

    async def run(self) -> None:
        ledger, offset = self.ledger, None
        while True:
            leader = await self.find_leader(ledger)
            answer = await self.call(leader, partial(confirmed_end, self.cluster, ledger))
            while not isinstance(answer, Exception):
                answer = await self.call(leader, partial(fetch, ledger, offset, 1.5))
                if not isinstance(answer, Exception):
                    offset = None if self.rng.random() < 0.02 else answer[1]
            # A deposed leader may end before the reader's position, and a lone one may have to report damage.
            damage = [Code.LOG_DAMAGED] if ledger.exposure.has_damage else []
            self.expect(answer, Code.OFFSET_OUT_OF_RANGE, Code.UNKNOWN_PARTITION, *damage)
            if isinstance(answer, Fault) and answer.code is Code.OFFSET_OUT_OF_RANGE:
                offset = None
            await self.back_off()


class Member(Client):
    """A member of a group. It commits the partitions that it is given, and checks what the group has stored."""

    def __init__(self, cluster: Cluster, group: str, topics: tuple[str, ...], host: int = CLIENTS) -> None:
        super().__init__(cluster, host)
        self.group = group
        self.partitions: tuple[Assigned, ...] = ()
        self._topics = topics
        self._hurry = asyncio.Event()
        self._join_afresh()

    def commit_now(self) -> None:
        self._hurry.set()

    async def run(self) -> None:
        while True:
            coordinator = await self.find_coordinator(self.group)
            answer = await self.call(coordinator, self._read)
            while not isinstance(answer, Exception):
                answer = await self._take_turn(coordinator)
            damaged = self.cluster.checker.commits.ledger_of(self.group).exposure.has_damage
            self.expect(answer, Code.FENCED_MEMBER, Code.UNKNOWN_PARTITION, *([Code.LOG_DAMAGED] if damaged else []))
            await self.back_off()

    async def _take_turn(self, coordinator: int):
        commits = self.cluster.checker.commits
        owned = {Partition(assigned.topic_id, assigned.partition): None for assigned in self.partitions}
        beat = Heartbeat(self.group, self._id, self._epoch, self._topics, owned, session_timeout_ms=3000)
        answer = await self.call(coordinator, lambda node: commits.heartbeat(node, beat, node.env.now() + 2))
        if isinstance(answer, Exception):
            if isinstance(answer, Fault) and answer.code is Code.FENCED_MEMBER:
                self._join_afresh()
            return answer
        self._epoch, self.partitions = answer.epoch, answer.partitions
        self._hurry.clear()
        timer = self.cluster.scheduler.world.call_later(self.rng.uniform(0.5, 1.5), self._hurry.set)
        await self._hurry.wait()
        timer.cancel()
        if not self.partitions:
            return None
        chosen = self.rng.choice(self.partitions)
        arguments = (self.group, self._id, self._epoch, chosen.topic, Partition(chosen.topic_id, chosen.partition))
        return await self.call(coordinator, lambda node: commits.commit(node, *arguments))

    def _read(self, node: Node):
        return self.cluster.checker.commits.read(node, self.group, node.env.now() + _DEADLINE_SECONDS)

    def _join_afresh(self) -> None:
        self._id, self._epoch, self.partitions = f"member-{next(self.cluster.serials)}", 0, ()
