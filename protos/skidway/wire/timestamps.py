"""The timestamps that a topic takes from producers, and the one that it can give a batch instead."""

from __future__ import annotations

from typing import NamedTuple

from skidway.wire.batch import HEADER_BYTES, LOG_APPEND_TIME, BatchHeader, assemble

NO_TIMESTAMP = -1
LATEST_TIMESTAMP = 2**62 - 1
"""Whatever the bounds, so that the difference of two timestamps always fits in 64 bits."""

_UNLIMITED = 2**63 - 1


class TimestampBounds(NamedTuple):
    """How far a record's timestamp may be from the broker's clock. A record without one always passes."""

    behind_ms: int
    ahead_ms: int

    def objection(self, timestamp: int, now_ms: int) -> str | None:
        if timestamp == NO_TIMESTAMP:
            return None
        if not 0 <= timestamp <= LATEST_TIMESTAMP:
            problem = "negative" if timestamp < 0 else "too large"
            return f"timestamp {timestamp} is {problem}; use milliseconds since 1970"
        if timestamp > now_ms + self.ahead_ms:
            ahead = "an hour" if self.ahead_ms == 3_600_000 else f"{self.ahead_ms} ms"
            return (
                f"timestamp {timestamp} is more than {ahead} ahead of the broker's clock ({now_ms}); use milliseconds "
                "since 1970 and check the producer's clock, or raise the topic's message.timestamp.after.max.ms"
            )
        if timestamp < now_ms - self.behind_ms:
            return (
                f"timestamp {timestamp} is more than {self.behind_ms} ms behind the broker's clock ({now_ms}); "
                "use milliseconds since 1970, or raise the topic's message.timestamp.before.max.ms"
            )
        return None


DEFAULT_BOUNDS = TimestampBounds(_UNLIMITED, 3_600_000)
ANY_TIME = TimestampBounds(_UNLIMITED, _UNLIMITED)


def with_append_time(batch: bytes, header: BatchHeader, now_ms: int) -> tuple[bytes, BatchHeader]:
    """Only the header changes. Readers take its max timestamp for that of every record."""
    header = header._replace(attributes=header.attributes | LOG_APPEND_TIME, max_timestamp=now_ms)
    return assemble(header, batch[HEADER_BYTES:]), header
