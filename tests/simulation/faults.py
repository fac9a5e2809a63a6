"""Deals the faults of a seeded run. They overlap, and each comes while writes are in flight.

Each seed draws only some kinds of fault, which takes it further into their corners than a mix of all would.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial

from skidway.broker.node.node import Node
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault
from tests.simulation import clients
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import Ledger
from tests.simulation.machine import Machine
from tests.simulation.network import Weather
from tests.simulation.sick_disk import FAULTS
from tests.simulation.workload import CLIENT_HOSTS, Workload

_DAY_MS = 86_400_000
_WEIGHTS = {
    "kill": 5,
    "clean_stop": 3,
    "pause": 3,
    "power_cut": 4,
    "wipe": 2,
    "damage_raft_store": 1,
    "flip_bit": 2,
    "full_disk": 2,
    "slow_disk": 1,
    "sick_disk": 4,
    "cold_cache": 1,
    "partition": 4,
    "one_way_partition": 3,
    "rejecting_firewall": 3,
    "stall_replication": 2,
    "bad_network": 3,
    "leader_dies_ahead": 6,
    "replica_dies_joining": 2,
    "clock_jump": 2,
    "old_timestamps": 1,
    "delete_records": 2,
    "kill_all": 1,
    "power_cut_all": 1,
    "recreate_topic": 1,
    "grow_topic": 1,
    "change_min_isr": 1,
    "move_replicas": 2,
}


class Faults:
    """Each kind is a method, which returns False if it cannot be dealt at present."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        self.dealt: Counter[str] = Counter()
        self._cluster = cluster
        self._checker = cluster.checker
        self._workload = workload
        self._rng = rng = cluster.fork_rng()
        self._kinds = rng.sample(list(_WEIGHTS), rng.randint(3, len(_WEIGHTS)))
        self._gap_seconds = rng.choice((0.4, 0.8, 1.5))
        self._endings = []
        self._wrong_clock = cluster.machines[rng.choice(list(cluster.machines))]
        self._changes: list[asyncio.Task] = []

    async def run(self, seconds: float) -> None:
        rng, until = self._rng, self._cluster.now + seconds
        while self._cluster.now < until:
            await asyncio.sleep(min(3.0, rng.expovariate(1 / self._gap_seconds)))
            self._audit_a_replica()
            self._workload.surge()
            await asyncio.sleep(rng.random() * rng.choice((0.004, 0.012, 0.05)))
            (kind,) = rng.choices(self._kinds, [_WEIGHTS[kind] for kind in self._kinds])
            outcome = getattr(self, kind)()
            if (await outcome if asyncio.iscoroutine(outcome) else outcome) is not False:
                self.dealt[kind] += 1
        await asyncio.sleep(rng.random())
        for ending in self._endings:
            ending.cancel()

    def unfinished(self) -> str | None:
        return None if all(change.done() for change in self._changes) else "a change to a topic is not answered"

    # Processes and machines.

    def kill(self):
        machine = self._victim()
        self._now_or_mid_write(machine, lambda: (machine.kill(), self._later(machine.start)))

    def clean_stop(self):
        machine = self._victim()
        machine.stop()
        self._later(partial(self._restart, machine))

    def pause(self):
        machine = self._victim()
        machine.pause()
        self._later(machine.resume)

    def power_cut(self):
        machine = self._victim()
        self._now_or_mid_write(machine, partial(self._cut_power, [machine]))

    async def leader_dies_ahead(self):
        """With records that some followers lack, or do not know to be committed, or whose replies are lost."""
        rng, network, machine = self._rng, self._cluster.network, self._victim(leader_odds=1.0)
        holds = [network.hold("call reply", machine.node_id)] if rng.random() < 0.5 else []
        for follower in self._cluster.machines:
            if rng.random() < 0.6:
                route = ("fetch reply", machine.node_id, follower) if rng.random() < 0.8 else ("fetch", follower)
                holds.append(network.hold(*route))
        self._workload.surge()
        await asyncio.sleep(rng.uniform(0.01, 0.1))
        self._strike(machine)
        for hold in holds:
            self._later(hold.release, 1.0) if rng.random() < 0.2 else hold.drop()
        await asyncio.sleep(rng.uniform(0.01, 0.2))
        self._workload.surge()

    async def replica_dies_joining(self):
        """Or its leader does, just as the in-sync set grows."""
        ledger = self._rng.choice(self._checker.live_ledgers() or [None])
        if ledger is None or len(self._checker.replicas(ledger)) == 1:
            return False

        def state():
            return ledger.topic.partitions[ledger.index]

        out = [node for node in state().replicas if node not in state().isr] or state().replicas
        joiner = self._cluster.machines[self._rng.choice(out)]
        joiner.kill()
        self._workload.surge()
        await asyncio.sleep(self._rng.uniform(0.1, 1.0))
        joiner.start()
        with suppress(TimeoutError):
            await self._cluster.until(lambda: joiner.node_id in state().isr, 1.0, step=0.003)
        for node in self._rng.sample(state().replicas, 2):
            self._strike(self._cluster.machines[node])
            await asyncio.sleep(self._rng.random() * 0.03)

    def _strike(self, machine: Machine) -> None:
        if self._rng.random() < 0.6 or not self._cut_power([machine]):
            machine.kill()
            self._later(machine.start)

    def kill_all(self):
        for machine in self._cluster.machines.values():
            machine.kill()
            self._later(machine.start, 2.0)

    def power_cut_all(self):
        return self._cut_power(list(self._cluster.machines.values()))

    def _cut_power(self, machines: list[Machine]) -> bool:
        nodes = [machine.node_id for machine in machines]
        if self._dooms_damaged_log(self._checker.exposed_to_power_cut(nodes), nodes):
            return False
        for machine in machines:
            machine.cut_power()
            self._later(machine.start, 2.0 if len(machines) > 1 else 6.0)
        return True

    # Disks.

    def wipe(self):
        machine = self._victim()
        nodes = [machine.node_id]
        if not self._may_forget_votes(machine) or self._dooms_damaged_log(self._checker.held_by(nodes), nodes):
            return False
        machine.wipe()
        self._later(machine.start)

    def damage_raft_store(self):
        machine = self._cluster.machines[self._rng.choice(self._cluster.voters)]
        if not self._may_forget_votes(machine):
            return False
        machine.damage_raft_store()
        self._later(machine.start)

    def flip_bit(self):
        machine, rng = self._victim(), self._rng
        ledgers = [
            ledger
            for ledger in self._checker.live_ledgers()
            if machine.node_id in self._checker.replicas(ledger)
            and not ledger.exposure.would_breach([machine.node_id])
            and self.unfinished() is None  # A lower min.insync.replicas may be on its way.
        ]
        ledger = rng.choice(ledgers) if ledgers else None
        if ledger is None or not (segments := machine.segments(ledger.key)):
            return False
        path = rng.choice(list(segments))
        # Only what is committed is sure to have another copy.
        committed_bytes = 0
        with suppress(Fault):  # The file may be torn or damaged already.
            for position, header in iter_batches(segments[path]):
                if header.next_offset <= ledger.watermark():
                    committed_bytes = position + header.size
        if not committed_bytes:
            return False
        machine.flip_bit(ledger.key, path, rng.randrange(committed_bytes))

    def full_disk(self):
        machine = self._victim()
        if machine.node is None or not machine.node.membership.epoch:  # An empty directory needs room to be claimed.
            return False
        machine.fill_disk(self._rng.choice((0, 100, 2000)), raft_too=self._rng.random() < 0.3)
        self._later(machine.free_disk)

    def slow_disk(self):
        machine = self._victim()
        machine.slow_disk(self._rng.choice((0.05, 0.5)))
        self._later(machine.slow_disk)

    def sick_disk(self):
        machine = self._victim()
        if machine.node is None or not machine.node.is_recovered:
            return False
        machine.sicken_disk(self._rng.choice(list(FAULTS)))
        self._later(machine.heal_disk, 10.0)

    def cold_cache(self):
        """For the rest of the run, every read has to go to a worker thread."""
        self._victim().disk.cold = True

    # Time.

    def clock_jump(self):
        """Always on the same machine, since the promise is for a minority of wrong clocks."""
        # Nothing can date an import on a leader whose clock is behind and who hears no other.
        sign = 1 if "old_timestamps" in self._kinds else self._rng.choice((1, -1))
        self._wrong_clock.move_clock(sign * self._rng.choice((2_000, 20_000, 8 * _DAY_MS, 3650 * _DAY_MS)))
        self._later(self._wrong_clock.move_clock, 12.0)

    def old_timestamps(self):
        self._cluster.backdate_ms = 30 * _DAY_MS
        self._later(partial(setattr, self._cluster, "backdate_ms", 0), 12.0)

    # The network.

    def partition(self):
        self._split(self._cluster.network.partition, "partition between")

    def one_way_partition(self):
        self._split(self._cluster.network.cut, "nothing passes from and to")

    def rejecting_firewall(self):
        network = self._cluster.network

        def reject_both_ways(side, rest) -> None:
            network.reject(side, rest)
            network.reject(rest, side)

        if self._rng.random() < 0.5:
            self._split(network.reject, "a firewall rejects connections from and to")
        else:
            self._split(reject_both_ways, "a firewall rejects connections between")

    def _split(self, cut, what: str) -> None:
        rng, nodes = self._rng, list(self._cluster.machines)
        side = sorted({self._victim().node_id, *rng.sample(nodes, rng.randrange(len(nodes) // 2))})
        rest = [node for node in nodes if node not in side]
        if rng.random() < 0.3:  # Some can still talk to both sides.
            rest = rng.sample(rest, rng.randint(1, len(rest)))
        for host in CLIENT_HOSTS:
            rng.choice((side, rest, [], [])).append(host)
        sides = rng.sample([side, rest], 2)
        self._cluster.note(f"{what} {sides[0]} and {sides[1]}")
        cut(*sides)
        self._later(self._heal)

    def _heal(self) -> None:
        self._cluster.note("the network heals")
        self._cluster.network.heal()

    def stall_replication(self):
        """A follower that stops fetching while its heartbeats go on, for long enough at times to fall out of sync."""
        node = self._victim().node_id
        self._cluster.note(f"node {node} cannot fetch")
        network = self._cluster.network
        hold = self._rng.choice(
            (partial(network.hold, "fetch", node), partial(network.hold, "fetch reply", None, node))
        )()
        self._later(hold.release, 16.0)

    def bad_network(self):
        rng, network = self._rng, self._cluster.network
        chances = [rng.choice((0.0, 0.05, 0.3)) for _ in range(3)]
        network.weather = Weather(*chances, late_seconds=rng.choice((0.05, 0.5, 4.0)))
        self._cluster.note(f"the network has {network.weather}")
        self._later(partial(setattr, network, "weather", None), 8.0)

    # Topics.

    async def delete_records(self):
        """And often the leader fails as soon as it has answered."""
        ledgers = [ledger for ledger in self._checker.live_ledgers() if not ledger.topic.config.compacts]
        ledgers = [ledger for ledger in ledgers if not ledger.topic.name.endswith(".dead")]
        ledger = self._rng.choice(ledgers or [None])
        if ledger is None or (leader := ledger.topic.partitions[ledger.index].leader) is None:
            return False
        delete = partial(clients.delete_records, self._cluster, ledger, self._rng.randint(0, ledger.watermark()), 0.5)
        if isinstance(await self._cluster.client.call(leader, delete, 0.5), int) and self._rng.random() < 0.6:
            self._strike(self._cluster.machines[leader])

    def recreate_topic(self):
        name = self._rng.choice(list(self._workload.topics))
        replicas, settings = self._workload.topics[name]
        return self._change(
            lambda node, **call: node.admin.delete_topic(name, **call),
            lambda node, **call: node.admin.create_topic(name, 1, replicas, settings, **call),
        )

    def grow_topic(self):
        topic = self._checker.image.topics.get(self._rng.choice(list(self._workload.topics)))
        if topic is None or len(topic.partitions) > 2:
            return False
        partitions = len(topic.partitions) + 1
        return self._change(lambda node, **call: node.admin.alter_topic(topic.name, {}, [], partitions, **call))

    def change_min_isr(self):
        name = self._rng.choice(list(self._workload.topics))
        if any(ledger.exposure.has_damage for ledger in self._checker.live_ledgers() if ledger.topic.name == name):
            return False
        settings = {"min.insync.replicas": str(self._rng.randint(1, self._workload.topics[name][0]))}
        return self._change(lambda node, **call: node.admin.alter_topic(name, settings, [], None, **call))

    def move_replicas(self):
        """Drains a broker or rebalances, and later calls off what is left of that. A refusal is as good an answer."""
        if len(self._cluster.machines) == 3 or any(
            ledger.exposure.has_damage for ledger in self._checker.live_ledgers()
        ):
            return False
        drain, seconds = self._rng.choice((self._victim().node_id, None)), self._rng.choice((0, 0.01, 1.0))

        async def move(node: Node, **call) -> None:
            try:
                await node.admin.move(drain, None, **call)
            except Fault as fault:
                if fault.code not in (Code.INVALID_ARGUMENT, Code.INVALID_REPLICAS):
                    raise
            await asyncio.sleep(seconds)

        return self._change(move, lambda node, **call: node.admin.cancel_moves(**call))

    def _change(self, *steps) -> bool:
        """One at a time, each repeated under one request id until it is answered, so none has reason to be refused."""

        async def attempt(step, request_id: str, node: Node) -> bool:
            try:
                await step(node, deadline=node.env.now() + 2, request_id=request_id)
            except Fault as fault:
                self._cluster.client.expect(fault)
                if fault.code is not Code.UNKNOWN_TOPIC:
                    raise
                raise AssertionError(f"a repeated request was carried out again: {fault}") from None
            return True

        async def change() -> None:
            for step in steps:
                await self._cluster.client.ask_anyone(partial(attempt, step, f"change-{next(self._cluster.serials)}"))

        if self.unfinished() is not None:
            return False
        self._changes.append(self._cluster.spawn(change()))
        return True

    # Choosing.

    def _victim(self, leader_odds: float = 0.5) -> Machine:
        leaders = [p.leader for _, p in self._checker.image.partitions() if p.leader is not None]
        nodes = leaders if leaders and self._rng.random() < leader_odds else list(self._cluster.machines)
        return self._cluster.machines[self._rng.choice(nodes)]

    def _later(self, ending, longest_seconds: float = 6.0) -> None:
        seconds = self._rng.random() * self._rng.choice((0.1, 1.0, longest_seconds, longest_seconds))
        self._endings.append(self._cluster.scheduler.world.call_later(seconds, ending))

    def _restart(self, machine: Machine) -> None:
        if machine.process is not None and machine.process.stop_requested.is_set():
            self._later(partial(self._restart, machine), 0.5)
        machine.start()

    def _now_or_mid_write(self, machine: Machine, fault) -> None:
        if machine.process is None or self._rng.random() < 0.6:
            fault()
        else:
            machine.at_disk_write(self._rng.randint(1, 25), fault)

    def _may_forget_votes(self, machine: Machine) -> bool:
        """Raft survives the loss of a minority of its stores."""
        others = [other for other in self._cluster.machines.values() if other.forgot_its_votes and other is not machine]
        return machine.node_id not in self._cluster.voters or len(others) < len(self._cluster.voters) // 2

    def _dooms_damaged_log(self, ledgers: list[Ledger], nodes: list[int]) -> bool:
        """Damage with no sound copy left stays until an operator acts, so there would be no recovery to check."""
        return any(
            ledger.exposure.has_damage
            and ledger.exposure.would_breach(node for node in nodes if node in self._checker.replicas(ledger))
            for ledger in ledgers
        )

    def _audit_a_replica(self) -> None:
        machine = self._victim()
        keys = [key for key in machine.logs if key in self._checker.ledgers and self._checker.ledgers[key].is_plain]
        # Reading would find damage for the node, which has to find it by itself.
        if keys and not machine.is_paused and self._rng.random() < 0.5:
            ledger = self._checker.ledgers[self._rng.choice(keys)]
            if not ledger.exposure.has_damage:
                self._checker.audit(machine, ledger)
