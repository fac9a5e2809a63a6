"""Gathers the records of one `poll_batch` from the partitions whose turn it is, in the application's thread."""

from __future__ import annotations

from typing import Any

from skidway.client._consumer.decoding import decode_next, take_next
from skidway.client._consumer.progress import Progress
from skidway.client._consumer.record_batch import Part, RecordBatch
from skidway.client._consumer.subscription import PartitionState, Subscription
from skidway.client._errors import fresh
from skidway.wire.records import Run


def take_batch(subscription: Subscription, progress: Progress, limit: int, max_bytes: int) -> RecordBatch[Any] | None:
    """None if no record is ready. A partition's error waits for the next call if there are records to return."""
    parts: list[Part] = []
    while limit and max_bytes > 0 and (state := subscription.next_ready()) is not None:
        error = state.buffer.error  # Read first: it is set after the chunks that come before it.
        if state.decoded or state.buffer.chunks:
            parts += (new := _take_from(subscription, progress, state, limit))
            limit -= sum(part.length if isinstance(part, Run) else len(part) for part in new)
            max_bytes -= state.decoded_bytes if new else 0
        elif error is not None:
            if parts:
                break
            subscription.end_turn(state)
            raise fresh(error)
    return RecordBatch(parts, decoded=subscription.settings.values is not None) if parts else None


def _take_from(subscription: Subscription, progress: Progress, state: PartitionState, limit: int) -> list[Part]:
    had_unfinished = state in progress.unfinished
    progress.unfinished.add(state)
    parts: list[Part] = []
    has_decode = subscription.settings.values is not None
    if has_decode and not state.decoded:
        decode_next(subscription, state, state.buffer)
    if state.decoded:  # Just now, or left by a `poll`.
        parts = [records := [state.decoded.popleft() for _ in range(min(limit, len(state.decoded)))]]
        state.position = records[-1].offset + 1 if state.decoded else state.decoded_until
    elif not has_decode:
        parts = take_next(subscription, state, state.buffer, limit)
    if not parts and not had_unfinished:
        progress.unfinished.discard(state)
        progress.passed_nothing(state)
    if not state.decoded:
        subscription.end_turn(state)
    return parts
