"""Decoding stored batches inside the broker, where a batch may hold a million records or expand to 48 MiB."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache

from skidway.wire.records import Decoder, Record

_RECORDS_AT_ONCE = 16  # Each may have a thousand headers.


def iter_records(batch: bytes, from_offset: int = 0) -> Iterator[Record]:
    """A few at a time, so that they take little memory, and the caller or another thread can step in between."""
    decoder = Decoder(batch, "", 0, from_offset)
    while records := decoder.take(_RECORDS_AT_ONCE):
        yield from records


def first_at_time(batch: bytes, from_offset: int, timestamp_ms: int) -> tuple[int, int] | None:
    """The offset and the timestamp of the first record from `from_offset` on that is not older."""
    offsets, timestamps = _rising_timestamps(batch, from_offset)
    index = bisect_left(timestamps, timestamp_ms)
    return (offsets[index], timestamps[index]) if index < len(offsets) else None


@lru_cache(maxsize=1)  # One request can ask for thousands of times that all lie in one long batch.
def _rising_timestamps(batch: bytes, from_offset: int) -> tuple[array[int], array[int]]:
    """Of the records that are later than all before them. No search by time can end at any other."""
    offsets, timestamps = array("q"), array("q")
    for record in iter_records(batch):
        if record.offset >= from_offset and (not timestamps or record.timestamp_ms > timestamps[-1]):
            offsets.append(record.offset)
            timestamps.append(record.timestamp_ms)
    return offsets, timestamps
