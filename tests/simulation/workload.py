"""The topics of a seeded run, and the clients that use them."""

from __future__ import annotations

import asyncio
from collections import Counter

from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from tests.simulation.clients import HastyProducer, Member, Producer, Reader, Writer
from tests.simulation.cluster import RECOVERY_SECONDS, Cluster
from tests.simulation.gateway.workload import GroupWorkload
from tests.simulation.gateway.writer import PlainProducer
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Violation
from tests.simulation.mirrors.workload import MirrorWorkload
from tests.simulation.queues.workload import QueueWorkload
from tests.simulation.transactions.workload import TransactionWorkload

CLIENT_HOSTS = (-1, -2)
GROUP = "billing"

_KINDS = {
    "plain": {},
    "synced": {"flush.messages": "1"},
    "compacted": {"cleanup.policy": "compact", "delete.retention.ms": "500", "segment.ms": "1000"},
    "expiring": {"retention.ms": "3000"},
    "bounded": {"retention.bytes": "2000"},
}


class Workload:
    def __init__(self, cluster: Cluster) -> None:
        self.topics: dict[str, tuple[int, dict[str, str]]] = {}
        """The replicas and settings of each."""
        self._cluster = cluster
        self._rng = cluster.fork_rng()
        self._writers: list[Writer] = []
        self._members: list[Member] = []
        self._gateway_groups: GroupWorkload | None = None
        self.queue: QueueWorkload | None = None
        """Set before `start`, for a run that has one."""
        self._tasks: dict[Ledger, list[asyncio.Task]] = {}
        self._ticker: asyncio.Task | None = None
        self.transactions: TransactionWorkload | None = None
        self.mirror: MirrorWorkload | None = None

    async def start(self) -> None:
        cluster, rng = self._cluster, self._rng
        for kind in rng.sample([*_KINDS, "plain"], rng.choice((1, 2, 2))):
            name = f"{kind}-{len(self.topics)}"
            self.topics[name] = self._draw_topic(kind)
            await cluster.create_topic(name, rng.choice((1, 1, 2)), *self.topics[name])
        if rng.random() < 0.6:
            if rng.random() < 0.95:  # Otherwise the first member has it made, at its full size.
                await cluster.create_topic(COMMITS_TOPIC, 1, 3, {**_KINDS["compacted"], "segment.bytes": "1024"})
            kind = rng.choice(("members", "members", "subscribers", "both"))
            if kind != "subscribers":
                self._members = [Member(cluster, GROUP, tuple(self.topics), host) for host in CLIENT_HOSTS]
            if kind != "members":
                self._gateway_groups = GroupWorkload(cluster, tuple(self.topics), CLIENT_HOSTS)
            for member in self._members:
                cluster.spawn(member.run())
        if self.transactions:
            await self.transactions.start()
        if self.queue:
            await self.queue.start(self.transactions and self.transactions.history)
        if self.mirror:
            self.mirror.start()
        self._ticker = cluster.spawn(self._tick())

    def surge(self) -> None:
        """Puts writes and commits in flight, for a fault to meet."""
        self._follow_topics()
        for writer in self._writers:
            if self._rng.random() < 0.6:
                writer.write(self._rng.choice((1, 1, 2, 5)))
        for member in self._members:
            if self._rng.random() < 0.5:
                member.commit_now()
        if self._gateway_groups:
            self._gateway_groups.surge()
        if self.queue:
            self.queue.surge()
        if self.transactions:
            self.transactions.surge()
        if self.mirror:
            self.mirror.surge()

    def wind_down(self) -> None:
        self._ticker.cancel()
        if self._gateway_groups:
            self._gateway_groups.wind_down()
        if self.queue:
            self.queue.wind_down()
        if self.transactions:
            self.transactions.wind_down()
        if self.mirror:
            self.mirror.wind_down()

    def unfinished(self) -> str | None:
        self._follow_topics()
        for writer in self._writers:
            if writer.backlog:
                return f"a producer cannot finish writing to {writer.ledger}"
        if self._members:
            owned = sorted((p.topic_id, p.partition) for member in self._members for p in member.partitions)
            if owned != sorted(ledger.key for ledger in self._tasks):
                return f"the members of the group own {owned}"
        return None

    async def check_commits(self) -> None:
        client, commits = self._cluster.client, self._cluster.checker.commits
        if self._members:
            try:
                async with asyncio.timeout(RECOVERY_SECONDS):
                    await client.ask_anyone(lambda node: commits.read(node, GROUP, node.env.now() + 2))
            except TimeoutError:
                raise Violation("no recovery", "the group's commits cannot be read") from None
        if self._gateway_groups:
            await self._gateway_groups.check_caught_up()
        if self.transactions:
            await self.transactions.check()
        if self.queue:
            await self.queue.check_drained()
        if self.mirror:
            await self.mirror.check()

    def totals(self) -> Counter[str]:
        parts = (self._gateway_groups, self.transactions, self.queue, self.mirror)
        return sum((part.totals() for part in parts if part), Counter())

    def _draw_topic(self, kind: str) -> tuple[int, dict[str, str]]:
        rng, nodes = self._rng, len(self._cluster.machines)
        replicas = rng.choice((1, 2, 3, 3, 3, 3, 3, 3, nodes, nodes))
        settings = {**_KINDS[kind], "segment.bytes": rng.choice(("1024", "4096", "1000000"))}
        if kind == "bounded":
            settings["segment.bytes"] = "1024"
        if rng.random() < 0.3:
            settings["min.insync.replicas"] = str(rng.randint(1, replicas))
        if rng.random() < 0.15:
            settings["flush.messages"] = "1"
        return replicas, settings

    async def _tick(self) -> None:
        while True:
            self._follow_topics()
            if self._writers:
                self._rng.choice(self._writers).write(1)
            await asyncio.sleep(self._rng.expovariate(3))

    def _follow_topics(self) -> None:
        cluster, rng = self._cluster, self._rng
        live = [ledger for ledger in cluster.checker.live_ledgers() if ledger.is_plain]
        for ledger in [ledger for ledger in self._tasks if ledger not in live]:
            for task in self._tasks.pop(ledger):
                task.cancel()
            self._writers = [writer for writer in self._writers if writer.ledger is not ledger]
        for ledger in live:
            if ledger not in self._tasks:
                kinds = [Producer, *rng.choice(([], [Producer], [HastyProducer], [PlainProducer]))]
                writers = [kind(cluster, ledger, rng.choice(CLIENT_HOSTS)) for kind in kinds]
                reader = Reader(cluster, ledger, rng.choice(CLIENT_HOSTS))
                self._writers += writers
                self._tasks[ledger] = [cluster.spawn(client.run()) for client in (*writers, reader)]
