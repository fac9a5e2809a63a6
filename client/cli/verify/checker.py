"""Judges what was read against what was sent. Pure: it takes events and their times, and does no input or output.

Records are numbered from 0 in each partition. They are read twice: by a live reader while they are written, and by a
final one afterwards. Reads may be reported before the acknowledgement of the same record, so the comparisons wait for
the report. Nothing is called lost in a partition that the final reader could not finish.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from skidway.client.cli.verify.runs import Runs

Reader = Literal["live", "final"]
Outcome = Literal["not_written", "unknown"]

VIOLATIONS = {
    "lost": "acknowledged or read once, and gone at the end",
    "duplicated": "read more than once by one reader",
    "reordered": "read after a record that was sent later",
    "moved": "at another offset than acknowledged or first read",
    "skipped": "in the log, but passed over by the live reader",
    "phantom": "in the log, though reported as not written",
    "corrupt": "not what was sent",
}
_EXAMPLES = 5


@dataclass(frozen=True, slots=True)
class Findings:
    sent: int
    acknowledged: int
    not_written: int
    unknown: int
    unknown_found: int
    read_live: int
    read_final: int
    unfinished_partitions: list[int]
    violations: dict[str, int]
    examples: list[str]
    longest_stall: float
    longest_stall_partition: int | None

    @property
    def verdict(self) -> Literal["passed", "violated", "inconclusive"]:
        if any(self.violations.values()):
            return "violated"
        return "inconclusive" if self.unfinished_partitions or not self.read_final else "passed"


@dataclass(slots=True)
class _Reading:
    first_seen: Runs = field(default_factory=Runs)
    late: Runs = field(default_factory=Runs)
    next_number: int = 0
    next_offset: int = 0


@dataclass(slots=True)
class _Partition:
    sent: int = 0
    acknowledged: Runs = field(default_factory=Runs)
    not_written: Runs = field(default_factory=Runs)
    unknown: Runs = field(default_factory=Runs)
    live: _Reading = field(default_factory=_Reading)
    final: _Reading = field(default_factory=_Reading)
    duplicated: Runs = field(default_factory=Runs)
    corrupt_offsets: Runs = field(default_factory=Runs)
    finished: bool = False
    last_progress: float | None = None
    failing_since: float | None = None
    longest_stall: float = 0.0


class Checker:
    def __init__(self, run_id: str, partitions: int, record_bytes: int, *, shared_topic: bool = False) -> None:
        """In a shared topic, records without this run's mark are somebody else's; otherwise they are corrupt."""
        self._mark = f"verify-{run_id} ".encode()
        self._record_bytes = record_bytes
        self._shared_topic = shared_topic
        self._partitions = [_Partition() for _ in range(partitions)]

    def issue(self, partition: int, count: int) -> tuple[int, list[bytes]]:
        """Number the next records of a partition. Gives the first number and the values to send."""
        state = self._partitions[partition]
        first = state.sent
        state.sent += count
        return first, [self._value(partition, number) for number in range(first, state.sent)]

    def acknowledged(
        self, partition: int, first: int, offsets: Iterable[int | None], sent_at: float, now: float
    ) -> None:
        """An offset of None, as with acks=0, promises nothing: that record's outcome is unknown."""
        state = self._partitions[partition]
        for number, offset in enumerate(offsets, first):
            if offset is None:
                state.unknown.add(number, number + 1)
            else:
                state.acknowledged.add(number, number + 1, offset - number)
        self._waited(state, sent_at, now)
        state.last_progress, state.failing_since = now, None

    def failed(self, partition: int, first: int, count: int, outcome: Outcome, sent_at: float, now: float) -> None:
        state = self._partitions[partition]
        (state.unknown if outcome == "unknown" else state.not_written).add(first, first + count)
        if state.failing_since is None:
            state.failing_since = sent_at
        self._waited(state, sent_at, now)

    def read(self, reader: Reader, partition: int, offset: int, value: bytes | None) -> None:
        state = self._partitions[partition]
        reading = state.live if reader == "live" else state.final
        reading.next_offset = max(reading.next_offset, offset + 1)
        number = self._number(partition, value)
        if number is None or number >= state.sent:
            if not self._shared_topic or (value or b"").startswith(self._mark):
                state.corrupt_offsets.add(offset, offset + 1)
            return
        if number >= reading.next_number:
            reading.next_number = number + 1
        elif reading.first_seen.shift_of(number) is not None:
            state.duplicated.add(number, number + 1)
            return
        else:
            reading.late.add(number, number + 1)
        reading.first_seen.add(number, number + 1, offset - number)

    def finished(self, partition: int) -> None:
        """The final reader has reached the end of this partition."""
        self._partitions[partition].finished = True

    def promised_end(self, partition: int) -> int:
        """The offset that the log must reach, going by the acknowledgements and the live reader."""
        state = self._partitions[partition]
        return max(state.live.next_offset, max((stop + shift for _, stop, shift in state.acknowledged), default=0))

    def findings(self) -> Findings:
        states = self._partitions
        violations = dict.fromkeys(VIOLATIONS, 0)
        examples: dict[str, list[str]] = {kind: [] for kind in VIOLATIONS}
        for partition, state in enumerate(states):
            for kind, runs in _violations(state).items():
                violations[kind] += runs.total()
                for start, stop, _ in runs:
                    if len(examples[kind]) == _EXAMPLES:
                        break
                    examples[kind].append(_example(kind, partition, state, start, stop))
        slowest = max(range(len(states)), key=lambda partition: states[partition].longest_stall)
        return Findings(
            sent=sum(state.sent for state in states),
            acknowledged=sum(state.acknowledged.total() for state in states),
            not_written=sum(state.not_written.total() for state in states),
            unknown=sum(state.unknown.total() for state in states),
            unknown_found=sum(_common(state.unknown, state.final.first_seen).total() for state in states),
            read_live=sum(state.live.first_seen.total() for state in states),
            read_final=sum(state.final.first_seen.total() for state in states),
            unfinished_partitions=[partition for partition, state in enumerate(states) if not state.finished],
            violations=violations,
            examples=[example for kind in VIOLATIONS for example in examples[kind]],
            longest_stall=states[slowest].longest_stall,
            longest_stall_partition=slowest if states[slowest].longest_stall else None,
        )

    @staticmethod
    def _waited(state: _Partition, sent_at: float, now: float) -> None:
        """A stall is time in which a partition had something to acknowledge and did not. A failure does not end it."""
        since = sent_at if state.failing_since is None else state.failing_since
        if state.last_progress is not None:
            since = max(since, state.last_progress)
        state.longest_stall = max(state.longest_stall, now - since)

    def _value(self, partition: int, number: int) -> bytes:
        head = b"%s%d %d " % (self._mark, partition, number)
        filler = b"%08x" % zlib.crc32(head)
        return (head + filler * (self._record_bytes // 8 + 1))[: max(self._record_bytes, len(head) + 8)]

    def _number(self, partition: int, value: bytes | None) -> int | None:
        parts = (value or b"").split(b" ", 3)
        if len(parts) < 4 or not parts[2].isdigit() or len(parts[2]) > 18:
            return None
        number = int(parts[2])
        return number if value == self._value(partition, number) else None


def _violations(state: _Partition) -> dict[str, Runs]:
    live, final = state.live.first_seen, state.final.first_seen
    found = {kind: Runs() for kind in VIOLATIONS} | {"duplicated": state.duplicated, "corrupt": state.corrupt_offsets}
    if state.finished:
        _add_missing(found["lost"], state.acknowledged, final)
        _add_missing(found["lost"], live, final)
    for reading in (state.live, state.final):
        # A send that was reported as failed has no promised place in the order.
        _add_missing(found["reordered"], reading.late, state.unknown)
        for start, stop, _ in _common(state.not_written, reading.first_seen):
            found["phantom"].add(start, stop)
    for earlier, later in ((state.acknowledged, live), (state.acknowledged, final), (live, final)):
        for start, stop, shift in earlier:
            for low, high, other_shift in later.within(start, stop):
                if shift != other_shift:
                    found["moved"].add(low, high)
    for start, stop, shift in final:
        for low, high in live.gaps(start, min(stop, state.live.next_offset - shift)):
            found["skipped"].add(low, high)
    return found


def _add_missing(result: Runs, wanted: Runs, present: Runs) -> None:
    for start, stop, _ in wanted:
        for low, high in present.gaps(start, stop):
            result.add(low, high)


def _common(one: Runs, other: Runs) -> Runs:
    result = Runs()
    for start, stop, _ in one:
        for low, high, _ in other.within(start, stop):
            result.add(low, high)
    return result


def _example(kind: str, partition: int, state: _Partition, start: int, stop: int) -> str:
    span = f" {start}" if stop == start + 1 else f"s {start} to {stop - 1}"
    if kind == "corrupt":
        return f"corrupt: partition {partition}, offset{span}"
    sightings = (
        ("acknowledged", state.acknowledged),
        ("read live", state.live.first_seen),
        ("read at the end", state.final.first_seen),
    )
    places = [
        f"{how} at offset {start + shift}" for how, runs in sightings if (shift := runs.shift_of(start)) is not None
    ]
    return f"{kind}: partition {partition}, record{span} ({', '.join(places)})"
