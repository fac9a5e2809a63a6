"""Turns a partition's next chunk into records, in the application's thread and a bounded number at a time."""

from __future__ import annotations

from skidway.client._consumer.subscription import Chunk, FetchBuffer, PartitionState, Subscription
from skidway.client._errors import from_fault
from skidway.wire.errors import Fault
from skidway.wire.records import Decoder

# Fewer than the 700 new objects that set the garbage collector off, so a loop that drops its records never does.
_DECODED_RECORDS = 500


def decode_next(subscription: Subscription, state: PartitionState, buffer: FetchBuffer) -> None:
    """Fills `state.decoded`. If the chunk holds no record for the application, it only moves the position."""
    position = state.position or 0
    try:
        _decode(subscription.take_chunk(buffer), state, buffer, position)
    except Fault as fault:
        where = f"topic {state.name.topic!r} partition {state.name.partition} at offset {position}"
        unreadable = FetchBuffer(position)
        unreadable.error = from_fault(fault, f"Cannot read {where}: {fault}. Seek to try again or to move on.")
        state.buffer = unreadable
    except BaseException:  # Ctrl-C: the chunk may have been taken, so it must be fetched again.
        subscription.move(state, position)
        subscription.wake_io()
        raise


def _decode(chunk: Chunk, state: PartitionState, buffer: FetchBuffer, position: int) -> None:
    decoder, next_offset = chunk.begun or Decoder(chunk.batches, *state.name, position), chunk.next_offset
    consumed = decoder.consumed
    records = decoder.take(_DECODED_RECORDS)
    if len(records) == _DECODED_RECORDS and records[-1].offset + 1 < min(next_offset, state.end):
        buffer.chunks.appendleft(Chunk(b"", next_offset, decoder))
        next_offset = records[-1].offset + 1
    if next_offset > state.end:
        records = [record for record in records if record.offset < state.end]
        next_offset = max(position, int(state.end))
    state.decoded_until, state.decoded_bytes = next_offset, decoder.consumed - consumed
    state.decoded += records
    if not records:
        state.position = next_offset
