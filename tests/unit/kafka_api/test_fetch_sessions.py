"""The bounds on fetch sessions. What they answer is compared with Apache Kafka by the script."""

import asyncio

import pytest

from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.fetch_sessions import FetchSession, FetchSessions
from skidway.broker.node.memory import MemoryBudget
from skidway.wire.kafka.messages.fetch import FetchPartition, FetchRequest, FetchTopic, ForgottenTopic


@pytest.fixture
def memory():
    """With room for sessions of nearly 1024 partitions in all."""
    return MemoryBudget(1, 16 * 2**20)


def fetch(session, epoch, partitions=(), forget=()):
    request = FetchRequest(
        session_id=session.id,
        session_epoch=epoch,
        topics=[FetchTopic("t", partitions=[FetchPartition(index) for index in partitions])],
        forgotten_topics_data=[ForgottenTopic("t", partitions=list(forget))],
    )
    return [wanted.asked.partition for wanted in asyncio.run(session.apply(request, 12))]


def test_a_session_that_does_not_fit_is_declined_and_its_fetch_is_served(memory):
    shared = FetchSessions(memory)
    first, second = FetchSession(shared), FetchSession(shared)
    assert fetch(first, 0, range(600)) == fetch(second, 0, range(600)) == list(range(600))
    assert (first.id != 0, second.id) == (True, 0)
    assert fetch(first, 1, forget=range(1, 600)) == [0]
    fetch(second, 0, range(600))
    assert second.id not in (0, first.id)


def test_a_session_that_outgrows_the_room_ends_and_frees_its_memory(memory):
    session = FetchSession(FetchSessions(memory))
    fetch(session, 0, range(600))
    assert memory.requests.used_bytes >= 600 * 1024
    with pytest.raises(Refusal) as caught:
        fetch(session, 1, range(600, 1200))
    assert (caught.value.error, session.id, memory.requests.used_bytes) == (Error.FETCH_SESSION_ID_NOT_FOUND, 0, 0)
