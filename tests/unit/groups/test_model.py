"""Random lives of a group, with lost, repeated and reordered messages, and coordinators that die in mid-write."""

import random
from collections import Counter

import pytest

from skidway.coordinator.groups import GroupState, TopicShape
from skidway.wire.errors import Code, Fault
from tests.unit.groups.harness import GROUP, Client, Coordinator, settle

SESSION = 10


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.coordinator = Coordinator(t=7, u=4)
        self.subscriptions = [("t", "u")] if seed % 2 else [("t",), ("u",), ("t", "u")]
        self.clients = {}  # With the time at which each must stop unless it hears more.
        self.requests, self.replies = [], []
        self.committed = {}
        self.counter = 0

    def fresh(self):
        self.counter += 1
        return self.counter

    def pick(self):
        return self.rng.choice(list(self.clients))

    def take(self, messages):
        index = self.rng.randrange(max(0, len(messages) - 6) if self.rng.random() < 0.8 else 0, len(messages))
        return messages[index] if self.rng.random() < 0.2 else messages.pop(index)

    def join(self):
        if len(self.clients) < 6:
            instance = self.rng.choice(["", "", "", "a", "b"])
            topics = self.rng.choice(self.subscriptions)
            client = Client(self.coordinator, f"m{self.fresh()}", topics, instance_id=instance)
            self.clients[client] = self.coordinator.now + SESSION

    def send(self):
        client = self.pick()
        self.requests.append((client, self.coordinator.now, client.request()))

    def serve(self):
        if not self.requests:
            return
        client, sent_at, beat = self.take(self.requests)
        try:
            if self.rng.random() < 0.05:
                self.coordinator.shard.heartbeat(beat, self.coordinator.now)
                records = self.coordinator.shard.take().records
                self.coordinator.log += records[: self.rng.randint(0, len(records))]
                self.coordinator.fail_over(compacted=self.rng.random() < 0.5)
            else:
                self.replies.append((client, sent_at, self.coordinator.heartbeat(beat)))
        except Fault as fault:
            assert fault.code in (Code.FENCED_MEMBER, Code.INSTANCE_IN_USE)
            assert not (client in self.clients and client.epoch and fault.code is Code.FENCED_MEMBER)

    def receive(self):
        if self.replies:
            client, sent_at, reply = self.take(self.replies)
            if client in self.clients:
                self.clients[client] = max(self.clients[client] if client.epoch else 0, sent_at + SESSION)
                client.take_in(reply)
                self.drop_lapsed()

    def finish(self):
        self.pick().finish()

    def commit(self):
        client = self.pick()
        names = {shape.id: name for name, shape in self.coordinator.topics.items()}
        for key in sorted(client.held):
            if key.topic_id in names:
                offset = self.committed[key] = self.fresh()
                assert client.commit((names[key.topic_id], key.number, offset, key.topic_id)) == [None]

    def stop(self):
        client = self.pick()
        del self.clients[client]
        if self.rng.random() < 0.7:
            client.leave()

    def resubscribe(self):
        self.pick().topics = self.rng.choice(self.subscriptions)

    def change_topic(self):
        old = self.coordinator.topics["u"]
        grown, replaced = TopicShape(old.id, old.partitions + 1), TopicShape(f"u{self.fresh()}", 3)
        self.coordinator.set_topic("u", self.rng.choice([grown, replaced]))

    def wait(self):
        self.coordinator.advance(self.rng.random())
        self.drop_lapsed()

    def drop_lapsed(self):
        self.clients = {client: until for client, until in self.clients.items() if until > self.coordinator.now}

    def step(self):
        weights = {self.send: 30, self.serve: 30, self.receive: 30, self.finish: 10, self.commit: 5, self.wait: 5}
        weights |= {self.join: 3, self.stop: 1, self.resubscribe: 0.5, self.change_topic: 0.3}
        action = self.rng.choices(list(weights), list(weights.values()))[0] if self.clients else self.join
        action()
        existing = {shape.id: name for name, shape in self.coordinator.topics.items()}
        owners = Counter(key for client in self.clients for key in client.held if key.topic_id in existing)
        assert all(count == 1 for count in owners.values())
        assert self.coordinator.commits() == {
            (existing[key.topic_id], key.number): offset
            for key, offset in self.committed.items()
            if key.topic_id in existing
        }


@pytest.mark.parametrize("seed", range(24))
def test_no_partition_has_two_owners_no_commit_is_lost_and_the_group_settles(seed):
    world = World(seed)
    for _ in range(1500):
        world.step()

    coordinator = world.coordinator
    clients = [client for client in world.clients if client.epoch] + [Client(coordinator, "last", ("t", "u"))]
    for _ in range(3):
        settle(*clients)
        coordinator.advance(SESSION / 2)
    settle(*clients)
    view = coordinator.shard.describe(GROUP)
    assert (view.summary.state, len(view.members)) == (GroupState.STABLE, len(clients))
    assert sum(len(client.reading) for client in clients) == len(view.partitions)
    by_id = {client.id: client for client in clients}
    for partition in view.partitions:
        load = len(by_id[partition.member_id].reading)
        assert all(load - len(other.reading) < 2 for other in clients if partition.topic in other.topics)

    for compacted in (False, True):
        written = len(coordinator.log)
        coordinator.fail_over(compacted=compacted)
        assert [client.epoch for client in clients] == [client.beat().epoch for client in clients]
        assert (coordinator.shard.describe(GROUP), len(coordinator.log)) == (view, written)
