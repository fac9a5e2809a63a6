"""Decoding stored batches inside the broker, where a batch may hold a million records or expand to 48 MiB."""

from __future__ import annotations

from collections.abc import Iterator

from skidway.wire.records import Decoder, Record

_RECORDS_AT_ONCE = 16  # Each may have a thousand headers.


def iter_records(batch: bytes) -> Iterator[Record]:
    """A few at a time, so that they take little memory, and the caller or another thread can step in between."""
    decoder = Decoder(batch, "", 0, 0)
    while records := decoder.take(_RECORDS_AT_ONCE):
        yield from records
