"""The groups of a seeded run that go through a gateway: one that subscribes, and one that is only ever moved."""

from __future__ import annotations

from collections import Counter
from functools import partial

from skidway.v1 import admin_pb2, group_pb2
from skidway.wire.errors import Code
from tests.simulation.clients import Client
from tests.simulation.cluster import RECOVERY_SECONDS, Cluster
from tests.simulation.gateway.lag_and_seek import describe, seek
from tests.simulation.gateway.progress import GroupProgress
from tests.simulation.gateway.subscriber import Subscriber, excused_codes
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Violation


class GroupWorkload(Client):
    def __init__(self, cluster: Cluster, topics: tuple[str, ...], hosts: tuple[int, ...]) -> None:
        super().__init__(cluster, hosts[0])
        self._answered: Counter[str] = Counter()
        self._subscribed = GroupProgress(cluster, "search")
        self._subscribed.starts_at_end = self.rng.random() < 0.3
        self._moved = GroupProgress(cluster, "replay")
        self._subscribers = [
            Subscriber(cluster, self._subscribed, topics, host) for host in hosts[: self.rng.choice((1, 1, 2))]
        ]
        for subscriber in self._subscribers:
            cluster.spawn(subscriber.run())

    def surge(self) -> None:
        """Puts a question about lag or a seek in flight, for a fault to meet."""
        if ledgers := self._ledgers():
            self.cluster.spawn(self._ask(self.rng.choice(ledgers)))

    def wind_down(self) -> None:
        for subscriber in self._subscribers:
            subscriber.restless = False

    async def check_caught_up(self) -> None:
        try:
            await self.cluster.until(lambda: not self._behind(), RECOVERY_SECONDS, step=0.1)
        except TimeoutError:
            raise Violation("no recovery", f"the subscribers never finish {self._behind()}") from None
        self._subscribed.check_compacted()

    def totals(self) -> Counter[str]:
        return self._answered + Counter({"records sent to subscribers": sum(s.received for s in self._subscribers)})

    async def _ask(self, ledger: Ledger) -> None:
        rng = self.rng
        if rng.random() < 0.5:
            kind, operation = (
                "lags checked",
                partial(describe, self.cluster, rng.choice((self._subscribed, self._moved))),
            )
        else:
            progress = self._subscribed if rng.random() < 0.2 else self._moved
            kind, operation = "seeks checked", partial(seek, self.cluster, progress, self._draw_seek(progress, ledger))
        answer = await self.call(rng.choice(list(self.cluster.machines)), operation)
        if isinstance(answer, Exception):
            refusals = (Code.UNKNOWN_GROUP, Code.GROUP_NOT_EMPTY, Code.UNKNOWN_PARTITION, Code.OFFSET_OUT_OF_RANGE)
            self.expect(answer, *refusals, *excused_codes(self.cluster))
        else:
            self._answered[kind] += 1

    def _draw_seek(self, progress: GroupProgress, ledger: Ledger) -> admin_pb2.SeekGroupRequest:
        rng = self.rng
        targets = (
            {"edge": rng.choice((group_pb2.EDGE_EARLIEST, group_pb2.EDGE_LATEST))},
            {"timestamp_ms": self.cluster.wall_ms - rng.randrange(4000)},
            {"offset": rng.randint(0, ledger.watermark()), "partitions": [ledger.index]},
        )
        return admin_pb2.SeekGroupRequest(name=progress.group, topic=ledger.topic.name, **rng.choice(targets))

    def _ledgers(self) -> list[Ledger]:
        return [ledger for ledger in self.cluster.checker.live_ledgers() if ledger.is_plain]

    def _behind(self) -> list[str]:
        """A commit beyond the end of a log that lost records stops the subscribers until somebody moves the group."""
        progress, ledgers = self._subscribed, self._ledgers()
        if any(ledger.exposure.was_breached for ledger in ledgers):
            return []
        return [
            str(ledger)
            for ledger in ledgers
            if progress.owed_from(ledger.key) < ledger.watermark()
            and not ledger.may_be_gone(*ledger.promised[max(ledger.promised)][0][:2])
        ]
