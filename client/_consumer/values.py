"""Applies the application's `decode` function to records' values, in the application's thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from skidway.client._connection import io_thread
from skidway.client._errors import DecodeError
from skidway.wire.records import Record


class ValueDecoder(NamedTuple):
    decode: Callable[[bytes], object]
    skips: bool

    def apply(self, records: list[Record]) -> tuple[list[Record[Any]], DecodeError | None]:
        """The records up to the first that fails, and its error. A null value stays None."""
        decode, decoded = self.decode, list[Record[Any]]()
        for record in records:
            topic, partition, offset, timestamp_ms, key, value, headers = record
            try:
                made = None if value is None else decode(value)
            except Exception as cause:
                if not self.skips:
                    return decoded, _failure(record, cause)
                io_thread.warn(
                    "skipped a record that cannot be decoded",
                    topic=topic,
                    partition=partition,
                    offset=offset,
                    cause=_summary(cause),
                )
            else:
                decoded.append(Record(topic, partition, offset, timestamp_ms, key, made, headers))
        return decoded, None


def _summary(cause: Exception) -> str:
    return f"{type(cause).__name__}: {' '.join(str(cause)[:300].split())}"


def _failure(record: Record, cause: Exception) -> DecodeError:
    topic, partition, offset = record[:3]
    error = DecodeError(
        f"Cannot decode the record of topic {topic!r} partition {partition} at offset {offset} ({_summary(cause)}). "
        f"Seek to {offset + 1}, or pass skip_undecodable=True, to go on without it."
    )
    error.topic, error.partition, error.offset, error.record = topic, partition, offset, record
    error.__cause__ = cause
    return error
