"""Topic patterns, explicit partitions, and the address from the environment."""

import asyncio
import re

import pytest

from skidway.client import Admin, AsyncConsumer, Consumer, InvalidArgumentError, Producer, UnknownTopicError
from tests.integration.client.support import commits, take, write
from tests.waiting import wait_for


def places(records):
    return sorted((record.topic, record.partition, record.offset) for record in records)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_pattern_follows_topics_that_are_made_deleted_and_made_again(admin, address, name, grouped):
    first, later = f"{name}.a", f"{name}.b"
    for topic in (first, f"{first}-not", f"not-{first}"):
        admin.create_topic(topic)
        write(address, topic, 2)
    pattern = re.compile(re.escape(name) + r"\.[ab]")
    with Consumer(address, pattern, group=name if grouped else None, start="latest") as consumer:
        write(address, first, 1)
        assert places(take(consumer, 1)) == [(first, 0, 2)]

        admin.delete_topic(first)
        admin.create_topic(later, partitions=2)
        write(address, later, 2, partition=1)
        assert places(take(consumer, 2)) == [(later, 1, 0), (later, 1, 1)]
        wait_for(lambda: not consumer.poll(0.1) and consumer.assignment() == [(later, 0), (later, 1)], "the deletion")

        admin.create_topic(first)
        write(address, first, 1)
        assert places(take(consumer, 1)) == [(first, 0, 0)]
        with pytest.raises(InvalidArgumentError, match="topics that match"):
            consumer.seek(f"{first}-not", 0, 0)


def test_a_member_whose_pattern_matches_nothing_yet_joins_when_it_does(admin, address, name):
    pattern = re.compile(re.escape(name) + "-new")
    for group in (None, name):
        with Consumer(address, pattern, group=group, to_end=True) as consumer:
            assert list(consumer) == []

    async def read_one():
        async with AsyncConsumer(address, pattern, group=name) as consumer:
            assert await consumer.poll(0.1) == []
            admin.create_topic(f"{name}-new")
            write(address, f"{name}-new", 1)
            return await consumer.poll(30)

    assert places(asyncio.run(read_one())) == [(f"{name}-new", 0, 0)]
    assert commits(admin, name) == [1]


def test_only_the_given_partitions_are_read(admin, address, name):
    admin.create_topic(name, partitions=3)
    for partition in range(3):
        write(address, name, 1, partition=partition)
    for topics in ([name], None):
        with Consumer(address, topics, partitions=[(name, 0), (name, 2)], to_end=True) as consumer:
            assert places(consumer) == [(name, 0, 0), (name, 2, 0)]
            assert consumer.assignment() == [(name, 0), (name, 2)]
    with Consumer(address, partitions=[(name, 3)]) as consumer, pytest.raises(UnknownTopicError, match="0 to 2"):
        consumer.poll()


def test_the_address_comes_from_the_environment(address, name, monkeypatch):
    monkeypatch.setenv("SKIDWAY_BOOTSTRAP", address)
    with Admin() as admin, Producer() as producer:
        admin.create_topic(name)
        producer.send(name, b"v")
    with Consumer(topics=name, to_end=True) as consumer:
        assert [record.value for record in consumer] == [b"v"]

    monkeypatch.setenv("SKIDWAY_BOOTSTRAP", "no-port")
    with pytest.raises(InvalidArgumentError, match="SKIDWAY_BOOTSTRAP"):
        Admin()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"topics": [re.compile("a")]}, "not in a list"),
        ({"topics": re.compile(b"a")}, "from a str"),
        ({"topics": re.compile("a"), "partitions": [("a", 0)]}, "pattern"),
        ({"topics": ["a", "b"], "partitions": [("a", 0)]}, "agree"),
        ({"topics": "a", "partitions": [0]}, "pair"),
        ({"topics": "a", "partitions": []}, "empty"),
        ({"partitions": [("a", 0)], "group": "g"}, "group"),
    ],
)
def test_a_selection_that_makes_no_sense_is_refused(address, arguments, named):
    with pytest.raises(InvalidArgumentError, match=named):
        Consumer(address, **arguments)
