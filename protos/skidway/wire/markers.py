"""The marker that ends a transaction in a partition: Kafka's control batch of one record.

Kafka's coordinator puts its epoch in the record's value, which consumers ignore. Ours puts the transaction's number
there, so that a partition can tell a late marker from that of the transaction which is open.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from skidway.wire.batch import CONTROL, TRANSACTIONAL, BatchHeader, Bytes, assemble
from skidway.wire.records import encode_record

NUMBERS = 2**31
"""A transaction's number wraps here."""

_KEY = struct.Struct(">hh")  # Version, type.
_VALUE = struct.Struct(">hi")  # Version, number.
_TAIL = struct.Struct(">hx2xix")  # From the type on. What comes before it changes length when compaction dates it.
_COMMIT = 1


class Marker(NamedTuple):
    committed: bool
    number: int


def marker_batch(producer_id: int, epoch: int, marker: Marker, timestamp_ms: int) -> bytes:
    record = encode_record(0, 0, _KEY.pack(0, marker.committed), _VALUE.pack(0, marker.number))
    header = BatchHeader(0, 0, 0, TRANSACTIONAL | CONTROL, 0, timestamp_ms, timestamp_ms, producer_id, epoch, -1, 1)
    return assemble(header, record)


def read_marker(batch: Bytes) -> Marker:
    """Of one whole control batch."""
    kind, number = _TAIL.unpack_from(batch, len(batch) - _TAIL.size)
    return Marker(kind == _COMMIT, number)


def is_later(number: int, than: int) -> bool:
    return 0 < (number - than) % NUMBERS < NUMBERS // 2
