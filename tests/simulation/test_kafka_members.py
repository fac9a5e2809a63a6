"""Members of Kafka's consumer protocol come and go while replies are lost and coordinators are killed."""

import asyncio
import random
from dataclasses import replace

import pytest

from skidway.coordinator.groups import Offset, membership
from skidway.coordinator.groups.classic_model import MemberIdentity, Rejected, RejectionReason
from skidway.coordinator.groups.kafka_members import JOIN, LEAVE, KafkaHeartbeat
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.stage import new_group
from tests.simulation.loop import Violation
from tests.simulation.planted import wrap
from tests.simulation.story import story

PARTITIONS = 6


class Consumer:
    """As Java's: it takes an epoch at once, works on an assignment meanwhile, and lists partitions only when done."""

    def __init__(self, cluster, rng, owners, name):
        self._cluster, self._rng, self._owners, self._name = cluster, rng, owners, name
        self._epoch, self._must_list, self._must_repeat = JOIN, False, True
        self._target = self.owned = frozenset()
        self.is_leaving, self.replies_to_lose = False, 0
        self.running = asyncio.ensure_future(self._run())

    async def _run(self):
        working = asyncio.ensure_future(self._work())
        try:
            while not self.is_leaving or self._epoch == JOIN:
                await asyncio.sleep(await self._heartbeat())
        finally:
            working.cancel()
        self._let_go(self.owned)
        self._epoch = LEAVE
        while await self._call(self._send(KafkaHeartbeat("g", self._name, LEAVE))) is None:
            await asyncio.sleep(0.1)

    def _send(self, beat):
        return lambda node: node.groups.consumers.heartbeat(beat, (), node.env.now() + 1)

    async def _call(self, operation):
        """None if it failed in a way that a client retries."""
        client = self._cluster.client
        answer = await client.call(await client.find_coordinator("g"), operation, 1)
        if isinstance(answer, Rejected) and self._epoch != LEAVE:
            raise Violation("member refused", f"{self._name} kept to the protocol: {answer}")
        return None if isinstance(answer, Exception) and not isinstance(answer, Rejected) else answer

    async def _heartbeat(self):
        beat = KafkaHeartbeat("g", self._name, self._epoch)
        if self._must_list or self._must_repeat:
            beat = replace(beat, owned=sorted(self.owned))
        if self._must_repeat:
            beat = replace(beat, names=("t",), rebalance_timeout_ms=300_000)
        self._must_list = False
        reply = await self._call(self._send(beat))
        self._must_repeat = reply is None or self.replies_to_lose > 0
        if self._must_repeat:
            self.replies_to_lose = max(self.replies_to_lose - 1, 0)
            return 0.1
        self._epoch = reply.epoch
        if reply.partitions is not None:
            self._target = frozenset(reply.partitions)
            for partition in sorted(self._target):
                if self._owners.setdefault(partition, self._name) != self._name:
                    raise Violation("two owners", f"{self._name} got {partition} from {self._owners[partition]}")
            self.owned |= self._target
        return reply.interval_ms / 1000

    async def _work(self):
        while True:
            await asyncio.sleep(0.05)
            if losing := self.owned - self._target:
                await asyncio.sleep(self._rng.random() * 3)
                self._let_go(losing - self._target)
                self._must_list = True

    def _let_go(self, partitions):
        self.owned -= partitions
        for partition in partitions:
            del self._owners[partition]

    async def commit(self):
        offsets = [Offset("t", partition.number, 0) for partition in sorted(self.owned)]
        caller = MemberIdentity("g", self._name, self._epoch)
        faults = await self._call(lambda node: node.groups.classic.commit(caller, offsets, node.env.now() + 1))
        if any(faults or ()):
            raise Violation("member refused", f"{self._name} could not commit what it owns: {faults}")


@pytest.mark.parametrize("seed", range(2))
@story
async def test_no_partition_has_two_owners_and_every_one_finds_an_owner(cluster, seed):
    rng, owners, consumers = random.Random(seed), {}, []
    await cluster.create_topic("t", PARTITIONS, 1, {})
    commits = (await new_group(cluster)).commits

    def staying():
        for consumer in consumers:
            if consumer.running.done():
                consumer.running.result()
        return [consumer for consumer in consumers if not consumer.is_leaving]

    def settled():
        shares = [len(consumer.owned) for consumer in staying()]
        return sum(shares) == PARTITIONS and max(shares) - min(shares) < 2

    try:
        for step in range(6):
            if len(staying()) > 2:
                leaver = rng.choice(staying())
                leaver.is_leaving = True
                if step % 2 == 0:  # The others then gain a partition and lose it again within moments.
                    await leaver.running
            consumers += [Consumer(cluster, rng, owners, f"m{step}-{n}") for n in range(1 if step else 3)]
            rng.choice(staying()).replies_to_lose = rng.randrange(3)
            if step % 4 == 1:
                await asyncio.sleep(1.5)
                coordinator = commits.leader
                coordinator.kill()
                await cluster.until(lambda old=coordinator: commits.leader not in (None, old))
                coordinator.start()
                await commits.in_sync(*commits.replicas)
            await asyncio.sleep(1.5)
            try:
                await cluster.until(settled, 15)
            except TimeoutError:
                raise Violation("stuck handover", f"the owners are {owners}") from None
            await staying()[0].commit()
    finally:
        for consumer in consumers:
            consumer.running.cancel()


def take_silence_for_an_acknowledgement(patch):
    def releases(original, beat, *rest):
        return original(replace(beat, owned=beat.owned or {}), *rest)

    wrap(patch, membership, "_releases", releases)


def wait_for_a_list_that_never_comes(patch):
    wrap(patch, membership, "_releases", lambda original, beat, *rest: beat.owned is not None and original(beat, *rest))


@pytest.mark.parametrize(
    ("plant", "rule"),
    [(take_silence_for_an_acknowledgement, "two owners"), (wait_for_a_list_that_never_comes, "stuck handover")],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, rule):
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        for seed in range(2):
            test_no_partition_has_two_owners_and_every_one_finds_an_owner(seed=seed)
    assert caught.value.rule == rule


def test_nobody_joins_until_every_broker_is_upgraded():
    cluster = Cluster(0, 3, 3)
    cluster.machines[3].known_level = FIRST_LEVEL
    join = KafkaHeartbeat("g", "m", JOIN, names=("t",), owned=(), rebalance_timeout_ms=1000)

    async def main():
        await cluster.start()
        await cluster.until(lambda: cluster.machines[1].node.is_ready)
        refusal = await cluster.client.call(1, lambda node: node.groups.consumers.heartbeat(join, (), cluster.now + 1))
        assert refusal.reason is RejectionReason.NOT_UPGRADED
        assert "broker 3 runs an earlier release" in refusal.message

    cluster.run(main())
