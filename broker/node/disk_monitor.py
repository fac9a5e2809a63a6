"""Finds out when this node's disk fails, hangs or is slow, says so, and finds out when it works again.

The evidence is every call that storage makes, Raft's commits, and a probe that an idle broker makes too. After a
failure the logs are restored before the disk counts as working, so nothing rests on a sync that failed.
"""

from __future__ import annotations

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress

import structlog

from skidway.broker.node.health import Ailment, Health
from skidway.broker.node.membership import Membership
from skidway.broker.node.replicas import Replicas
from skidway.broker.node.waiting import Signal
from skidway.broker.replication.disk_standing import Condition, DiskStanding
from skidway.broker.storage.disk import Offload, Space
from skidway.broker.storage.layout import PROBE
from skidway.broker.storage.reserve import DISK_FULL
from skidway.broker.storage.store import LogStore
from skidway.broker.storage.watch import Call, WatchedDisk
from skidway.coordinator.raft.api import StoreHealth
from skidway.internal.v1 import peer_pb2 as pb

HANG_SECONDS = 5.0
_TICK_SECONDS = 0.25
_PROBE_SECONDS = 2.0
_UNWELL_PROBE_SECONDS = 0.5
_TROUBLES = {Condition.WELL: pb.DISK_TROUBLE_UNSPECIFIED, Condition.FAILING: pb.DISK_TROUBLE_FAILING}
_PROBE_BYTES = b"skidway checks that it can write here\n"

log = structlog.get_logger()


class DiskMonitor:
    _store: LogStore

    def __init__(
        self,
        node_id: int,
        disk: WatchedDisk,
        offload: Offload,
        now: Callable[[], float],
        health: Health,
        membership: Membership,
        replicas: Replicas,
    ) -> None:
        self.standing = DiskStanding()
        self.space = Space(0, 0)
        """As of the last probe, so that reporting it never waits for the disk."""
        self.is_hung = False
        self.ticks = 0
        self._node_id = node_id
        self._disk = disk
        self._offload = offload
        self._now = now
        self._health = health
        self._membership = membership
        self._replicas = replicas
        self._troubles = 0
        self._needs_restoring = False
        self._fell_ill = Signal()
        self._stuck: dict[object, int] = {}
        """What has not returned, and at how many ticks that was seen. Ticks, as a frozen process has not waited."""

    @property
    def may_have_lost_data(self) -> bool:
        """Whether the disk has failed, and the logs have not been checked since."""
        return self._needs_restoring or self._disk.has_failed

    @property
    def allows_maintenance(self) -> bool:
        """Maintenance renames files on the event loop, which a disk that hangs would stop."""
        return not self.is_hung and not self._disk.is_gone

    def oldest_call(self) -> Call | None:
        """Any thread may ask."""
        return self._disk.oldest_call()

    def open(self, store: LogStore) -> None:
        self._store = store

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.ticks += 1
            self._look_for_hangs()
            self.review()
            self._act()

    async def probe(self) -> None:
        while True:
            self.review()
            troubles, has_bad_spot = self._troubles, False
            with suppress(OSError):  # The disk's record has it.
                has_bad_spot = await self._probe_once()
                self.review()
                if self._troubles == troubles and not self.is_hung:
                    self._needs_restoring = False
                    self.standing.on_good_probe(self._now(), has_bad_spot=has_bad_spot)
            if self.standing.condition is Condition.WELL:
                await self._fell_ill.wait(self._now() + _PROBE_SECONDS)
            if self.standing.condition is not Condition.WELL:
                await asyncio.sleep(_UNWELL_PROBE_SECONDS)

    def review(self) -> None:
        """Takes in what has happened since the last call. Cheap while all is well."""
        failure, slowness = self._disk.take_troubles()
        if failure is not None:
            self._needs_restoring = True
        if (failure := failure or self._raft_health().failure) is not None:
            self._note(Condition.FAILING, failure)
        elif slowness is not None:
            self._note(Condition.FAILING if self._needs_restoring or self.is_hung else Condition.SLOW, slowness)

    def _raft_health(self) -> StoreHealth:
        voter = self._membership.voter
        return StoreHealth(None, None) if voter is None else voter.raft.store_health()

    def _look_for_hangs(self) -> None:
        call, commit = self._disk.oldest_call(), self._raft_health().commit
        waiting = {call: str(call), commit: "a write to the Raft store"}
        self._stuck = {key: self._stuck.get(key, 0) + 1 for key in waiting if key is not None}
        hung = [key for key in waiting if self._stuck.get(key, 0) * _TICK_SECONDS >= HANG_SECONDS]
        self.is_hung = bool(hung)
        self._store.cold_reads.suspend(call in hung)
        if hung:
            self._note(Condition.FAILING, f"{waiting[hung[0]]} has hung for over {HANG_SECONDS:.0f} s")

    def _note(self, condition: Condition, cause: str) -> None:
        self._troubles += 1
        before = self.standing.condition
        self.standing.on_trouble(condition, self._now())
        if condition is Condition.SLOW:
            self._health.clear(Ailment.DISK_FAILING)
            self._health.report(Ailment.DISK_SLOW, f"its disk is slow ({cause}): check the disk and what else uses it")
        else:
            remedy = "put it back, or restart the broker to copy from the others" if self._disk.is_gone else "check it"
            self._health.report(Ailment.DISK_FAILING, f"its disk is failing ({cause}): {remedy}")
        if condition is not before:
            self._fell_ill.notify()
            self._act()

    def _act(self) -> None:
        membership, condition = self._membership, self.standing.condition
        if condition is Condition.WELL and not membership.disk_trouble:
            return
        sessions = membership.peers.sessions
        troubles = {
            node: session.status.disk_trouble
            for node in membership.image.live_epochs
            if node != self._node_id and (session := sessions.get(node)) and not sessions.is_refusing(node)
        }
        others = [node for node, trouble in troubles.items() if trouble != pb.DISK_TROUBLE_FAILING]
        well = [node for node, trouble in troubles.items() if not trouble]
        steps_aside = self.standing.should_step_aside(membership.image, self._node_id, others, well)
        if steps_aside != membership.steps_aside:
            log.info("stepping aside, for others to lead" if steps_aside else "asking to serve again")
        membership.report_disk(_TROUBLES.get(condition, pb.DISK_TROUBLE_DEGRADED), steps_aside=steps_aside)
        self._replicas.on_disk_change(condition, steps_aside)
        if condition is Condition.WELL:
            self._health.clear(Ailment.DISK_FAILING)
            self._health.clear(Ailment.DISK_SLOW)

    async def _probe_once(self) -> bool:
        """Returns whether a read that failed still does. Raises OSError if anything else fails."""
        troubles = self._troubles
        self.space = await self._offload(self._write_and_read)
        self.review()
        # A full disk, which does not count as failing, may have cut the last attempt short.
        if (self._needs_restoring or self._store.has_logs_to_restore()) and self._troubles == troubles:
            try:
                await self._store.restore()
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
        return self._disk.failed_read is not None and not await self._offload(self._disk.retry_failed_read)

    def _write_and_read(self) -> Space:
        disk = self._disk
        try:
            disk.create(PROBE)
            disk.write(PROBE, 0, _PROBE_BYTES)
            disk.sync(PROBE)
            disk.read(PROBE, 0, len(_PROBE_BYTES))
            disk.remove(PROBE)
        except OSError as error:
            if error.errno not in (*DISK_FULL, errno.EMFILE, errno.ENFILE):  # None of these is the disk's fault.
                raise
        return disk.space()
