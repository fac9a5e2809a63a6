"""Carries out a shard's reads. Those of one queue from one leader share a fetch, so a silent leader delays no other."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import FetchDeadline, Fetched, Position
from skidway.broker.node.truncation import LogTruncated
from skidway.coordinator.queues import MAX_READ_BYTES, Chunk, Moment, Read, ReadEnd, split_batches
from skidway.wire.batch import CODEC_MASK, iter_batches
from skidway.wire.errors import Fault

Absorb = Callable[[str, Callable[[Moment], bool], int], Awaitable[bool]]
"""Runs an event of some cost on the queue of this name, and gives its result without waiting for replication."""

_WAIT_SECONDS = 10.0
_SLICE_COST = 8000
_CHUNK_COST = 20
_BYTES_PER_COST = 256
_RECORDS_ON_THE_LOOP = 20_000
"""In one batch. Finding a record in it takes a walk past all before it."""

_Key = tuple[str, int | None, bool]


@dataclass(slots=True)
class _Group:
    reads: list[Read] = field(default_factory=list)
    deadline: FetchDeadline = field(default_factory=lambda: FetchDeadline(-math.inf))


class Fetchers:
    def __init__(self, node: Node, router: PartitionRouter, tasks: asyncio.TaskGroup, absorb: Absorb) -> None:
        self._node = node
        self._router = router
        self._tasks = tasks
        self._absorb = absorb
        self._groups: dict[_Key, _Group] = {}

    def start(self, read: Read) -> None:
        partition = read.partition
        topic = self._node.image.topics_by_id.get(partition.info.id)
        leader = None if topic is None else topic.partitions[partition.number].leader
        key = (partition.backlog.name, leader, read.at_cursor)
        if key not in self._groups:
            self._groups[key] = _Group()
            self._tasks.create_task(self._run(key))
        self._groups[key].reads.append(read)
        if read.at_cursor:
            self._groups[key].deadline.expire()

    async def _run(self, key: _Key) -> None:
        group, at_cursor = self._groups[key], key[2]
        while reads := [read for read in group.reads if not read.partition.closed]:
            group.reads = []
            may_wait = at_cursor and not any(read.needs_answer for read in reads)
            deadline = FetchDeadline(self._node.env.now() + (_WAIT_SECONDS if may_wait else 0))
            if may_wait:
                group.deadline = deadline
            max_bytes = min(2 * MAX_READ_BYTES, sum(read.max_bytes for read in reads))
            results = await self._router.fetch(list(map(_position, reads)), 1, max_bytes, deadline)
            size = sum(len(fetched.batches) for fetched in results)
            unanswered, handing = [], []
            for read, fetched in zip(reads, results, strict=True):
                # One that got nothing may only have been crowded out by the others, and goes first next time.
                is_due = read.needs_answer if at_cursor else not size
                if fetched.batches or fetched.fault or is_due or fetched.log_start_offset > read.partition.log_start:
                    handing.append(self._hand_over(read, fetched))
                else:
                    unanswered.append(read)
            group.reads[:0] = unanswered
            with self._node.memory.replies.reserve(size):
                await (handing[0] if len(handing) == 1 else asyncio.gather(*handing))
        del self._groups[key]

    async def _hand_over(self, read: Read, fetched: Fetched) -> None:
        """A slice at a time, with turns for other work between them."""
        backlog, fault = read.partition.backlog, fetched.fault
        chunks = split_batches(fetched.batches, read.offset, read.end, backlog.budgets.page_offsets, read.reading)
        is_slow = any(
            header.attributes & CODEC_MASK or header.count > _RECORDS_ON_THE_LOOP
            for _, header in iter_batches(fetched.batches)
        )
        while True:
            try:
                some, cost = await self._node.compute(partial(_slice, chunks)) if is_slow else _slice(chunks)
            except Fault as malformed:
                some, cost, fault = [], 0, malformed
            if cost < _SLICE_COST:
                break
            if not await self._absorb(backlog.name, partial(read.reader.absorb, read, some), cost):
                some, cost = [], 0
                break
        truncation = (fault.offset, fault.epoch) if isinstance(fault, LogTruncated) else None
        marks = (fetched.log_start_offset, fetched.high_watermark, fetched.last_epoch)
        end = ReadEnd(bool(fetched.batches), *marks, fault, truncation)

        def finish(now: Moment) -> bool:
            read.reader.absorb(read, some, now)
            read.reader.end(read, end, now.seconds)
            return True

        await self._absorb(backlog.name, finish, cost)


def _position(read: Read) -> Position:
    partition = read.partition
    return Position(partition.topic, partition.number, read.offset, read.max_bytes, partition.info.id, read.last_epoch)


def _slice(chunks: Iterator[Chunk]) -> tuple[list[Chunk], int]:
    some, cost = [], 0
    for chunk in chunks:
        some.append(chunk)
        per_record = 2 if chunk.delays or chunk.keys else 0.25
        cost += _CHUNK_COST + int(per_record * len(chunk.offsets)) + len(chunk.body) // _BYTES_PER_COST
        if cost >= _SLICE_COST:
            break
    return some, cost
