import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

from skidway.v1 import admin_pb2, broker_pb2
from tests.integration.groups.stubs import Stubs, Subscriber, eventually

PARTITIONS = 8


class Ledger:
    """What the subscribers own and have processed, as they themselves see it."""

    def __init__(self):
        self.lock = threading.Lock()
        self.owners = {}
        self.seen = Counter()
        self.stopped = set()

    def consume(self, subscriber):
        for reply in iter(subscriber.next, None):
            with self.lock:
                if subscriber in self.stopped:
                    continue
                for given in reply.assigned.partitions:
                    assert self.owners.setdefault(given.partition, subscriber) is subscriber
                for taken in reply.revoked.partitions:
                    assert self.owners.pop(taken.partition) is subscriber
                if reply.HasField("delivery"):
                    assert self.owners[reply.delivery.partition] is subscriber
                    self.seen.update(record.value for record in reply.delivery.records)
                subscriber.send(ack=reply.sequence)

    def stop(self, subscriber):
        with self.lock:
            self.stopped.add(subscriber)
            self.owners = {partition: owner for partition, owner in self.owners.items() if owner is not subscriber}
            subscriber.close_sending()


def test_subscribers_come_and_go_and_a_coordinator_dies_yet_each_record_is_read_once(skidway_cluster, name):
    nodes, ledger, sequences, sent = skidway_cluster.nodes, Ledger(), count(1), []
    with closing(Stubs(nodes[1].address)) as stubs:
        stubs.create(name, PARTITIONS)
        stubs.commit(name, name, {0: 0})
        coordinator = stubs.describe(name).group.coordinator
    first, second = (Stubs(node.address) for node_id, node in nodes.items() if node_id != coordinator)

    def produce():
        sequence = next(sequences)
        values = [f"{sequence}-{index}".encode() for index in range(200)]
        records = [broker_pb2.NewRecord(value=value, partition=n % PARTITIONS) for n, value in enumerate(values)]
        request = broker_pb2.ProduceRequest(topic=name, records=records, producer_id=name, sequence=sequence)
        assert all(result.HasField("offset") for result in first.broker.Produce(request).results)
        sent.extend(values)

    def settled(members):
        group = first.describe(name).group
        return (group.state, group.members) == (admin_pb2.GROUP_STATE_STABLE, members)

    with ThreadPoolExecutor(6) as pool, closing(first), closing(second):
        subscribers, outcomes = [], []
        for index in range(6):
            produce()
            subscribers.append(Subscriber((first, second)[index % 2], name, name, max_records=3))
            outcomes.append(pool.submit(ledger.consume, subscribers[-1]))
            if index == 3:
                nodes[coordinator].kill()
        eventually(lambda: settled(6))
        for subscriber in subscribers[:-1]:
            produce()
            ledger.stop(subscriber)
        eventually(lambda: len(ledger.seen) == len(sent) or outcomes[-1].done())
        ledger.stop(subscribers[-1])
        for outcome in outcomes:
            outcome.result()
        assert ledger.seen == Counter(sent)
        assert sum(first.commits(name).values()) == len(sent)
