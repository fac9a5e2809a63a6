"""One seeded run of a cluster under faults. The faults then stop, and the cluster must converge."""

import heapq
import itertools
import random

from skidway.coordinator.raft.store import Standing
from tests.unit.raft.cluster import TICK, Cluster, Violation

FAULTY_STEPS = 240
HEALING_STEPS = 600


class Fuzzer:
    """`disk_faults` adds wipes, damage, full disks and power cuts to the faults of network and process."""

    def __init__(self, seed, cluster_type=Cluster, *, disk_faults=True):
        self.rng = rng = random.Random(seed)
        # Short timeouts fit many elections into a run, and small batches many snapshots and chunks.
        haste = rng.choice([1, 0.3, 0.3])
        self.cluster = cluster_type(
            rng.choice([3, 3, 5]),
            seed=seed,
            min_silence=1.0 * haste,
            max_silence=1.6 * haste,
            quorum_timeout=2.0 * haste,
            store_retry=0.1,
            compact_after_entries=rng.choice([2, 6, 25, 500]),
            batch_bytes=rng.choice([60, 200, 5000]),
        )
        self.loss, self.repeat, self.straggle = (rng.choice([0, 0.03, 0.2]) for _ in range(3))
        self.fault_rate = rng.choice([0.05, 0.15, 0.4])
        self.faults = [self.partition, self.cut_off_leader, self.heal, self.crash, self.revive, self.revive]
        self.faults += [self.refuse, self.step_down]
        if disk_faults:
            self.faults += [self.wipe, self.wipe, self.fill_disk, self.cut_power]
        self.cut = set()
        self.wiped, self.has_belonged, self.retired = set(), set(), set()
        self.queue, self.order, self.payloads = [], itertools.count(), itertools.count()

    def run(self):
        cluster = self.cluster
        for _ in range(FAULTY_STEPS):
            if cluster.now < 1:
                self.revive()
            if self.rng.random() < self.fault_rate:
                self.rng.choice(self.faults)()
            if self.rng.random() < 0.4:
                self.propose()
            self.step()
        self.stop_faults()
        committed = len(cluster.history)
        for _ in range(HEALING_STEPS):
            if len(cluster.history) == committed:
                self.propose()
            self.step()
            voters = cluster.voters.values()
            if len(cluster.history) > committed and all(
                voter.applied == cluster.history and voter.status.voting for voter in voters
            ):
                if len(set(cluster.history)) != len(cluster.history):
                    raise Violation("a payload was applied twice")
                return self
        raise Violation(f"no convergence: {[(len(voter.applied), voter.status) for voter in voters]}")

    def step(self):
        cluster = self.cluster
        end = cluster.now + TICK
        self.route()
        while self.queue and self.queue[0][0] <= end:
            cluster.now, _, packet = heapq.heappop(self.queue)
            if packet.to in cluster.voters:
                cluster[packet.to].member.receive(packet.sender, packet.data)
                # Sometimes several messages share a tick, and so a commit.
                if self.rng.random() < 0.9:
                    cluster.tick(packet.to)
                    self.route()
        cluster.now = end
        for node_id in sorted(cluster.voters):
            cluster.tick(node_id)

    def route(self):
        packets, self.cluster.in_flight = self.cluster.in_flight, []
        rng = self.rng
        for packet in packets:
            if (packet.sender, packet.to) in self.cut or rng.random() < self.loss:
                continue
            for _ in range(2 if rng.random() < self.repeat else 1):
                delay = rng.uniform(0, 3) if rng.random() < self.straggle else rng.uniform(0, 0.03)
                heapq.heappush(self.queue, (self.cluster.now + delay, next(self.order), packet))

    def propose(self):
        for node_id, voter in sorted(self.cluster.voters.items()):
            if voter.status is not None and voter.status.leading:
                for _ in range(self.rng.randint(1, 3)):
                    voter.member.propose(b"%d" % next(self.payloads))
                self.cluster.tick(node_id)

    def stop_faults(self):
        self.loss = self.repeat = self.straggle = 0
        self.heal()
        for node_id in self.cluster.ids:
            self.cluster.stores[node_id].power_cut = None
            if node_id in self.retired and node_id in self.cluster.voters:
                self.cluster.kill(node_id)
            self.start(node_id)

    def start(self, node_id):
        if node_id not in self.cluster.voters:
            self.retired.discard(node_id)
            self.cluster.start(node_id, may_found=node_id not in self.has_belonged)

    def running(self):
        return [self.rng.choice(sorted(self.cluster.voters))] if self.cluster.voters else []

    def partition(self):
        ids = self.cluster.ids
        if self.rng.random() < 0.5:
            self.cut = {pair for pair in itertools.permutations(ids, 2) if self.rng.random() < 0.3}
        else:
            side = self.rng.sample(ids, self.rng.randint(1, len(ids) // 2))
            self.cut = {(a, b) for a, b in itertools.permutations(ids, 2) if (a in side) != (b in side)}

    def cut_off_leader(self):
        leader = self.cluster.leader()
        self.cut = {pair for pair in itertools.permutations(self.cluster.ids, 2) if leader in pair}

    def heal(self):
        self.cut = set()
        for store in self.cluster.stores.values():
            store.full = False

    def crash(self):
        for node_id in self.running():
            self.cluster.kill(node_id)
            if self.rng.random() < 0.6:
                self.start(node_id)

    def revive(self):
        if down := [node_id for node_id in self.cluster.ids if node_id not in self.cluster.voters]:
            self.start(self.rng.choice(down))

    def refuse(self):
        """The refusal may be false: it must not matter to safety."""
        peer = self.cluster.leader() or self.rng.choice(self.cluster.ids)
        for _, voter in sorted(self.cluster.voters.items()):
            if self.rng.random() < 0.8:
                voter.member.peer_refused(peer)

    def step_down(self):
        if not self.retired & self.cluster.voters.keys() and (leader := self.cluster.leader()) is not None:
            self.cluster[leader].member.step_down()
            self.retired.add(leader)

    def wipe(self):
        """Keeps the stores that are lost and not yet recovered to a minority."""
        cluster = self.cluster
        self.wiped = {node_id for node_id in self.wiped if not self.has_recovered(cluster.stores[node_id])}
        node_id = self.rng.choice(cluster.ids)
        if len(self.wiped | {node_id}) > len(cluster.ids) // 2:
            return
        self.wiped.add(node_id)
        if node_id in cluster.voters:
            cluster.kill(node_id)
        cluster.stores[node_id].wipe()
        self.has_belonged.discard(node_id)
        if cluster.history and self.rng.random() < 0.4:
            self.has_belonged.add(node_id)
            cluster.stores[node_id].damaged = self.rng.random() < 0.5
        self.start(node_id)

    @staticmethod
    def has_recovered(store):
        contents = None if store.damaged else store.load()
        return contents is not None and contents.state.standing is Standing.VOTER

    def fill_disk(self):
        self.cluster.stores[self.rng.choice(self.cluster.ids)].full = True

    def cut_power(self):
        for node_id in self.running():
            self.cluster.stores[node_id].power_cut = self.rng.choice(["before", "after"])
