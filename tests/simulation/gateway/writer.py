"""A client of the unary `Produce`, which writes through any broker, so that most of its writes are forwarded.

The partition's ledger does the checking: an acknowledged record must stay at its offset, a refused one must never
appear, and none may be stored twice.
"""

from __future__ import annotations

import itertools

from skidway.broker.node.node import Node
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault
from tests.simulation.clients import Writer
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.lag_and_seek import DEADLINE_SECONDS, judged_ledger
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.ledger import Ledger, Sent
from tests.simulation.loop import Violation
from tests.simulation.network import CLIENTS


class PlainWrite:
    def __init__(self, cluster: Cluster, ledger: Ledger, contents, producer_id: str = "", sequence: int = 0) -> None:
        """`contents` is as for `make_batch`."""
        self.records: list[Sent] = []
        self._cluster = cluster
        self._request = pb.ProduceRequest(topic=ledger.topic.name, producer_id=producer_id, sequence=sequence)
        self._partition = ledger.index
        for key, size in contents:
            name = (b"r%d" % next(cluster.serials)).ljust(size or 0, b".")
            self.records.append(Sent(name, key, size is None, cluster.now, -1, -1))
            body = {"headers": [{"name": "name", "value": name}]} if size is None else {"value": name}
            self._request.records.add(key=key, partition=ledger.index, timestamp_ms=cluster.wall_ms, **body)
        # The request names no topic id, so its records belong in any topic that has the name when they arrive.
        cluster.checker.watch_ledgers(self._expect_in)

    async def send(self, node: Node, seconds: float = DEADLINE_SECONDS) -> int:
        """Runs on a node. The records make one batch, so they share one outcome."""
        response = await gateway_of(node).records.produce(self._request, node.env.now() + seconds)
        offset, ledger = response.results[0].offset, judged_ledger(self._cluster, self._request.topic, self._partition)
        if ledger is not None:
            if offset + len(self.records) > ledger.watermark():
                raise Violation("early acknowledgement", f"{ledger}: offset {offset} is above the watermark")
            ledger.saw_acknowledged(self.records, offset, ledger.topic.partitions[ledger.index].leader_epoch)
        return offset

    def failed(self, error: Exception) -> None:
        """For a write that was sent once."""
        for record in self.records:
            record.refused = isinstance(error, Fault) and not error.outcome_unknown

    def _expect_in(self, ledger: Ledger) -> None:
        if (ledger.topic.name, ledger.index) == (self._request.topic, self._partition):
            ledger.sent.update((record.name, record) for record in self.records)


class PlainProducer(Writer):
    """Either sends each request once, or has a producer id and repeats each until it is acknowledged."""

    def __init__(self, cluster: Cluster, ledger: Ledger, host: int = CLIENTS) -> None:
        super().__init__(cluster, ledger, host)
        self._producer_id = self.rng.choice(("", f"producer-{next(cluster.serials)}"))

    async def run(self) -> None:
        for sequence in itertools.count():
            await self._await_work()
            identity = (self._producer_id, sequence) if self._producer_id else ()
            write = PlainWrite(self.cluster, self.ledger, self._contents(), *identity)
            while isinstance(answer := await self._send(write), Exception):
                self.expect(answer, Code.UNKNOWN_PARTITION)
                await self.back_off()
                if not self._producer_id:
                    write.failed(answer)
                    break
            self.backlog -= 1

    async def _send(self, write: PlainWrite):
        return await self.call(self.rng.choice(list(self.cluster.machines)), write.send)
