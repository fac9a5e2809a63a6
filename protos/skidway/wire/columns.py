"""Records as columns, in the memory layout of Apache Arrow, made without an object for each record where possible."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from skidway.wire.kernel import COMPILED
from skidway.wire.records import Record, Run

if COMPILED:
    from skidway.wire import _kernel

Strings = tuple[bytes, bytes, bytes]
"""A bit for each item that is not null, the 32-bit offsets at which the items begin and the last ends, and the data."""


class Columns(NamedTuple):
    topic: Strings
    partition: bytes  # Of 32 bits each.
    offset: bytes  # Of 64 bits each, as are the timestamps.
    timestamp_ms: bytes
    key: Strings
    value: Strings
    header_offsets: bytes  # Where each record's headers begin among all of them, and where the last one's end.
    header_name: Strings
    header_value: Strings


def keys_or_values(runs: Sequence[Run], *, keys: bool) -> list[bytes | None]:
    return _kernel.keys_or_values(runs, keys)


def columns_of_runs(runs: Sequence[Run]) -> Columns:
    return Columns(*_kernel.columns(runs))


def columns_of_records(records: Sequence[Record]) -> Columns:
    headers = [header for record in records for header in record.headers]
    return Columns(
        _strings([record.topic.encode() for record in records]),
        array("i", [record.partition for record in records]).tobytes(),
        array("q", [record.offset for record in records]).tobytes(),
        array("q", [record.timestamp_ms for record in records]).tobytes(),
        _strings([record.key for record in records]),
        _strings([record.value for record in records]),
        _offsets([len(record.headers) for record in records]),
        _strings([name.encode() for name, _ in headers]),
        _strings([value for _, value in headers]),
    )


def _strings(items: Sequence[bytes | None]) -> Strings:
    bits = "".join(["0" if item is None else "1" for item in reversed(items)])
    present = [item or b"" for item in items]
    validity = int(bits or "0", 2).to_bytes((len(items) + 7) // 8, "little")
    return validity, _offsets(list(map(len, present))), b"".join(present)


def _offsets(sizes: list[int]) -> bytes:
    return array("i", accumulate(sizes, initial=0)).tobytes()
