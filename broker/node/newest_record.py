"""Finding the record with the highest timestamp in a log."""

from __future__ import annotations

from skidway.broker.storage.log import Log

_STEP_FACTOR = 16


async def newest_record(log: Log, limit_offset: int, *, committed: bool = False) -> tuple[int, int] | None:
    """The offset and timestamp of the first record below `limit_offset` that has the highest timestamp there.

    The segments know their highest timestamps, so one search by time usually finds it. But that record may be
    deleted or not yet committed. Then this steps back in time until it finds a record, and bisects from there.
    """
    if limit_offset <= log.start_offset:
        return None
    too_late, step = max(segment.max_timestamp for segment in log.state.segments) + 1, 1
    found = None
    while found is None:
        if too_late <= 0:
            return None
        time_ms = max(too_late - step, 0)
        if (found := await log.offset_for_time(time_ms, limit_offset, committed=committed)) is None:
            too_late, step = time_ms, step * _STEP_FACTOR
    while found[1] + 1 < too_late:
        time_ms = (found[1] + 1 + too_late) // 2
        if (later := await log.offset_for_time(time_ms, limit_offset, committed=committed)) is None:
            too_late = time_ms
        else:
            found = later
    return found
