"""Reads the partitions of one subscription into its outbox, no faster than the client acknowledges."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.messages import is_committed
from skidway.broker.gateway.records.decoding import RECORD_FRAME_BYTES, decode_batches
from skidway.broker.gateway.subscribe.outbox import Outbox
from skidway.broker.node.memory import Reservation
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.broker.node.partitions import FetchDeadline, Fetched, Position
from skidway.broker.node.waiting import Signal
from skidway.v1 import group_pb2 as pb
from skidway.v1.broker_pb2 import Record
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault

MAX_DELIVERY_BYTES = 3 * 1024 * 1024

_DEFAULT_DELIVERY_BYTES = 1024 * 1024
_RECORDS_PER_DECODING = 15_000  # They are copied into deliveries on the event loop.
_FETCH_WAIT = 10.0
_RETRY_SECONDS = 0.1


@dataclass(slots=True)
class HeldPartition:
    """A partition that a subscription holds."""

    assigned: pb.AssignedPartition
    next_offset: int
    """The next to send."""
    acked_offset: int | None
    """The client has acknowledged everything before it."""
    has_position: bool
    """False until the group has a commit here or a record was sent. Until then it starts where the log does."""
    to_commit: int | None = None
    revoked: bool = False
    """The client has been sent the revocation, and gets no more of its records."""
    given_up: bool = False
    """The client has acknowledged the revocation."""
    retry_at: float = -math.inf
    last_epoch: int | None = None
    """The leader epoch of the record before `next_offset`, once it is known."""

    def position(self, max_bytes: int, committed: bool) -> Position:
        at = self.assigned
        return Position(at.topic, at.partition, self.next_offset, max_bytes, at.topic_id, self.last_epoch, committed)

    def at(self, offset: int) -> pb.CommittedOffset:
        assigned = self.assigned
        return pb.CommittedOffset(
            topic=assigned.topic, partition=assigned.partition, topic_id=assigned.topic_id, offset=offset
        )


class SubscriptionFetcher:
    def __init__(
        self,
        node: Node,
        router: PartitionRouter,
        asked: pb.Subscription,
        outbox: Outbox,
        changed: Signal,
        commit_request: Callable[[list[pb.CommittedOffset]], pb.CommitRequest],
    ) -> None:
        self._node = node
        self._env = node.env
        self._router = router
        self._asked = asked
        self.committed = is_committed(asked.isolation)
        self._outbox = outbox
        self._changed = changed
        self._commit_request = commit_request
        self._max_bytes = asked.max_bytes or _DEFAULT_DELIVERY_BYTES
        self._partitions: list[HeldPartition] = []
        self._fetch_deadline = FetchDeadline(-math.inf)
        self._must_drop_records = False

    def add(self, held: HeldPartition) -> None:
        self._partitions.append(held)
        self._fetch_deadline.expire()

    async def run(self) -> None:
        while await self._changed.until(lambda: self._outbox.has_room, math.inf):
            now = self._env.now()
            self._partitions = [held for held in self._partitions if not held.revoked]
            ready = [held for held in self._partitions if held.retry_at <= now]
            retries = [held.retry_at for held in self._partitions if held.retry_at > now]
            self._fetch_deadline = FetchDeadline(min(retries, default=now + _FETCH_WAIT))
            if not ready:
                await self._fetch_deadline.signal.wait(self._fetch_deadline.at)
                continue
            # The first partition of a fetch may take all its bytes, so each gets its turn there.
            self._partitions.append(self._partitions.pop(0))
            limit = max(self._max_bytes, _DEFAULT_DELIVERY_BYTES)
            positions = [held.position(limit, self.committed) for held in ready]
            await self._handle(ready, await self._router.fetch(positions, 1, limit, self._fetch_deadline))

    async def _handle(self, ready: list[HeldPartition], results: list[Fetched]) -> None:
        """Records that wait for the client's acks are dropped if their memory is needed, and fetched again later."""
        self._must_drop_records = False
        with self._node.memory.replies.reserve(sum(len(fetched.batches) for fetched in results)) as memory:
            async for held, fetched in paced(zip(ready, results, strict=True)):
                if self._must_drop_records:
                    return
                if fetched.fault is not None:
                    await self._recover(held, fetched, fetched.fault)
                elif fetched.batches:
                    await self._deliver(held, fetched, memory)
                elif held.last_epoch is None:
                    held.last_epoch = fetched.last_epoch

    def _drop_records(self) -> None:
        self._must_drop_records = True
        self._changed.notify()

    async def _deliver(self, held: HeldPartition, fetched: Fetched, memory: Reservation) -> None:
        headers = [header for _, header in iter_batches(fetched.batches)]
        ends = [header.next_offset for header in headers]
        # Compressed batches can hold many times what one decoding takes.
        while (offset := held.next_offset) < ends[-1]:
            decoded = await decode_batches(
                self._node.compute, fetched.batches, offset, MAX_DELIVERY_BYTES, _RECORDS_PER_DECODING
            )
            memory.resize(memory.size + decoded.size_bytes)
            last = decoded.records[-1].offset if decoded.records else -1
            for records in self._split(decoded.records[:], decoded.size_bytes):
                memory.reclaim_with(self._drop_records)
                if not await self._wait_for_room(held):
                    return
                end = decoded.next_offset if records[-1].offset == last else records[-1].offset + 1
                delivery = pb.Delivery(
                    topic=held.assigned.topic,
                    partition=held.assigned.partition,
                    records=records,
                    high_watermark=fetched.high_watermark,
                    commit=self._commit_request([held.at(end)]),
                )
                self._put(pb.SubscribeResponse(delivery=delivery), held, end)
                held.last_epoch = headers[bisect_left(ends, end)].leader_epoch
            memory.resize(memory.size - decoded.size_bytes)
            held.next_offset, held.last_epoch = decoded.next_offset, decoded.last_epoch

    def _split(self, records: list[Record], size_bytes: int) -> Iterator[list[Record]]:
        most = self._asked.max_records or len(records)
        start = total = 0
        if size_bytes > self._max_bytes or len(records) > most:
            for index, record in enumerate(records):
                size = record.ByteSize() + RECORD_FRAME_BYTES
                if index > start and (total + size > self._max_bytes or index - start == most):
                    yield records[start:index]
                    start, total = index, 0
                total += size
        if records:
            yield records[start:]

    async def _recover(self, held: HeldPartition, fetched: Fetched, fault: Fault) -> None:
        # A deleted topic is about to be revoked, and a new partition may not have reached its leader's metadata yet.
        if fault.code.retriable or fault.code in (Code.UNKNOWN_TOPIC, Code.UNKNOWN_PARTITION):
            held.retry_at = self._env.now() + _RETRY_SECONDS
            return
        assigned, offset, start = held.assigned, held.next_offset, fetched.log_start_offset
        deleted = fault.code is Code.OFFSET_OUT_OF_RANGE and offset < start
        if deleted:
            held.last_epoch = None
        if deleted and not held.has_position:
            held.next_offset = start
        elif deleted and self._asked.skip_deleted:
            if await self._wait_for_room(held):
                skipped = pb.Skipped(
                    topic=assigned.topic, partition=assigned.partition, from_offset=offset, next_offset=start
                )
                self._put(pb.SubscribeResponse(skipped=skipped), held, start)
        else:
            # With nothing in flight the member can leave at once, and the group is free to be moved.
            await self._changed.until(lambda: not self._outbox.in_flight or held.revoked, math.inf)
            if not held.revoked:
                raise self._out_of_range(held, fetched) if fault.code is Code.OFFSET_OUT_OF_RANGE else fault

    def _out_of_range(self, held: HeldPartition, fetched: Fetched) -> Fault:
        group, offset, start = self._asked.group, held.next_offset, fetched.log_start_offset
        where = f"partition {held.assigned.partition} of {held.assigned.topic!r}"
        if offset < start:
            return Fault(
                Code.OFFSET_OUT_OF_RANGE,
                f"retention deleted {start - offset} records of {where}, offsets {offset} to {start - 1}, before group "
                f"{group!r} read them: subscribe with skip_deleted, or use `skidway group seek`",
            )
        return Fault(
            Code.OFFSET_OUT_OF_RANGE,
            f"group {group!r} is at offset {offset} of {where}, which ends at {fetched.high_watermark}: the commit "
            "was wrong or the log has lost records; use `skidway group seek`",
        )

    async def _wait_for_room(self, held: HeldPartition) -> bool:
        await self._changed.until(lambda: self._outbox.has_room or held.revoked or self._must_drop_records, math.inf)
        return self._outbox.has_room and not held.revoked

    def _put(self, reply: pb.SubscribeResponse, held: HeldPartition, end: int) -> None:
        held.next_offset, held.has_position = end, True
        self._outbox.put(reply, partial(self._acknowledged, held, end))

    def _acknowledged(self, held: HeldPartition, end: int) -> None:
        held.acked_offset = end
        if not (self._asked.manual_commit or self._asked.no_acks):
            held.to_commit = end
