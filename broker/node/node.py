"""A node from start to stop, and the door through which front ends and peers reach its parts.

An unexpected exception stops the node: a replica in an unknown state is more dangerous than one that is down.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import structlog

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.node import identity
from skidway.broker.node.admin import Admin
from skidway.broker.node.checkups import check_clock, check_contact
from skidway.broker.node.clock import Clock
from skidway.broker.node.directory_claim import DirectoryClaim
from skidway.broker.node.disk_monitor import DiskMonitor
from skidway.broker.node.environment import Environment
from skidway.broker.node.follower_sessions import OwedReply
from skidway.broker.node.groups import Groups
from skidway.broker.node.health import Health
from skidway.broker.node.membership import Membership
from skidway.broker.node.memory import MemoryBudget
from skidway.broker.node.mirrors import Mirrors
from skidway.broker.node.pacing import LimitedOffload
from skidway.broker.node.partitions import Partitions
from skidway.broker.node.replicas import Replicas
from skidway.broker.node.transactions.service import Transactions
from skidway.broker.node.waiting import Tasks
from skidway.broker.storage.log import Log
from skidway.broker.storage.store import FLUSH_INTERVAL_MS, LogStore
from skidway.broker.storage.watch import WatchedDisk
from skidway.coordinator.metadata.image import BrokerState, Image
from skidway.internal.v1 import peer_pb2
from skidway.v1.replication_pb2 import ReplicateRequest

_MAINTENANCE_SECONDS = 1.0
# A round looks at every log, so an idle broker with many makes fewer rounds.
_IDLE_LOGS_PER_SECOND = 250
_IDLE_MAINTENANCE_SECONDS = 4.0
_CHECKUP_SECONDS = 0.5
_DISK_THREADS = 12  # Fewer than there are workers, so that a disk that hangs leaves some for logins and metrics.

log = structlog.get_logger()


class Node:
    def __init__(self, config: NodeConfig, env: Environment) -> None:
        self.config = config
        self.node_id = config.node_id
        self.clock = Clock(config.node_id, env.now, env.wall_ms, lambda: [*config.voters, *self.image.live_epochs])
        disk = WatchedDisk(env.disk, env.now)
        self.env = env = replace(env, wall_ms=self.clock.now_ms, disk=disk)
        """Its `wall_ms` is the cluster's time, even while this machine's clock is wrong."""
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """Done once the node cannot go on. Its owner must then `close` it."""
        self.tasks = Tasks(self._fail)
        self.health = Health()
        self.memory = MemoryBudget(config.node_id, config.memory_budget)
        self.compute = LimitedOffload(env.offload)
        """For decoding and encoding that would hold the event loop too long."""
        self.membership = Membership(config, env, self, self.clock)
        log_env = replace(env, wall_ms=self.clock.latest_ms)
        self.replicas = Replicas(config.node_id, log_env, self.membership, self.tasks)
        self.partitions = Partitions(config.node_id, env, self.membership, self.replicas.leaders, self.memory.replies)
        self.meters = self.partitions.meters
        self.mirrors = Mirrors(env, self.partitions)
        self.admin = Admin(config, env, self.membership)
        self._disk_offload = offload = LimitedOffload(env.offload, _DISK_THREADS)
        self.disk = DiskMonitor(config.node_id, disk, offload, env.now, self.health, self.membership, self.replicas)
        self._claim = DirectoryClaim(config, disk, offload, self.membership)
        self._image_watchers: list[Callable[[], None]] = []
        self._store: LogStore | None = None
        self._clean_epoch = 0
        self._running = False
        self.groups = Groups(self)
        self.transactions = Transactions(self)
        self.partitions.verifier = self.transactions.verifier

    @property
    def image(self) -> Image:
        """The metadata in force. It may be old until the node has registered: see `Admin.joined`."""
        return self.membership.image

    @property
    def is_recovered(self) -> bool:
        return self._store is not None

    @property
    def is_ready(self) -> bool:
        return self._running and self.membership.state is BrokerState.LIVE

    @property
    def is_in_sync(self) -> bool:
        """Whether the node is ready and has caught up since it last went live, so that another may be stopped."""
        return self.is_ready and self.replicas.has_caught_up

    def logs(self) -> Collection[Log]:
        return self._store.logs.values() if self._store is not None else ()

    def on_image(self, watcher: Callable[[], None]) -> None:
        """Call `watcher` whenever a new image has been put in force, leaderships included."""
        self._image_watchers.append(watcher)

    async def start(self) -> None:
        """Recover the logs and begin to join the cluster."""
        env, claim, offload = self.env, self._claim, self._disk_offload
        await claim.read()
        clean_epoch = await offload(partial(identity.take_clean_epoch, env.disk))
        store = self._store = await LogStore.open(env.disk, offload, env.wall_ms())
        self._clean_epoch = clean_epoch if store.intact else 0
        claim.found_logs([topic_id for topic_id, _ in store.logs])
        self.replicas.open(store)
        self.disk.open(store)
        self._running = True
        may_found = self.membership.seed is not None or (claim.is_new and not store.logs)
        self.membership.start(claim.cluster_id, self._clean_epoch, may_found=may_found)
        self.tasks.spawn(self.membership.run())
        self.tasks.spawn(self.replicas.run())
        self.tasks.spawn(self.groups.run())
        self.tasks.spawn(self.transactions.coordinator.run())
        self.tasks.spawn(self._flush(store))
        self.tasks.spawn(self._maintain(store))
        self.tasks.spawn(self._check_up())
        self.tasks.spawn(claim.run())
        self.tasks.spawn(self.disk.watch())
        self.tasks.spawn(self.disk.probe())

    async def leave(self) -> None:
        """Hand over all that can be handed over, then stop serving. Waiting calls get their answers."""
        if self._running and not self.failure.done():
            await self.membership.leave()
        self._halt()

    async def close(self) -> None:
        """Flush and let go of the data directory."""
        self._halt()
        await self.tasks.cancel()
        if self.membership.voter is not None and not self.disk.is_hung:
            await self.env.offload(self.membership.voter.raft.close)
        if self._store is None or self.disk.is_hung or not await self._store.close() or self.disk.may_have_lost_data:
            return
        failure = self.failure.result() if self.failure.done() else None
        if failure is None or isinstance(failure, NodeError):
            try:
                await self._claim.store()
                epoch = self.membership.epoch or self._clean_epoch
                await self._disk_offload(partial(identity.mark_clean_stop, self.env.disk, epoch))
            except OSError as error:
                log.warning("cannot mark the stop as clean, so it will count as a crash", reason=str(error))

    def receive(self, message: peer_pb2.LinkRequest) -> None:
        self.guard(self.membership.receive, message)

    async def accept_replicate(self, request: ReplicateRequest) -> OwedReply | None:
        """As `FollowerSessions.accept`."""
        if not self._running or (request.cluster_id, request.leader) != (self.image.cluster_id, self.node_id):
            return None
        return await self.replicas.follower_sessions.accept(request)

    # The rest is what `Membership` asks of its node.

    def guard(self, function: Callable[..., None], *arguments: object) -> None:
        if self._running:
            try:
                function(*arguments)
            except Exception as error:
                self._fail(error)

    def joined(self, cluster_id: str) -> None:
        self._claim.check_cluster(cluster_id)

    def may_register(self) -> bool:
        return not self._claim.delays_registration

    def review_disk(self) -> None:
        self.disk.review()

    def apply(self, image: Image) -> None:
        self._claim.check_logs(image)
        self.replicas.apply(image)
        for watcher in self._image_watchers:
            watcher()

    def report(self, status: peer_pb2.Status) -> None:
        self.replicas.report(status)

    def wellbeing(self) -> peer_pb2.Wellbeing:
        space, problems = self.disk.space, self.health.ailments.values()
        return peer_pb2.Wellbeing(
            disk_free_bytes=space.free_bytes, disk_total_bytes=space.total_bytes, problems=problems
        )

    def traffic(self) -> peer_pb2.Traffic:
        total = self.meters.total
        return peer_pb2.Traffic(
            records_in=total.records_in,
            bytes_in=total.bytes_in,
            records_out=total.records_out,
            bytes_out=total.bytes_out,
        )

    async def _flush(self, store: LogStore) -> None:
        while True:
            await asyncio.sleep(FLUSH_INTERVAL_MS / 1000)
            await store.flush_due(self.clock.latest_ms())

    async def _maintain(self, store: LogStore) -> None:
        pause = _MAINTENANCE_SECONDS
        while True:
            await asyncio.sleep(pause)
            if not self.disk.allows_maintenance:
                continue
            expiry_ms = self.clock.expiry_ms()
            if self.clock.started_behind():
                store.redate_replayed(self.clock.latest_ms())
            busy = await store.maintain(self.clock.latest_ms(), expiry_ms)
            idle_pause = min(_IDLE_MAINTENANCE_SECONDS, len(store.logs) / _IDLE_LOGS_PER_SECOND)
            pause = _MAINTENANCE_SECONDS if busy else max(_MAINTENANCE_SECONDS, idle_pause)

    async def _check_up(self) -> None:
        while True:
            await asyncio.sleep(_CHECKUP_SECONDS)
            check_clock(self.clock, self.health)
            if not self.membership.is_leaving:  # When a whole cluster stops, the last has rightly lost the others.
                check_contact(self.config, self.membership, self.health, self.env.now())

    def _halt(self) -> None:
        self._running = False
        self.replicas.follower_sessions.end_all()
        self.replicas.stop()

    def _fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
        self._halt()
