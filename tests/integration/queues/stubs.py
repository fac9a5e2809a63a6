"""Workers made of generated stubs alone, each talking to one broker."""

import queue

from skidway.v1 import queue_pb2 as pb
from skidway.v1 import queue_pb2_grpc
from tests.integration.broker.serving import Stubs
from tests.integration.groups.stubs import PATIENCE


def verdict(lease, outcome=pb.OUTCOME_ACKNOWLEDGE, offsets=None, **fields):
    place = {"topic": lease.topic, "partition": lease.partition, "lease_id": lease.id}
    return pb.Verdict(**place, offsets=offsets or lease.offsets, outcome=outcome, **fields)


def values(*leases):
    return [record.value for lease in leases for record in lease.records]


class QueueStubs(Stubs):
    def __init__(self, address):
        super().__init__(address)
        self.queues = queue_pb2_grpc.QueueServiceStub(self.channel)

    def create(self, name, topic=None, **settings):
        request = pb.CreateQueueRequest(name=name, settings={"topics": [topic or name], **settings})
        return self.queues.CreateQueue(request, timeout=PATIENCE)

    def take(self, name, max_records=100, wait=PATIENCE / 2, worker="", **fields):
        asked = {"queue": name, "id": worker}
        request = pb.TakeRequest(worker=asked, max_records=max_records, max_wait_ms=int(wait * 1000), **fields)
        return self.queues.Take(request, timeout=PATIENCE).leases

    def settle(self, name, *verdicts, **fields):
        return self.queues.Settle(pb.SettleRequest(queue=name, verdicts=verdicts, **fields), timeout=PATIENCE)

    def describe(self, name):
        return self.queues.DescribeQueue(pb.DescribeQueueRequest(name=name), timeout=PATIENCE)

    def counts(self, name):
        """Those that are not 0."""
        return {field.name: count for field, count in self.describe(name).queue.counts.ListFields()}

    def work(self, name, **fields):
        """Returns a function that sends a further request (None ends them), and the replies."""
        requests = queue.SimpleQueue()
        requests.put(pb.WorkRequest(worker={"queue": name}, **fields))
        replies = self.queues.Work(iter(requests.get, None), timeout=PATIENCE)
        if not replies.add_callback(lambda: requests.put(None)):
            requests.put(None)
        return requests.put, replies
