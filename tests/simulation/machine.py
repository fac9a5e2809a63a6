"""A machine with a disk, and the processes that run the production node on it, one after another.

A process lives as `skidway serve` does: it opens its port, starts the node, and on a clean stop leaves, then closes.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from skidway.broker.config import NodeConfig
from skidway.broker.node.environment import Environment
from skidway.broker.node.node import Node
from skidway.broker.storage.log import Log
from skidway.broker.storage.reader import Reader
from skidway.coordinator.metadata.levels import LATEST_LEVEL
from skidway.coordinator.raft.member import RaftMember
from tests.simulation.disk import SimulatedDisk
from tests.simulation.gateway.peer import ForwardingPort
from tests.simulation.loop import Callback, ProcessLoop, Violation
from tests.simulation.network import Call, address_of
from tests.simulation.sick_disk import FAULTS, DiskFault, OpenDisk
from tests.unit.raft.memory_store import MemoryStore

if TYPE_CHECKING:
    from tests.simulation.cluster import Cluster

EPOCH_MS = 1_800_000_000_000
MAX_CLOCK_SKEW_MS = 200
_DISK_SECONDS = 0.004
_ROOMY = 1 << 40
_CATCH_UP_SECONDS = 2.0


class Machine:
    def __init__(self, cluster: Cluster, node_id: int) -> None:
        self.cluster = cluster
        self.node_id = node_id
        self.claimed_id = node_id
        """What its process is given as --node-id."""
        self.known_level = LATEST_LEVEL
        """The highest feature level of the release that its next process runs."""
        self.disk = SimulatedDisk(cluster.fork_rng(), _ROOMY)
        self.raft_store = MemoryStore()
        self.process: Process | None = None
        self.powered = True
        self.disk_seconds = _DISK_SECONDS
        self.disk_fault: DiskFault | None = None
        self.skew_ms = cluster.rng.randint(-MAX_CLOCK_SKEW_MS, MAX_CLOCK_SKEW_MS)
        self.clock_error_ms = 0
        self.has_had_a_wrong_clock = False
        self.forgot_its_votes = False
        """Its Raft store was lost, and it has not yet been allowed to vote again."""
        self.expects_failure = False
        self.failure: BaseException | None = None
        self._hindered_since: float | None = None
        self._unhindered_since: float | None = None

    def __repr__(self) -> str:
        return f"node {self.node_id}"

    @property
    def listener(self) -> Process | None:
        return self.process if self.process is not None and self.process.listening else None

    @property
    def node(self) -> Node | None:
        return None if self.process is None else self.process.node

    @property
    def logs(self) -> dict[tuple[str, int], Log]:
        store = self.node and self.node._store
        return store.logs if store and self.process.listening else {}

    @property
    def is_paused(self) -> bool:
        return self.process is not None and self.process.loop.frozen

    @property
    def is_full(self) -> bool:
        return self.disk.capacity < _ROOMY

    @property
    def flushing_until(self) -> float:
        """Up to when nothing kept this machine from flushing on time."""
        now = self.cluster.now
        caught_up = self._unhindered_since is not None and now - self._unhindered_since > _CATCH_UP_SECONDS
        return now if self._hindered_since is None or caught_up else self._hindered_since

    def start(self) -> None:
        if self.process is None:
            self.powered = True
            self.process = Process(self)
            self._changed("starts")

    def stop(self) -> None:
        """As SIGTERM does. The process takes a while to go."""
        if self.process is not None:
            self.process.loop.call_soon(self.process.stop_requested.set)
            self._changed("is asked to stop")

    def kill(self) -> None:
        if self.process is not None:
            self.exit("is killed")

    def cut_power(self, *, lose_everything_unsynced: bool = False) -> None:
        self.cluster.checker.power_cut(self)
        self.powered = False
        self.exit("loses power")
        self.disk.power_cut(lose_everything_unsynced=lose_everything_unsynced)

    def wipe(self) -> None:
        self.cluster.checker.disk_lost(self)
        self.exit("gets an empty disk")
        self.disk.wipe()
        self.raft_store.wipe()
        self.free_disk()
        self.forgot_its_votes = self.node_id in self.cluster.voters

    def damage_raft_store(self) -> None:
        self.exit("has its Raft store damaged")
        self.raft_store.damaged = True
        self.forgot_its_votes = self.node_id in self.cluster.voters

    def flip_bit(self, key: tuple[str, int], path: str, position: int) -> None:
        self.cluster.checker.log_damaged(self, key)
        self.disk.flip_bit(path, position)
        self._changed(f"has a bit flipped at byte {position} of {path}")

    def segments(self, key: tuple[str, int]) -> dict[str, bytes]:
        """The segment files of one partition that are not empty, oldest first."""
        files = self.disk.files().items()
        return {path: data for path, data in files if f"/{key[0]}-{key[1]}-" in path and path[-4:] == ".log" and data}

    def pause(self) -> None:
        if self.process is not None:
            self.process.loop.frozen = True
            self._changed("is paused")

    def resume(self) -> None:
        if self.is_paused:
            self.process.loop.thaw()
            self._changed("resumes")

    def fill_disk(self, spare_bytes: int = 0, *, raft_too: bool = False) -> None:
        self.disk.capacity = self.disk.used_bytes + spare_bytes
        self.raft_store.full = raft_too
        self._changed("has a full disk")

    def free_disk(self) -> None:
        if self.is_full:
            self.disk.capacity, self.raft_store.full = _ROOMY, False
            self._changed("has room again")

    def slow_disk(self, seconds: float = _DISK_SECONDS) -> None:
        if seconds != self.disk_seconds:
            self.disk_seconds = seconds
            self._changed(f"has a disk that takes up to {seconds:.3f} s")

    def sicken_disk(self, fault: str) -> None:
        """One of `FAULTS`. It lasts until `heal_disk` or the end of the process, as no broker starts on such a disk."""
        if self.node is not None and self.node.is_recovered:
            self.disk_fault = FAULTS[fault]
            self._changed(f"has a sick disk: {fault}")

    def heal_disk(self) -> None:
        if self.disk_fault is not None:
            self.disk_fault = None
            self._changed("has a working disk again")

    def read_log(self, key: tuple[str, int], offset: int, limit_offset: int) -> bytes:
        """Past any fault of the disk but damage, which the node then knows of too."""
        log = self.logs[key]
        return Reader(self.disk, log.state, lambda: log._shared.on_damage(log)).read(
            offset, 1 << 20, limit_offset, True
        )

    def move_clock(self, error_ms: int = 0) -> None:
        if error_ms != self.clock_error_ms:
            self.clock_error_ms, self.has_had_a_wrong_clock = error_ms, True
            self.cluster.note(f"node {self.node_id} has its clock set {error_ms:+} ms from the true time")

    def at_disk_write(self, count: int, fault: Callable[[], None]) -> None:
        """Calls `fault` just before the process changes its disk for the `count`th time from now."""
        if self.process is not None:
            self.process.disk.fuse = (count, fault)

    def exit(self, why: str) -> None:
        process, self.process, self.disk_fault = self.process, None, None
        if process is not None:
            process.alive = False
            process.loop.frozen = True
            process.close_port()
            self.raft_store.crash()
        self._changed(why)

    def _changed(self, what: str) -> None:
        self.cluster.note(f"node {self.node_id} {what}")
        sick = self.is_full or self.disk_fault is not None or self.disk_seconds != _DISK_SECONDS
        if self.process is None or self.is_paused or sick:
            self._hindered_since, self._unhindered_since = self.flushing_until, None
        elif self._unhindered_since is None:
            self._unhindered_since = self.cluster.now


class Process:
    def __init__(self, machine: Machine) -> None:
        cluster = machine.cluster
        self.machine = machine
        self.alive = True
        self.listening = False
        self.node: Node | None = None
        self.calls: dict[Call, None] = {}
        self.stop_requested = asyncio.Event()
        self.loop = ProcessLoop(cluster.scheduler, f"node {machine.node_id}")
        self.port = ForwardingPort(cluster.network, self)
        self.disk = OpenDisk(self)
        machine.raft_store.before_commit = self.disk.before_raft_commit
        self.rng = cluster.fork_rng()
        self._known_level = machine.known_level
        self.loop.create_task(self._live())

    def close_port(self) -> None:
        was_listening, self.listening = self.listening, False
        machine = self.machine
        if was_listening and machine.powered:
            for call in self.calls:
                call.refuse()
            for other in machine.cluster.machines.values():
                if other.process is not None:
                    other.process.port.peer_closed(machine.node_id)

    async def _live(self) -> None:
        machine, cluster = self.machine, self.machine.cluster
        voters = {voter: address_of(voter) for voter in cluster.voters}
        env = Environment(
            now=self.loop.time,
            wall_ms=lambda: cluster.wall_ms + machine.skew_ms + machine.clock_error_ms,
            rng=self.rng,
            disk=self.disk,
            offload=self._offload,
            network=self.port,
            start_raft=lambda state, listener, *, may_found: _RaftThread(self, state, listener, may_found),
        )
        node = self.node = Node(NodeConfig(machine.claimed_id, address_of(machine.node_id), voters), env)
        node.membership.peers.known_level = self._known_level
        cluster.checker.watch(machine, node)
        self.listening = True
        try:
            await node.start()
            node.failure.add_done_callback(lambda failure: self._failed(failure.result()))
            await self.stop_requested.wait()
            await node.leave()
        except Exception as error:
            self._failed(error)
        self.close_port()
        try:
            await node.close()
        except Exception as error:
            self._failed(error)
        if self.alive:
            machine.exit("has stopped")

    def _failed(self, error: BaseException) -> None:
        self.machine.failure = error
        self.stop_requested.set()
        if not self.machine.expects_failure:
            violation = Violation("node failure", f"node {self.machine.node_id}: {error!r}")
            violation.__cause__ = error
            self.machine.cluster.scheduler.fail(violation)

    def _offload(self, work) -> asyncio.Future:
        """As on a thread, the work is done at some time and reported at a later one, even if nobody waits any more."""
        future = self.loop.create_future()

        def report(deliver, outcome) -> None:
            if not future.done():
                deliver(outcome)

        def run() -> None:
            try:
                outcome = (future.set_result, work())
            except (Exception, asyncio.CancelledError) as error:
                outcome = (future.set_exception, error)
            self.loop.call_later(self.rng.random() * self.machine.disk_seconds, report, *outcome)

        self.loop.call_later(self.rng.random() * self.machine.disk_seconds, self.disk.off_the_loop, run)
        return future


class _RaftThread:
    """Ticks the real `RaftMember` as its thread does: at intervals, and soon after any input."""

    def __init__(self, process: Process, state, listener, may_found: bool) -> None:
        machine, self._process = process.machine, process
        self._timing = machine.cluster.raft_timing
        self._member = RaftMember(
            machine.node_id,
            machine.cluster.voters,
            machine.raft_store,
            state,
            listener,
            may_found=may_found,
            clock=process.loop.time,
            rng=machine.cluster.fork_rng(),
            timing=self._timing,
        )
        self._timer: Callback | None = None
        self._woken = self._ticking = False
        self._wake()

    def receive(self, sender: int, message: bytes) -> None:
        self._member.receive(sender, message)
        self._wake()

    def propose(self, payload: bytes) -> None:
        self._member.propose(payload)
        self._wake()

    def peer_refused(self, node_id: int) -> None:
        self._member.peer_refused(node_id)
        self._wake()

    def step_down(self) -> None:
        self._member.step_down()
        self._wake()

    def store_health(self):
        return self._member.store_health()

    def close(self) -> None:
        if not self._ticking:  # Or it is stuck in a commit, and goes with its process.
            self._ticking = True
            self._member.tick()
            self._member.close()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._process.loop.call_later(self._process.rng.random() * 0.003, self._tick)

    def _tick(self) -> None:
        self._woken = False
        if not self._member.stopped and self._process.alive and not self._ticking:
            self._process.disk.off_the_loop(self._tick_on_its_thread)

    def _tick_on_its_thread(self) -> None:
        member, self._ticking = self._member, True
        member.tick()
        self._ticking = False
        status = member.status
        if status is not None and status.voting:
            self._process.machine.forgot_its_votes = False
        if status is None or status.leader is None:
            interval = self._timing.stagger
        else:  # A follower has nothing to do between heartbeats, and idle ticks are much of a seed's cost.
            interval = self._timing.heartbeat if status.leading else self._timing.max_tick_gap
        self._timer = self._process.loop.call_later(interval, self._tick)
