"""A confluent-kafka group member that notes what happens to it."""

import confluent_kafka

from tests.integration.kafka.clients import Confluent, Row
from tests.waiting import wait_for


class Reader:
    def __init__(self, address, name, strategy="range", instance=None, client="reader", protocol="classic", topics=()):
        settings = {"group.protocol": protocol, "client.id": client, "topic.metadata.refresh.interval.ms": 500}
        if protocol == "classic":
            settings |= {"partition.assignment.strategy": strategy, "heartbeat.interval.ms": 100}
        self.consumer = Confluent.consumer(
            address, name, **settings, **{"group.instance.id": instance} if instance else {}
        )
        self.partitions, self.revoked, self.rows, self.errors = set(), [], [], []
        self.consumer.subscribe(list(topics or [name]), on_assign=self._assigned, on_revoke=self._revoked)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        consumer, self.consumer = self.consumer, None
        if consumer is not None:
            consumer.close()

    def poll(self):
        try:
            messages = self.consumer.consume(1000, 0.02)
        except confluent_kafka.KafkaException as error:
            self.errors.append(str(error))
            return
        self.errors += [message.error().str() for message in messages if message.error()]
        self.rows += [Row(m.partition(), m.key(), m.value()) for m in messages if not m.error()]

    def _assigned(self, consumer, partitions):
        self.partitions |= {partition.partition for partition in partitions}

    def _revoked(self, consumer, partitions):
        self.revoked += [partition.partition for partition in partitions]
        self.partitions -= {partition.partition for partition in partitions}


def settle(readers, counts):
    """Polls until each reader has that many partitions."""

    def settled():
        for reader in readers:
            reader.poll()
        return [len(reader.partitions) for reader in readers] == counts

    wait_for(settled, f"the members to hold {counts} partitions")
