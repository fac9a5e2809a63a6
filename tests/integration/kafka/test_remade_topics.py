"""A topic is deleted, and made again with fewer partitions, under clients that keep running."""

import asyncio

import aiokafka
import confluent_kafka

from tests.integration.kafka import native
from tests.integration.kafka.wire import PATIENCE, Wire, batch
from tests.waiting import wait_for


def remake(admin, name):
    admin.delete_topic(name)
    admin.create_topic(name, partitions=2)


def values(cluster, name):
    return sorted(row.value for row in native.read(cluster, name, 2))


def test_confluent_kafkas_idempotent_producer_carries_on(cluster, admin, name):
    admin.create_topic(name, partitions=4)
    settings = {"enable.idempotence": True, "topic.metadata.refresh.interval.ms": 200}
    settings["allow.auto.create.topics"] = False  # Or a refresh could make the topic again before the test does.
    producer = confluent_kafka.Producer({"bootstrap.servers": cluster.kafka_address, **settings})

    def send(prefix):
        results = []
        for number in range(20):
            key = b"%s%02d" % (prefix, number)
            producer.produce(name, key, key, on_delivery=lambda e, m: results.append(e or m.partition()))
        assert producer.flush(PATIENCE) == 0
        return set(results)

    assert send(b"old") == {0, 1, 2, 3}
    remake(admin, name)
    wait_for(lambda: len(producer.list_topics(name, PATIENCE).topics[name].partitions) == 2, "the new topic")
    assert send(b"new") == {0, 1}
    assert values(cluster, name) == [b"new%02d" % number for number in range(20)]


def test_aiokafkas_idempotent_producer_carries_on(cluster, admin, name):
    async def produce():
        servers = cluster.kafka_address.split(",")
        async with aiokafka.AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer:

            async def send(prefix):
                keys = [b"%s%02d" % (prefix, number) for number in range(20)]
                sent = [await producer.send(name, key, key) for key in keys]
                return {receipt.partition for receipt in await asyncio.gather(*sent)}

            assert await send(b"old") == {0, 1, 2, 3}
            await asyncio.to_thread(remake, admin, name)
            await producer.client.force_metadata_update()
            assert await send(b"new") == {0, 1}

    admin.create_topic(name, partitions=4)
    asyncio.run(asyncio.wait_for(produce(), PATIENCE))
    assert values(cluster, name) == [b"new%02d" % number for number in range(20)]


def test_a_consumer_without_topic_ids_learns_that_its_log_is_gone(broker, name):
    with Wire(broker.kafka_address) as wire:
        for _ in range(2):
            wire.call("DeleteTopics", 3, topic_names=[name])
            wire.create(name)
            assert wire.produce(name, batch(b"a", b"b", b"c")).error_code == 0
        assert wire.fetch(name, 2, epoch=0).error_code == 74
        asked = [{"topic": name, "partitions": [{"leader_epoch": 0}]}]
        assert wire.call("OffsetForLeaderEpoch", 3, topics=asked).topics[0].partitions[0].end_offset == 0
