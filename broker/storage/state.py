"""All that is known about a log besides its batches, and the `state` file that saves it.

The file describes only bytes that were synced before it was written, and it decides which segment files belong to
the log. So replacing it is the single step that commits a truncation, a retention or a compaction, and recovery reads
only the batches that came after it.

`LogState` is the one owner of this state: other modules read its fields, and change them only through its methods. What
is derived from the batches (epochs, producers, transactions) must be handled in five places, all here: `note_batch`,
`_forget_from`, `reset`, `snapshot` and `decode`.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from skidway.broker.storage.abort_index import Aborted, AbortIndex
from skidway.broker.storage.epochs import Epochs
from skidway.broker.storage.layout import LogName
from skidway.broker.storage.producers import Producers
from skidway.broker.storage.scan import Batch, Hole, replay
from skidway.broker.storage.segment import Mark, Segment
from skidway.broker.storage.transactions import Transactions
from skidway.wire.batch import CONTROL, TRANSACTIONAL, BatchHeader, Bytes

_NUMBERS = ("start_offset", "high_watermark", "purged_below", "compacted_below", "cuts", "serial")
_SEGMENT_FIELDS = (
    "base_offset",
    "next_offset",
    "size",
    "max_timestamp",
    "first_write_ms",
    "last_write_ms",
    "version",
    "indexed_position",
    "stored_marks",
    "purge_due_ms",
    "held_tombstone",
)
_segment_row = attrgetter(*_SEGMENT_FIELDS)
_base_offset = attrgetter("base_offset")
_ABORTS_BEFORE_SAVING = 1024
_TRANSACTIONS_FORMAT = 2  # The first release would serve aborted records, so it must refuse such a log.


class Damage(NamedTuple):
    """Offsets that cannot be read. Good records resume at `end_offset`."""

    start_offset: int
    end_offset: int


class CutPoint(NamedTuple):
    """Where a segment is to end: after its first `marks` index entries, the last of them `mark`, and then `kept`."""

    segment_base: int
    marks: int
    mark: Mark
    kept: Sequence[Batch | Hole]


class Rescanned(NamedTuple):
    """What the batches say of transactions, from the segment that begins at `from_offset` to the end of the log."""

    from_offset: int
    transactions: Transactions
    aborted: Sequence[Aborted]
    open_from: Mapping[int, int | None]  # By the base offset of each segment that has batches.


class PendingSave(NamedTuple):
    """A snapshot on its way to the state file, and what is settled once it is there."""

    snapshot: dict[str, Any]
    segments: list[Segment]
    obsolete_count: int
    unsaved_bytes: int

    @property
    def format(self) -> int:
        return _TRANSACTIONS_FORMAT if "transactions" in self.snapshot else 1


@dataclass(eq=False, slots=True)
class LogState:
    name: LogName
    segments: list[Segment]  # Never empty. Each begins where the last ends, and the last is the one written to.
    start_offset: int = 0
    high_watermark: int = 0
    purged_below: int = 0
    compacted_below: int = 0
    cuts: int = 0  # Rises whenever offsets may be reused, which voids whatever was learnt or begun before.
    serial: int = 0  # The source of unique file names.
    epochs: Epochs = field(default_factory=Epochs)
    producers: Producers = field(default_factory=Producers)
    transactions: Transactions = field(default_factory=Transactions)
    damage: list[Damage] = field(default_factory=list)
    obsolete: list[Segment] = field(default_factory=list)  # Their files must stay until the state is next saved.
    reshaped: bool = False  # Changed since it was saved, in a way that replaying batches would not repeat.
    unsaved_bytes: int = 0
    rewrites: int = 0  # Rises with each compacted segment and each new damage. Not saved.

    @classmethod
    def empty(cls, name: LogName, offset: int = 0, cuts: int = 0) -> LogState:
        return cls(name, [Segment(name.directory, offset, offset)], offset, offset, cuts=cuts)

    @property
    def end_offset(self) -> int:
        return self.segments[-1].next_offset

    @property
    def stable_offset(self) -> int:
        """The last stable offset: every transaction below it is decided, and its marker cannot be lost."""
        first_unstable = self.transactions.first_unstable
        return self.high_watermark if self.high_watermark <= first_unstable else max(first_unstable, self.start_offset)

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def segment_number(self, offset: int) -> int:
        """The place in `segments` of the one that holds `offset`."""
        return max(0, bisect_right(self.segments, offset, key=_base_offset) - 1)

    def holds(self, segment: Segment) -> bool:
        return self.segments[self.segment_number(segment.base_offset)] is segment

    def view(self, segment: Segment) -> LogState:
        """A log of this one segment that shares nothing mutable, so another thread can read it."""
        epochs = Epochs(self.epochs.entries)
        return LogState(self.name, [segment.copy()], self.start_offset, epochs=epochs, damage=self.damage[:])

    # The end of the log.

    def begin_epoch(self, epoch: int) -> int:
        return max(self.epochs.begin(epoch, self.end_offset), self.start_offset)

    def set_high_watermark(self, offset: int) -> None:
        self.high_watermark = max(self.start_offset, min(offset, self.segments[-1].next_offset))
        if self.transactions.ending:
            self._index_aborts()

    def add_segment(self, base_offset: int) -> None:
        open_from = self.transactions.first_open
        self.segments.append(Segment(self.name.directory, base_offset, base_offset, open_from=open_from))
        self.reshaped = True

    def skip_to_segment(self, base_offset: int) -> None:
        """The batches in between were deleted, with any markers among them."""
        self.transactions.lose_track(base_offset)
        self.add_segment(base_offset)

    def note_batch(self, header: BatchHeader, batch: Bytes, epoch: int, now_ms: int) -> None:
        """Accounts for a batch written at the end of the log."""
        segment = self.segments[-1]
        base_offset = segment.next_offset
        if not segment.size:
            segment.first_write_ms = now_ms
        segment.last_write_ms = max(segment.last_write_ms, now_ms)
        segment.note(header.size, base_offset + header.last_offset_delta + 1, header.max_timestamp)
        self.epochs.note_batch(epoch, base_offset)
        if header.producer_id >= 0:
            if header.attributes & TRANSACTIONAL:
                self.transactions.note_batch(header, batch, base_offset, now_ms)
            if not header.attributes & CONTROL:  # Under Kafka's first protocol, sequences run on across markers.
                self.producers.note_batch(header, base_offset, now_ms, self.transactions.open)
        self.unsaved_bytes += header.size

    def note_lost_batches(self, hole: Hole, epochs: Iterable[tuple[int, int]], now_ms: int) -> None:
        """Accounts for damage at the end of the log. `epochs` are those on record, which may have begun within it."""
        end_offset = hole.end_offset or 0
        doubtful_from = self.transactions.lose_track(end_offset)
        self.note_damage(hole.offset if doubtful_from is None else doubtful_from, end_offset)
        replay(self.segments[-1], hole)
        self.segments[-1].last_write_ms = max(self.segments[-1].last_write_ms, now_ms)
        for epoch, first_offset in epochs:
            if hole.offset <= first_offset < end_offset:
                self.epochs.note_batch(epoch, first_offset)

    def expire_producers(self, now_ms: int) -> None:
        self.producers.expire(now_ms, self.transactions.open)
        if self.transactions.markers:
            self.transactions.expire(now_ms)

    # Transactions.

    def _index_aborts(self) -> None:
        for entry in self.transactions.settle(self.high_watermark):
            if entry.marker_offset >= self.segments[0].base_offset:
                segment = self.segments[self.segment_number(entry.marker_offset)]
                self.reshaped |= segment.note_abort(entry) >= _ABORTS_BEFORE_SAVING

    def replace_aborts(self, segment: Segment, aborted: Iterable[Aborted]) -> None:
        """With those of a rescan. The next save stores them."""
        segment.aborts = segment.aborts and AbortIndex()  # One that had a file stays, so that the file is removed.
        end_offset = min(segment.next_offset, self.transactions.first_unsettled_marker)
        for entry in aborted:
            if segment.base_offset <= entry.marker_offset < end_offset:
                segment.note_abort(entry)
        self.reshaped = True

    def adopt(self, rescanned: Rescanned) -> None:
        self.transactions.adopt(rescanned.transactions, rescanned.from_offset)
        for segment in self.segments[self.segment_number(rescanned.from_offset) :]:
            segment.open_from = rescanned.open_from.get(segment.base_offset, self.transactions.first_open)
            self.replace_aborts(segment, rescanned.aborted)

    # Dates that a wrong clock gave.

    def undo_future_dates(self, now_ms: int) -> None:
        """Otherwise one write under a clock that was years ahead would keep its segment, and all after, for years."""
        for segment in self.segments:
            segment.first_write_ms = min(segment.first_write_ms, now_ms)
            segment.last_write_ms = min(segment.last_write_ms, now_ms)

    def redate_from(self, offset: int, now_ms: int) -> None:
        for segment in self.segments[self.segment_number(offset) :]:
            segment.last_write_ms = max(segment.last_write_ms, now_ms)
        self.reshaped = True

    # Damage and indexes.

    def note_damage(self, start_offset: int, end_offset: int) -> bool:
        """Returns whether it is news."""
        found = Damage(max(start_offset, self.start_offset), end_offset)
        if found.start_offset >= end_offset or any(a <= found.start_offset and end_offset <= b for a, b in self.damage):
            return False
        merged: list[Damage] = []
        for damage in sorted([*self.damage, found]):
            if merged and damage.start_offset <= merged[-1].end_offset:
                merged[-1] = Damage(merged[-1].start_offset, max(merged[-1].end_offset, damage.end_offset))
            else:
                merged.append(damage)
        self.damage = merged
        self.reshaped = True
        self.rewrites += 1
        return True

    def disown_epochs_after(self, epoch: int) -> bool:
        """Calls damaged all from the first batch of a later epoch. Returns whether there was one."""
        first_offset = next((offset for later, offset in self.epochs.entries if later > epoch), None)
        if first_offset is None:
            return False
        self.note_damage(first_offset, self.end_offset)
        self.epochs.cut_from(first_offset)
        self.reshaped = True
        return True

    def take_damage(self) -> list[Damage]:
        """Forgets the damage, for recovery to look for it again: an operator may have restored the file."""
        damage = self.damage
        self._keep_damage([])
        self.reshaped |= bool(damage)
        return damage

    def _keep_damage(self, remaining: list[Damage]) -> None:
        if len(remaining) < len(self.damage):
            self.compacted_below = 0  # Compaction has been passing over the damaged segment and all before it.
        self.damage = remaining

    def replace_index(self, segment: Segment, measured: Segment) -> None:
        """With that of a segment made by walking the same file. The next save stores it."""
        segment.stored_marks, segment.unstored_marks = 0, measured.unstored_marks
        segment.indexed_position = measured.indexed_position
        self.reshaped = True

    # The start of the log.

    def raise_start(self, offset: int) -> None:
        self.reshaped |= offset > self.start_offset
        self.start_offset = offset
        self.high_watermark = max(self.high_watermark, offset)
        self._index_aborts()
        self.epochs.drop_before(offset)
        self._keep_damage([Damage(max(start, offset), end) for start, end in self.damage if end > offset])

    def drop_segments_before_start(self) -> None:
        if count := self.segment_number(self.start_offset):
            self.obsolete += self.segments[:count]
            del self.segments[:count]
            self.reshaped = True

    # Cuts. After any of these the files hold batches that the state has dropped, until the state is saved.

    def note_cut(self) -> None:
        self.cuts += 1

    def cut(self, offset: int, point: CutPoint | None) -> None:
        """Drops the batch that holds `offset` and all after it. There is no `point` if that is before the start."""
        end_offset = offset
        if point is not None:
            number = self.segment_number(point.segment_base)
            segment = self.segments[number]
            segment.rewind(point.marks, point.mark)
            for item in point.kept:
                replay(segment, item)
            self.obsolete += self.segments[number + 1 :]
            del self.segments[number + 1 :]
            end_offset = segment.next_offset
        self._forget_from(end_offset)
        if end_offset < self.start_offset:
            self._restart_at(min(offset, self.start_offset))

    def cut_to_file(self, items: Iterable[Batch | Hole]) -> None:
        """The last segment's file is shorter than was recorded, and holds only these."""
        segment = self.segments[-1]
        segment.rewind(0, segment.start)
        for item in items:
            if isinstance(item, Hole):
                if item.end_offset is None:
                    break
                self.note_damage(item.offset, item.end_offset)
            replay(segment, item)
        self._forget_from(segment.next_offset)

    def reset(self, offset: int, purged_below: int, *, keep_producers: bool = False) -> None:
        self._restart_at(offset)
        self.epochs, self.purged_below = Epochs(), purged_below
        if not keep_producers:
            self.producers = Producers()

    def lower_purged_below(self, offset: int) -> None:
        self.cuts += 1
        self.purged_below = offset

    def begin_before_start(self, segment: Segment) -> None:
        """Gives an empty log a new segment, whose first batch will hold the log's start somewhere in its middle."""
        self._forget_from(segment.base_offset)
        self._restart_at(self.start_offset)
        self.segments = [segment]

    def _forget_from(self, offset: int) -> None:
        """Undoes what the batches from `offset` on contributed. The caller sees to the segments."""
        self.cuts += 1
        self.epochs.cut_from(offset)
        self.producers.cut_from(offset)
        self.transactions.cut_from(offset)
        self.high_watermark = max(self.start_offset, min(self.high_watermark, offset))
        self.compacted_below = min(self.compacted_below, offset)
        self._keep_damage([Damage(start, min(end, offset)) for start, end in self.damage if start < offset])

    def _restart_at(self, offset: int) -> None:
        """Replaces all segments with an empty one. It is staged, as an old file may have its name."""
        self.cuts += 1
        self.obsolete += self.segments
        self.segments = [Segment(self.name.directory, offset, offset, version=self.next_serial(), staged=True)]
        self.start_offset = self.high_watermark = self.compacted_below = offset
        self.damage, self.transactions = [], Transactions()

    # Compaction.

    def replace_segments(self, sources: Sequence[Segment], compacted: Segment) -> None:
        first = self.segment_number(compacted.base_offset)
        self.segments[first : first + len(sources)] = [compacted]
        self.obsolete += sources
        self.reshaped = True
        self.rewrites += 1

    def note_purge(self, below_offset: int) -> None:
        self.purged_below = max(self.purged_below, below_offset)

    def note_tombstones(self, segment: Segment, purge_due_ms: int | None, first_held: int | None) -> None:
        segment.purge_due_ms, segment.held_tombstone = purge_due_ms, first_held
        self.reshaped = True

    def note_compacted(self, below_offset: int) -> None:
        self.compacted_below = below_offset
        self.reshaped = True

    # Saving.

    def add_obsolete(self, base_offset: int) -> None:
        self.obsolete.append(Segment(self.name.directory, base_offset, base_offset))

    def forget_obsolete(self, segment: Segment) -> None:
        """Its files are gone."""
        self.obsolete.remove(segment)

    def begin_save(self) -> PendingSave:
        self.reshaped = False
        return PendingSave(self.snapshot(), self.segments[:], len(self.obsolete), self.unsaved_bytes)

    def end_save(self, pending: PendingSave, *, saved: bool) -> None:
        if saved:
            self.unsaved_bytes -= pending.unsaved_bytes
        else:
            self.reshaped = True

    def snapshot(self) -> dict[str, Any]:
        """A copy that shares nothing mutable, so another thread can encode it."""
        snapshot = {
            **{name: getattr(self, name) for name in _NUMBERS},
            "segment_fields": _SEGMENT_FIELDS,
            "segments": [_segment_row(segment) for segment in self.segments],
            "epochs": list(self.epochs.entries),
            "producers": self.producers.to_stored(),
            "damage": list(self.damage),
        }
        if self.transactions:
            snapshot["transactions"] = self.transactions.to_stored()
            snapshot["segment_transactions"] = [(s.open_from, s.aborts and s.aborts.to_stored()) for s in self.segments]
        return snapshot

    @classmethod
    def decode(cls, name: LogName, payload: bytes) -> LogState:
        stored = json.loads(payload)
        rows = (dict(zip(stored["segment_fields"], row, strict=True)) for row in stored["segments"])
        state = cls(
            name,
            [Segment(name.directory, **row) for row in rows],
            epochs=Epochs(stored["epochs"]),
            producers=Producers.from_stored(stored["producers"]),
            damage=[Damage(*pair) for pair in stored["damage"]],
            **{number: stored[number] for number in _NUMBERS},
        )
        if "transactions" in stored:
            state.transactions = Transactions.from_stored(stored["transactions"])
            for segment, (open_from, aborts) in zip(state.segments, stored["segment_transactions"], strict=True):
                segment.open_from, segment.aborts = open_from, aborts and AbortIndex.from_stored(aborts)
        return state


def encode(snapshot: object) -> bytes:
    return json.dumps(snapshot, separators=(",", ":")).encode() + b"\n"
