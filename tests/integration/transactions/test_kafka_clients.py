"""Kafka's Python clients commit, abort and are fenced."""

import asyncio

import aiokafka
import confluent_kafka
import kafka
import pytest

from tests.integration.groups.stubs import PATIENCE
from tests.integration.transactions.stubs import UNCOMMITTED


def confluent(address, name):
    def start():
        producer = confluent_kafka.Producer({"bootstrap.servers": address, "transactional.id": name, "log_level": 0})
        producer.init_transactions(PATIENCE)
        return producer

    def write(producer, value, offset):
        producer.begin_transaction()
        producer.produce(name, value, partition=0)
        position = confluent_kafka.TopicPartition(name, 1, offset)
        producer.send_offsets_to_transaction([position], consumer.consumer_group_metadata(), PATIENCE)
        assert not producer.flush(PATIENCE)
        return producer

    consumer = confluent_kafka.Consumer({"bootstrap.servers": address, "group.id": name, "enable.auto.commit": False})
    first = start()
    write(first, b"committed", 1).commit_transaction(PATIENCE)
    write(first, b"aborted", 2).abort_transaction(PATIENCE)
    write(first, b"fenced", 3)
    second = start()
    with pytest.raises(confluent_kafka.KafkaException) as caught:
        first.commit_transaction(PATIENCE)
    assert caught.value.args[0].code() == confluent_kafka.KafkaError._FENCED
    assert consumer.committed([confluent_kafka.TopicPartition(name, 1)], PATIENCE)[0].offset == 1
    write(second, b"last", 4).commit_transaction(PATIENCE)
    consumer.assign([confluent_kafka.TopicPartition(name, 0, 0)])
    values = [consumer.poll(PATIENCE).value() for _ in range(2)]
    consumer.close()
    return values


def aio(address, name):
    async def write(producer, value, offset):
        await producer.begin_transaction()
        await producer.send_and_wait(name, value, partition=0)
        await producer.send_offsets_to_transaction({aiokafka.TopicPartition(name, 1): offset}, name)

    def producer():
        return aiokafka.AIOKafkaProducer(bootstrap_servers=address, transactional_id=name)

    async def run():
        async with producer() as first:
            await write(first, b"committed", 1)
            await first.commit_transaction()
            await write(first, b"aborted", 2)
            await first.abort_transaction()
            await write(first, b"fenced", 3)
            async with producer() as second:
                with pytest.raises(aiokafka.errors.ProducerFenced):
                    await first.commit_transaction()
                await write(second, b"last", 4)
                await second.commit_transaction()
        settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
        async with aiokafka.AIOKafkaConsumer(name, bootstrap_servers=address, **settings) as consumer:
            return [(await consumer.getone()).value for _ in range(2)]

    return asyncio.run(asyncio.wait_for(run(), PATIENCE))


def kafka_python(address, name):
    def start():
        producer = kafka.KafkaProducer(bootstrap_servers=address, transactional_id=name)
        producer.init_transactions()
        return producer

    def write(producer, value, offset):
        producer.begin_transaction()
        producer.send(name, value, partition=0).get(PATIENCE)
        producer.send_offsets_to_transaction(
            {kafka.TopicPartition(name, 1): kafka.OffsetAndMetadata(offset, "", -1)}, name
        )
        return producer

    first = start()
    write(first, b"committed", 1).commit_transaction()
    write(first, b"aborted", 2).abort_transaction()
    write(first, b"fenced", 3)
    second = start()
    with pytest.raises((kafka.errors.ProducerFencedError, kafka.errors.InvalidProducerEpochError)):
        first.commit_transaction()
    write(second, b"last", 4).commit_transaction()
    settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "consumer_timeout_ms": 30_000}
    consumer = kafka.KafkaConsumer(name, bootstrap_servers=address, **settings)
    values = [next(consumer).value for _ in range(2)]
    for client in (first, second, consumer):
        client.close()
    return values


@pytest.mark.parametrize("client", [confluent, aio, kafka_python])
def test_a_client_commits_aborts_is_fenced_and_reads_what_was_committed(cluster, api, name, client):
    assert client(cluster.nodes[1].kafka_address, name) == api.values(name) == [b"committed", b"last"]
    assert api.values(name, **UNCOMMITTED) == [b"committed", b"aborted", b"fenced", b"last"]
    assert api.commits(name) == {1: 4}
