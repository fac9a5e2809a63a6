"""Names the records that had a batch refused, so that a client can fail those and tell the others why.

It runs only after `validation` has refused the batch, and decides nothing.
"""

from __future__ import annotations

from contextlib import suppress

from skidway.wire.batch import MAGIC, MAGIC_AT, locate_body, read_header
from skidway.wire.errors import Fault
from skidway.wire.timestamps import TimestampBounds
from skidway.wire.validation import MAX_RECORDS_PER_BATCH
from skidway.wire.varint import read_varint


def find_bad_records(
    batch: bytes, *, needs_key: bool, now_ms: int, bounds: TimestampBounds, limit: int
) -> list[tuple[int, str]]:
    """The index and the fault of up to `limit` records, as far as the batch can be read."""
    found: list[tuple[int, str]] = []
    with suppress(Fault, IndexError, ValueError):
        header = read_header(batch)
        body, at, _ = locate_body(batch, 0, header)
        for index in range(min(header.count, MAX_RECORDS_PER_BATCH) if batch[MAGIC_AT] == MAGIC else 0):
            length, start = read_varint(body, at)
            timestamp_delta, at = read_varint(body, start + 1, 10)
            offset_delta, at = read_varint(body, at)
            key_length = read_varint(body, at)[0]
            timestamp, at = header.base_timestamp + timestamp_delta, start + length
            if length <= 0 or len(found) >= limit:
                break
            if offset_delta != index:
                found.append((index, f"its offset delta is {offset_delta}: number the records from 0"))
            elif needs_key and key_length == -1:
                found.append((index, "it has no key, and a compacted topic needs one on every record"))
            elif objection := bounds.objection(timestamp, now_ms):
                found.append((index, f"its {objection}"))
    return found
