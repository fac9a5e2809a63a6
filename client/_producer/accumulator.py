"""The producer's buffer: application threads put records into batches here, and the sender takes the batches.

One lock guards it, and nothing waits while holding it. The buffer holds at most `buffer_bytes`, or one record if that
is larger. The sender is woken at most once for a batch, never for a record.

A wheel holds this module compiled: see hatch_build.py.
"""

from __future__ import annotations

import itertools
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Final, Generic, TypeVar

from skidway.client import _checks as check
from skidway.client._errors import (
    ClosedError,
    DeliveryError,
    InvalidRecordError,
    RecordTooLargeError,
    SkidwayError,
    UnknownTopicError,
)
from skidway.client._producer.batch import Batch, Placement
from skidway.client._producer.columns import Column
from skidway.client._producer.delivery import OneRecord
from skidway.client._producer.settings import Settings
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import HEADER_BYTES, MAX_DECOMPRESSED_BYTES
from skidway.wire.compression import compress
from skidway.wire.partitioner import partition_for_key
from skidway.wire.records import Headers, encode_record, record_parts

Handle = TypeVar("Handle", bound=OneRecord)

# A broker may refuse a timestamp far ahead of its clock, and the whole batch with it. Such records travel alone.
_SUSPECT_FUTURE_MS: Final = 30 * 60 * 1000
_RECORD_OVERHEAD: Final = 10  # Typical.
_PACK_RECORDS: Final = 256
_time: Final = time.time


class NoRoom(Exception):
    """The buffer is full. Carries the partition chosen, so that the partitioner is asked once."""

    def __init__(self, partition: int, size: int) -> None:
        self.partition = partition
        self.size = size


class TopicBuffer:
    """What sending to one topic needs."""

    __slots__ = ("compacted", "count", "limit", "open", "sticky", "sticky_bytes", "topic", "turn")

    def __init__(self, metadata: pb.TopicMetadata) -> None:
        self.topic = metadata.name
        self.open: list[Batch | None] = []  # By partition.
        # A random start keeps programs that send one record each from all using the first partition.
        self.sticky = random.SystemRandom().randrange(len(metadata.partitions))
        self.sticky_bytes = 0
        self.turn = itertools.count(self.sticky)
        self.update(metadata)

    def update(self, metadata: pb.TopicMetadata) -> None:
        self.open += [None] * (len(metadata.partitions) - len(self.open))
        self.count = len(metadata.partitions)
        self.limit = metadata.max_message_bytes
        self.compacted = metadata.compacted


class Accumulator(Generic[Handle]):
    def __init__(self, settings: Settings, handle: type[Handle]) -> None:
        self.topics: dict[str, TopicBuffer] = {}
        self.wake: Callable[[], None] = lambda: None
        self.closed = False
        self.used = 0
        self.serial = 0
        self.new: list[Batch] = []
        self._settings = settings
        self._partitioner = settings.partitioner
        self._capacity = settings.buffer_bytes
        self._handle = handle
        self._lock = threading.Lock()
        self._acquire: Callable[[], object] = self._lock.acquire
        self._release: Callable[[], object] = self._lock.release
        self._visits = 0
        self._sender_due = math.inf
        self._first_error: SkidwayError | None = None
        self._not_written = self._unknown = 0

    # For application threads

    def append_if_usual(self, topic: object, key: object, value: object) -> Handle | None:
        """A short cut to `append` for bytes, a known topic and the default partitioner. For all else it returns None.

        Only for compiled code, in which Ctrl-C cannot come between taking the lock and the `try`.
        """
        if type(topic) is not str or type(value) is not bytes or self._partitioner is not None:
            return None
        if (buffer := self.topics.get(topic)) is None:
            return None
        if type(key) is bytes:
            partition = partition_for_key(key, buffer.count)
        elif key is None and not buffer.compacted:
            partition = next(buffer.turn) % buffer.count
        else:
            return None
        timestamp, handle = int(_time() * 1000), self._handle()
        self._acquire()
        try:
            batch = buffer.open[partition]
            if batch is not None and self._add(batch, timestamp, key, value, ()):
                handle._batch, handle._index = batch, batch.count - 1
                return handle
        finally:
            self._release()
        return self.append(buffer, key, value, (), partition, None)

    def append(
        self,
        buffer: TopicBuffer,
        key: bytes | None,
        value: bytes | None,
        headers: Headers,
        partition: int | None,
        timestamp: int | None,
    ) -> Handle:
        """Takes one record. Raises NoRoom, or a SkidwayError if the topic, as far as we know it, cannot take it."""
        if key is None and buffer.compacted:
            raise _keyless(buffer)
        if partition is not None:
            require_partition(buffer, partition)
        elif key is not None and self._partitioner is None:
            partition = partition_for_key(key, buffer.count)
        else:
            partition = self.choose(buffer, key, value)
        now_ms = int(_time() * 1000)
        alone = timestamp is not None and timestamp > now_ms + _SUSPECT_FUTURE_MS
        stamp = now_ms if timestamp is None else timestamp
        handle = self._handle()
        if not alone:
            with self._lock:
                batch = buffer.open[partition]
                if batch is not None and self._add(batch, stamp, key, value, headers):
                    handle._batch, handle._index = batch, batch.count - 1
                    return handle
        record = encode_record(0, 0, key, value, headers)
        handle._batch, handle._index = self._begin_batch(buffer, partition, record, stamp, alone), 0
        return handle

    def append_many(
        self,
        buffer: TopicBuffer,
        partitions: list[int],
        keys: Column | None,
        values: Column,
        start: int,
        into: list[Placement],
    ) -> int:
        """Takes records from `start` on, at least one, and returns where it stopped. Raises as `append` does."""
        timestamp = int(_time() * 1000)
        placement, at = Placement(), start
        with self._lock:
            self._visits = visit = self._visits + 1
            while at < len(values):
                batch, key = buffer.open[partitions[at]], None if keys is None else keys[at]
                if batch is None or (key is None and buffer.compacted):
                    break
                if not self._add(batch, timestamp, key, values[at], ()):
                    break
                if batch.visit != visit:
                    batch.visit, placement.firsts[batch] = visit, batch.count - 1
                placement.batches.append(batch)
                at += 1
        if at == start:
            key = None if keys is None else keys[at]
            if key is None and buffer.compacted:
                raise _keyless(buffer)
            begun = self._begin_batch(buffer, partitions[at], encode_record(0, 0, key, values[at]), timestamp, False)
            placement, at = Placement.within(begun, 1), at + 1
        into.append(placement)
        return at

    def _add(self, batch: Batch, timestamp: int, key: bytes | None, value: bytes | None, headers: Headers) -> bool:
        """Under the lock. Returns whether there was room."""
        if not batch.count % _PACK_RECORDS and batch.parts:
            batch.pack()
        size, parts = record_parts(batch.count, timestamp - batch.base_timestamp, key, value, headers)
        if size > batch.room or self.used + size > self._capacity:
            return False
        # No call between these lines, so Ctrl-C cannot leave a batch half changed.
        batch.parts += parts
        batch.count += 1
        batch.size += size
        batch.room -= size
        self.used += size
        if timestamp > batch.max_timestamp:
            batch.max_timestamp = timestamp
        return True

    def choose(self, buffer: TopicBuffer, key: bytes | None, value: bytes | None) -> int:
        partitioner = self._partitioner
        if callable(partitioner):
            chosen = partitioner(buffer.topic, key, value, buffer.count)
            return check.integer("The partitioner's result", chosen, 0, buffer.count - 1)
        if key is not None and partitioner != "round_robin":
            return partition_for_key(key, buffer.count)
        if partitioner != "sticky":
            return next(buffer.turn) % buffer.count
        if buffer.sticky_bytes >= self._settings.batch_bytes:
            buffer.sticky, buffer.sticky_bytes = buffer.sticky + 1, 0
        buffer.sticky_bytes += len(value or b"") + _RECORD_OVERHEAD
        return buffer.sticky % buffer.count

    def _begin_batch(self, buffer: TopicBuffer, partition: int, record: bytes, timestamp: int, alone: bool) -> Batch:
        size = len(record)
        if size + HEADER_BYTES > buffer.limit:
            self._require_fit_when_compressed(buffer, record)
        batch = Batch(buffer.topic, partition, timestamp, time.monotonic())
        batch.parts, batch.size, batch.count = [record], size, 1
        batch.limit = buffer.limit
        batch.room = 0 if alone else min(self._settings.batch_bytes, buffer.limit) - HEADER_BYTES - size
        batch.full = batch.room <= 0
        with self._lock:
            self.require_open()
            if not self.has_room(size):
                raise NoRoom(partition, size)
            previous = buffer.open[partition]
            if previous is not None:
                previous.full = True
            self.new += (batch,)
            buffer.open[partition] = batch
            self.used += size
            self.serial = batch.serial = self.serial + 1
            due = 0.0 if batch.full or previous is not None else batch.created + self._settings.linger
            if due < self._sender_due:
                self.wake()
                self._sender_due = 0.0
        return batch

    def _require_fit_when_compressed(self, buffer: TopicBuffer, record: bytes) -> None:
        codec = self._settings.codec
        if codec and len(record) > MAX_DECOMPRESSED_BYTES:
            problem = f"takes {len(record)} bytes before compression, and the limit is {MAX_DECOMPRESSED_BYTES}."
        elif (size := HEADER_BYTES + len(compress(codec, record))) > buffer.limit:
            problem = (
                f"takes {size} bytes {'compressed' if codec else 'with its framing'}, and the topic's "
                f"max.message.bytes is {buffer.limit}. Send less, or raise that setting."
            )
        else:
            return
        message = f"Not written: a record for topic {buffer.topic!r} {problem}"
        raise RecordTooLargeError(message, code="RECORD_TOO_LARGE")

    def has_room(self, size: int) -> bool:
        return not self.used or self.used + size <= self._capacity

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError("This producer is closed. Make a new one.")

    # For the sender

    def take_new(self) -> list[Batch]:
        with self._lock:
            new, self.new = self.new, []
            self._sender_due = math.inf
        return new

    def sleep_until(self, due: float) -> None:
        """The sender promises to look again by then, and so need not be woken for a batch that can wait as long."""
        with self._lock:
            self._sender_due = min(self._sender_due, due)

    def close_batch(self, batch: Batch) -> None:
        if batch.closed:
            return
        with self._lock:
            batch.closed, batch.full, batch.room = True, True, 0
            buffer = self.topics.get(batch.topic)
            if buffer is not None and buffer.open[batch.partition] is batch:
                buffer.open[batch.partition] = None
                if buffer.sticky % buffer.count == batch.partition and buffer.sticky_bytes:
                    buffer.sticky, buffer.sticky_bytes = buffer.sticky + 1, 0

    def release(self, batch: Batch) -> None:
        self.close_batch(batch)
        with self._lock:
            self.used -= batch.size
        batch.drop_records()

    def close(self) -> None:
        """Refuses further records."""
        with self._lock:
            self.closed = True
            for buffer in list(self.topics.values()):
                buffer.open[:] = [None] * len(buffer.open)

    # Failures, kept until a flush reports them

    def note_failure(self, error: SkidwayError, records: int) -> None:
        with self._lock:
            self._first_error = self._first_error or error
            if error.outcome_unknown:
                self._unknown += records
            else:
                self._not_written += records

    def take_failures(self) -> DeliveryError | None:
        with self._lock:
            first, not_written, unknown = self._first_error, self._not_written, self._unknown
            self._first_error, self._not_written, self._unknown = None, 0, 0
        if first is None:
            return None
        total = not_written + unknown
        error = DeliveryError(
            f"{total} record{'s' * (total != 1)} failed ({not_written} not written, {unknown} with unknown outcome). "
            f"The first error: {first}",
            code=first.code,
            outcome_unknown=unknown > 0,
        )
        error.not_written, error.unknown, error.__cause__ = not_written, unknown, first
        return error


def _keyless(buffer: TopicBuffer) -> SkidwayError:
    message = f"Not written: topic {buffer.topic!r} is compacted, so every record needs a key."
    return InvalidRecordError(message, code="INVALID_RECORD")


def require_partition(buffer: TopicBuffer, partition: int) -> None:
    if partition >= buffer.count:
        raise UnknownTopicError(
            f"Not written: topic {buffer.topic!r} has no partition {partition}; it has 0 to {buffer.count - 1}.",
            code="UNKNOWN_PARTITION",
        )
