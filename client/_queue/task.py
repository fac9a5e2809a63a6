"""A leased record, and the verdict on it. Any thread may give that, and none waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from skidway.client import _checks as check
from skidway.client._errors import InvalidArgumentError
from skidway.v1 import queue_pb2 as pb
from skidway.wire.queue_headers import as_first_written
from skidway.wire.records import Record, Value, decode_records

_LONGEST_DELAY = 365 * 86_400.0
_ERROR_BYTES = 1024


class Reject(Exception):
    """Raise this in a handler for a record that can never succeed. It becomes a dead letter with this message."""


class Verdict(NamedTuple):
    outcome: pb.Outcome.ValueType
    delay_ms: int | None = None
    error: str = ""


ACKNOWLEDGE = Verdict(pb.OUTCOME_ACKNOWLEDGE)
RELEASE = Verdict(pb.OUTCOME_RELEASE)


class Lease:
    """What the tasks that came together share."""

    def __init__(self, message: pb.Lease, give: Callable[[Task[Any]], None], extend: Callable[[int], None]) -> None:
        self.id = message.id
        self.topic = message.topic
        self.partition = message.partition
        self.attempt = message.attempt
        self.duration = message.duration_ms / 1000
        self.size = message.size_bytes
        self.unsettled = len(message.offsets)
        self.give = give
        self.extend = extend
        self.start_by = self.extend_at = 0.0
        self.owner: object = None  # Keeps a Queue open for as long as the application has a task of it.

    def tasks(self, message: pb.Lease) -> list[Task[Any]]:
        records = decode_records(message.batches, self.topic, self.partition)
        if message.redriven:
            return [Task(as_first_written(record), self, record.offset) for record in records]
        return [Task(record, self, record.offset) for record in records]


class Task(Generic[Value]):
    """One attempt at one record of a queue. It takes one verdict: `ack`, `retry`, `reject` or `release`.

    Attributes:
        record: The record, with its value as bytes. One that was redriven is as it was before it died.
        value: The record's value, or what `decode` made of it.
    """

    __slots__ = ("_lease", "_offset", "_verdict", "record", "value")

    def __init__(self, record: Record, lease: Lease, offset: int) -> None:
        self.record = record
        self.value: Value = record.value  # type: ignore[assignment]
        self._lease = lease
        self._offset = offset
        self._verdict: Verdict | None = None

    def __repr__(self) -> str:
        topic, partition, offset = self.record[:3]
        return f"<Task for {topic!r} partition {partition} offset {offset}, attempt {self.attempt}>"

    @property
    def attempt(self) -> int:
        """The first attempt is 1."""
        return self._lease.attempt

    @property
    def lease_id(self) -> int:
        """Higher than that of any earlier attempt, so a store can use it to refuse the writes of a stale worker."""
        return self._lease.id

    def ack(self) -> None:
        """Finishes the record."""
        self._settle(ACKNOWLEDGE)

    def retry(self, delay: float | None = None, error: object = None) -> None:
        """Has it tried again after `delay` seconds or the queue's backoff. After its last attempt it is dead."""
        delay_ms = None if delay is None else round(check.seconds("delay", delay, 0, _LONGEST_DELAY) * 1000)
        self._settle(Verdict(pb.OUTCOME_RETRY, delay_ms, _error_text(error)))

    def reject(self, error: object) -> None:
        """Makes it a dead letter at once. `error` is a message or an exception."""
        self._settle(Verdict(pb.OUTCOME_REJECT, None, _error_text(error)))

    def release(self) -> None:
        """Gives back a task that was not started. The attempt does not count."""
        self._settle(RELEASE)

    def extend(self) -> None:
        """Starts its lease again. A Worker does this by itself."""
        self._lease.extend(self._lease.id)

    def _settle(self, verdict: Verdict) -> None:
        if self._verdict is None:
            self._verdict = verdict
            self._lease.give(self)
        elif self._verdict != verdict:
            raise InvalidArgumentError(f"{self!r} already has another verdict, which stands.")

    def _decode(self, decode: Callable[[bytes], Value]) -> bool:
        """Rejects the record if that fails. A null value stays None."""
        try:
            if self.record.value is not None:
                self.value = decode(self.record.value)
        except Exception as error:
            self.reject(f"cannot decode the value: {_error_text(error)}")
            return False
        return True


def _error_text(error: object) -> str:
    try:
        text = "" if error is None else str(error)
    except Exception:
        text = ""
    if isinstance(error, BaseException) and not (text and isinstance(error, Reject)):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text[:_ERROR_BYTES].encode(errors="backslashreplace")[:_ERROR_BYTES].decode(errors="ignore")
