"""Stored batches as plain protobuf records, for clients that have generated stubs alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from skidway.broker.storage.decoding import iter_records
from skidway.broker.storage.disk import Offload
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import CODEC_MASK, iter_batches

MAX_REPLY_BYTES = 4 * 1024 * 1024 - 4096
"""gRPC's default limit for a received message, less room for the reply's other fields."""

RECORD_FRAME_BYTES = 5
_STEPS_ON_THE_LOOP = 5000
"""Records and headers. What remains after them is decoded in a thread."""
_STEPS_PER_BATCH = 3
_BYTES_PER_STEP = 2048


class DecodedRecords:
    def __init__(self, batches: bytes, offset: int, max_bytes: int, max_records: int) -> None:
        self.response = pb.FetchResponse()
        """The records are made in this message, where they take far less memory than as messages of their own."""
        self.records = self.response.records
        self.next_offset = offset
        self.size_bytes = 0
        self.last_epoch: int | None = None
        """The leader epoch of the offset before `next_offset`, unless that is still the offset asked for."""
        self._steps = self._decode(batches, min(max_bytes, MAX_REPLY_BYTES), max_records)

    def advance(self, steps: float) -> bool:
        """Whether all is decoded. It stops before it would exceed the steps."""
        for coming in self._steps:
            steps -= coming
            if steps < 0:
                return False
        return True

    def _decode(self, batches: bytes, room: int, max_records: int) -> Iterator[int]:
        """Yields the steps that it is about to take."""
        records, first = self.records, self.next_offset
        for position, header in iter_batches(batches):
            if header.next_offset <= first:
                continue
            is_compressed = header.attributes & CODEC_MASK
            yield _STEPS_ON_THE_LOOP + 1 if is_compressed else _STEPS_PER_BATCH + header.size // _BYTES_PER_STEP
            yield header.count
            for record in iter_records(batches[position : position + header.size]):
                if record.headers:
                    yield len(record.headers)
                if record.offset < first:
                    continue
                message = records.add(
                    offset=record.offset, key=record.key, value=record.value, timestamp_ms=record.timestamp_ms
                )
                for name, value in record.headers:
                    message.headers.add(name=name, value=value)
                size = message.ByteSize() + RECORD_FRAME_BYTES
                if self.size_bytes and (self.size_bytes + size > room or 0 < max_records < len(records)):
                    del records[-1]
                    self.next_offset = record.offset
                    if record.offset > header.base_offset:
                        self.last_epoch = header.leader_epoch
                    return
                self.size_bytes += size
            self.next_offset, self.last_epoch = header.next_offset, header.leader_epoch


async def decode_batches(
    offload: Offload, batches: bytes, offset: int, max_bytes: int = MAX_REPLY_BYTES, max_records: int = 0
) -> DecodedRecords:
    """The records from `offset` on that fit in `max_bytes` as messages; the first whatever its size."""
    decoded = DecodedRecords(batches, offset, max_bytes, max_records)
    if not decoded.advance(_STEPS_ON_THE_LOOP):
        await offload(partial(decoded.advance, math.inf))
    return decoded
