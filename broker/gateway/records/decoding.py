"""Stored batches as plain protobuf records, for clients that have generated stubs alone."""

from __future__ import annotations

from typing import NamedTuple

from skidway.broker.storage.disk import Offload
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import CODEC_MASK, iter_batches
from skidway.wire.records import decode_records

MAX_REPLY_BYTES = 4 * 1024 * 1024 - 4096
"""gRPC's default limit for a received message, less room for the reply's other fields."""

RECORD_FRAME_BYTES = 5
_DECODE_INLINE_RECORDS = 5000


class DecodedRecords(NamedTuple):
    records: list[pb.Record]
    next_offset: int
    size_bytes: int
    last_epoch: int | None
    """The leader epoch of the offset before `next_offset`, unless that is still the offset asked for."""


async def decode_batches(
    offload: Offload, batches: bytes, offset: int, max_bytes: int = MAX_REPLY_BYTES, max_records: int = 0
) -> DecodedRecords:
    """The records from `offset` on that fit in `max_bytes` as messages; the first whatever its size."""
    headers = [header for _, header in iter_batches(batches)]
    if sum(h.count for h in headers) > _DECODE_INLINE_RECORDS or any(h.attributes & CODEC_MASK for h in headers):
        return await offload(lambda: _convert(batches, offset, max_bytes, max_records))
    return _convert(batches, offset, max_bytes, max_records)


def _convert(batches: bytes, offset: int, max_bytes: int, max_records: int) -> DecodedRecords:
    records: list[pb.Record] = []
    total, room, last_epoch = 0, min(max_bytes, MAX_REPLY_BYTES), None
    for position, header in iter_batches(batches):
        for record in decode_records(batches[position : position + header.size], from_offset=offset):
            message = pb.Record(
                offset=record.offset, key=record.key, value=record.value, timestamp_ms=record.timestamp_ms
            )
            for name, value in record.headers:
                message.headers.add(name=name, value=value)
            size = message.ByteSize() + RECORD_FRAME_BYTES
            if records and (total + size > room or len(records) == max_records):
                epoch = header.leader_epoch if record.offset > header.base_offset else last_epoch
                return DecodedRecords(records, record.offset, total, epoch)
            records.append(message)
            total += size
        if header.next_offset > offset:
            offset, last_epoch = header.next_offset, header.leader_epoch
    return DecodedRecords(records, offset, total, last_epoch)
