"""Judges the input and its copy against what the writer was told. Pure: it does no input or output.

Each record names its transaction and its place in it. Both topics are read after all writing has ended.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from skidway.client.cli.verify.report import Report

Outcome = Literal["committed", "aborted", "unknown"]
Topic = Literal["input", "copy"]

VIOLATIONS = {
    "lost": "records of a committed transaction that cannot be read",
    "aborted_read": "records of an aborted transaction that can be read",
    "torn": "transactions of unknown outcome that are there in part",
    "duplicated": "records that are in the input more than once",
    "repeated": "records that were copied more than once",
    "skipped": "records that were passed over by the copy",
    "zombie": "commits by a producer that had been replaced",
    "corrupt": "records that are not what was sent",
}


@dataclass(slots=True)
class _Transaction:
    outcome: Outcome
    seen: dict[Topic, bytearray]  # How often each record was read.


class Checker:
    def __init__(self, run_id: str, record_bytes: int) -> None:
        self.report = Report(VIOLATIONS)
        self._mark = f"verify-{run_id}".encode()
        self._record_bytes = record_bytes
        self._transactions: list[_Transaction] = []

    def issue(self, records: int) -> list[bytes]:
        """The values of the next transaction. Its outcome is unknown until `ended` says otherwise."""
        self._transactions.append(_Transaction("unknown", {"input": bytearray(records), "copy": bytearray(records)}))
        return [self._value(len(self._transactions) - 1, index) for index in range(records)]

    def ended(self, outcome: Outcome) -> None:
        self._transactions[-1].outcome = outcome

    def _value(self, number: int, index: int) -> bytes:
        return (b"%s %d %d " % (self._mark, number, index)).ljust(self._record_bytes, b".")

    def read(self, topic: Topic, value: bytes | None) -> None:
        try:
            number, index = map(int, (value or b"").split(b" ", 3)[1:3])
            if value == self._value(number, index) and min(number, index) >= 0:
                seen = self._transactions[number].seen[topic]
                seen[index] = min(seen[index] + 1, 2)
                return
        except (ValueError, IndexError):
            pass
        self.report.add("corrupt", f"the {topic} has {value!r:.60}")

    def finish(self, *, is_read: bool, is_copied: bool) -> Report:
        """Nothing is called missing from a topic that was not read to its end, or not copied to its end."""
        report = self.report
        for number, transaction in enumerate(self._transactions):
            written, copied, where = transaction.seen["input"], transaction.seen["copy"], f"transaction {number}"
            pairs, missing = list(zip(written, copied, strict=True)), written.count(0)
            report.add("duplicated", where, written.count(2))
            report.add("repeated", where, sum(copy > max(original, 1) for original, copy in pairs))
            if transaction.outcome == "aborted":
                report.add("aborted_read", where, sum(map(any, pairs)))
            elif is_read and transaction.outcome == "committed":
                report.add("lost", where, missing)
            elif is_read and missing < len(written):
                report.add("torn", where, missing > 0)
            elif is_read:
                report.add("aborted_read", where, len(copied) - copied.count(0))
            if is_read and is_copied:
                report.add("skipped", where, sum(original and not copy for original, copy in pairs))
        outcomes = [transaction.outcome for transaction in self._transactions]
        report.figures |= {f"transactions_{name}": outcomes.count(name) for name in ("committed", "aborted", "unknown")}
        report.figures["records_read"] = sum(sum(each.seen["input"]) for each in self._transactions)
        report.figures["records_copied"] = sum(sum(each.seen["copy"]) for each in self._transactions)
        if not report.figures["records_read"]:
            report.unfinished = report.unfinished or "No record was read back."
        return report
