"""Closes segments by age and drops old ones: whole, oldest first, and only those wholly below the high watermark."""

from __future__ import annotations

from skidway.broker.storage.log import Log
from skidway.broker.storage.segment import Segment
from skidway.coordinator.metadata.topic_config import TopicConfig


def apply_retention(log: Log, config: TopicConfig, now_ms: int) -> None:
    """Changes the log in memory. The files go once its state has been saved."""
    state = log.state
    active = state.segments[-1]
    if active.size and now_ms - active.first_write_ms >= _segment_ms(config):
        log.roll()
    elif len(state.segments) == 1 and _keeps_only_segment(active, state.start_offset, config, now_ms):
        return  # The usual case, which an idle broker meets for every log every second.
    if config.deletes:
        log.advance_start(_first_offset_to_keep(log, config, now_ms))
    if state.start_offset == state.end_offset:
        log.roll()
    state.drop_segments_before_start()


def _keeps_only_segment(segment: Segment, start_offset: int, config: TopicConfig, now_ms: int) -> bool:
    if segment.next_offset == segment.base_offset:
        return True
    too_old = 0 <= config.retention_ms < now_ms - _newest_ms(segment)
    return start_offset < segment.next_offset and config.retention_bytes != 0 and not too_old


def _segment_ms(config: TopicConfig) -> int:
    """A trickle of new records must not keep expired ones alive in the same segment."""
    if config.deletes and config.retention_ms >= 0:
        return min(config.segment_ms, config.retention_ms)
    return config.segment_ms


def _first_offset_to_keep(log: Log, config: TopicConfig, now_ms: int) -> int:
    excess = log.size_bytes - config.retention_bytes if config.retention_bytes >= 0 else -1
    offset = log.start_offset
    for segment in log.state.segments:
        too_old = config.retention_ms >= 0 and now_ms - _newest_ms(segment) > config.retention_ms
        unwanted = too_old or excess >= segment.size or segment.next_offset <= log.start_offset
        if segment.next_offset > log.high_watermark or not unwanted:
            break
        excess -= segment.size
        offset = segment.next_offset
    return offset


def _newest_ms(segment: Segment) -> int:
    return segment.max_timestamp if segment.max_timestamp >= 0 else segment.last_write_ms
