"""What clients have done in transactions and what they were told, and the checks on what readers get.

An answer counts from the moment that a node gives it. Nothing but the replicas' agreement, and an operator's way out of
a hanging transaction, is judged once a log that transactions rest on was struck beyond the guarantee.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from skidway.coordinator.transactions import Transaction
from skidway.wire.batch import CONTROL, iter_batches
from skidway.wire.records import decode_records
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Violation


@dataclass(eq=False)
class Attempt:
    """One transaction, as its producer sees it."""

    transaction: Transaction
    records: list[Written] = field(default_factory=list)
    inputs: dict[int, range] = field(default_factory=dict)
    """For a copier: the offsets that it has worked on, by partition. It commits their ends."""
    may_commit: bool = False
    """Its producer has asked for that, and had not been fenced by then."""
    committed: bool | None = None
    """By a definite answer."""
    was_read: bool = False
    excused: bool = False
    """A late request of Kafka's first protocol may have ended it."""

    def __str__(self) -> str:
        return f"transaction {tuple(self.transaction)} of {[record.name.rstrip(b'.') for record in self.records]}"

    @property
    def took_effect(self) -> bool:
        return bool(self.committed or self.was_read)


@dataclass(eq=False)
class Written:
    attempt: Attempt
    ledger: Ledger
    name: bytes
    key: bytes | None
    offset: int | None = None
    """Once it is acknowledged."""
    was_passed_over: bool = False
    """By a reader of committed records."""


class History:
    def __init__(self, cluster: Cluster) -> None:
        self.attempts: list[Attempt] = []
        self.records_read = 0
        self._cluster = cluster
        self._records: dict[bytes, Written] = {}
        self._by_offset: dict[Ledger, dict[int, Written]] = defaultdict(dict)
        self._fenced_below: dict[int, int] = {}

    @property
    def is_promised(self) -> bool:
        ledgers = self._cluster.checker.ledgers.values()
        return not any(ledger.exposure.was_breached for ledger in ledgers if not ledger.is_plain)

    def violation(self, rule: str, attempt: Attempt, detail: str) -> None:
        if self.is_promised and not attempt.excused:
            raise Violation(rule, f"{attempt} {detail}")

    def begin(self, transaction: Transaction) -> Attempt:
        self.attempts.append(Attempt(transaction))
        return self.attempts[-1]

    def new_record(self, attempt: Attempt, ledger: Ledger, key: bytes | None, size: int = 8) -> Written:
        record = Written(attempt, ledger, (b"t%d" % next(self._cluster.serials)).ljust(size, b"."), key)
        self._records[record.name] = record
        attempt.records.append(record)
        return record

    def saw_init(self, transaction: Transaction) -> None:
        _, producer_id, epoch = transaction
        self._fenced_below[producer_id] = max(epoch, self._fenced_below.get(producer_id, 0))

    def saw_acknowledged(self, records: Iterable[Written], base_offset: int) -> None:
        for offset, record in enumerate(records, base_offset):
            if record.offset not in (None, offset) and not record.ledger.expires:
                self.violation("duplicate", record.attempt, f"has {record.name} at {record.offset} and {offset}")
            record.offset, self._by_offset[record.ledger][offset] = offset, record

    def asks_to_commit(self, attempt: Attempt) -> None:
        _, producer_id, epoch = attempt.transaction
        attempt.may_commit = epoch >= self._fenced_below.get(producer_id, 0)

    def saw_verdict(self, attempt: Attempt, committed: bool) -> None:
        known = True if attempt.took_effect else attempt.committed if attempt.may_commit else False
        if known not in (None, committed):
            self.violation("false verdict", attempt, f"was reported as {'committed' if committed else 'aborted'}")
        attempt.committed = committed

    def decode(self, ledger: Ledger, batches: bytes, from_offset: int) -> dict[int, Written]:
        """By offset, as the first release's client decodes them."""
        found = {}
        for position, header in iter_batches(batches):
            for record in decode_records(batches[position : position + header.size], from_offset=from_offset):
                if header.attributes & CONTROL:
                    raise Violation(
                        "visible marker", f"{ledger}: the one at offset {record.offset} is read as a record"
                    )
                if record.value not in self._records or self._records[record.value].ledger is not ledger:
                    raise Violation("foreign record", f"{ledger}: nobody sent {record} there")
                found[record.offset] = self._records[record.value]
        return found

    def saw_read(self, ledger: Ledger, found: dict[int, Written], offsets: range) -> None:
        """A reader of committed records got these, and no others, from these offsets."""
        self.records_read += len(found)
        for offset, record in found.items():
            attempt = record.attempt
            if not attempt.may_commit:
                self.violation("aborted read", attempt, f"was never committed, and offset {offset} of {ledger} is read")
            if attempt.committed is False:
                self.violation("false verdict", attempt, f"was reported as aborted, and {ledger} shows {record.name}")
            if offset != record.offset and not ledger.expires:
                self.violation("duplicate", attempt, f"has {record.name} at {record.offset} and {offset}")
            attempt.was_read = True
        if not ledger.topic.config.compacts:
            for offset in offsets:
                if offset not in found and (record := self._by_offset[ledger].get(offset)):
                    record.was_passed_over = True

    def check_whole(self, ledger: Ledger, shown: dict[int, Written], stored: set[Written], start_offset: int) -> None:
        """`shown` is all that can be read at rest, and `stored` has the aborted records too."""
        visible = set(shown.values())
        newest = {record.key: offset for offset, record in sorted(shown.items())}
        for record in self._by_offset[ledger].values():
            attempt = record.attempt
            is_gone = record.offset < start_offset and ledger.expires
            is_replaced = ledger.topic.config.compacts and newest.get(record.key, -1) > record.offset
            is_missing = record.was_passed_over or not (record in visible or is_gone or is_replaced)
            if is_missing and attempt.took_effect:
                rule = "torn transaction" if record in stored and attempt.was_read else "lost write"
                self.violation(rule, attempt, f"took effect, but {record.name} cannot be read from {ledger}")

    def check_copied(self, commits: dict[int, int]) -> None:
        """Each input before a partition's commit has been copied exactly once, and none after it."""
        for partition in sorted({partition for attempt in self.attempts for partition in attempt.inputs}):
            attempts = [attempt for attempt in self.attempts if partition in attempt.inputs]
            if any(attempt.excused for attempt in attempts):
                continue
            ends = {0, *(a.inputs[partition].stop for a in attempts if a.took_effect or _may_be_unseen(a))}
            reached, commit = 0, commits.get(partition, 0)
            for attempt in sorted((a for a in attempts if a.took_effect), key=lambda a: a.inputs[partition].start):
                inputs = attempt.inputs[partition]
                if inputs.start < reached:
                    self.violation("repeated input", attempt, f"copied {inputs} of partition {partition} again")
                if inputs.start not in ends:
                    self.violation("torn transaction", attempt, f"began at {inputs.start}, a commit without output")
                reached = inputs.stop
            if commit < reached or commit not in ends:
                detail = f"left partition {partition} with commit {commit}, and the output reaches {reached}"
                self.violation("torn transaction", attempts[-1], detail)


def _may_be_unseen(attempt: Attempt) -> bool:
    """Whether it may have committed although nobody has read it, as its records can have been deleted since."""
    may_be_gone = all(record.ledger.expires or record.ledger.topic.config.compacts for record in attempt.records)
    return attempt.may_commit and attempt.committed is None and may_be_gone
