"""Writes tasks, and works on them through any broker."""

from __future__ import annotations

import asyncio
import itertools
import zlib
from collections import deque
from contextlib import closing
from functools import partial

from skidway.broker.node.writes import Acks
from skidway.v1 import queue_pb2 as pb
from skidway.wire.batch import seal_batch
from skidway.wire.errors import Code, Fault
from skidway.wire.records import encode_record
from tests.simulation.clients import Batch, Client, produce
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.peer import gateway_of, serve_work
from tests.simulation.ledger import Ledger, Sent
from tests.simulation.network import CLIENTS
from tests.simulation.queues.checker import QUEUE, QueueChecker
from tests.simulation.streams import Stream


def make_tasks(cluster: Cluster, checker: QueueChecker, ledger: Ledger, contents) -> Batch:
    """`contents` holds a key and a delay in seconds, or None, for each record."""
    records, encoded = [], []
    for delta, (key, delay) in enumerate(contents):
        name, headers = b"t%d" % next(cluster.serials), []
        records.append(ledger.sent.setdefault(name, Sent(name, key, False, cluster.now, -1, -1)))
        if delay is not None:
            checker.due_at[name] = cluster.now + delay
            headers = [("skidway-not-before", b"%d" % (cluster.wall_ms + int(delay * 1000)))]
        encoded.append(encode_record(delta, 0, key, name, headers))
    return Batch(ledger, records, seal_batch(b"".join(encoded), len(records), cluster.wall_ms, cluster.wall_ms))


async def write_once(client: Client, batch: Batch) -> None:
    leader = batch.ledger.topic.partitions[batch.ledger.index].leader
    if leader is not None and isinstance(
        answer := await client.call(leader, partial(produce, batch, Acks.ALL, 2)), Fault
    ):
        client.expect(answer, Code.UNKNOWN_PARTITION)


def ask(name: str, request, seconds: float = 2.0):
    """An operation for `Client.call`."""
    return lambda node: getattr(gateway_of(node).queues, name)(request, node.env.now() + seconds)


class Worker(Client):
    """Some records always fail. While it is `restless` it also fails at random, dawdles, and crashes."""

    def __init__(self, cluster: Cluster, checker: QueueChecker, host: int = CLIENTS) -> None:
        super().__init__(cluster, host)
        self.restless = True
        self._checker = checker
        self._slots = self.rng.choice((1, 3, 10))
        self._restart()

    def _restart(self) -> None:
        self._id = pb.Worker(queue=QUEUE, id=f"w{next(self.cluster.serials)}", batches=self.rng.random() < 0.7)
        self._running: list[tuple[float, pb.Lease, int]] = []
        self._unconfirmed: list[pb.Verdict] = []

    def _start(self, leases) -> None:
        for lease in leases:
            for offset in lease.offsets:
                is_slow = self.restless and self.rng.random() < 0.05
                seconds = self.rng.random() * (2.5 * lease.duration_ms / 1000 if is_slow else 0.03)
                self._running.append((self.cluster.now + seconds, lease, offset))

    def _finish_some(self) -> list[pb.Verdict]:
        now, rng, verdicts = self.cluster.now, self.rng, []
        for _, lease, offset in [task for task in self._running if task[0] <= now]:
            fate = zlib.crc32(b"%d %d" % (lease.partition, offset)) % 16
            outcome = {0: pb.OUTCOME_RETRY, 1: pb.OUTCOME_REJECT}.get(fate, pb.OUTCOME_ACKNOWLEDGE)
            if self.restless and rng.random() < 0.2:
                outcome = rng.choice((pb.OUTCOME_RETRY, pb.OUTCOME_RETRY, pb.OUTCOME_RELEASE))
            delay_ms = rng.choice((None, None, 0, 1500)) if self.restless else None
            verdicts.append(self._checker.verdict(lease, [offset], outcome, delay_ms))
        self._running = [task for task in self._running if task[0] > now]
        self._unconfirmed += verdicts
        return verdicts

    def _lease_ids(self) -> list[int]:
        return sorted({lease.id for _, lease, _ in self._running})

    def _crashes(self) -> bool:
        return self.restless and self.rng.random() < 0.015

    def _broker(self) -> int:
        return self.rng.choice(list(self.cluster.machines))

    async def _failed(self, error: Exception) -> None:
        self.expect(error, *([Code.UNKNOWN_QUEUE] if self._checker.is_void else []))
        await self.back_off()


class PollingWorker(Worker):
    """With `Take` and `Settle`. It never extends a lease."""

    async def run(self) -> None:
        while True:
            if self._running:
                await asyncio.sleep(max(self._running, key=lambda task: task[0])[0] - self.cluster.now + 1e-6)
                self._finish_some()
            if self._crashes():
                self._restart()
            verdicts = list(self._unconfirmed)
            if verdicts and self.rng.random() < 0.5:
                operation = ask("settle", pb.SettleRequest(queue=QUEUE, verdicts=verdicts))
            else:
                request = pb.TakeRequest(worker=self._id, max_records=self._slots, max_wait_ms=1000, verdicts=verdicts)
                operation = ask("take", request)
            if isinstance(answer := await self.call(self._broker(), operation), Exception):
                await self._failed(answer)
                continue
            self._checker.confirmed(verdicts, answer.stale)
            self._unconfirmed = []
            self._start(getattr(answer, "leases", ()))


class StreamingWorker(Worker):
    async def run(self) -> None:
        while True:
            cluster = self.cluster
            with closing(
                Stream(cluster.network, cluster.scheduler.world, self._host, self._broker(), serve_work)
            ) as stream:
                try:
                    await self._work(stream)
                    self._restart()
                except (Fault, ConnectionError) as error:
                    cluster.note(f"the stream of {self._id.id} ends: {error!r}")
                    await self._failed(error)

    async def _work(self, stream: Stream) -> None:
        """Returns when the worker crashes."""
        cluster, sequences, sent, ended = self.cluster, itertools.count(1), deque(), set()

        async def send(**fields) -> None:
            sent.append((pb.WorkRequest(sequence=next(sequences), **fields), cluster.now))
            await stream.send(sent[-1][0])

        await send(worker=self._id, credit=max(0, self._slots - len(self._running)), verdicts=self._unconfirmed)
        extend_at = cluster.now
        while True:
            wake_at = min([extend_at, *(task[0] for task in self._running)]) if self._running else None
            try:
                async with asyncio.timeout_at(wake_at and wake_at + 1e-6):
                    reply = await stream.receive()
            except TimeoutError:
                if self._crashes():
                    return
                if verdicts := self._finish_some():
                    await send(verdicts=verdicts, credit=len(verdicts))
                if cluster.now >= extend_at:
                    extend_at = cluster.now + self._checker.settings.lease_ms / 3000
                    await send(extend=self._lease_ids())
                continue
            ended.update(reply.ended_leases)
            self._checker.confirmed((), reply.stale)
            while sent and sent[0][0].sequence <= reply.confirmed_sequence:
                request, sent_at = sent.popleft()
                self._checker.confirmed(request.verdicts, ())
                self._checker.extended([each for each in request.extend if each not in ended], sent_at)
                self._unconfirmed = [verdict for verdict in self._unconfirmed if verdict not in request.verdicts]
            self._start(reply.leases)
