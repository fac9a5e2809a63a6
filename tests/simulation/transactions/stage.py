"""For stories about transactions. Each role has a leader of its own, so that all that they say crosses the network."""

from __future__ import annotations

import inspect
from functools import partial

from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.internal.v1.transaction_peer_pb2 import WriteMarkersRequest
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import TRANSACTIONAL_PREFIX
from tests.simulation.network import Hold
from tests.simulation.story import CONTROLLER, Actor, story
from tests.simulation.transactions.history import Attempt, History
from tests.simulation.transactions.producers import TransactionalProducer
from tests.simulation.transactions.reading import check_at_rest, read

COMPACTED = {"cleanup.policy": "compact"}


def transaction_story(tell):
    """Makes a test of `async def test_it(stage, ...)`. Every transaction must have ended whole once it is over."""

    async def told(cluster, **arguments) -> None:
        stage = Stage(cluster)
        await stage.set()
        await tell(stage, **arguments)
        await cluster.recover()
        await check_at_rest(cluster, stage.history)

    told.__signature__, told.__name__, told.__doc__ = inspect.signature(tell), tell.__name__, tell.__doc__
    return story(told, nodes=5)


class Stage:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.history = History(cluster)

    async def set(self) -> None:
        self.coordinator = await self._partition(TRANSACTIONS_TOPIC, (2, 3, 4), COMPACTED)
        self.group = await self._partition(COMMITS_TOPIC, (5, 3, 4), COMPACTED)
        self.a = await self.topic("a", (3, 4, 5))
        self.b = await self.topic("b", (4, 5, 3))

    async def topic(self, name: str, on=(3, 4, 5), settings=None) -> Actor:
        return await self._partition(TRANSACTIONAL_PREFIX + name, on, {"segment.bytes": "1024", **(settings or {})})

    async def producer(self, name: str = "p", model=TransactionalProducer, **options) -> TransactionalProducer:
        producer = model(self.cluster, self.history, name, **options)
        await producer.init()
        return producer

    async def write(self, producer: TransactionalProducer, *partitions: Actor, **contents) -> Attempt:
        """Begins a transaction with one batch in each."""
        attempt = producer.begin()
        for partition in partitions:
            assert await producer.write(
                attempt, partition.ledger, producer.batch(attempt, partition.ledger, **contents)
            )
        return attempt

    def send(self, step, to: int = CONTROLLER):
        """Once. The result is the answer or the error."""
        return self.cluster.client.call(to, step)

    async def read(self, partition: Actor, offset: int = 0, **options) -> list[bytes]:
        """What one fetch gives a reader of committed records."""
        fetch = partial(read, self.history, partition.ledger, offset, **options)
        return (await self.cluster.client.ask_anyone(fetch))[0]

    async def read_all(self, partition: Actor) -> list[bytes]:
        found, offset, reached = [], -1, 0
        while reached > offset:
            offset = reached
            names, reached = await self.cluster.client.ask_anyone(partial(read, self.history, partition.ledger, offset))
            found += names
        return found

    def hold_markers(self, partition: Actor | None = None) -> Hold:
        target = partition and partition.leader.node_id
        return self.cluster.network.hold(
            "call", target=target, where=lambda body: isinstance(body, WriteMarkersRequest)
        )

    async def _partition(self, name: str, on, settings) -> Actor:
        topic = await self.cluster.create_topic(name, 1, len(on), settings, on)
        actor = Actor(self.cluster, self.cluster.checker.ledgers[topic.id, 0], -1)
        await actor.in_sync(*actor.replicas)
        return actor


def names_in(partition: Actor, *attempts: Attempt) -> list[bytes]:
    return [record.name for attempt in attempts for record in attempt.records if record.ledger is partition.ledger]
