"""How far a group is behind in each of its partitions, in records and in seconds.

The commits are read before the high watermarks, so a write made meanwhile can only make the lag look greater. A lag
that cannot be measured is left unset beside an error, and is never given as 0.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import ITEMS_PER_TURN, Pacer, paced
from skidway.broker.node.partitions import FetchDeadline, Offsets, Position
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
    """The partitions may be those of many groups. Each is asked for its offsets once, and no batch is read twice."""
    queries = list({(p.topic, p.partition): None async for p in paced(partitions)})
    found = dict(zip(queries, await router.list_offsets([OffsetQuery(*query) for query in queries]), strict=True))
    messages = []
    behind: dict[tuple[str, int], list[pb.GroupPartition]] = defaultdict(list)
    async for p in paced(partitions):
        messages.append(message := _lag_in_records(p, found[p.topic, p.partition]))
        if message.lag:
            behind[p.topic_id, p.partition].append(message)
    unread = iter(behind.items())

    async def add_seconds() -> None:
        async for (topic_id, _), readers in paced(unread, Pacer(ITEMS_PER_TURN // _READS_AT_ONCE)):
            await _add_lag_seconds(node, router, readers, topic_id, deadline)

    await asyncio.gather(*(add_seconds() for _ in range(min(_READS_AT_ONCE, len(behind)))))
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
    node: Node, router: PartitionRouter, readers: list[pb.GroupPartition], topic_id: str, deadline: float
) -> None:
    """The readers are behind in one partition, and have one high watermark."""
    env, end, pacer = node.env, readers[0].high_watermark, Pacer()
    waiting = deque(sorted(readers, key=lambda reader: -reader.lag))
    wanted = deque(end - reader.lag for reader in waiting)
    offset = 0
    while waiting and (offset := max(offset, wanted[0])) < end:  # Compaction may have emptied the first batches.
        if pacer.spend():
            await pacer.give_way()
        position = Position(readers[0].topic, readers[0].partition, offset, 1, topic_id)
        try:
            if env.now() >= deadline - _REPLY_MARGIN:
                raise Fault(Code.TIMED_OUT, "there was no time left to read the record: allow the call more")
            (fetched,) = await router.fetch([position], 1, 1, FetchDeadline(env.now()))
            if fetched.fault is not None:
                raise fetched.fault
            with node.memory.replies.reserve(len(fetched.batches)):
                timestamps = await node.compute(partial(_timestamps_at, fetched.batches, wanted))
        except Fault as fault:
            error = Fault(fault.code, f"the lag in seconds is unknown: {fault}").to_proto()
            while wanted and wanted[0] <= offset:
                wanted.popleft()
                waiting.popleft().error.CopyFrom(error)
            continue
        for timestamp_ms in timestamps:
            wanted.popleft()
            waiting.popleft().lag_seconds = max(0, env.wall_ms() - timestamp_ms) / 1000
        offset = max((header.next_offset for _, header in iter_batches(fetched.batches)), default=end)
    for reader in waiting:  # Only markers, aborted records and what compaction has removed lie before them.
        reader.lag = reader.lag_seconds = 0


def _timestamps_at(batches: bytes, offsets: Iterable[int]) -> list[int]:
    """Of the first record at or after each of these rising offsets, as far as the batches reach."""
    records, timestamps = iter_records(batches), []
    record = next(records, None)
    for offset in offsets:
        while record is not None and record.offset < offset:
            record = next(records, None)
        if record is None:
            break
        timestamps.append(record.timestamp_ms)
    return timestamps
