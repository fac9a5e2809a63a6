"""A simulated cluster: its machines, network and checkers, and the test that it recovers once the faults stop."""

from __future__ import annotations

import asyncio
import itertools
import random
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import structlog

from skidway.broker.node.writes import Acks
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.raft.timing import Timing
from skidway.internal.v1 import peer_pb2
from tests.simulation.checker import Checker
from tests.simulation.clients import Client, make_batch, produce
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Scheduler, Violation
from tests.simulation.machine import EPOCH_MS, Machine
from tests.simulation.network import Network, Packet

RECOVERY_SECONDS = 60.0


class Cluster:
    def __init__(self, seed: int, nodes: int, voters: int, raft_timing: Timing | None = None) -> None:
        self.rng = random.Random(seed)
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler, self.fork_rng())
        self.voters = list(range(1, voters + 1))
        self.raft_timing = raft_timing or Timing()
        self.serials = itertools.count(1)
        self.backdate_ms = 0
        """How old the timestamps are that clients give their records."""
        self.trace: list[str] = []
        """Faults, changes to partitions and the nodes' logs; after `trace_packets`, every packet too."""
        self.checker = Checker(self)
        self.machines = {node: Machine(self, node) for node in range(1, nodes + 1)}
        self.network.machines.update(self.machines)
        self.client = Client(self)

    @property
    def now(self) -> float:
        return self.scheduler.now

    @property
    def wall_ms(self) -> int:
        return EPOCH_MS + int(self.scheduler.now * 1000)

    def fork_rng(self) -> random.Random:
        return random.Random(self.rng.getrandbits(64))

    def note(self, text: str) -> None:
        if not self.scheduler.finished:
            self.trace.append(f"{self.now:10.6f} {text}")

    def trace_packets(self) -> None:
        def note(packet: Packet) -> None:
            serialize = getattr(getattr(packet.body, "response", packet.body), "SerializeToString", None)
            body = serialize(deterministic=True).hex() if serialize else ""
            self.note(f"{packet.kind} {packet.source} -> {packet.target} {body}")

        self.network.on_packet = note

    def run(self, main: Coroutine):
        with self._capturing_logs():
            return self.scheduler.run(main)

    def spawn(self, work: Coroutine) -> asyncio.Task:
        """Runs a client, or anything else whose exception must end the run."""

        def finished(task: asyncio.Task) -> None:
            if not task.cancelled() and task.exception() is not None:
                self.scheduler.fail(task.exception())

        task = self.scheduler.world.create_task(work)
        task.add_done_callback(finished)
        return task

    async def until(self, condition: Callable[[], object], seconds: float = RECOVERY_SECONDS, step: float = 0.01):
        deadline = self.now + seconds
        while not (result := condition()):
            if self.now >= deadline:
                code = getattr(condition, "__code__", None)
                raise TimeoutError(f"the condition at line {code and code.co_firstlineno} did not come true")
            await asyncio.sleep(step)
        return result

    async def start(self) -> None:
        for machine in self.machines.values():
            machine.start()
        await self.until(lambda: len(self.checker.image.live_epochs) == len(self.machines), step=0.05)

    async def create_topic(
        self,
        name: str,
        partitions: int,
        replicas: int,
        settings: dict[str, str],
        on: Sequence[int] = (),
        if_missing: bool = False,
    ) -> Topic:
        """It goes round `Admin`, so that the commits topic too can be made small enough to be compacted.

        `on` chooses the replicas of a lone partition, the leader first.
        """
        create = peer_pb2.CreateTopic(
            name=name, partitions=partitions, replicas=replicas, settings=settings, if_missing=if_missing
        )
        if on:
            create.assignments.add(replicas=on)
        request = peer_pb2.Request(id=f"create-{next(self.serials)}", create_topic=create)
        outcome = await self.client.ask_anyone(lambda node: node.membership.request(request, node.env.now() + 2))
        if outcome.code is not None:
            raise ValueError(outcome.message)
        await self.until(lambda: all(name in m.node.image.topics for m in self.machines.values() if m.listener))
        return self.checker.image.topics[name]

    def end_faults(self) -> None:
        self.note("the faults end")
        self.network.weather = None
        for hold in list(self.network.holds):
            hold.release()
        self.network.heal()
        for machine in self.machines.values():
            machine.at_disk_write(1, lambda: None)
            machine.resume()
            machine.move_clock()
            machine.free_disk()
            machine.slow_disk()
            machine.heal_disk()

    async def recover(self, unfinished: Callable[[], str | None] = lambda: None) -> None:
        """Ends the faults. The cluster must then come to rest by itself, take writes, and hold all that it promised."""
        self.end_faults()
        deadline = self.now + RECOVERY_SECONDS
        probes: dict[Ledger, asyncio.Task] = {}
        while True:
            for machine in self.machines.values():
                machine.start()
            obstacle = self._unrest() or unfinished()
            if obstacle is None:
                for ledger in self.checker.live_ledgers():
                    if ledger not in probes and ledger.is_plain:
                        probes[ledger] = self.spawn(self._probe(ledger))
                obstacle = next((f"{ledger} takes no write" for ledger, t in probes.items() if not t.done()), None)
            if obstacle is None:
                if self.checker.check_replicas():
                    return
                obstacle = "damage is not repaired"
            if self.now > deadline:
                raise Violation("no recovery", f"{RECOVERY_SECONDS:.0f} s after the last fault, {obstacle}")
            await asyncio.sleep(0.1)

    async def _probe(self, ledger: Ledger) -> None:
        while True:
            batch = make_batch(self, ledger, [(b"probe", 8)])
            leader = await self.client.find_leader(ledger)
            if isinstance(await self.client.call(leader, partial(produce, batch, Acks.ALL, 2)), int):
                return
            await self.client.back_off()

    def _unrest(self) -> str | None:
        image = self.checker.image
        for node_id, machine in self.machines.items():
            if machine.listener is None or not machine.node.is_ready or machine.process.stop_requested.is_set():
                return f"node {node_id} is not live"
            if machine.node.image.version != image.version:
                return f"node {node_id} has old metadata"
            if machine.node.health.ailments:
                return f"node {node_id} says that {list(machine.node.health.ailments.values())}"
            if machine.forgot_its_votes:
                return f"node {node_id} does not vote"
        for ledger in self.checker.live_ledgers():
            partition = ledger.topic.partitions[ledger.index]
            if partition.leader is None or partition.isr != partition.replicas or partition.target:
                return f"{ledger} is {partition}"
            logs = [self.machines[node].logs[ledger.key] for node in partition.replicas]
            if any(log.damage for log in logs):
                return f"{ledger} is damaged"
            # Group members go on committing, so that log never stands still for long.
            ends = {end for log in logs for end in (log.end_offset, log.high_watermark)}
            if len(ends) > 1 and ledger.is_plain:
                return f"the replicas of {ledger} have the ends and watermarks {sorted(ends)}"
        for node_id, machine in self.machines.items():
            held = [f"/{t.id}-{p.index}-" for t, p in image.partitions() if node_id in p.replicas]
            for path in machine.disk.files():
                if path.endswith(".log") and not any(directory in path for directory in held):
                    return f"node {node_id} still has {path}"
        return None

    @contextmanager
    def _capturing_logs(self) -> Iterator[None]:
        def capture(logger, level: str, event: dict):
            fields = " ".join(f"{name}={value}" for name, value in event.items() if name != "event")
            self.note(f"{self.scheduler.running.name} logs {level}: {event['event']} {fields}")
            if event.get("exc_info"):
                self.scheduler.fail(Violation("exception", f"{self.trace[-1]}\n{traceback.format_exc()}"))
            raise structlog.DropEvent

        before = structlog.get_config()
        structlog.configure(
            processors=[capture],
            wrapper_class=structlog.make_filtering_bound_logger("info"),
            cache_logger_on_first_use=False,
        )
        try:
            yield
        finally:
            structlog.configure(**before)
