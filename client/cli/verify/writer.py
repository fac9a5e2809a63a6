"""Writes the numbered records at a steady rate, and tells the checker how each send ends.

Each partition has its own bound on unacknowledged bytes, so one that stalls holds up neither the others nor the clock.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from skidway.client import BulkDelivery, DeliveryError, Producer, Receipt, SkidwayError
from skidway.client.cli.verify.checker import Checker

_TICK = 0.005
_UNACKNOWLEDGED_BYTES = 8 * 1024 * 1024
_RECORD_OVERHEAD = 64
# After a pause, no more than this many seconds' worth of records is sent to catch up.
_CATCH_UP = 1.0


@dataclass(frozen=True, slots=True)
class Plan:
    topic: str
    partitions: int
    record_bytes: int
    rate: int
    records: int | None
    duration: float | None

    def share_done(self, sent: int, seconds: float) -> float:
        return max(sent / (self.records or float("inf")), seconds / (self.duration or float("inf")))


class _Send(NamedTuple):
    first: int
    records: int
    sent_at: float
    delivery: BulkDelivery


class Writer:
    def __init__(self, producer: Producer, plan: Plan, checker: Checker) -> None:
        self.sent = 0
        self.errors: Counter[str] = Counter()
        self.first_error: str | None = None
        self._producer = producer
        self._plan = plan
        self._checker = checker
        self._pending: list[deque[_Send]] = [deque() for _ in range(plan.partitions)]
        self._window = max(1, _UNACKNOWLEDGED_BYTES // plan.partitions // (plan.record_bytes + _RECORD_OVERHEAD))
        self._room = [self._window] * plan.partitions
        self._turn = 0

    def run(self, stopped: Callable[[], bool], on_tick: Callable[[float, int], None]) -> None:
        """Returns once every send has an outcome. `on_tick` hears the share that is done and the records sent."""
        plan = self._plan
        started = last = time.monotonic()
        allowance = 1.0
        while not stopped():
            now = time.monotonic()
            done = plan.share_done(self.sent, now - started)
            if done >= 1:
                break
            allowance, last = min(allowance + (now - last) * plan.rate, plan.rate * _CATCH_UP + 1), now
            allowance -= self._send(min(int(allowance), plan.records - self.sent) if plan.records else int(allowance))
            on_tick(done, self.sent)
            time.sleep(_TICK)
            self._collect()
        while any(self._pending):
            time.sleep(_TICK)
            self._collect()
        with suppress(DeliveryError):  # Already counted, send by send.
            self._producer.flush()

    def _send(self, wanted: int) -> int:
        before = self.sent
        for remaining in range(self._plan.partitions, 0, -1):
            left = wanted - (self.sent - before)
            if not left:
                break
            partition, self._turn = self._turn, (self._turn + 1) % self._plan.partitions
            if records := min(self._room[partition], -(-left // remaining)):
                self._send_to(partition, records)
        return self.sent - before

    def _send_to(self, partition: int, records: int) -> None:
        first, values = self._checker.issue(partition, records)
        self.sent += records
        sent_at = time.monotonic()
        try:
            delivery = self._producer.send_many(self._plan.topic, values, partition=partition)
        except SkidwayError as error:
            self._failed(partition, first, records, error, sent_at)
        else:
            self._room[partition] -= records
            self._pending[partition].append(_Send(first, records, sent_at, delivery))

    def _collect(self) -> None:
        for partition, sends in enumerate(self._pending):
            while sends and sends[0].delivery.done():
                first, records, sent_at, delivery = sends.popleft()
                self._room[partition] += records
                for error, alike in groupby(delivery.outcomes(), lambda o: None if isinstance(o, Receipt) else o):
                    offsets = [outcome.offset if isinstance(outcome, Receipt) else None for outcome in alike]
                    if isinstance(error, SkidwayError):
                        self._failed(partition, first, len(offsets), error, sent_at)
                    else:
                        self._checker.acknowledged(partition, first, offsets, sent_at, time.monotonic())
                    first += len(offsets)

    def _failed(self, partition: int, first: int, records: int, error: SkidwayError, sent_at: float) -> None:
        self.errors[error.code or type(error).__name__] += records
        self.first_error = self.first_error or str(error)
        self._checker.failed(
            partition, first, records, "unknown" if error.outcome_unknown else "not_written", sent_at, time.monotonic()
        )
