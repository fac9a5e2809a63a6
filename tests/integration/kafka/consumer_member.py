"""A member that speaks the consumer protocol (KIP-848), and sends each request when it is told to."""

from tests.integration.kafka.member import Member
from tests.waiting import wait_for


class ConsumerMember:
    def __init__(self, wire, group, topic, member_id, instance=None):
        self.wire, self.group, self.topic, self.id, self.instance = wire, group, topic, member_id, instance
        self.epoch = 0
        self.assigned = {}  # Partitions by topic id.

    @property
    def count(self):
        return sum(map(len, self.assigned.values()))

    def beat(self, version=1, **fields):
        """Returns the error code."""
        who = {"group_id": self.group, "member_id": self.id, "member_epoch": self.epoch, "instance_id": self.instance}
        self.reply = reply = self.wire.call("ConsumerGroupHeartbeat", version, **(who | fields))
        if not reply.error_code:
            self.id, self.epoch = reply.member_id, reply.member_epoch
            if reply.assignment is not None:
                self.assigned = {topic.topic_id: topic.partitions for topic in reply.assignment.topic_partitions}
        return reply.error_code

    def join(self, version=1, **fields):
        usual = {"rebalance_timeout_ms": 30_000, "subscribed_topic_names": [self.topic], "topic_partitions": []}
        return self.beat(version, **(usual | {"member_epoch": 0} | fields))

    def acknowledge(self):
        return self.beat(topic_partitions=[{"topic_id": key, "partitions": n} for key, n in self.assigned.items()])

    def await_count(self, count):
        wait_for(lambda: self.acknowledge() == 0 and self.count == count, f"{count} partitions")

    def commit(self, offset, partition=0, epoch=None, **fields):
        sender = Member(self.wire, self.group, self.topic, self.instance)
        sender.id, sender.generation = self.id, self.epoch if epoch is None else epoch
        return sender.commit(offset, partition, version=9, **fields)

    def fetch(self, **fields):
        """The error code and the offsets."""
        asked = {"group_id": self.group, "member_id": self.id, "member_epoch": self.epoch, "topics": None}
        (reply,) = self.wire.call("OffsetFetch", 9, groups=[asked | fields]).groups
        return reply.error_code, sorted(p.committed_offset for topic in reply.topics for p in topic.partitions)


def describe(wire, group, version=1):
    return wire.call("ConsumerGroupDescribe", version, group_ids=[group]).groups[0]
