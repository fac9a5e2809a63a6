"""The state machine runtime, running a machine that is not the groups': named locks that expire."""

import asyncio
from types import SimpleNamespace

from skidway.broker.node.runtime import CoordinatorRuntime, MachineDefinition
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.coordinator.state_machine import StateRecord
from skidway.wire.errors import Code, Fault
from tests.unit.groups.harness import refused
from tests.unit.node.fake_node import NEVER, FakeNode, idle


class Locks:
    def __init__(self):
        self.expiries, self.records = {}, []

    def replay(self, record):
        if record.key and record.value is not None:
            self.expiries[record.key] = float(record.value)

    def take(self):
        records, self.records = self.records, []
        return SimpleNamespace(records=records, changed=[record.key for record in records], notices=list)

    def next_deadline(self):
        return min(self.expiries.values(), default=None)

    def expire(self, now):
        for name in [name for name, expiry in self.expiries.items() if expiry <= now]:
            del self.expiries[name]
            self.records.append(StateRecord(name, None))

    def lock(self, name, until):
        if name in self.expiries:
            raise Fault(Code.LIMIT_EXCEEDED, "it is taken")
        self.expiries[name] = until
        self.records.append(StateRecord(name, str(until).encode()))


async def loaded(runtime):
    await idle()
    return runtime.shard_of("door")


def on_a_runtime(test):
    async def run():
        node = FakeNode()
        definition = MachineDefinition(COMMITS_TOPIC, "lock", StateRecord(b"", b""), Locks, lambda shard, end: None)
        runtime = CoordinatorRuntime(node, definition)
        service = asyncio.create_task(runtime.run())
        async with asyncio.timeout(30):
            await test(node, runtime)
        assert not service.done()

    return lambda: asyncio.run(run())


@on_a_runtime
async def test_state_follows_the_partition_to_its_next_leader(node, runtime):
    await (await loaded(runtime)).ask(lambda locks: locks.lock(b"door", 1e12), NEVER)
    node.elect(2)
    with refused(Code.NOT_COORDINATOR, "does not coordinate lock 'door'"):
        runtime.shard_of("door")
    node.elect(1)
    assert await (await loaded(runtime)).ask(lambda locks: locks.expiries, NEVER) == {b"door": 1e12}


@on_a_runtime
async def test_a_refusal_waits_for_the_write_that_caused_it(node, runtime):
    active = await loaded(runtime)
    node.replicating = False
    calls = [asyncio.ensure_future(active.ask(lambda locks: locks.lock(b"door", 1e12), NEVER)) for _ in range(2)]
    await idle()
    assert [call.done() for call in calls] == [False, False]
    node.replicate()
    await calls[0]
    with refused(Code.LIMIT_EXCEEDED, "taken"):
        await calls[1]


@on_a_runtime
async def test_a_deadline_wakes_those_who_wait_on_its_key_and_its_effect_is_stored(node, runtime):
    active = await loaded(runtime)
    await active.decide(lambda locks: locks.lock(b"door", node.env.now() + 0.01), NEVER)
    await active.await_change(b"door")
    node.elect(1)
    assert await (await loaded(runtime)).ask(lambda locks: locks.expiries, NEVER) == {}
