"""A shard with a log, and members that follow the protocol of group.proto."""

from contextlib import contextmanager

import pytest

from skidway.coordinator.groups import Heartbeat, Offset, Partition, Shard, TopicShape
from skidway.wire.errors import Fault

GROUP = "g"


@contextmanager
def refused(code, match=None):
    with pytest.raises(Fault, match=match) as caught:
        yield
    assert caught.value.code is code


class Coordinator:
    def __init__(self, retention=None, **partitions):
        self.retention = retention
        self.topics = {name: TopicShape(f"id-{name}", count) for name, count in partitions.items()}
        self.log = []
        self.now = 0.0
        self.fail_over()

    def flush(self):
        self.log += self.shard.take().records

    def fail_over(self, *, compacted=False):
        records = self.log
        if compacted:
            latest = {record.key: record for record in self.log}
            records = [record for record in latest.values() if record.value is not None]
        self.shard = Shard(self.retention)
        for record in records:
            self.shard.replay(record)
        self.shard.start(self.topics, len(self.log), self.now)
        self.flush()

    def set_topic(self, name, shape):
        self.topics = {key: value for key, value in {**self.topics, name: shape}.items() if value}
        self.shard.set_topics(self.topics, self.now)
        self.flush()

    def advance(self, seconds):
        self.now += seconds
        self.shard.expire(self.now)
        self.flush()

    def heartbeat(self, beat):
        self.shard.heartbeat(beat, self.now)
        self.flush()
        return self.shard.assignment(beat.group, beat.member_id)

    def commit(self, *offsets, member_id="", epoch=0, group=GROUP):
        """The code with which each offset was refused, or None."""
        results = self.shard.commit(group, member_id, epoch, [Offset(*offset) for offset in offsets], 1000)
        self.flush()
        return [fault and fault.code for fault in results]

    def commits(self):
        return {(offset.topic, offset.partition): offset.offset for offset in self.shard.commits(GROUP)}


class Client:
    def __init__(self, coordinator, member_id, topics=("t",), **options):
        self.coordinator, self.id, self.topics, self.options = coordinator, member_id, tuple(topics), options
        self.epoch = 0
        self.reading = set()
        self.finishing = set()

    @property
    def held(self):
        return self.reading | self.finishing

    @property
    def numbers(self):
        return sorted(partition.number for partition in self.reading)

    def request(self):
        return Heartbeat(GROUP, self.id, self.epoch, self.topics, dict.fromkeys(sorted(self.held)), **self.options)

    def take_in(self, reply):
        if reply.epoch >= self.epoch:
            given = {Partition(assigned.topic_id, assigned.partition) for assigned in reply.partitions}
            self.epoch = reply.epoch
            self.finishing |= self.reading - given
            self.reading = given

    def beat(self):
        reply = self.coordinator.heartbeat(self.request())
        self.take_in(reply)
        return reply

    def finish(self):
        self.finishing.clear()

    def commit(self, *offsets):
        return self.coordinator.commit(*offsets, member_id=self.id, epoch=self.epoch)

    def leave(self, **options):
        self.reading, self.finishing = set(), set()
        self.coordinator.shard.leave(GROUP, self.id, self.coordinator.now, **options)
        self.coordinator.flush()


def settle(*clients):
    for _ in range(4):
        for client in clients:
            client.beat()
            client.finish()
