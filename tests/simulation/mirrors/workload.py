"""A mirrored topic in a seeded run: mirrors that replace one another, a producer that comes too early, a promotion."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial

from skidway.broker.gateway.forwarding.partitions import Batch, OffsetQuery
from skidway.broker.node.node import Node
from skidway.broker.node.writes import Acks
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.internal.v1 import peer_pb2
from skidway.v1 import mirror_pb2
from skidway.v1.broker_pb2 import MirrorRange
from skidway.wire.batch import seal_batch
from skidway.wire.errors import Code, Fault
from tests.records import encode_values
from tests.simulation.clients import Client
from tests.simulation.cluster import RECOVERY_SECONDS, Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.ledger import MIRRORED_PREFIX, Ledger
from tests.simulation.loop import Violation
from tests.simulation.mirrors.source import PRODUCED, Source
from tests.simulation.network import CLIENTS

TOPIC = f"{MIRRORED_PREFIX}0"
_SECONDS = 1.5
_STOPS = (Code.MIRROR_FENCED, Code.NOT_MIRRORED)


class MirrorWorkload(Client):
    """Its steps run on any node, which forwards them. Stories call them one by one."""

    def __init__(self, cluster: Cluster, host: int = CLIENTS) -> None:
        super().__init__(cluster, host)
        self.source = Source(cluster)
        self.acknowledged = 0
        self._counts: Counter[str] = Counter()
        self._mirrors: list[asyncio.Task] = []
        self._is_winding_down = False

    @property
    def ledger(self) -> Ledger:
        return self.cluster.checker.ledgers[self.cluster.checker.image.topics[TOPIC].id, 0]

    # Steps

    async def take_over(self, node: Node) -> int:
        request = peer_pb2.MirrorTopic(
            name=TOPIC, source="s", source_cluster_id="s", partitions=1, settings={"segment.bytes": "1024"}
        )
        return await node.admin.mirror_topic(request, node.env.now() + _SECONDS)

    async def find_end(self, node: Node) -> int | None:
        (found,) = await gateway_of(node).partitions.list_offsets([OffsetQuery(TOPIC, 0)])
        return found.high_watermark if not found.fault and found.high_watermark == found.log_end_offset else None

    async def write(self, epoch: int, first: int, batches: bytes, next_offset: int, node: Node) -> int:
        ledger, deadline = self.ledger, node.env.now() + _SECONDS
        span = MirrorRange(topic_id=ledger.topic.id, epoch=epoch, first_offset=first, next_offset=next_offset)
        (write,) = await gateway_of(node).partitions.produce(
            [Batch(TOPIC, 0, batches)], Acks.ALL, deadline, ranges=[span]
        )
        await write.wait(deadline)
        if next_offset > ledger.watermark() and not ledger.exposure.was_breached:
            raise Violation("early acknowledgement", f"{ledger}: offset {next_offset} is above the watermark")
        self.acknowledged = max(self.acknowledged, next_offset)
        self._counts["mirrored ranges acknowledged"] += 1
        return next_offset

    async def commit(self, epoch: int, offset: int, node: Node) -> int:
        ledger = self.ledger
        commit = mirror_pb2.MirroredCommit(topic=TOPIC, topic_id=ledger.topic.id, epoch=epoch, offset=offset)
        request = mirror_pb2.MirrorCommitsRequest(group="moving", commits=[commit])
        (result,) = (await gateway_of(node).mirrored_commits.store(request, node.env.now() + _SECONDS)).results
        if result.HasField("error"):
            raise Fault.from_proto(result.error)
        if result.offset > ledger.watermark() and not ledger.exposure.was_breached:
            raise Violation("commit ahead", f"{ledger}: a group is at {result.offset}, beyond the copied records")
        self._counts["mirrored commits checked"] += 1
        return result.offset

    async def produce(self, node: Node) -> int:
        now_ms, deadline = self.cluster.wall_ms, node.env.now() + _SECONDS
        batch = Batch(TOPIC, 0, seal_batch(encode_values([PRODUCED]), 1, now_ms, now_ms))
        (write,) = await gateway_of(node).partitions.produce([batch], Acks.ALL, deadline)
        await write.wait(deadline)
        if self.ledger.topic.is_mirrored:
            raise Violation("foreign record", f"{self.ledger} took a producer's record while it was mirrored")
        return write.base_offset

    async def promote(self, node: Node) -> bool:
        await node.admin.promote_topic(TOPIC, node.env.now() + _SECONDS)
        return True

    # A seeded run

    def start(self) -> None:
        self._mirrors.append(self.cluster.spawn(self._mirror()))

    def surge(self) -> None:
        for _ in range(self.rng.randint(1, 4)):
            self.source.grow()
        chance = self.rng.random()
        if TOPIC not in self.cluster.checker.image.topics:
            return
        if chance < 0.15:
            self.start()  # The one before goes on until it is fenced.
        elif chance < 0.2:
            self._anywhere(self.promote)
        elif chance < 0.6:
            self._anywhere(self.produce)

    def wind_down(self) -> None:
        self._is_winding_down = True

    async def check(self) -> None:
        image = self.cluster.checker.image
        if image.feature_level == FIRST_LEVEL:
            if TOPIC in image.topics:
                raise Violation("early feature", "a topic is mirrored at level 1")
            return
        try:
            async with asyncio.timeout(RECOVERY_SECONDS):
                self.start()  # Once no fault can take records from under it.
                await asyncio.wait(self._mirrors)
                if self.ledger.topic.is_mirrored and self.acknowledged < self.source.end:
                    raise Violation("no recovery", f"the copy ends at {self.acknowledged} of {self.source.end}")
                await self.ask_anyone(self.promote)
                await self.ask_anyone(self.produce)
        except TimeoutError:
            raise Violation("no recovery", "a mirror cannot finish, or its topic cannot be promoted") from None
        await asyncio.sleep(2)  # For the followers to hear of the watermark.
        self.source.check_copy(self.ledger, self.acknowledged)

    def totals(self) -> Counter[str]:
        return self._counts + Counter({"seeds with a mirror": 1})

    def _anywhere(self, step) -> asyncio.Future:
        return self.call(self.rng.choice(list(self.cluster.machines)), step)

    async def _mirror(self) -> None:
        while not isinstance(epoch := await self._anywhere(self.take_over), int):
            if isinstance(epoch, Fault) and epoch.code in _STOPS:
                return
            await self.back_off()
        with suppress(_Stopped):
            await self._copy(epoch, await self.ask_anyone(self.find_end))

    async def _copy(self, epoch: int, offset: int) -> None:
        """Ranges in flight take different ways, so they overtake one another, and are cut anew for each try."""
        rng, source = self.rng, self.source
        while offset < source.end or not self._is_winding_down:
            calls, at = [], offset
            while at < source.end and len(calls) < 3:
                batches, next_offset = source.read(at, rng.randint(1, 3))
                calls.append(self._anywhere(partial(self.write, epoch, at, batches, next_offset)))
                at = next_offset
            answers = [await call for call in calls]
            for answer in answers:
                if isinstance(answer, int):
                    offset = max(offset, answer)
                elif isinstance(answer, Fault) and answer.code in _STOPS:
                    raise _Stopped
                else:
                    self.expect(answer, Code.MIRROR_OUT_OF_STEP)
            if answers and isinstance(answers[0], Fault) and answers[0].code is Code.MIRROR_OUT_OF_STEP:
                if not self.ledger.exposure.was_breached:
                    raise Violation("lost record", f"{self.ledger} is said to lack what was acknowledged: {answers[0]}")
                raise _Stopped
            if COMMITS_TOPIC in self.cluster.checker.image.topics and rng.random() < 0.2:
                self._anywhere(partial(self.commit, epoch, source.end))
            await asyncio.sleep(rng.random() * 0.2)


class _Stopped(Exception):
    pass
