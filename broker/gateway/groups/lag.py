"""How far a group is behind in each of its partitions, in records and in seconds.

The commits are read before the high watermarks, so a write made meanwhile can only make the lag look greater. A lag
that cannot be measured is left unset beside an error, and is never given as 0.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import ITEMS_PER_TURN, Pacer, paced
from skidway.broker.node.partitions import Offsets, Patience, Position
from skidway.broker.storage.decoding import iter_records
from skidway.coordinator.groups import PartitionView
from skidway.v1 import admin_pb2 as pb
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault

_READS_AT_ONCE = 16
_REPLY_MARGIN = 0.2


async def measure_lag(
    node: Node, router: PartitionRouter, partitions: Sequence[PartitionView], deadline: float
) -> list[pb.GroupPartition]:
    found = await router.list_offsets([OffsetQuery(p.topic, p.partition) for p in partitions])
    pairs = zip(partitions, found, strict=True)
    messages = [_lag_in_records(partition, offsets) async for partition, offsets in paced(pairs)]
    behind = ((message, p.topic_id) for message, p in zip(messages, partitions, strict=True) if message.lag)

    async def add_seconds() -> None:
        async for message, topic_id in paced(behind, Pacer(ITEMS_PER_TURN // _READS_AT_ONCE)):
            await _add_lag_seconds(node, router, message, topic_id, deadline)

    await asyncio.gather(*(add_seconds() for _ in range(min(_READS_AT_ONCE, len(partitions)))))
    return messages


def _lag_in_records(partition: PartitionView, offsets: Offsets) -> pb.GroupPartition:
    committed = partition.committed_offset
    message = pb.GroupPartition(
        topic=partition.topic,
        partition=partition.partition,
        member_id=partition.member_id or "",
        current_offset=partition.current_offset,
        committed_offset=committed,
    )
    if offsets.fault is not None:
        message.error.CopyFrom(offsets.fault.to_proto())
        return message
    start, watermark, end = offsets.log_start_offset, offsets.high_watermark, offsets.log_end_offset
    message.log_start_offset, message.high_watermark, message.log_end_offset = start, watermark, end
    message.lag = max(0, watermark - max(start, committed or 0))
    if not message.lag:
        message.lag_seconds = 0
    if committed is not None and not start <= committed <= end:
        trouble = (
            f"retention deleted {start - committed} records that the group had not read"
            if committed < start
            else f"the commit lies beyond the end of the log, {end}"
        )
        message.error.CopyFrom(Fault(Code.OFFSET_OUT_OF_RANGE, f"{trouble}: use `skidway group seek`").to_proto())
    return message


async def _add_lag_seconds(
    node: Node, router: PartitionRouter, message: pb.GroupPartition, topic_id: str, deadline: float
) -> None:
    env, offset = node.env, message.high_watermark - message.lag
    while offset < message.high_watermark:  # Compaction may have emptied the first batches.
        position = Position(message.topic, message.partition, offset, 1, topic_id)
        try:
            if env.now() >= deadline - _REPLY_MARGIN:
                raise Fault(Code.TIMED_OUT, "there was no time left to read the record: allow the call more")
            (fetched,) = await router.fetch([position], 1, 1, Patience(env.now()))
            if fetched.fault is not None:
                raise fetched.fault
            with node.memory.replies.reserve(len(fetched.batches)):
                timestamp_ms = await node.compute(partial(_timestamp_at, fetched.batches, offset))
        except Fault as fault:
            message.error.CopyFrom(Fault(fault.code, f"the lag in seconds is unknown: {fault}").to_proto())
            return
        if timestamp_ms is not None:
            message.lag_seconds = max(0, env.wall_ms() - timestamp_ms) / 1000
            return
        offset = max((h.next_offset for _, h in iter_batches(fetched.batches)), default=message.high_watermark)
    message.lag_seconds = 0


def _timestamp_at(batches: bytes, offset: int) -> int | None:
    return next((record.timestamp_ms for record in iter_records(batches) if record.offset >= offset), None)
