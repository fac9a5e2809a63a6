"""The queue of a seeded run. It reads all the run's topics, and adds records with keys and delays to them."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence

from skidway.coordinator.metadata.internal_topics import QUEUES_TOPIC
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.coordinator.queues import Budgets
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.clients import Client
from tests.simulation.cluster import RECOVERY_SECONDS, Cluster
from tests.simulation.loop import Violation
from tests.simulation.queues.checker import DEAD_LETTERS, QUEUE, QueueChecker
from tests.simulation.queues.clients import PollingWorker, StreamingWorker, Worker, ask, make_tasks, write_once
from tests.simulation.transactions.history import History

TOMORROW = 86_400.0
_MOST_FAR_OFF = 2
"""Each takes a page and a key for good, and the smallest budgets must leave room for the rest."""


async def create_queue(
    cluster: Cluster, budgets: Budgets, topics: Sequence[str], *, state_on=(), letters_on=(), synced=False, **settings
) -> QueueChecker:
    """With a state topic that is small enough to be compacted."""
    checker, flushing = QueueChecker(cluster, budgets), {"flush.messages": "1"} if synced else {}
    compacted = {"cleanup.policy": "compact", "delete.retention.ms": "500", "segment.bytes": "4096"}
    await cluster.create_topic(QUEUES_TOPIC, 1, len(state_on) or 3, compacted | flushing, state_on)
    await cluster.create_topic(DEAD_LETTERS, 1, 3, {"retention.ms": "-1"} | flushing, letters_on)
    request = pb.CreateQueueRequest(name=QUEUE, settings={"topics": topics, **settings}, if_missing=True)
    checker.settings = (await cluster.client.ask_anyone(ask("create", request))).settings
    return checker


async def check_drained(cluster: Cluster, checker: QueueChecker) -> None:
    """For a cluster at rest, with workers that answer. They must get all that is due, and leave the queue empty."""
    soon = [at for at in checker.due_at.values() if at < cluster.now + TOMORROW / 2]
    await asyncio.sleep(max(0.0, max(soon, default=0.0) + 0.5 - cluster.now))
    deadline, far_off = cluster.now + RECOVERY_SECONDS, len(checker.due_at) - len(soon)
    while not checker.is_void:
        # A transaction that hangs, after a loss beyond the guarantee, rightly stops the queue.
        sources = [ledger for ledger in checker.sources() if ledger.is_plain or checker.transactions.is_promised]
        ends = {(ledger.topic.name, ledger.index): (ledger, ledger.watermark()) for ledger in sources}
        answer = await cluster.client.call(1, ask("describe", pb.DescribeQueueRequest(name=QUEUE)))
        if not isinstance(answer, Exception):
            counts, cursors = answer.queue.counts, {(p.topic, p.partition): p.cursor for p in answer.partitions}
            is_empty = counts.ready + counts.leased + counts.dying == 0 and counts.waiting == counts.delayed <= far_off
            if is_empty and all(cursors.get(place, -1) >= end for place, (_, end) in ends.items()):
                for place, (ledger, _) in ends.items():
                    checker.check_finished(ledger, cursors[place])
                checker.check_redriven()
                checker.check_transactions()
                return checker.check_pages(counts.delayed)
        if cluster.now > deadline:
            raise Violation(
                "starved", f"{RECOVERY_SECONDS:.0f} s after recovery, workers wait and the queue is {answer}"
            )
        await asyncio.sleep(0.25)


class QueueWorkload(Client):
    def __init__(self, cluster: Cluster, hosts: tuple[int, ...]) -> None:
        super().__init__(cluster, hosts[0])
        self._hosts = hosts
        self._workers: list[Worker] = []
        self._far_off = 0

    async def start(self, transactions: History | None) -> None:
        rng = self.rng
        topics = [name for name in self.cluster.checker.image.topics if not is_internal(name)]
        budgets = Budgets(
            page_offsets=rng.choice((2, 8, 1024)),
            pages=rng.choice((4, 12, 1000)),
            tried=rng.choice((4, 1000, 1000)),
            keys=rng.choice((4, 1000, 1000)),
            read_ahead=rng.choice((1, 4, 4096)),
            followers=rng.choice((0, 1000)),
            followers_per_key=rng.choice((2, 1024)),
            due_times=rng.choice((0, 1000)),
            cache_bytes=rng.choice((2000, 20_000, 1 << 20)),
        )
        settings = {
            "key_order": rng.random() < 0.6,
            "attempts": rng.choice((1, 3, 3, 5)),
            "lease_ms": rng.choice((500, 1000, 4000)),
            "backoff_ms": rng.choice((0, 50, 700)),
            "max_backoff_ms": 700,
        }
        self.cluster.note(f"the queue has {budgets} and {settings}")
        self._checker = await create_queue(self.cluster, budgets, topics, synced=rng.random() < 0.6, **settings)
        self._checker.transactions = transactions
        for kind in (StreamingWorker, *rng.choices((StreamingWorker, PollingWorker), k=rng.choice((0, 1, 2)))):
            self._workers.append(kind(self.cluster, self._checker, rng.choice(self._hosts)))
            self.cluster.spawn(self._workers[-1].run())

    def surge(self) -> None:
        for ledger in self._checker.sources():
            if ledger.is_plain and self.rng.random() < 0.7:
                contents = [self._draw_task(ledger.topic.config.compacts) for _ in range(self.rng.randint(1, 6))]
                self.cluster.spawn(write_once(self, make_tasks(self.cluster, self._checker, ledger, contents)))
        if self.rng.random() < 0.1:
            self.cluster.spawn(self._redrive())

    def wind_down(self) -> None:
        for worker in self._workers:
            worker.restless = False

    async def check_drained(self) -> None:
        await check_drained(self.cluster, self._checker)

    def totals(self) -> Counter[str]:
        return self._checker.totals + Counter(
            {"queues": 1, "queues struck beyond the guarantee": self._checker.is_void}
        )

    def _draw_task(self, needs_key: bool) -> tuple[bytes | None, float | None]:
        rng = self.rng
        if self._far_off < _MOST_FAR_OFF and rng.random() < 0.03:
            self._far_off += 1
            return b"far off %d" % self._far_off, TOMORROW
        key = rng.choice((b"hot", b"hot", b"k%d" % rng.randrange(8), b"long" * 10 if needs_key else None))
        return key, rng.random() * 3 if rng.random() < 0.2 else None

    async def _redrive(self) -> None:
        written, node = self._checker.written_letters(), self.rng.choice(list(self.cluster.machines))
        if isinstance(answer := await self.call(node, ask("redrive", pb.RedriveQueueRequest(name=QUEUE))), Exception):
            self.expect(answer, *([Code.UNKNOWN_QUEUE] if self._checker.is_void else []))
        else:
            self._checker.redriven(written)
