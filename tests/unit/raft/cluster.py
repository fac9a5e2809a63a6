"""Voters on virtual time, whose messages wait in one list until a test delivers, holds, repeats or drops them.

Every run checks two things as it goes: a term has one leader, and all voters apply the same payloads in one order.
"""

import random
from typing import NamedTuple

from skidway.coordinator.raft.api import MAX_MESSAGE_BYTES
from skidway.coordinator.raft.member import RaftMember, Timing
from skidway.internal.v1.raft_pb2 import RaftMessage
from tests.unit.raft.memory_store import MemoryStore, PowerCut

TICK = 0.05


class Violation(BaseException):
    """Not an Exception, so that the code under test cannot swallow it."""


class Packet(NamedTuple):
    sender: int
    to: int
    data: bytes

    @property
    def message(self):
        return RaftMessage.FromString(self.data)

    @property
    def kind(self):
        return self.message.WhichOneof("body")


class Voter:
    """The state machine and the listener of one run of one member."""

    def __init__(self, node_id, cluster):
        self.node_id, self.cluster = node_id, cluster
        self.applied, self.status, self.errors, self.restores = [], None, [], 0
        self.member = None

    def apply(self, payload):
        self.applied.append(payload)
        history = self.cluster.history
        if len(self.applied) > len(history):
            history.append(payload)
        elif history[len(self.applied) - 1] != payload:
            raise Violation(f"diverged: node {self.node_id} applied another payload at {len(self.applied)}")

    def snapshot(self):
        return b"".join(payload + b"," for payload in self.applied)

    def restore(self, data):
        restored = data.split(b",")[:-1]
        if len(restored) < len(self.applied) or restored != self.cluster.history[: len(restored)]:
            raise Violation(f"diverged: node {self.node_id} restored a wrong or older snapshot")
        self.applied = restored
        self.restores += 1

    def send(self, to, message):
        assert len(message) < MAX_MESSAGE_BYTES
        self.cluster.post(Packet(self.node_id, to, message))

    def status_changed(self, status):
        self.status = status
        if status.leader is not None and self.cluster.leaders.setdefault(status.term, status.leader) != status.leader:
            raise Violation(f"two leaders in term {status.term}")

    def failed(self, error):
        self.errors.append(error)
        if not self.cluster.failure_expected:
            raise Violation(f"node {self.node_id} failed: {error!r}") from error


class Cluster:
    def __init__(self, size=3, *, seed=0, **timing):
        self.ids = list(range(1, size + 1))
        self.timing = Timing(**timing)
        self.rng = random.Random(seed)
        self.now = 0.0
        self.stores = {node_id: self.new_store() for node_id in self.ids}
        self.voters = {}
        self.in_flight = []
        #: Packets for which this is true are lost, and those for which `hold` is true go to `held`.
        self.lose = self.hold = lambda packet: False
        self.held = []
        self.history, self.leaders = [], {}
        self.failure_expected = False

    @classmethod
    def led_by_1(cls, size=3, **options):
        cluster = cls(size, **options)
        cluster.start(*cluster.ids)
        cluster.elect(1)
        return cluster

    def __getitem__(self, node_id):
        return self.voters[node_id]

    def new_store(self):
        return MemoryStore()

    def new_member(self, voter, voters, may_found):
        return RaftMember(
            voter.node_id,
            voters,
            self.stores[voter.node_id],
            voter,
            voter,
            may_found=may_found,
            clock=lambda: self.now,
            rng=random.Random(self.rng.getrandbits(64)),
            timing=self.timing,
        )

    def start(self, *node_ids, may_found=True, voters=None):
        for node_id in node_ids:
            voter = Voter(node_id, self)
            voter.member = self.new_member(voter, voters or self.ids, may_found)
            self.voters[node_id] = voter
            self.tick(node_id)

    def kill(self, *node_ids):
        for node_id in node_ids:
            del self.voters[node_id]
            self.stores[node_id].crash()

    def restart(self, *node_ids):
        self.kill(*node_ids)
        self.start(*node_ids)

    def wipe(self, node_id, **options):
        self.kill(node_id)
        self.stores[node_id].wipe()
        self.start(node_id, **options)

    def split(self, *groups):
        """Only nodes in one group hear each other. A node in no group is alone."""
        self.lose = lambda packet: not any(packet.sender in group and packet.to in group for group in groups)

    def heal(self):
        self.lose = self.hold = lambda packet: False

    def post(self, packet):
        if not self.lose(packet):
            (self.held if self.hold(packet) else self.in_flight).append(packet)

    def compose(self, sender, to, **fields):
        """A message as `sender` would write it now, but for `fields`."""
        state = self.stores[sender].load().state
        envelope = {
            "voters": state.voters,
            "recipient": to,
            "term": state.term,
            "incarnation": state.incarnation,
            "founders": state.founders,
            "voting": True,
        }
        return Packet(sender, to, RaftMessage(**envelope | fields).SerializeToString())

    def answers(self, packet):
        """Delivers one packet, and takes what its recipient sends as a result."""
        in_flight, self.in_flight = self.in_flight, []
        self.deliver(packet)
        answers, self.in_flight = self.in_flight, in_flight
        return answers

    def grants_vote(self, voter, candidate, term):
        request = {"last_index": 10**6, "last_term": term}
        answers = self.answers(self.compose(candidate, voter, term=term, vote_request=request))
        return any(packet.kind == "vote" for packet in answers)

    def stored(self, node_id):
        """The payloads in the log on a node's disk."""
        return [entry.payload for entry in self.stores[node_id].load().entries if entry.payload is not None]

    def release(self):
        """Stops holding packets, and returns those held."""
        held, self.held, self.hold = self.held, [], lambda packet: False
        return held

    def tick(self, node_id):
        try:
            self.voters[node_id].member.tick()
        except PowerCut:
            self.kill(node_id)

    def deliver(self, *packets):
        for packet in packets:
            if packet.to in self.voters:
                self.voters[packet.to].member.receive(packet.sender, packet.data)
                self.tick(packet.to)

    def settle(self):
        """Delivers packets in order, with no time passing, until there are none."""
        for _ in range(10_000):
            if not self.in_flight:
                return
            self.deliver(self.in_flight.pop(0))
        raise AssertionError("the voters never stop talking")

    def step(self, *node_ids):
        self.now += TICK
        for node_id in node_ids or sorted(self.voters):
            self.tick(node_id)
        self.settle()

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.step()

    def run_until(self, condition, within=10.0):
        """Returns how long it took."""
        self.settle()
        for steps in range(round(within / TICK) + 1):
            if condition():
                return steps * TICK
            self.step()
        raise AssertionError(f"not within {within} s: {[voter.status for voter in self.voters.values()]}")

    def leader(self):
        leading = [(voter.status.term, voter.node_id) for voter in self.voters.values() if voter.status.leading]
        return max(leading)[1] if leading else None

    def elect(self, node_id):
        """Has `node_id` win an election, by losing everyone else's requests for votes."""
        lose = self.lose
        self.lose = lambda packet: lose(packet) or (packet.kind == "vote_request" and packet.sender != node_id)
        self.run_until(lambda: self.leader() == node_id)
        self.lose = lose

    def propose(self, node_id, *payloads):
        for payload in payloads:
            self[node_id].member.propose(payload)
        self.tick(node_id)
        self.settle()

    def commit(self, *payloads):
        leader = self.leader()
        for payload in payloads:
            self.propose(leader, payload)
            self.run_until(lambda payload=payload: payload in self[leader].applied)

    def converge_on(self, *payloads):
        self.heal()
        self.run_until(
            lambda: (
                self.leader() is not None
                and all(
                    voter.applied == list(payloads) and voter.status.voting and voter.status.leader == self.leader()
                    for voter in self.voters.values()
                )
            )
        )
