"""The producer's buffer: application threads put records into batches here, and the sender takes the batches.

The buffer holds at most `buffer_bytes`, or one record if that is larger. The sender is woken at most once for a batch,
never for a record.

Under the lock there is no call, no loop and no new container. Those are the only places where Python runs a signal
handler or a `__del__`, so neither ever finds the lock taken or a batch half changed.
Threads switch only at the same places, which is why the kernel can add records without the lock.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Final, Generic, TypeVar

from skidway.client import _checks as check
from skidway.client._connection.callback_thread import CallbackThread
from skidway.client._connection.native import Mutex, monotonic, wall_time
from skidway.client._errors import (
    ClosedError,
    DeliveryError,
    InvalidArgumentError,
    InvalidRecordError,
    RecordTooLargeError,
    SkidwayError,
    UnknownTopicError,
)
from skidway.client._producer.batch import Batch, Placement
from skidway.client._producer.delivery import OneRecord
from skidway.client._producer.loops import Appender, OpenBatches
from skidway.client._producer.rows import Rows
from skidway.client._producer.settings import Settings
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import HEADER_BYTES, MAX_DECOMPRESSED_BYTES
from skidway.wire.compression import compress
from skidway.wire.partitioner import crc32_partition, partition_for_key
from skidway.wire.records import Headers, encode_record
from skidway.wire.timestamps import DEFAULT_BOUNDS, LATEST_TIMESTAMP, TimestampBounds

Handle = TypeVar("Handle", bound=OneRecord)

# A broker refuses a timestamp too far from its clock, and the whole batch with it. So a record travels alone if it is
# past the topic's bound, or nearer to it than the clocks may differ.
_CLOCK_MARGIN_MS: Final = 30 * 60 * 1000
_RECORD_OVERHEAD: Final = 10  # Typical.


class NoRoom(Exception):
    """The buffer is full. Carries the partition chosen, so that the partitioner is asked once."""

    def __init__(self, partition: int, size: int) -> None:
        self.partition = partition
        self.size = size


class TopicBuffer(OpenBatches):
    """What sending to one topic needs."""

    def __init__(self, metadata: pb.TopicMetadata) -> None:
        self.topic = metadata.name
        self.open = []
        # A random start keeps programs that send one record each from all using the first partition.
        self.sticky = random.SystemRandom().randrange(len(metadata.partitions))
        self.sticky_bytes = 0
        self.turn = self.sticky
        self.update(metadata)

    def update(self, metadata: pb.TopicMetadata) -> None:
        self.open += [None] * (len(metadata.partitions) - len(self.open))
        self.count = len(metadata.partitions)
        self.limit = metadata.max_message_bytes
        self.compacted = metadata.compacted
        bounds = DEFAULT_BOUNDS
        if metadata.HasField("timestamp_ahead_ms"):
            bounds = TimestampBounds(metadata.timestamp_behind_ms, metadata.timestamp_ahead_ms)
        self.safe_behind_ms, self.safe_ahead_ms = (ms - min(ms // 2, _CLOCK_MARGIN_MS) for ms in bounds)

    def safe_times(self, now_ms: int) -> tuple[int, int]:
        """The first and the last timestamp that a record may have and still share a batch."""
        return now_ms - self.safe_behind_ms, min(now_ms + self.safe_ahead_ms, LATEST_TIMESTAMP)


class Accumulator(Appender, Generic[Handle]):
    topics: dict[str, TopicBuffer]

    def __init__(self, settings: Settings, handle: type[Handle]) -> None:
        self._lock = Mutex()
        super().__init__(settings.buffer_bytes, handle, self._lock)
        self.wake: Callable[[], None] = lambda: None
        self.closed_for_good = False  # `closed` is also set between transactions.
        self.serial = 0
        self.new: list[Batch] = []
        self.callbacks = CallbackThread("skidway-callbacks")
        self.ever_not_written = self.ever_unknown = 0
        self.last_error: SkidwayError | None = None
        self._settings = settings
        self._partitioner = settings.partitioner
        self._new_handle = handle
        self._sender_due = math.inf
        self._first_error: SkidwayError | None = None
        self._taken_not_written = self._taken_unknown = 0

    # For application threads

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
        now_ms = int(wall_time() * 1000)
        stamp, alone = now_ms, False
        if timestamp is not None:
            earliest_ms, latest_ms = buffer.safe_times(now_ms)
            stamp, alone = timestamp, not earliest_ms <= timestamp <= latest_ms
        handle, batch = self._new_handle(), buffer.open[partition]
        if not alone and (index := self.add(batch, stamp, key, value, headers)) is not None:
            handle._batch, handle._index = batch, index
            return handle
        record = encode_record(0, 0, key, value, headers)
        handle._batch, handle._index = self._begin_batch(buffer, partition, record, stamp, alone), 0
        return handle

    def append_many(
        self, buffer: TopicBuffer, partitions: list[int], rows: Rows, at: int, into: list[Placement]
    ) -> int:
        """Takes rows from `at` on, at least one, and returns where it stopped. Raises as `append` does."""
        now_ms = int(wall_time() * 1000)
        earliest_ms, latest_ms = buffer.safe_times(now_ms)
        if earliest_ms > 0 and rows.timestamps is not None:
            latest_ms = -1  # `add_many` has no lower bound. This leaves each record to `append`.
        placement = Placement(*self.add_many(buffer, partitions, rows, at, now_ms, latest_ms))
        if not placement.batches:
            keys, values, headers, timestamps = rows
            key, timestamp = keys[at] if keys else None, timestamps[at] if timestamps else None
            placed = self.append(buffer, key, values[at], headers[at] if headers else (), partitions[at], timestamp)
            placement = Placement([placed._batch], {placed._batch: placed._index})
        into.append(placement)
        return at + len(placement.batches)

    def choose(self, buffer: TopicBuffer, key: bytes | None, value: bytes | None) -> int:
        partitioner = self._partitioner
        if callable(partitioner):
            chosen = partitioner(buffer.topic, key, value, buffer.count)
            return check.integer("The partitioner's result", chosen, 0, buffer.count - 1)
        if key and partitioner == "crc32":
            return crc32_partition(key, buffer.count)
        if key is not None and partitioner not in ("round_robin", "crc32"):
            return partition_for_key(key, buffer.count)
        if partitioner != "sticky":
            return buffer.take_turns(1) % buffer.count
        if buffer.sticky_bytes >= self._settings.batch_bytes:
            buffer.sticky, buffer.sticky_bytes = buffer.sticky + 1, 0
        buffer.sticky_bytes += len(value or b"") + _RECORD_OVERHEAD
        return buffer.sticky % buffer.count

    def _begin_batch(self, buffer: TopicBuffer, partition: int, record: bytes, timestamp: int, alone: bool) -> Batch:
        size = len(record)
        if size + HEADER_BYTES > buffer.limit:
            self._require_fit_when_compressed(buffer, record)
        room = 0 if alone else min(self._settings.batch_bytes, buffer.limit) - HEADER_BYTES - size
        batch = Batch(buffer.topic, partition, monotonic())
        batch.begin(record, timestamp, room)
        batch.limit = buffer.limit
        batch.full = batch.room <= 0
        batch.callbacks, only, wake = self.callbacks, [batch], False
        token = self._lock.token
        try:
            if not self.closed and (not self.used or self.used + size <= self.capacity):
                previous = buffer.open[partition]
                if previous is not None:
                    previous.full = True
                self.new += only
                buffer.open[partition] = batch
                self.used += size
                self.serial = batch.serial = self.serial + 1
                due = 0.0 if batch.full or previous is not None else batch.created + self._settings.linger
                if due < self._sender_due:
                    wake, self._sender_due = True, 0.0
        finally:
            self._lock.token = token
        try:
            if wake:
                self.wake()
        except BaseException:  # Ctrl-C. Nobody else will wake the sender now.
            self.wake()
            raise
        if not batch.serial:
            self.require_open()
            raise NoRoom(partition, size)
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
        return not self.used or self.used + size <= self.capacity

    def require_open(self) -> None:
        if self.closed:
            raise self.refusal()

    def require_not_closed(self) -> None:
        if self.closed_for_good:
            raise self.refusal()

    def refusal(self) -> SkidwayError:
        if self.closed_for_good:
            return ClosedError("This producer is closed. Make a new one.")
        return InvalidArgumentError(
            "Not written: a producer with a transactional_id sends only inside `with producer.transaction():`."
        )

    def admit(self, records: bool) -> None:
        """For the beginning and the end of a transaction."""
        self.closed = not records
        if self.closed_for_good:
            self.closed = True

    # For the sender

    def take_new(self) -> list[Batch]:
        empty: list[Batch] = []
        token = self._lock.token
        try:
            new, self.new = self.new, empty
            self._sender_due = math.inf
        finally:
            self._lock.token = token
        return new

    def sleep_until(self, due: float) -> None:
        """The sender promises to look again by then, and so need not be woken for a batch that can wait as long."""
        token = self._lock.token
        try:
            if due < self._sender_due:
                self._sender_due = due
        finally:
            self._lock.token = token

    def close_batch(self, batch: Batch) -> None:
        if batch.closed:
            return
        buffer = self.topics.get(batch.topic)
        token = self._lock.token
        try:
            batch.closed, batch.full, batch.room = True, True, 0
            if buffer is not None and buffer.open[batch.partition] is batch:
                buffer.open[batch.partition] = None
                if buffer.sticky % buffer.count == batch.partition and buffer.sticky_bytes:
                    buffer.sticky, buffer.sticky_bytes = buffer.sticky + 1, 0
        finally:
            self._lock.token = token

    def release(self, batch: Batch) -> None:
        self.close_batch(batch)
        token = self._lock.token
        try:
            self.used -= batch.size
        finally:
            self._lock.token = token
        batch.drop_records()

    def close(self) -> None:
        """Refuses further records."""
        self.closed_for_good = self.closed = True

    # Failures, kept until a flush reports them

    def note_failure(self, error: SkidwayError, records: int) -> None:
        token = self._lock.token
        try:
            self._first_error = self._first_error or error
            self.last_error, replaced = error, self.last_error
            if error.outcome_unknown:
                self.ever_unknown += records
            else:
                self.ever_not_written += records
        finally:
            self._lock.token = token
        del replaced  # Its traceback may hold the last reference to something with a `__del__`.

    def take_failures(self) -> DeliveryError | None:
        token = self._lock.token
        try:
            first, self._first_error = self._first_error, None
            not_written = self.ever_not_written - self._taken_not_written
            unknown = self.ever_unknown - self._taken_unknown
            self._taken_not_written, self._taken_unknown = self.ever_not_written, self.ever_unknown
        finally:
            self._lock.token = token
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
