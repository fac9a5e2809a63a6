"""Judges what the workers did, and the dead letters, against what was sent. Pure: it does no input or output.

Events may come in any order. Lease ids only grow, so they say which attempt the dispatcher handed out first.
"""

from __future__ import annotations

from array import array
from typing import NamedTuple

from skidway.client import Receipt, Record
from skidway.client.cli.verify.queue.tasks import ATTEMPTS, ERRORS, KEYS, key_of, kind_of, number_in, value_of
from skidway.client.cli.verify.report import Report
from skidway.wire.queue_headers import as_first_written

VIOLATIONS = {
    "lost": "acknowledged records that were neither finished nor made dead letters",
    "out_of_order": "records that were handed out before an earlier one of their key was finished",
    "miscounted": "attempts before the last that had the number of an earlier one, or were over the limit",
    "early": "delayed records that were handed out too soon",
    "bad_dead_letter": "dead letters with other bytes, place or error than their record's",
    "corrupt": "tasks that are not what was sent",
}
_CLOCK_ERROR_MS = 250
_WRITTEN, _FINISHED, _DEAD = 1, 2, 4


class Attempt(NamedTuple):
    value: bytes
    attempt: int
    lease_id: int
    early_ms: int  # How long before its due time it began.
    succeeds: bool


class Checker:
    def __init__(self, topic: str, record_bytes: int) -> None:
        self.report = Report(VIOLATIONS)
        self._topic = topic
        self._record_bytes = record_bytes
        self._states = bytearray()
        self._attempts = bytearray()  # One bit for each that began.
        self._first_leases, self._last_leases, self._offsets, self._partitions = (array("q") for _ in range(4))

    def issue(self, count: int) -> range:
        first = len(self._states)
        for column in (self._attempts, self._first_leases, self._last_leases, self._offsets, self._partitions):
            column.extend([0] * count)
        self._states.extend(bytes(count))
        return range(first, first + count)

    def written(self, number: int, receipt: Receipt) -> None:
        self._states[number] |= _WRITTEN
        self._partitions[number], self._offsets[number] = receipt.partition, receipt.offset or 0

    def _number(self, value: bytes | None) -> int | None:
        try:
            number = number_in(value or b"")
        except ValueError:
            return None
        return number if 0 <= number < len(self._states) and value == value_of(number, self._record_bytes) else None

    def attempted(self, event: Attempt) -> None:
        if (number := self._number(event.value)) is None:
            return self.report.add("corrupt", f"a task has {event.value!r:.60}")
        where = f"record {number}, attempt {event.attempt}"
        # A last attempt that meets a crash in company is made again, alone.
        is_repeat = 0 < event.attempt < ATTEMPTS and self._attempts[number] & 1 << event.attempt
        if is_repeat or not 1 <= event.attempt <= ATTEMPTS:
            self.report.add("miscounted", where)
        self.report.add("early", f"{where}, by {event.early_ms} ms", event.early_ms > _CLOCK_ERROR_MS)
        is_first = not self._attempts[number]
        self._attempts[number] |= 1 << max(0, min(event.attempt, ATTEMPTS))
        self._first_leases[number] = event.lease_id if is_first else min(self._first_leases[number], event.lease_id)
        self._last_leases[number] = max(self._last_leases[number], event.lease_id)
        self._states[number] |= _FINISHED * event.succeeds

    def dead(self, letter: Record) -> None:
        record, error = as_first_written(letter), dict(letter.headers).get("__dlq.errors.message") or b""
        if (number := self._number(record.value)) is None or (record.topic, record.key) != (
            self._topic,
            key_of(number),
        ):
            return self.report.add("bad_dead_letter", f"offset {letter.offset} has {letter.value!r:.60}")
        self._states[number] |= _DEAD
        misplaced = self._states[number] & _WRITTEN and record[1:3] != (self._partitions[number], self._offsets[number])
        # Any record can die of leases that ran out.
        unexplained = not any(cause.encode() in error for cause in (ERRORS.get(kind_of(number), "lease"), "lease"))
        self.report.add("bad_dead_letter", f"record {number} at {record[1:3]}: {error!r:.80}", misplaced or unexplained)

    def finish(self, *, is_drained: bool) -> Report:
        """Nothing is called lost while the queue still has work, or if its dead letters could not be read."""
        report, latest = self.report, [-1] * KEYS
        for number, state in enumerate(self._states):
            if is_drained and state == _WRITTEN:
                report.add("lost", f"record {number}")
            if self._attempts[number]:
                if self._first_leases[number] <= latest[number % KEYS]:
                    report.add("out_of_order", f"record {number}")
                latest[number % KEYS] = self._last_leases[number]
        dead = [number for number, state in enumerate(self._states) if state & _DEAD]
        report.figures |= {
            "sent": len(self._states),
            "acknowledged": sum(state & _WRITTEN for state in self._states),
            "finished": sum(state & _FINISHED > 0 for state in self._states),
            "attempts": sum(map(int.bit_count, self._attempts)),
            "dead_on_purpose": sum(kind_of(number) in ERRORS for number in dead),
            "dead_of_faults": sum(kind_of(number) not in ERRORS for number in dead),
        }
        if not report.figures["finished"]:
            report.unfinished = report.unfinished or "No task was finished."
        return report
