"""Group clients made of generated stubs alone, each talking to one broker."""

import queue
import threading
import uuid
from contextlib import contextmanager

import grpc
import pytest

from skidway.v1 import admin_pb2, admin_pb2_grpc, broker_pb2, broker_pb2_grpc, group_pb2, group_pb2_grpc
from tests.integration.broker.serving import reason
from tests.waiting import wait_for

PATIENCE = 30


@contextmanager
def refused(expected, says=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert reason(caught.value) == expected, caught.value.details()
    assert says in caught.value.details()


def eventually(condition):
    return wait_for(condition, "the condition to hold", PATIENCE)


class Stubs:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address)
        self.broker = broker_pb2_grpc.BrokerServiceStub(self.channel)
        self.groups = group_pb2_grpc.GroupServiceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(self.channel)

    def close(self):
        self.channel.close()

    def create(self, topic, partitions=1, config=None):
        self.admin.CreateTopic(admin_pb2.CreateTopicRequest(name=topic, partitions=partitions, config=config))

    def produce(self, topic, partition, values, **fields):
        records = [broker_pb2.NewRecord(partition=partition, value=value, **fields) for value in values]
        self.broker.Produce(broker_pb2.ProduceRequest(topic=topic, records=records))

    def commit(self, group, topic, offsets, **fields):
        offsets = [group_pb2.CommittedOffset(topic=topic, partition=p, offset=o) for p, o in offsets.items()]
        return self.groups.Commit(group_pb2.CommitRequest(group=group, offsets=offsets, **fields))

    def commits(self, group):
        return {
            o.partition: o.offset for o in self.groups.ListCommits(group_pb2.ListCommitsRequest(group=group)).offsets
        }

    def describe(self, group):
        return self.admin.DescribeGroup(admin_pb2.DescribeGroupRequest(name=group))

    def seek(self, group, topic, **fields):
        reply = self.admin.SeekGroup(admin_pb2.SeekGroupRequest(name=group, topic=topic, **fields))
        return {result.partition: result.new_offset for result in reply.results}


class Member:
    """Sends a heartbeat when told to, and gives up at once what it is asked to."""

    def __init__(self, stubs, group, topic, **fields):
        self.stubs, self.group, self.topic, self.fields = stubs, group, topic, fields
        self.id = uuid.uuid4().hex
        self.reply = group_pb2.HeartbeatResponse()

    @property
    def partitions(self):
        return [given.partition for given in self.reply.assignment]

    def request(self, current_offset=None, **fields):
        owned = [
            group_pb2.OwnedPartition(topic_id=given.topic_id, partition=given.partition, current_offset=current_offset)
            for given in self.reply.assignment
        ]
        return group_pb2.HeartbeatRequest(
            group=self.group,
            member_id=self.id,
            member_epoch=self.reply.member_epoch,
            topics=[self.topic],
            owned=owned,
            **self.fields,
            **fields,
        )

    def beat(self, **fields):
        self.reply = self.stubs.groups.Heartbeat(self.request(**fields), timeout=PATIENCE)
        return self.partitions

    def commit(self, offsets):
        return self.stubs.commit(
            self.group, self.topic, offsets, member_id=self.id, member_epoch=self.reply.member_epoch
        )


class Subscriber:
    def __init__(self, stubs, group, topic, **fields):
        self._requests = queue.SimpleQueue()
        self._replies = queue.SimpleQueue()
        self.send(subscription=group_pb2.Subscription(group=group, topics=[topic], **fields))
        self.call = stubs.groups.Subscribe(iter(self._requests.get, None))
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self):
        try:
            for reply in self.call:
                self._replies.put(reply)
            self._replies.put(None)
        except grpc.RpcError as error:
            self._replies.put(error)

    def send(self, **fields):
        self._requests.put(group_pb2.SubscribeRequest(**fields))

    def next(self):
        """None at the end of the stream."""
        reply = self._replies.get(timeout=PATIENCE)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def expect(self, event, *, ack=True):
        reply = self.next()
        assert reply.WhichOneof("event") == event, reply
        if ack:
            self.send(ack=reply.sequence)
        return getattr(reply, event)

    def close_sending(self):
        self._requests.put(None)

    def stop(self):
        """Returns the replies that were still to come."""
        self.close_sending()
        return list(iter(self.next, None))
