import asyncio
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from skidway.client import (
    AsyncProducer,
    BufferFullError,
    ClosedError,
    DeliveryError,
    InvalidArgumentError,
    InvalidRecordError,
    PermissionDeniedError,
    Producer,
    Receipt,
    RecordTooLargeError,
    UnavailableError,
    UnknownTopicError,
)
from skidway.client._producer.core import ProducerCore
from skidway.wire.partitioner import pure_murmur2
from tests.integration.client.support import read_all


def values(address, topic):
    return [record.value for record in read_all(address, topic)]


def test_null_empty_and_repeated_headers_round_trip(admin, address, name):
    admin.create_topic(name, config={"retention.ms": -1})  # Some of its records are from 1970.
    headers = (("h", b"1"), ("h", None), ("é", b""))
    sent = [(None, None, ()), (b"", b"", headers), (b"k", None, ()), (None, b"v", headers)]
    with Producer(address) as producer:
        for number, (key, value, pairs) in enumerate(sent):
            producer.send(name, value, key=key, headers=pairs, timestamp_ms=9 - number)
        producer.send_many(name, [None, b"", "é"], keys=[b"", None, bytearray(b"k")])
    records = read_all(address, name)
    assert [r[4:] for r in records] == [*sent, (b"", None, ()), (None, b"", ()), (b"k", "é".encode(), ())]
    assert [r.timestamp_ms for r in records[:4]] == [9, 8, 7, 6]


def test_keys_go_where_kafka_sends_them(admin, address, name):
    admin.create_topic(name, 12)
    keys = ["", "ключ", "鍵", *map(str, range(997))]
    expected = [(pure_murmur2(key.encode()) & 0x7FFFFFFF) % 12 for key in keys]
    assert expected[0] == 9  # An empty key is hashed, as by Kafka's Java client.
    with Producer(address) as producer:
        singly = [producer.send(name, b"", key=key) for key in keys]
        together = producer.send_many(name, keys, keys=keys)
    assert [delivery.result().partition for delivery in singly] == expected
    assert [receipt.partition for receipt in together.result()] == expected


def test_each_partitioner_spreads_records_as_it_says(admin, address, name):
    admin.create_topic(name, 3)

    def spread(partitioner, key):
        with Producer(address, partitioner=partitioner, linger=10) as producer:
            singly = [producer.send(name, b"v", key=key) for _ in range(4)]
            together = producer.send_many(name, [b"v"] * 5, keys=[key] * 5)
        return Counter(receipt.partition for receipt in [*(d.result() for d in singly), *together.result()])

    assert spread(None, None) == spread("round_robin", b"k") == {0: 3, 1: 3, 2: 3}
    assert spread("crc32", b"") == {0: 3, 1: 3, 2: 3}
    assert spread("crc32", b"123456789") == {0xCBF43926 % 3: 9}
    assert list(spread("sticky", None).values()) == [9]
    assert spread(lambda topic, key, value, count: count - len(key), b"k") == {2: 9}
    with pytest.raises(InvalidArgumentError, match="partitioner's result"):
        spread(lambda *_: 3, None)


@pytest.mark.parametrize("compression", ["gzip", "snappy", "lz4", "zstd"])
def test_batches_are_compressed_and_the_limit_applies_to_the_result(admin, address, name, compression):
    admin.create_topic(name, config={"max.message.bytes": 20_000})
    sent = [b"line %d " % n * 20 for n in range(1000)] + [b"x" * 100_000, os.urandom(19_925)]
    with Producer(address, compression=compression) as producer:
        producer.send_many(name, sent)
    assert values(address, name) == sent
    assert admin.describe_topic(name).partitions[0].size_bytes < sum(map(len, sent)) / 3


@pytest.mark.parametrize("acks", [0, 1, "all"])
def test_threads_share_a_producer_with_a_small_buffer(admin, address, name, acks):
    admin.create_topic(name, 3)

    def send(key):
        return [producer.send(name, b"%d" % n, key=key) for n in range(1500)]

    keys = [b"a", b"b", b"c", b"d"]
    with Producer(address, acks=acks, batch_bytes=1000, buffer_bytes=8000) as producer, ThreadPoolExecutor() as pool:
        deliveries = dict(zip(keys, pool.map(send, keys), strict=True))
    records = read_all(address, name)
    for key in keys:
        own = [record for record in records if record.key == key]
        assert [int(record.value) for record in own] == list(range(1500))
        assert [d.result() for d in deliveries[key]] == [(r.partition, r.offset if acks else None) for r in own]


def test_an_oversized_record_fails_alone_and_the_largest_allowed_is_readable(admin, address, name):
    limit = 6_000_000
    admin.create_topic(name, config={"max.message.bytes": limit})
    largest = b"x" * (limit - 74)
    with Producer(address) as producer:
        producer.send_many(name, [b"small", largest])
        with pytest.raises(RecordTooLargeError, match=f"{limit + 1} bytes.*{limit}"):
            producer.send(name, largest + b"x")
        bulk = producer.send_many(name, [b"before", largest + b"x", b"after"])
        assert [type(outcome) for outcome in bulk.outcomes()] == [Receipt, RecordTooLargeError, Receipt]
        with pytest.raises(RecordTooLargeError):
            bulk.result()
        with pytest.raises(DeliveryError) as caught:
            producer.flush()
        assert (caught.value.not_written, caught.value.unknown) == (1, 0)
    read = [record.value for record in read_all(address, name, buffer_bytes=1024)]
    assert read == [b"small", largest, b"before", b"after"]


def test_a_record_without_a_key_fails_alone_on_a_compacted_topic(admin, address, name):
    admin.create_topic(name, config={"cleanup.policy": "compact"})
    with pytest.raises(DeliveryError, match="1 record failed"), Producer(address) as producer:
        with pytest.raises(InvalidRecordError, match="needs a key"):
            producer.send(name, b"v")
        producer.send_many(name, [b"1", b"2", b"3"], keys=[b"a", None, b"b"])
    assert values(address, name) == [b"1", b"3"]


def test_records_behind_one_that_the_broker_refuses_carry_on_in_order(admin, address, name):
    admin.create_topic(name)
    producer = Producer(address, batch_bytes=100)
    producer.send(name, b"0").result()
    refused = producer.send(name, b"microseconds", timestamp_ms=time.time_ns() // 1000)
    producer.send_many(name, [b"%d" % n for n in range(1, 100)])
    with pytest.raises(DeliveryError, match="1 not written"):
        producer.close()
    with pytest.raises(InvalidRecordError, match="Not written"):
        refused.result()
    assert values(address, name) == [b"%d" % n for n in range(100)]
    with pytest.raises(ClosedError):
        producer.send(name, b"late")


def test_a_producer_follows_changes_to_its_topic(admin, address, name):
    with Producer(address) as producer:
        with pytest.raises(UnknownTopicError, match=name):
            producer.send(name, b"v")
        admin.create_topic(name, config={"max.message.bytes": 128})
        with pytest.raises(UnknownTopicError, match="no partition 1"):
            producer.send(name, b"v", partition=1)
        admin.alter_topic(name, partitions=2, config={"max.message.bytes": 1000})
        assert producer.send(name, b"v" * 500, partition=1).result() == (1, 0)
        admin.delete_topic(name)
        with pytest.raises(UnknownTopicError, match="Not written"):
            producer.send(name, b"v", partition=1).result()
        with pytest.raises(DeliveryError):
            producer.flush()
        admin.create_topic(name, 2)
        assert producer.send(name, b"new", partition=1).result() == (1, 0)


def test_a_batch_lingers_until_it_is_flushed(admin, address, name):
    admin.create_topic(name)
    with Producer(address, linger=600, timeout=3600) as producer:
        delivery = producer.send(name, b"v")
        with pytest.raises(UnavailableError, match="still trying"):
            delivery.result(0.2)
        producer.flush()
        assert delivery.done()


def test_an_asyncio_producer_keeps_order_through_a_full_buffer(admin, address, name):
    admin.create_topic(name)

    async def main():
        async with AsyncProducer(address, buffer_bytes=5000) as producer:
            first = producer.send(name, b"0")
            for n in range(1, 3000):
                await producer.wait_for_room()
                last = producer.send(name, b"%d" % n)
            await producer.wait_for_room()
            bulk = producer.send_many(name, [b"%d" % n for n in range(3000, 6000)])
            assert await asyncio.gather(first, last) == [(0, 0), (0, 2999)]
            assert await bulk == [(0, n) for n in range(3000, 6000)]
            with pytest.raises(UnknownTopicError):
                await producer.send("missing", b"v")
            with pytest.raises(DeliveryError):
                await producer.flush()

    asyncio.run(main())
    assert values(address, name) == [b"%d" % n for n in range(6000)]


def test_an_asyncio_producer_that_is_never_awaited_is_bounded(admin, address, name):
    admin.create_topic(name)
    held = threading.Event()

    async def main():
        async with AsyncProducer(address, buffer_bytes=10_000, partitioner=lambda *_: held.wait(30) - 1) as producer:
            for _ in range(2):
                producer.send(name, b"x" * 4000)
            with pytest.raises(BufferFullError, match="wait_for_room"):
                producer.send(name, b"x" * 4000)
            held.set()

    asyncio.run(main())
    assert len(values(address, name)) == 2


def test_many_records_that_fail_alike_share_one_refusal(admin, address, name):
    admin.create_topic(name, config={"cleanup.policy": "compact"})
    with pytest.raises(DeliveryError, match="20000 records failed"), Producer(address) as producer:
        delivery = producer.send_many(name, [b"v"] * 20_001, keys=[None] * 20_000 + [b"k"])
    *refused, receipt = delivery.outcomes()
    assert (len(refused), len(set(refused)), receipt.offset) == (20_000, 1, 0)
    assert len(delivery._placements) == 2


def test_send_many_does_not_raise_once_it_has_taken_a_record(admin, address, name, monkeypatch):
    async def denied(*arguments):
        raise PermissionDeniedError("revoked")

    admin.create_topic(name, config={"cleanup.policy": "compact"})
    monkeypatch.setattr(ProducerCore, "_refresh_limits", denied)
    with pytest.raises(DeliveryError, match="2 records failed"), Producer(address) as producer:
        with pytest.raises(PermissionDeniedError):
            producer.send_many(name, [b"0"])
        delivery = producer.send_many(name, [b"1", b"2", b"3"], keys=[b"a", None, b"b"])
    assert [type(outcome).__name__ for outcome in delivery.outcomes()] == ["Receipt", *["PermissionDeniedError"] * 2]
