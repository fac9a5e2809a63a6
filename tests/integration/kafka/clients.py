"""The three Python clients behind one interface, with their default settings but for a few waits."""

import asyncio
import time
from contextlib import closing
from typing import NamedTuple

import aiokafka
import confluent_kafka
import kafka

from tests.integration.kafka.wire import PATIENCE

NOW_MS = time.time_ns() // 1_000_000


class Row(NamedTuple):
    partition: int | None
    key: bytes | None
    value: bytes | None
    headers: tuple = ()
    timestamp_ms: int = NOW_MS


def _until(enough, poll):
    rows, deadline = [], time.monotonic() + PATIENCE
    while len(rows) < enough:
        assert time.monotonic() < deadline, f"read only {len(rows)} of {enough} records"
        rows += poll()
    return rows


def _row(record):
    return Row(record.partition, record.key, record.value, tuple(record.headers), record.timestamp)


class Confluent:
    @staticmethod
    def produce(address, topic, rows, codec=None):
        """Returns each row's partition and offset."""
        receipts = {}
        settings = {"enable.idempotence": True, "compression.type": codec or "none", "partitioner": "murmur2_random"}
        producer = confluent_kafka.Producer({"bootstrap.servers": address, **settings})
        for index, row in enumerate(rows):

            def delivered(error, message, index=index):
                receipts[index] = error or (message.partition(), message.offset())

            partition = -1 if row.partition is None else row.partition
            fields = {"headers": list(row.headers), "timestamp": row.timestamp_ms, "on_delivery": delivered}
            producer.produce(topic, row.value, row.key, partition, **fields)
        assert producer.flush(PATIENCE) == 0
        return [receipts[index] for index in range(len(rows))]

    @staticmethod
    def consumer(address, group, **settings):
        usual = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "fetch.wait.max.ms": 50}
        return confluent_kafka.Consumer({"bootstrap.servers": address, "group.id": group, **usual, **settings})

    @staticmethod
    def poll(consumer):
        messages = consumer.consume(1000, 0.05)
        assert not [message.error() for message in messages if message.error()]
        return [Row(m.partition(), m.key(), m.value(), tuple(m.headers() or ()), m.timestamp()[1]) for m in messages]

    @classmethod
    def consume(cls, address, topic, group, count):
        """Joins the group, reads at least `count` rows, commits and leaves."""
        with closing(cls.consumer(address, group)) as consumer:
            consumer.subscribe([topic])
            rows = _until(count, lambda: cls.poll(consumer))
            assert not [partition for partition in consumer.commit(asynchronous=False) if partition.error]
        return rows


class KafkaPython:
    @staticmethod
    def produce(address, topic, rows, codec=None):
        with closing(kafka.KafkaProducer(bootstrap_servers=address, compression_type=codec, linger_ms=5)) as producer:
            sent = [
                producer.send(topic, row.value, row.key, list(row.headers), row.partition, row.timestamp_ms)
                for row in rows
            ]
            return [(receipt.partition, receipt.offset) for receipt in (future.get(PATIENCE) for future in sent)]

    @staticmethod
    def consume(address, topic, group, count):
        settings = {"auto_offset_reset": "earliest", "enable_auto_commit": False, "fetch_max_wait_ms": 50}
        with closing(kafka.KafkaConsumer(topic, bootstrap_servers=address, group_id=group, **settings)) as consumer:
            rows = _until(count, lambda: [_row(r) for records in consumer.poll(200).values() for r in records])
            consumer.commit()
        return rows


class AioKafka:
    @staticmethod
    def produce(address, topic, rows, codec=None):
        async def produce():
            settings = {"compression_type": codec, "enable_idempotence": True}
            async with aiokafka.AIOKafkaProducer(bootstrap_servers=address.split(","), **settings) as producer:
                sent = [
                    await producer.send(topic, row.value, row.key, row.partition, row.timestamp_ms, list(row.headers))
                    for row in rows
                ]
                return [(receipt.partition, receipt.offset) for receipt in await asyncio.gather(*sent)]

        return asyncio.run(asyncio.wait_for(produce(), PATIENCE))

    @staticmethod
    def consume(address, topic, group, count):
        async def consume():
            settings = {"auto_offset_reset": "earliest", "enable_auto_commit": False, "fetch_max_wait_ms": 50}
            servers = address.split(",")
            async with aiokafka.AIOKafkaConsumer(
                topic, bootstrap_servers=servers, group_id=group, **settings
            ) as reader:
                rows = [_row(await reader.getone()) for _ in range(count)]
                await reader.commit()
            return rows

        return asyncio.run(asyncio.wait_for(consume(), PATIENCE))


CLIENTS = {"confluent-kafka": Confluent, "kafka-python": KafkaPython, "aiokafka": AioKafka}
