"""Turns a partition's next chunk into records, in the application's thread and a bounded number at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TypeVar

from skidway.client._consumer.record_batch import Part
from skidway.client._consumer.subscription import Chunk, FetchBuffer, PartitionState, Subscription
from skidway.client._consumer.values import ValueDecoder
from skidway.client._errors import SkidwayError, from_fault
from skidway.wire.errors import Fault
from skidway.wire.records import Decoder, Run

# Fewer than the 700 new objects that set the garbage collector off, so a loop that drops its records never does.
_DECODED_RECORDS = 500

T = TypeVar("T")


def decode_next(subscription: Subscription, state: PartitionState, buffer: FetchBuffer) -> None:
    """Fills `state.decoded`. If the chunk holds no record for the application, it only moves the position."""
    values = subscription.settings.values
    _read_chunk(subscription, state, buffer, lambda chunk, position: _decode(chunk, state, buffer, position, values))


def take_next(subscription: Subscription, state: PartitionState, buffer: FetchBuffer, limit: int) -> list[Part]:
    """For `poll_batch`: moves the position past at most `limit` records, which stay encoded if they can."""

    def take(chunk: Chunk, position: int) -> list[Part]:
        return _take(chunk, state, buffer, position, limit)

    return _read_chunk(subscription, state, buffer, take) or []


def _read_chunk(
    subscription: Subscription, state: PartitionState, buffer: FetchBuffer, read: Callable[[Chunk, int], T]
) -> T | None:
    position = state.position or 0
    try:
        return read(subscription.take_chunk(buffer), position)
    except Fault as fault:
        where = f"topic {state.name.topic!r} partition {state.name.partition} at offset {position}"
        _stop_at(state, position, from_fault(fault, f"Cannot read {where}: {fault}. Seek to try again or to move on."))
        return None
    except BaseException:  # Ctrl-C: the chunk may have been taken, so it must be fetched again.
        subscription.move(state, position)
        subscription.wake_io()
        raise


def _stop_at(state: PartitionState, offset: int, error: SkidwayError) -> None:
    """Drops what was fetched from `offset` on. Polls raise the error once they get there, and until a seek."""
    unreadable = FetchBuffer(offset)
    unreadable.error = error
    state.buffer = unreadable


def _decode(
    chunk: Chunk, state: PartitionState, buffer: FetchBuffer, position: int, values: ValueDecoder | None
) -> None:
    decoder, next_offset = chunk.begun or Decoder(chunk.batches, *state.name, position), chunk.next_offset
    consumed = decoder.consumed
    records = decoder.take(_DECODED_RECORDS)
    if len(records) == _DECODED_RECORDS and records[-1].offset + 1 < min(next_offset, state.end):
        buffer.chunks.appendleft(Chunk(b"", next_offset, decoder))
        next_offset = records[-1].offset + 1
    if next_offset > state.end:
        records = [record for record in records if record.offset < state.end]
        next_offset = max(position, int(state.end))
    if values is not None:
        records, failure = values.apply(records)
        if failure is not None:
            _stop_at(state, next_offset := failure.offset, failure)
    state.decoded_until, state.decoded_bytes = next_offset, decoder.consumed - consumed
    state.decoded += records
    if not records:
        state.position = next_offset


def _take(chunk: Chunk, state: PartitionState, buffer: FetchBuffer, position: int, limit: int) -> list[Part]:
    decoder = chunk.begun or Decoder(chunk.batches, *state.name, position)
    consumed, end = decoder.consumed, int(min(state.end, sys.maxsize))
    parts: list[Part] = []
    reached, stop = position, min(chunk.next_offset, end)
    while limit and reached < stop:
        part = decoder.take_part(limit, end)
        if part is None:
            reached = stop
        elif isinstance(part, Run):
            parts.append(part)
            reached, limit = part.last_offset + 1, limit - part.length
        elif part:
            parts.append(kept := [record for record in part if record.offset < end])
            reached, limit = min(part[-1].offset + 1, end), limit - len(kept)
    if reached < stop:
        buffer.chunks.appendleft(Chunk(b"", chunk.next_offset, decoder))
    state.decoded_bytes, state.position = decoder.consumed - consumed, max(position, reached)
    return [part for part in parts if part]
