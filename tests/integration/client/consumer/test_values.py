"""`Producer(encode=)` and `Consumer(decode=)`."""

import asyncio
import json
import logging

import pytest

from skidway.client import (
    AsyncConsumer,
    AsyncProducer,
    Consumer,
    DecodeError,
    InvalidArgumentError,
    InvalidRecordError,
    Producer,
)
from tests.integration.client.support import commits, read_all
from tests.waiting import wait_for


@pytest.fixture
def topic(admin, name):
    admin.create_topic(name)
    return name


@pytest.fixture
def spoiled(address, topic):
    """Each value is its offset, but for those at 0, 600 and 601, which are not numbers."""
    with Producer(address) as producer:
        producer.send_many(topic, ["bad" if n in (0, 600, 601) else str(n) for n in range(1200)])
    return topic


SOUND = [n for n in range(1200) if n not in (0, 600, 601)]


def test_every_value_but_none_is_encoded_and_decoded(address, topic):
    with Producer(address, encode=json.dumps) as producer:
        for value in ({"a": 1}, "text", None):
            producer.send(topic, value, key="k")
        producer.send(topic, "text", headers={"h": "v"})
        producer.send_many(topic, [[1], None, "text"])
    stored = [b'{"a": 1}', b'"text"', None, b'"text"', b"[1]", None, b'"text"']
    assert [record.value for record in read_all(address, topic)] == stored
    records = read_all(address, topic, decode=json.loads)
    assert [record.value for record in records] == [{"a": 1}, "text", None, "text", [1], None, "text"]
    assert (records[0].key, records[3].headers) == (b"k", (("h", b"v"),))


def test_asyncio_clients_encode_and_decode(address, topic):
    async def round_trip():
        async with AsyncProducer(address, encode=json.dumps) as producer:
            producer.send(topic, 1)
            producer.send_many(topic, [2, 3])
        async with AsyncConsumer(address, topic, decode=int, to_end=True) as consumer:
            return [record.value async for record in consumer]

    assert asyncio.run(round_trip()) == [1, 2, 3]


def test_arrow_values_are_encoded_as_python_objects_and_decoded_ones_are_not_arrow(address, topic):
    pyarrow = pytest.importorskip("pyarrow")
    with Producer(address, encode=json.dumps) as producer:
        producer.send_many(topic, pyarrow.array([{"n": 1}, None]))
    with Consumer(address, topic, decode=json.loads) as consumer:
        batch = consumer.poll_batch(30)
    assert batch.values == [{"n": 1}, None]
    with pytest.raises(InvalidArgumentError, match="without decode"):
        pyarrow.record_batch(batch)


def test_a_value_that_cannot_be_encoded_writes_nothing(address, topic):
    with Producer(address, encode=json.dumps) as producer, pytest.raises(InvalidRecordError, match="set") as caught:
        producer.send_many(topic, [1, {2}])
    assert isinstance(caught.value.__cause__, TypeError)
    with Producer(address, encode=lambda value: None) as producer, pytest.raises(InvalidRecordError, match="NoneType"):
        producer.send(topic, 1)
    assert read_all(address, topic) == []


@pytest.mark.parametrize(
    "read", [lambda c: [next(c)], lambda c: c.poll(), lambda c: c.poll_batch()], ids=["next", "poll", "poll_batch"]
)
def test_a_failure_comes_in_its_place_and_until_a_seek(address, spoiled, read):
    values, failures = [], []
    with Consumer(address, spoiled, decode=int, to_end=True) as consumer:
        while not consumer.at_end:
            try:
                values += [record.value for record in read(consumer)]
            except DecodeError as error:
                assert f"{spoiled!r} partition 0 at offset {error.offset}" in str(error)
                assert (error.record.value, type(error.__cause__)) == (b"bad", ValueError)
                failures.append((error.offset, len(values)))
                with pytest.raises(DecodeError):
                    read(consumer)
                consumer.seek(error.topic, error.partition, error.offset + 1)
    assert (values, failures) == (SOUND, [(0, 0), (600, 599), (601, 599)])


def test_no_commit_passes_a_failure_unless_it_is_skipped(admin, address, spoiled, caplog):
    with pytest.raises(DecodeError):
        read_all(address, spoiled, group=spoiled, decode=int, start=1)
    assert commits(admin, spoiled) == [600]

    with caplog.at_level(logging.WARNING, "skidway"):
        rest = read_all(address, spoiled, group=spoiled, decode=int, skip_undecodable=True)
        wait_for(lambda: "offset=601" in caplog.text, "the warning")
    assert [record.value for record in rest] == list(range(602, 1200))
    assert commits(admin, spoiled) == [1200]
