"""Reads the partitions of one subscription into its outbox, no faster than the client acknowledges."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from skidway.broker.grpc_api.groups.outbox import Outbox
from skidway.broker.grpc_api.plain_records import plain_records
from skidway.broker.grpc_api.router import Router
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import Fetched, Patience, Position
from skidway.broker.node.waiting import Signal
from skidway.v1 import group_pb2 as pb
from skidway.v1.broker_pb2 import Record
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault

MAX_DELIVERY_BYTES = 3 * 1024 * 1024

_DEFAULT_DELIVERY_BYTES = 1024 * 1024
_FETCH_WAIT = 10.0
_RETRY_SECONDS = 0.1
_RECORD_FRAME_BYTES = 5


@dataclass(slots=True)
class Reading:
    """A partition that a subscription holds."""

    assigned: pb.AssignedPartition
    next_offset: int
    """The next to send."""
    finished_offset: int | None
    """The client has acknowledged everything before it."""
    begun: bool
    """Whether the group has a place here. If not, nothing is lost when retention moves the start."""
    to_commit: int | None = None
    revoked: bool = False
    given_up: bool = False
    retry_at: float = -math.inf

    def at(self, offset: int) -> pb.CommittedOffset:
        held = self.assigned
        return pb.CommittedOffset(topic=held.topic, partition=held.partition, topic_id=held.topic_id, offset=offset)


class Feed:
    def __init__(
        self,
        node: Node,
        router: Router,
        asked: pb.Subscription,
        outbox: Outbox,
        changed: Signal,
        commit_request: Callable[[list[pb.CommittedOffset]], pb.CommitRequest],
    ) -> None:
        self._env = node.env
        self._router = router
        self._asked = asked
        self._outbox = outbox
        self._changed = changed
        self._commit_request = commit_request
        self._max_bytes = asked.max_bytes or _DEFAULT_DELIVERY_BYTES
        self._readings: list[Reading] = []
        self._patience = Patience(-math.inf)

    def add(self, reading: Reading) -> None:
        self._readings.append(reading)
        self._patience.give_up()

    async def run(self) -> None:
        while await self._changed.until(lambda: self._outbox.has_room, math.inf):
            now = self._env.now()
            self._readings = [reading for reading in self._readings if not reading.revoked]
            ready = [reading for reading in self._readings if reading.retry_at <= now]
            retries = [reading.retry_at for reading in self._readings if reading.retry_at > now]
            self._patience = Patience(min(retries, default=now + _FETCH_WAIT))
            if not ready:
                await self._patience.signal.wait(self._patience.deadline)
                continue
            # The first partition of a fetch may take all its bytes, so each gets its turn there.
            self._readings.append(self._readings.pop(0))
            limit = max(self._max_bytes, _DEFAULT_DELIVERY_BYTES)
            positions = [
                Position(r.assigned.topic, r.assigned.partition, r.next_offset, limit, r.assigned.topic_id)
                for r in ready
            ]
            results = await self._router.fetch(positions, 1, limit, self._patience)
            for reading, fetched in zip(ready, results, strict=True):
                if fetched.fault is not None:
                    await self._recover(reading, fetched, fetched.fault)
                elif fetched.batches:
                    await self._deliver(reading, fetched)

    async def _deliver(self, reading: Reading, fetched: Fetched) -> None:
        fetched_end = max(header.next_offset for _, header in iter_batches(fetched.batches))
        # Compressed batches can hold many times what one decoding takes.
        while (offset := reading.next_offset) < fetched_end:
            plain = await plain_records(self._env.offload, fetched.batches, offset, MAX_DELIVERY_BYTES)
            for records in self._split(plain.records, plain.size_bytes):
                if not await self._wait_for_room(reading):
                    return
                end = plain.next_offset if records[-1] is plain.records[-1] else records[-1].offset + 1
                delivery = pb.Delivery(
                    topic=reading.assigned.topic,
                    partition=reading.assigned.partition,
                    records=records,
                    high_watermark=fetched.high_watermark,
                    commit=self._commit_request([reading.at(end)]),
                )
                self._put(pb.SubscribeResponse(delivery=delivery), reading, end)
            reading.next_offset = plain.next_offset

    def _split(self, records: list[Record], size_bytes: int) -> Iterator[list[Record]]:
        most = self._asked.max_records or len(records)
        start = total = 0
        if size_bytes > self._max_bytes or len(records) > most:
            for index, record in enumerate(records):
                size = record.ByteSize() + _RECORD_FRAME_BYTES
                if index > start and (total + size > self._max_bytes or index - start == most):
                    yield records[start:index]
                    start, total = index, 0
                total += size
        if records:
            yield records[start:]

    async def _recover(self, reading: Reading, fetched: Fetched, fault: Fault) -> None:
        # A deleted topic is about to be revoked, and a new partition may not have reached its leader's metadata yet.
        if fault.code.retriable or fault.code in (Code.UNKNOWN_TOPIC, Code.UNKNOWN_PARTITION):
            reading.retry_at = self._env.now() + _RETRY_SECONDS
            return
        held, offset, start = reading.assigned, reading.next_offset, fetched.log_start_offset
        deleted = fault.code is Code.OFFSET_OUT_OF_RANGE and offset < start
        if deleted and not reading.begun:
            reading.next_offset = start
        elif deleted and self._asked.skip_deleted:
            if await self._wait_for_room(reading):
                skipped = pb.Skipped(topic=held.topic, partition=held.partition, from_offset=offset, next_offset=start)
                self._put(pb.SubscribeResponse(skipped=skipped), reading, start)
        else:
            # With nothing in flight the member can leave at once, and the group is free to be moved.
            await self._changed.until(lambda: not self._outbox.in_flight or reading.revoked, math.inf)
            if not reading.revoked:
                raise self._out_of_range(reading, fetched) if fault.code is Code.OFFSET_OUT_OF_RANGE else fault

    def _out_of_range(self, reading: Reading, fetched: Fetched) -> Fault:
        group, offset, start = self._asked.group, reading.next_offset, fetched.log_start_offset
        where = f"partition {reading.assigned.partition} of {reading.assigned.topic!r}"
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

    async def _wait_for_room(self, reading: Reading) -> bool:
        await self._changed.until(lambda: self._outbox.has_room or reading.revoked, math.inf)
        return not reading.revoked

    def _put(self, reply: pb.SubscribeResponse, reading: Reading, end: int) -> None:
        reading.next_offset, reading.begun = end, True
        self._outbox.put(reply, partial(self._finish, reading, end))

    def _finish(self, reading: Reading, end: int) -> None:
        reading.finished_offset = end
        if not (self._asked.manual_commit or self._asked.no_acks):
            reading.to_commit = end
