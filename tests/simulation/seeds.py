"""One seed is one run: a cluster, a workload and faults drawn from it, and then recovery."""

from __future__ import annotations

import gc
import hashlib
import random
from collections import Counter
from unittest import mock

from skidway.broker.node import follower_sessions
from skidway.broker.node.runtime import state_log
from skidway.broker.replication import recent_batches
from skidway.broker.storage import state
from skidway.coordinator.raft.timing import Timing
from skidway.coordinator.transactions import limits
from tests.simulation.cluster import Cluster
from tests.simulation.faults import Faults
from tests.simulation.mirrors.workload import MirrorWorkload
from tests.simulation.queues.workload import QueueWorkload
from tests.simulation.transactions.workload import TransactionWorkload
from tests.simulation.upgrades import RollingUpgrade
from tests.simulation.workload import CLIENT_HOSTS, Workload

_SHAPES = ((3, 3), (3, 3), (3, 3), (3, 3), (3, 3), (3, 3), (5, 3), (5, 5))
"""Nodes and voters."""
UPGRADE_EVERY = 5
"""One seed in this many begins with brokers of an earlier release."""
TRANSACTIONS_EVERY = 3
MIRRORS_EVERY = 7


def has_queue(seed: int) -> bool:
    """One seed in five has, and none that begins with old brokers."""
    return seed % UPGRADE_EVERY == 2


class Run:
    def __init__(self, seed: int) -> None:
        rng = random.Random(f"shape {seed}")
        # Idle Raft heartbeats would be most of the work, so most seeds send fewer than production does.
        timing = Timing(heartbeat=rng.choice((0.1, 0.25, 0.25, 0.25)), compact_after_entries=rng.choice((5, 20, 500)))
        self.cluster = Cluster(seed, *rng.choice(_SHAPES), timing)
        self._seconds = rng.choice((4, 6, 8, 16))
        self._workload = Workload(self.cluster)
        self._faults = Faults(self.cluster, self._workload)
        # Simulated records are tiny, and would never be worth sending behind a reply that is in flight.
        self._ahead_bytes = rng.choice((1, 1, 300, follower_sessions._AHEAD_BYTES))
        self._recent_bytes = rng.choice((0, 1000, recent_batches.MAX_RECENT_BYTES))
        self._last_epoch = rng.choice((3, limits.LAST_EPOCH))
        self._aborts_in_memory = rng.choice((1, state._ABORTS_BEFORE_SAVING))
        if seed % TRANSACTIONS_EVERY == TRANSACTIONS_EVERY - 1:
            self._workload.transactions = TransactionWorkload(self.cluster, CLIENT_HOSTS)
        if has_queue(seed):
            self._workload.queue = QueueWorkload(self.cluster, CLIENT_HOSTS)
        # A crash can then fall between any two records of a coordinator's state.
        self._state_batch_bytes = 1 if has_queue(seed) and seed % 2 else state_log._BATCH_BYTES
        if seed % MIRRORS_EVERY == MIRRORS_EVERY - 1 and not has_queue(seed):  # A queue would read its topic too.
            self._workload.mirror = MirrorWorkload(self.cluster, CLIENT_HOSTS[0])
        mixed = seed % UPGRADE_EVERY == UPGRADE_EVERY - 1
        self._upgrade = RollingUpgrade(self.cluster, random.Random(f"upgrade {seed}")) if mixed else None

    def play(self) -> None:
        """Raises `Violation`."""
        collecting = gc.isenabled()
        gc.disable()  # Nearly all that a run makes lives until its end.
        try:
            with (
                mock.patch.object(follower_sessions, "_AHEAD_BYTES", self._ahead_bytes),
                mock.patch.object(recent_batches, "MAX_RECENT_BYTES", self._recent_bytes),
                mock.patch.object(state_log, "_BATCH_BYTES", self._state_batch_bytes),
                mock.patch.object(limits, "LAST_EPOCH", self._last_epoch),
                mock.patch.object(state, "_ABORTS_BEFORE_SAVING", self._aborts_in_memory),
            ):
                self.cluster.run(self._main())
        finally:
            if collecting:
                gc.enable()

    async def _main(self) -> None:
        await self.cluster.start()
        await self._workload.start()
        upgrading = self._upgrade and self.cluster.spawn(self._upgrade.run(self._seconds))
        await self._faults.run(self._seconds)
        if upgrading:
            await upgrading
        self._workload.wind_down()
        await self.cluster.recover(self._unfinished)
        await self._workload.check_commits()

    def _unfinished(self) -> str | None:
        parts = filter(None, (self._faults, self._workload, self._upgrade))
        return next(filter(None, (part.unfinished() for part in parts)), None)

    def totals(self) -> Counter[str]:
        checker = self.cluster.checker
        ledgers = checker.ledgers.values()
        return Counter(
            {
                "seeds": 1,
                "simulated seconds": round(self.cluster.now),
                "records acknowledged": sum(len(ledger.acknowledged) for ledger in ledgers),
                "commits confirmed": checker.commits.confirmed,
                **self._workload.totals(),
                "partitions": len(ledgers),
                "partitions struck beyond the guarantee": sum(ledger.exposure.was_breached for ledger in ledgers),
                "seeds with two versions": int(self._upgrade is not None),
                "upgrades completed": int(self._upgrade is not None and checker.image.feature_level > 1),
                "faults": self._faults.dealt.total(),
                **{f"faults: {kind.replace('_', ' ')}": count for kind, count in self._faults.dealt.items()},
            }
        )

    def digest(self) -> str:
        """Of the trace, and of every byte on every disk."""
        disks = [machine.disk.files() for machine in self.cluster.machines.values()]
        return hashlib.sha256(repr((self.cluster.trace, disks)).encode()).hexdigest()
