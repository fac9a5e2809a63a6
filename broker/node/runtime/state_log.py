"""One partition of a state topic, in one leader epoch, as a log of keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.writes import Write
from skidway.broker.storage.log import NotCached
from skidway.coordinator.state_machine import StateRecord
from skidway.wire.batch import iter_batches, seal_batch
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records, encode_record

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

_BATCH_BYTES = 768 * 1024  # Under the topic's max.message.bytes.
_READ_BYTES = 128 * 1024  # A few milliseconds of decoding, during which the loop serves nobody else.


class StateLog:
    def __init__(self, node: Node, topic: str, partition: int, epoch: int) -> None:
        self._node = node
        self.topic = topic
        self.partition = partition
        self.name = f"partition {partition} of {topic}"
        self.epoch = epoch

    def replica(self) -> LeaderReplica:
        replica = self._node.partitions.leader(self.topic, self.partition)
        if replica.epoch != self.epoch:  # Another may have led, and written, in between.
            raise Fault(Code.NOT_LEADER, f"{self.name} has changed leader")
        return replica

    def batches(self, records: Sequence[StateRecord]) -> Iterator[bytes]:
        now_ms = self._node.env.wall_ms()
        encoded: list[bytes] = []
        size = 0
        for key, value in records:
            length = len(key) + len(value or b"") + 16
            if encoded and size + length > _BATCH_BYTES:
                yield seal_batch(b"".join(encoded), len(encoded), now_ms, now_ms)
                encoded, size = [], 0
            encoded.append(encode_record(len(encoded), 0, key, value))
            size += length
        if encoded:
            yield seal_batch(b"".join(encoded), len(encoded), now_ms, now_ms)

    def append(self, batch: bytes) -> Write:
        self.replica()
        return self._node.partitions.append(self.topic, self.partition, batch, internal=True)

    async def read(self, offset: int) -> tuple[list[StateRecord], int]:
        """Some replicated records from `offset` on, and the offset to read next: the same one if there are none."""
        replica = self.replica()
        start = max(offset, replica.log.start_offset)
        try:
            data = replica.read(start, _READ_BYTES) if start < replica.log.high_watermark else b""
        except NotCached:
            data = await replica.read_from_disk(start, _READ_BYTES)
        records = [StateRecord(r.key or b"", r.value) for r in decode_records(data, from_offset=start)]
        return records, max((header.next_offset for _, header in iter_batches(data)), default=offset)
