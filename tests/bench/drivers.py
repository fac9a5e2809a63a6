"""Each system's Python client, used as a careful programmer would, behind one interface for the jobs.

A writer takes lists of records, so that the loop over them is the client's own and no wrapper is timed.
"""

import asyncio
import time
from collections import deque


class SkidwayWriter:
    def __init__(self, address, topic, bulk=False, **settings):
        from skidway.client import Producer

        self._producer = Producer(address, acks="all", **settings)
        self._topic = topic
        self._bulk = bulk
        self.flush, self.close, self.idle = self._producer.flush, self._producer.close, time.sleep

    def write(self, keys, values):
        send, topic = self._producer.send, self._topic
        if self._bulk:
            self._producer.send_many(topic, values, keys=keys)
        else:
            for key, value in zip(keys, values, strict=True):
                send(topic, value, key)

    def probe(self, partition, key, value):
        """Sends one record, and returns a function that tells whether it has been acknowledged."""
        delivery = self._producer.send(self._topic, value, key, partition=partition)
        return lambda: delivery.done() and bool(delivery.result())


class SkidwayReader:
    def __init__(self, address, topic, live):
        from skidway.client import Consumer

        self._consumer = Consumer(address, [topic], group=f"{topic}-{time.time_ns()}")
        self.close = self._consumer.close

    def poll(self):
        return self._consumer.poll(timeout=0.2)

    def values(self, records):
        return [record.value for record in records]

    def keys(self, records):
        return [record.key for record in records]


class SkidwayBatchReader(SkidwayReader):
    def poll(self):
        return self._consumer.poll_batch(timeout=0.2)

    def values(self, batch):
        return batch.values

    def keys(self, batch):
        return batch.keys


class ConfluentWriter:
    def __init__(self, address, topic, bulk=False, linger=0.005, batch_bytes=1_000_000):
        from confluent_kafka import Producer

        self._failures = []
        self._topic = topic
        self._bulk = bulk
        self._producer = Producer(
            {
                "bootstrap.servers": address,
                "acks": "all",
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "linger.ms": linger * 1000,
                "batch.size": batch_bytes,
                "queue.buffering.max.kbytes": 65_536,
                "socket.nagle.disable": True,
                "delivery.report.only.error": True,  # Spares it a call into Python for each record.
                "on_delivery": lambda error, _: error and self._failures.append(error),
                "log_level": 0,
            }
        )
        self._prober = None
        self._address = address
        self._producer.list_topics(topic, timeout=60)
        self.close, self.idle = self.flush, time.sleep

    def write(self, keys, values):
        produce, topic = self._producer.produce, self._topic
        if self._bulk:
            messages = [{"value": value, "key": key} for key, value in zip(keys, values, strict=True)]
            while len(self._producer) + len(messages) > 100_000:
                self._producer.poll(0.002)
            if self._producer.produce_batch(topic, messages) != len(messages):
                raise RuntimeError("produce_batch refused a record")
            return
        for key, value in zip(keys, values, strict=True):
            while True:
                try:
                    produce(topic, value, key)
                    break
                except BufferError:
                    self._producer.poll(0.002)

    def probe(self, partition, key, value):
        from confluent_kafka import Producer

        if self._prober is None:  # With default settings, and a report for every record.
            self._prober = Producer({"bootstrap.servers": self._address, "enable.idempotence": True, "log_level": 0})
        outcome = []
        self._prober.produce(self._topic, value, key, partition, lambda error, _: outcome.append(error))

        def acknowledged():
            self._prober.poll(0)
            if any(outcome):
                raise RuntimeError(str(outcome[0]))
            return bool(outcome)

        return acknowledged

    def flush(self):
        if self._producer.flush(60) or self._failures:
            raise RuntimeError(f"records were not written: {self._failures[:1] or 'timed out'}")


class ConfluentReader:
    def __init__(self, address, topic, live, auto_commit=True):
        from confluent_kafka import Consumer

        self._live = live
        self._consumer = Consumer(
            {
                "bootstrap.servers": address,
                "group.id": f"{topic}-{time.time_ns()}",
                "auto.offset.reset": "earliest",
                "enable.auto.commit": auto_commit,
                "check.crcs": True,
                "socket.nagle.disable": True,
                "fetch.queue.backoff.ms": 5,  # By default it stops fetching for a second whenever its queue is full.
                "log_level": 0,
            }
        )
        self._consumer.subscribe([topic])
        self.close = self._consumer.close

    def poll(self):
        # `consume` waits until it has as many as it was asked for.
        return self._consumer.consume(1, 0.2) if self._live else self._consumer.consume(500, 0.02)

    def values(self, messages):
        return [message.value() for message in messages]

    def keys(self, messages):
        return [message.key() for message in messages]


class _NatsClient:
    def __init__(self, address, **options):
        import nats

        self._run = asyncio.new_event_loop().run_until_complete
        self._connection = self._run(nats.connect([f"nats://{one}" for one in address.split(",")]))
        self._stream = self._connection.jetstream(**options)

    def close(self):
        self._run(self._connection.close())


class NatsWriter(_NatsClient):
    """JetStream has no keys, so it is sent the values alone."""

    def __init__(self, address, topic, in_flight=4000):
        super().__init__(address, publish_async_max_pending=in_flight)
        self._subject = f"{topic}.0"
        self._unconfirmed = deque()

    def write(self, keys, values):
        async def publish():
            for value in values:
                self._unconfirmed.append(await self._stream.publish_async(self._subject, value))
            await asyncio.sleep(0)

        self._run(publish())
        while self._unconfirmed and self._unconfirmed[0].done():
            self._unconfirmed.popleft().result()

    def idle(self, seconds):
        self._run(asyncio.sleep(seconds))

    def flush(self):
        self._run(asyncio.wait_for(self._stream.publish_async_completed(), 30))
        while self._unconfirmed:
            self._unconfirmed.popleft().result()


class NatsReader(_NatsClient):
    """An ordered push consumer, which acknowledges nothing."""

    def __init__(self, address, topic, live):
        super().__init__(address)
        self._received, self._arrived = [], asyncio.Event()
        self._run(self._stream.subscribe(f"{topic}.*", cb=self._receive, stream=topic, ordered_consumer=True))

    async def _receive(self, message):
        self._received.append(message)
        self._arrived.set()

    async def _wait(self):
        timer = asyncio.get_running_loop().call_later(0.2, self._arrived.set)
        await self._arrived.wait()
        self._arrived.clear()
        timer.cancel()

    def poll(self):
        self._run(self._wait())
        messages, self._received = self._received, []
        return messages

    def values(self, messages):
        return [message.data for message in messages]


WRITERS = {"skidway": SkidwayWriter, "confluent": ConfluentWriter, "nats": NatsWriter}
READERS = {"skidway": SkidwayReader, "batches": SkidwayBatchReader, "confluent": ConfluentReader, "nats": NatsReader}
