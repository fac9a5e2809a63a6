"""One partition's batches, in order, and the rules for sending them again. No I/O and no clock.

Whatever is acknowledged was written once and in the order sent. The rules that keep it so:

- A broker remembers five batches, so only the first five in the queue are ever sent.
- A broker accepts any sequence from a producer that it does not know, so a second batch could overtake a refused first.
  Batches go one at a time until the present leader has lately acknowledged one.
- After a failure, nothing is sent until all that are in flight have come back.
- A batch that may have been written is only ever sent again unchanged, and only with idempotence.
- A batch that fails for good may leave a hole in the sequence. Those behind it go on under a new epoch, which also
  makes the broker refuse any old copy that is still on its way. In a transaction the epoch is the coordinator's to
  raise, so they fail too.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from skidway.client._errors import worth_retrying
from skidway.client._producer.batch import Batch
from skidway.wire.errors import Code, Fault

WINDOW = 5
RETRY_PAUSE = 0.025
_LONGEST_PAUSE = 0.25
_TRUST_LASTS = 30.0  # Far less than a broker's memory of an idle producer.
_LAST_EPOCH = 2**15 - 1
_SEQUENCES = 2**31
_OUT_OF_STEP = (Code.OUT_OF_ORDER_SEQUENCE, Code.STALE_PRODUCER_EPOCH)


class _Attempt(NamedTuple):
    request_id: int
    leader_epoch: int
    was_first: bool


class PartitionQueue:
    def __init__(self, idempotent: bool, on_finished: Callable[[Batch, int | None, Fault | None], None]) -> None:
        self.batches: deque[Batch] = deque()
        self.in_flight: dict[Batch, _Attempt] = {}
        self.retry_at = 0.0
        self.last_fault: Fault | None = None
        self.producer_id: int | None = None
        self.spent_producer_id: int | None = None  # One whose epochs have run out.
        self._idempotent = idempotent
        self._on_finished = on_finished
        self._epoch = self._sequence = 0
        self._failures = 0
        self._written: set[Batch] = set()  # Acknowledged, but behind one that is not.
        self._trusted_leader_epoch = -1
        self._trusted_at = -math.inf
        self._stalled = False
        self._hole = False
        self._transactional = False

    def join(self, producer_id: int, epoch: int) -> None:
        """Makes a new queue part of one transaction."""
        self.producer_id, self._epoch, self._transactional = producer_id, epoch, True

    @property
    def needs_producer_id(self) -> bool:
        return self._idempotent and self.producer_id is None

    def next_batch(self, now: float, leader_epoch: int) -> Batch | None:
        """The batch that may be sent now, if any."""
        if not self.in_flight:
            self._stalled = False
            if self._hole and self.batches and not self.batches[0].maybe_written:
                self._start_new_epoch()
        if self._stalled or now < self.retry_at or self.needs_producer_id:
            return None
        trusted = leader_epoch == self._trusted_leader_epoch and now - self._trusted_at < _TRUST_LASTS
        if self._hole or not trusted:
            return self.batches[0] if self.batches and not self.in_flight else None
        for batch in islice(self.batches, WINDOW):
            if not batch.finished and batch not in self.in_flight:
                return batch
        return None

    def sending(self, batch: Batch, request_id: int, leader_epoch: int) -> None:
        if self.producer_id is not None and batch.identity is None:
            batch.identity = self.producer_id, self._epoch, self._sequence
            self._sequence = (self._sequence + batch.count) % _SEQUENCES
        self.in_flight[batch] = _Attempt(request_id, leader_epoch, batch is self.batches[0])

    def awaits(self, batch: Batch, request_id: int) -> bool:
        attempt = self.in_flight.get(batch)
        return attempt is not None and attempt.request_id == request_id

    def acknowledged(self, batch: Batch, base_offset: int, now: float) -> None:
        attempt = self.in_flight.pop(batch)
        if not self._stalled:
            self._trusted_leader_epoch, self._trusted_at = attempt.leader_epoch, now
            self._failures, self.last_fault = 0, None
        self._written.add(batch)
        self._finish(batch, base_offset, None)
        self._fail_overtaken()

    def failed(self, batch: Batch, fault: Fault, now: float) -> None:
        attempt = self.in_flight.pop(batch)
        if not self._stalled:
            self._failures += 1
            self.retry_at = now + min(_LONGEST_PAUSE, RETRY_PAUSE * self._failures)
        self._stalled, self._trusted_at = True, -math.inf
        batch.maybe_written |= fault.code.outcome_unknown
        if fault.code is Code.STALE_PRODUCER_EPOCH and self._transactional:
            self.last_fault = Fault(Code.TRANSACTION_ABORTED, "the transaction has timed out or been aborted")
            self._finish(batch, None, self.last_fault)
        elif fault.code in _OUT_OF_STEP:
            if attempt.was_first:  # Otherwise it merely followed one that failed.
                self._hole = True
                if any(other.maybe_written for other in islice(self.batches, WINDOW)):
                    self._finish(batch, None, fault)
        else:
            self.last_fault = fault
            if not worth_retrying(fault) or (batch.maybe_written and not self._idempotent):
                self._finish(batch, None, fault)
        self._fail_overtaken()

    def give_up_first(self, fault: Fault) -> None:
        batch = self.batches[0]
        if self.in_flight.pop(batch, None) is not None:
            batch.maybe_written = self._stalled = True
            self._trusted_at = -math.inf
        self._finish(batch, None, fault)
        self._fail_overtaken()

    def start_afresh(self) -> None:
        """The topic was replaced, so its leader knows nothing of us."""
        self._hole = self._idempotent and self._sequence > 0
        self._trusted_at = -math.inf

    def _fail_overtaken(self) -> None:
        """Sending a refused batch again would put it after a later one that has been written."""
        while self._written and (first := self.batches[0]) not in self.in_flight and not first.maybe_written:
            cause = f" ({self.last_fault})" if self.last_fault else ""
            message = f"it was refused{cause} but later records were written, so a retry would change their order"
            self._finish(first, None, Fault(Code.OUT_OF_ORDER_SEQUENCE, message))

    def _start_new_epoch(self) -> None:
        if self._transactional:
            cause = self.last_fault or "the partition has lost its place in the transaction"
            while self.batches:
                self.give_up_first(Fault(Code.TRANSACTION_ABORTED, f"earlier records failed ({cause})"))
            return
        for batch in list(islice(self.batches, WINDOW)):
            if batch.maybe_written and not batch.finished:
                message = "its reply was lost and an earlier batch failed, so it cannot safely be sent again"
                self._finish(batch, None, Fault(Code.OUTCOME_UNKNOWN, message))
            batch.identity = None
        self._hole, self._trusted_at = False, -math.inf
        self._epoch, self._sequence = self._epoch + 1, 0
        if self._epoch > _LAST_EPOCH:
            self.spent_producer_id, self.producer_id, self._epoch = self.producer_id, None, 0

    def _finish(self, batch: Batch, base_offset: int | None, fault: Fault | None) -> None:
        batch.finished = True
        if fault is not None and batch.identity is not None:
            self._hole = True
        while self.batches and self.batches[0].finished:
            self._written.discard(self.batches.popleft())
        self._on_finished(batch, base_offset, fault)
