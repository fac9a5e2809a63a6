"""What each idempotent producer last wrote to a log, so that a retried batch is stored once and a gap is refused.

A producer has at most five batches in flight, and those five are matched against retries. Twice as many are kept, so
that truncation is undone in memory with no scan of the log: if all ten are cut away, some had been acknowledged, and
the producer is forgotten until the records come back from the leader.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from skidway.wire.batch import LOG_APPEND_TIME, BatchHeader
from skidway.wire.errors import Code, Fault

EXPIRY_MS = 86_400_000
MAX_PRODUCERS = 10_000
_IN_FLIGHT = 5
_REMEMBERED = 2 * _IN_FLIGHT
_SEQUENCES = 2**31


class Written(NamedTuple):
    epoch: int
    first_sequence: int
    last_offset_delta: int
    base_offset: int
    arrived_ms: int
    append_time_ms: int | None = None
    """Of a batch with LogAppendTime, for the answer to a retry."""


class SequenceRule(NamedTuple):
    first: int | None = None
    """Where a producer that the log does not know must begin. None: at 0 in a new log, and anywhere in another."""
    gaps: bool = False
    """A batch's sequence need only be above that of the one before."""


USUAL_SEQUENCES = SequenceRule()


class Producers:
    """`in_transaction` holds those that have a transaction open, which are never forgotten."""

    def __init__(self) -> None:
        # The producer that has been idle longest comes first. Histories are immutable, so a shallow copy is a snapshot.
        self._histories: dict[int, tuple[Written, ...]] = {}

    def check(self, header: BatchHeader, log_is_new: bool, rule: SequenceRule = USUAL_SEQUENCES) -> int | None:
        """The base offset of the original if the batch is a retry, or None if it may be appended; else raises."""
        history = self._histories.get(header.producer_id)
        if history is None:
            # On a new log, a later batch can only have overtaken the first, which could then never be written.
            expected = (0 if log_is_new else header.base_sequence) if rule.first is None else rule.first
        else:
            last = history[-1]
            if header.producer_epoch < last.epoch:
                raise Fault(
                    Code.STALE_PRODUCER_EPOCH,
                    f"producer {header.producer_id} sent epoch {header.producer_epoch} after epoch {last.epoch}; "
                    "this try was refused: get a new producer id",
                )
            same_epoch = header.producer_epoch == last.epoch
            expected = (last.first_sequence + last.last_offset_delta + 1) % _SEQUENCES if same_epoch else 0
            if rule.gaps:
                expected = max(header.base_sequence, last.first_sequence + 1 if same_epoch else 0)
            if header.base_sequence != expected:
                identity = (header.producer_epoch, header.base_sequence, header.last_offset_delta)
                for written in history[-_IN_FLIGHT:]:
                    if written[:3] == identity:
                        return written.base_offset
        if header.base_sequence != expected:
            raise Fault(
                Code.OUT_OF_ORDER_SEQUENCE,
                f"producer {header.producer_id} sent sequence {header.base_sequence} where {expected} is next; "
                "this try was refused: send batches in order, with at most five in flight",
            )
        return None

    def append_time(self, producer_id: int, base_offset: int) -> int | None:
        """Of an original that `check` has found."""
        return next(w.append_time_ms for w in self._histories[producer_id] if w.base_offset == base_offset)

    def note_batch(self, header: BatchHeader, base_offset: int, now_ms: int, in_transaction: Container[int]) -> None:
        histories = self._histories
        written = Written(header.producer_epoch, header.base_sequence, header.last_offset_delta, base_offset, now_ms)
        if header.attributes & LOG_APPEND_TIME:
            written = written._replace(append_time_ms=header.max_timestamp)
        histories[header.producer_id] = (*histories.pop(header.producer_id, ())[1 - _REMEMBERED :], written)
        if len(histories) > MAX_PRODUCERS:
            histories.pop(next((producer for producer in histories if producer not in in_transaction), -1), None)

    def cut_from(self, offset: int) -> None:
        kept = (
            (producer, tuple(written for written in history if written.base_offset < offset))
            for producer, history in self._histories.items()
        )
        self._histories = dict(sorted((item for item in kept if item[1]), key=lambda item: item[1][-1].base_offset))

    def expire(self, now_ms: int, in_transaction: Container[int]) -> None:
        expired = []
        for producer, history in self._histories.items():
            if now_ms - history[-1].arrived_ms < EXPIRY_MS:
                break
            if producer not in in_transaction:
                expired.append(producer)
        for producer in expired:
            del self._histories[producer]

    def latest(self) -> dict[int, Written]:
        return {producer: history[-1] for producer, history in self._histories.items()}

    def retriable_offsets(self) -> set[int]:
        """The base offsets of the batches that a producer might still send again."""
        return {written.base_offset for history in self._histories.values() for written in history[-_IN_FLIGHT:]}

    def to_stored(self) -> list[Any]:
        """A row has no append time unless its batch has, because the first release cannot read one."""
        return [
            (producer, [row[:-1] if row.append_time_ms is None else row for row in history])
            for producer, history in self._histories.items()
        ]

    @classmethod
    def from_stored(cls, stored: list[Any]) -> Producers:
        producers = cls()
        producers._histories = {producer: tuple(Written(*row) for row in history) for producer, history in stored}
        return producers
