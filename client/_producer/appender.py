"""The work for each record that is sent: choosing its partition, and encoding it into that partition's open batch.

This is the Python twin of `_kernel.pyx`, and `loops.py` picks one of the two. Records are encoded before the lock is
taken, and again if another has got into the batch meanwhile. `accumulator.py` has the rule for that lock.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final

from skidway.client._connection.native import Mutex, wall_time
from skidway.wire.partitioner import partition_for_key
from skidway.wire.records import Headers, record_parts

if TYPE_CHECKING:
    from skidway.client._producer.rows import Column, Rows

_PACK_RECORDS: Final = 256


class BatchBody:
    """The encoded records of one batch. `room` is how many more bytes it may take."""

    count = size = room = base_timestamp = max_timestamp = 0
    visit = 0  # Which call of `add_many` put the last record here, or 0.
    parts: list[bytes]  # Of the records after those that are packed.
    packed: list[bytes]  # Joined parts, which take far less memory than small records do.

    def begin(self, record: bytes, timestamp: int, room: int) -> None:
        self.parts, self.packed = [record], []
        self.count, self.size, self.room = 1, len(record), room
        self.base_timestamp = self.max_timestamp = timestamp

    def take_body(self) -> bytes:
        body = b"".join(self.packed + self.parts)
        self.drop_body()
        return body

    def drop_body(self) -> None:
        self.room, self.parts, self.packed = 0, [], []


class OpenBatches:
    """One topic's. `turn` counts the records without a key, which go to each partition in turn."""

    open: list[Any]  # A batch or None, by partition.
    count = turn = 0
    compacted = False

    def take_turns(self, turns: int) -> int:
        """Returns the first of them."""
        self.turn += turns
        return self.turn - turns


class Place:
    """Where a record is. Whoever makes one sets its fields: running an `__init__` would cost as much as encoding."""

    __slots__ = ("_batch", "_index")

    _batch: Any
    _index: int


class Appender:
    def __init__(self, capacity: int, handle: type[Any], lock: Mutex) -> None:
        self.topics: dict[str, Any] = {}  # The `OpenBatches` of each.
        self.closed = False
        self.used = 0
        self.capacity = capacity
        self._handle = handle
        self._lock = lock
        self._visits = itertools.count(1)

    def add(
        self, batch: BatchBody | None, timestamp: int, key: bytes | None, value: bytes | None, headers: Headers
    ) -> int | None:
        """Returns the record's place in the batch, or None if there is no room."""
        while batch is not None:
            if self._put(batch, index := batch.count, 0, timestamp, key, value, headers):
                return index
            if batch.count == index:  # So it was not for another record's getting in first.
                break
        return None

    def add_if_usual(self, topic: object, key: object, value: object) -> Any:
        """All of `send` for the default partitioner and an open batch with room. Returns the handle, or else None."""
        if type(topic) is not str or (buffer := self.topics.get(topic)) is None:
            return None
        try:
            key, value = key.encode() if type(key) is str else key, value.encode() if type(value) is str else value
        except UnicodeEncodeError:
            return None
        if not (type(value) is bytes or value is None):
            return None
        if type(key) is bytes:
            batch = buffer.open[partition_for_key(key, buffer.count)]
        elif key is None and not buffer.compacted:
            batch = buffer.open[buffer.turn % buffer.count]
        else:
            return None
        if (index := self.add(batch, int(wall_time() * 1000), key, value, ())) is None:
            return None
        buffer.turn += key is None
        handle = self._handle()
        handle._batch, handle._index = batch, index
        return handle

    def add_many(
        self, buffer: OpenBatches, partitions: list[int], rows: Rows, at: int, now_ms: int, latest_ms: int
    ) -> tuple[list[Any], dict[Any, int]]:
        """Takes rows from `at` on, until one needs a new batch, lacks its key, or is dated after `latest_ms`.

        Returns the batch of each, and for each batch the place of the first. Those in one batch follow each other.
        """
        keys, values, headers, timestamps = rows
        batches: list[Any] = []
        firsts: dict[Any, int] = {}
        visit = next(self._visits)
        while at < len(partitions):
            batch, key = buffer.open[partitions[at]], None if keys is None else keys[at]
            timestamp = now_ms if timestamps is None or (given := timestamps[at]) is None else given
            if batch is None or timestamp > latest_ms or (key is None and buffer.compacted):
                break
            index = batch.count
            is_first = batch.visit != visit
            if is_first and batch in firsts:  # Another call's record has come between this one's.
                break
            if not self._put(batch, index, visit, timestamp, key, values[at], () if headers is None else headers[at]):
                if batch.count == index:
                    break
                continue
            if is_first:
                firsts[batch] = index
            batches.append(batch)
            at += 1
        return batches, firsts

    def _put(
        self,
        batch: BatchBody,
        index: int,
        visit: int,
        timestamp: int,
        key: bytes | None,
        value: bytes | None,
        headers: Headers,
    ) -> bool:
        """Makes this record the batch's `index`th. Returns False if there is no room, or if that place is taken."""
        if not index % _PACK_RECORDS:
            self._pack(batch, index)
        size, parts = record_parts(index, timestamp - batch.base_timestamp, key, value, headers)
        token = self._lock.token
        try:
            if batch.count != index or size > batch.room or self.used + size > self.capacity or self.closed:
                return False
            batch.parts += parts
            batch.count = index + 1
            batch.size += size
            batch.room -= size
            batch.visit = visit
            self.used += size
            if timestamp > batch.max_timestamp:
                batch.max_timestamp = timestamp
            return True
        finally:
            self._lock.token = token

    def _pack(self, batch: BatchBody, count: int) -> None:
        parts = batch.parts
        joined, empty = [b"".join(parts)], list[bytes]()
        token = self._lock.token
        try:
            if batch.count == count and batch.parts is parts and batch.room > 0:
                batch.packed += joined
                batch.parts = empty
        finally:
            self._lock.token = token


def is_plain(items: Sequence[object]) -> bool:
    """Whether they are all bytes or None already."""
    return set(map(type, items)) <= {bytes, type(None)}


def choose_partitions(buffer: OpenBatches, keys: Column | None, length: int) -> list[int]:
    """As the default partitioner does."""
    count = buffer.count
    if keys is None:
        first = buffer.take_turns(length)
        return [turn % count for turn in range(first, first + length)]
    return [buffer.take_turns(1) % count if key is None else partition_for_key(key, count) for key in keys]
