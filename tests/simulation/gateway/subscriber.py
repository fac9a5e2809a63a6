"""A client of `Subscribe`, which checks each reply as the broker writes it."""

from __future__ import annotations

import asyncio
from contextlib import closing

from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import PartitionKey
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault
from tests.simulation.clients import Client
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.gateway.progress import GroupProgress
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Violation
from tests.simulation.network import CLIENTS
from tests.simulation.streams import Stream


class SubscribeCall:
    """One stream, through one broker."""

    def __init__(
        self, cluster: Cluster, progress: GroupProgress, node: int, asked: pb.Subscription, host: int = CLIENTS
    ) -> None:
        self.stream = Stream(cluster.network, cluster.scheduler.world, host, node, self._serve)
        self._cluster = cluster
        self._progress = progress
        self._asked = asked
        self._began_at = cluster.now
        self._held: dict[tuple[str, int], tuple[Ledger, int]] = {}
        """Each partition's ledger, and the offset that must come next."""
        self._ends: dict[int, tuple[PartitionKey, int]] = {}
        """How far each reply takes the group, by its sequence."""

    async def begin(self) -> None:
        await self.stream.send(pb.SubscribeRequest(subscription=self._asked))

    async def acknowledge(self, reply: pb.SubscribeResponse) -> None:
        for sequence in [sequence for sequence in self._ends if sequence <= reply.sequence]:
            self._progress.finish(*self._ends.pop(sequence))
        await self.stream.send(pb.SubscribeRequest(ack=reply.sequence))

    async def _serve(self, node: Node, requests, write) -> None:
        async def check_and_write(reply: pb.SubscribeResponse) -> None:
            kind = reply.WhichOneof("event")
            try:
                getattr(self, f"_saw_{kind}")(getattr(reply, kind), reply.sequence)
            except Exception as error:  # Raised, it would end only this subscription, and might never be reported.
                self._cluster.scheduler.fail(error)
            await write(reply)

        asked = (await anext(requests)).subscription
        await gateway_of(node).subscriptions.serve(asked, requests, check_and_write, node.env.now() + 2)

    def _saw_assigned(self, assigned: pb.PartitionList, sequence: int) -> None:
        progress = self._progress
        for given in assigned.partitions:
            key = (given.topic_id, given.partition)
            ledger = self._cluster.checker.ledgers[key]
            committed = given.committed_offset if given.HasField("committed_offset") else None
            progress.check_stored(key, committed, self._began_at, "an assignment")
            if progress.may_choose_start(key):  # Whatever is written from now on is owed.
                progress.finish(key, ledger.watermark() if committed is None else committed)
            start = committed if committed is not None else progress.owed_from(key) if progress.starts_at_end else 0
            self._held[given.topic, given.partition] = (ledger, start)

    def _saw_revoked(self, revoked: pb.PartitionList, sequence: int) -> None:
        for lost in revoked.partitions:
            del self._held[lost.topic, lost.partition]

    def _saw_skipped(self, skipped: pb.Skipped, sequence: int) -> None:
        ledger, expected = self._position(skipped)
        self._progress.check_gone(ledger, expected, skipped.next_offset, "it is told that they were deleted")
        self._held[skipped.topic, skipped.partition] = (ledger, skipped.next_offset)
        self._ends[sequence] = (ledger.key, skipped.next_offset)

    def _saw_delivery(self, delivery: pb.Delivery, sequence: int) -> None:
        ledger, expected = self._position(delivery)
        for record in delivery.records:
            self._progress.check_gone(ledger, expected, record.offset, f"it is sent offset {record.offset} next")
            self._check_record(ledger, record)
            expected = record.offset + 1
        end = delivery.commit.offsets[0].offset
        self._progress.check_gone(ledger, expected, end, f"it is told to commit {end}")
        self._held[delivery.topic, delivery.partition] = (ledger, end)
        self._ends[sequence] = (ledger.key, end)

    def _position(self, event: pb.Delivery | pb.Skipped) -> tuple[Ledger, int]:
        if (event.topic, event.partition) not in self._held:
            raise Violation(
                "two owners", f"a subscriber is sent {event.topic}/{event.partition}, which it does not hold"
            )
        return self._held[event.topic, event.partition]

    def _check_record(self, ledger: Ledger, record) -> None:
        sent = ledger.sent.get(record.value or record.headers[0].value)
        if sent is None or sent.refused:
            raise Violation("foreign record", f"{ledger}: a subscriber is sent {record}, which was not written there")
        known, _ = ledger.promised.get(record.offset, (None, None))
        if not ledger.exposure.was_breached and known is not None and known.record is not sent:
            raise Violation("offset reused", f"{ledger}: a subscriber is sent {sent.name} in place of {known}")


class Subscriber(Client):
    """Subscribes through any broker and acknowledges at its own pace. Now and then it stops, politely or not."""

    def __init__(self, cluster: Cluster, progress: GroupProgress, topics: tuple[str, ...], host: int = CLIENTS) -> None:
        super().__init__(cluster, host)
        self.restless = True
        self.received = 0
        self._progress = progress
        self._topics = topics

    async def run(self) -> None:
        rng, progress = self.rng, self._progress
        while True:
            asked = pb.Subscription(
                group=progress.group,
                topics=self._topics,
                start=pb.EDGE_LATEST if progress.starts_at_end else pb.EDGE_EARLIEST,
                window=rng.choice((1, 4, 16)),
                max_records=rng.choice((0, 0, 2)),
                skip_deleted=True,
                session_timeout_ms=3000,
            )
            call = SubscribeCall(self.cluster, progress, rng.choice(list(self.cluster.machines)), asked, self._host)
            with closing(call.stream):
                try:
                    await self._consume(call)
                except (Fault, ConnectionError, EOFError) as error:
                    self.cluster.note(f"a subscription ends: {error!r}")
                    self.expect(error, Code.FENCED_MEMBER, *excused_codes(self.cluster))
            await self.back_off()

    async def _consume(self, call: SubscribeCall) -> None:
        await call.begin()
        rng, pace = self.rng, self.rng.choice((0.002, 0.02, 0.2))
        while True:
            reply = await call.stream.receive()
            self.received += len(reply.delivery.records)
            await asyncio.sleep(rng.random() * pace)
            if self.restless and rng.random() < 0.03:
                break
            await call.acknowledge(reply)
        if rng.random() < 0.7:
            call.stream.finish_sending()
            while True:
                await call.stream.receive()


def excused_codes(cluster: Cluster) -> list[Code]:
    """The errors that lost or damaged records explain."""
    exposures = [ledger.exposure for ledger in cluster.checker.ledgers.values()]
    return [
        *([Code.OFFSET_OUT_OF_RANGE, Code.LOG_TRUNCATED] if any(e.was_breached for e in exposures) else []),
        *([Code.LOG_DAMAGED] if any(e.has_damage for e in exposures) else []),
    ]
