"""Closes segments by age and drops old ones: whole, oldest first, and only those wholly below the high watermark.

Only a leader decides what is too old or too much. A follower drops what lies below the start that its leader gave it.
A segment is as old as the later of its newest timestamp and its last write, so records with old timestamps are kept
for the whole of retention.ms too.
"""

from __future__ import annotations

from skidway.broker.storage.log import Log
from skidway.broker.storage.segment import Segment
from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.coordinator.transactions.limits import MAX_TIMEOUT_MS

_FUTURE_MS = 60_000
"""A write that is dated this far ahead was dated by a wrong clock."""


def apply_retention(log: Log, config: TopicConfig, now_ms: int, expiry_ms: int) -> None:
    """Changes the log in memory. The files go once its state has been saved. `LogStore.maintain` explains the times."""
    state = log.state
    active = state.segments[-1]
    if expiry_ms and max(active.last_write_ms, state.segments[0].last_write_ms) > now_ms + _FUTURE_MS:
        state.undo_future_dates(now_ms)
    if active.size and now_ms - active.first_write_ms >= _segment_ms(config):
        log.roll()
    elif len(state.segments) == 1 and _keeps_only_segment(active, state.start_offset, config, expiry_ms):
        return  # The usual case, which an idle broker meets for every log every second.
    if config.deletes and not log.is_follower:
        log.advance_start(_first_offset_to_keep(log, config, expiry_ms))
    if state.start_offset == state.end_offset:
        log.roll()
    state.drop_segments_before_start()


def _keeps_only_segment(segment: Segment, start_offset: int, config: TopicConfig, expiry_ms: int) -> bool:
    if segment.next_offset == segment.base_offset:
        return True
    too_old = _is_too_old(segment, config, expiry_ms)
    return start_offset < segment.next_offset and config.retention_bytes != 0 and not too_old


def _segment_ms(config: TopicConfig) -> int:
    """A trickle of new records must not keep older ones in the newest segment, where nothing removes them."""
    segment_ms = min(config.segment_ms, config.max_compaction_lag_ms) if config.compacts else config.segment_ms
    if config.deletes and config.retention_ms >= 0:
        return min(segment_ms, config.retention_ms)
    return segment_ms


def _first_offset_to_keep(log: Log, config: TopicConfig, expiry_ms: int) -> int:
    excess = log.size_bytes - config.retention_bytes if config.retention_bytes >= 0 else -1
    offset = log.start_offset
    for segment in log.state.segments:
        too_old = _is_too_old(segment, config, expiry_ms)
        unwanted = too_old or excess >= segment.size or segment.next_offset <= log.start_offset
        if not unwanted or segment.next_offset > log.high_watermark or _awaits_transaction(log, segment, expiry_ms):
            break
        excess -= segment.size
        offset = segment.next_offset
    return offset


def _awaits_transaction(log: Log, segment: Segment, expiry_ms: int) -> bool:
    """Not for ever: a transaction can hang, and on a full disk its marker needs the room that retention makes."""
    may_end_in_time = expiry_ms - segment.last_write_ms <= MAX_TIMEOUT_MS and not log.disk_is_full
    return segment.next_offset > log.stable_offset and may_end_in_time


def _is_too_old(segment: Segment, config: TopicConfig, expiry_ms: int) -> bool:
    return 0 <= config.retention_ms < expiry_ms - max(segment.max_timestamp, segment.last_write_ms)
