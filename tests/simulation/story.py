"""For scripted schedules. The checkers watch a story as they do a seed, and the cluster must recover when it ends."""

from __future__ import annotations

import asyncio
import inspect
from functools import partial

from skidway.broker.node.writes import Acks
from skidway.broker.storage.log import Log
from skidway.coordinator.metadata.image import Partition
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records
from tests.simulation import clients
from tests.simulation.clients import Batch
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import Ledger
from tests.simulation.machine import Machine
from tests.simulation.network import Hold

CONTROLLER = 1
"""In a story's usual cluster, the only voter. It holds no replica, so faults on replicas never stop the metadata."""


def story(tell=None, *, nodes: int = 4, voters: int = 1):
    """Makes a test of `async def test_it(cluster, ...)`. Its further arguments are left to pytest."""
    if tell is None:
        return partial(story, nodes=nodes, voters=voters)

    def test(**arguments) -> None:
        cluster = Cluster(0, nodes, voters)

        async def main() -> None:
            await cluster.start()
            if voters == 1 < nodes:  # New replicas go to the nodes that have fewest.
                await cluster.create_topic("ballast", 1, 1, {})
            await tell(cluster, **arguments)
            await cluster.recover()

        try:
            cluster.run(main())
        except Exception:
            print("\n".join(cluster.trace))
            raise

    signature = inspect.signature(tell)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    test.__name__, test.__doc__ = tell.__name__, tell.__doc__
    return test


async def new_partition(cluster: Cluster, name: str = "t", replicas: int = 3, **settings: object) -> Actor:
    """Settings are written with underscores for dots."""
    texts = {setting.replace("_", "."): str(value) for setting, value in settings.items()}
    topic = await cluster.create_topic(name, 1, replicas, texts)
    actor = Actor(cluster, cluster.checker.ledgers[topic.id, 0], await cluster.client.new_producer_id())
    await actor.in_sync(*actor.replicas)
    return actor


def code_of(answer: object) -> Code | object:
    return answer.code if isinstance(answer, Fault) else answer


def names(*batches: Batch) -> list[bytes]:
    return [record.name for batch in batches for record in batch.records]


def logged(cluster: Cluster, machine: Machine, text: str) -> bool:
    return any(f"{machine} logs" in line and text in line for line in cluster.trace)


class Actor:
    """One partition and one idempotent producer, under a story's direction. Every batch has one record."""

    def __init__(self, cluster: Cluster, ledger: Ledger, producer_id: int) -> None:
        self.ledger = ledger
        self.replicas = [cluster.machines[node] for node in self.state.replicas]
        """The first leader first."""
        self._cluster = cluster
        self._producer_id = producer_id
        self._sequence = 0

    @property
    def state(self) -> Partition:
        return self.ledger.topic.partitions[self.ledger.index]

    @property
    def leader(self) -> Machine | None:
        return self._cluster.machines.get(self.state.leader)

    @property
    def isr(self) -> list[Machine]:
        return [self._cluster.machines[node] for node in self.state.isr]

    def log(self, machine: Machine) -> Log:
        return machine.logs[self.ledger.key]

    def held_by(self, machine: Machine) -> list[bytes | None]:
        """The values in a replica's log, committed or not."""
        log, values = self.log(machine), []
        offset = log.start_offset
        while offset < log.end_offset:
            batches = machine.read_log(self.ledger.key, offset, log.end_offset)
            values += [record.value for record in decode_records(batches, from_offset=offset)]
            offset = max(header.next_offset for _, header in iter_batches(batches))
        return values

    def batch(self, key: bytes | None = None, size: int | None = 8) -> Batch:
        """The producer's next. A size of None makes a tombstone."""
        self._sequence += 1
        return clients.make_batch(self._cluster, self.ledger, [(key, size)], self._producer_id, self._sequence - 1)

    def plain_batch(self) -> Batch:
        """With no producer id."""
        return clients.make_batch(self._cluster, self.ledger, [(None, 8)])

    def send(self, batch: Batch, to: Machine, acks: Acks = Acks.ALL, seconds: float = 60) -> asyncio.Future:
        """Once. The result is the offset or the error."""
        return self._cluster.client.call(to.node_id, partial(clients.produce, batch, acks, seconds), seconds)

    async def write(self, batch: Batch | None = None) -> Batch:
        """Until it is acknowledged."""
        batch = batch or self.batch()
        async with asyncio.timeout(30):
            while not isinstance(answer := await self.send(batch, await self._any_leader(), seconds=2), int):
                self._cluster.client.expect(answer)
                await asyncio.sleep(0.02)
        batch.base_offset = answer
        return batch

    async def write_many(self, count: int, size: int = 8) -> list[Batch]:
        return [await self.write(self.batch(size=size)) for _ in range(count)]

    async def write_unreplicated(self, to: Machine) -> Batch:
        batch = self.plain_batch()
        batch.base_offset = await self.send(batch, to, Acks.LEADER)
        assert isinstance(batch.base_offset, int), batch.base_offset
        return batch

    async def read(self, at: Machine, offset: int | None = None) -> list[bytes] | Exception:
        """What a consumer gets, up to the high watermark."""
        found = []
        while True:
            answer = await self._cluster.client.call(at.node_id, partial(clients.fetch, self.ledger, offset, 0))
            if isinstance(answer, Exception):
                return answer
            if answer[1] == offset:
                return found
            found += [stored.record.name for stored in answer[0]]
            offset = answer[1]

    def fetch(self, at: Machine, offset: int) -> asyncio.Future:
        """Once, without waiting for records."""
        return self._cluster.client.call(at.node_id, partial(clients.fetch, self.ledger, offset, 0), 5)

    async def wait_for_records(self, at: Machine, offset: int) -> list[bytes]:
        """What one fetch gets that waits at the end of the log."""
        found, _ = await self._cluster.client.call(at.node_id, partial(clients.fetch, self.ledger, offset, 5), 10)
        return [stored.record.name for stored in found]

    async def latest(self, at: Machine) -> int | Exception:
        return await self._cluster.client.call(
            at.node_id, partial(clients.confirmed_end, self._cluster, self.ledger), 5
        )

    def delete_before(self, offset: int, at: Machine, seconds: float = 60) -> asyncio.Future:
        """The result is the new start or the error."""
        delete = partial(clients.delete_records, self._cluster, self.ledger, offset, seconds)
        return self._cluster.client.call(at.node_id, delete, seconds)

    def stall(self, follower: Machine, where=None) -> Hold:
        """Keeps the leader's replies from a follower, whose heartbeats go on."""
        return self._cluster.network.hold("fetch reply", target=follower.node_id, where=where)

    def hide_watermark(self, follower: Machine) -> Hold:
        """Lets records through to a follower, but not the news that they are committed."""
        return self.stall(follower, lambda reply: not any(reply.batches))

    async def led_by(self, machine: Machine) -> None:
        def leads() -> bool:
            leader = machine.node and machine.node.replicas.leaders.get(self.ledger.key)
            return leader and leader.epoch == self.state.leader_epoch

        await self._cluster.until(leads)

    async def in_sync(self, *machines: Machine) -> None:
        """Until these are the in-sync set, and the leader knows it."""

        def settled() -> bool:
            node = self.leader and self.leader.node
            leader = node and node.replicas.leaders.get(self.ledger.key)
            running = all(machine.node and machine.node.is_ready for machine in machines)
            return running and set(self.isr) == set(machines) and leader and leader.leadership.partition == self.state

        await self._cluster.until(settled)

    async def stop(self, machine: Machine) -> None:
        machine.stop()
        await self._cluster.until(lambda: machine.process is None)

    async def _any_leader(self) -> Machine:
        return await self._cluster.until(lambda: self.leader)
