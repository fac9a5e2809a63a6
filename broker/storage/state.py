"""All that is known about a log besides its batches, and the `state` file that saves it.

The file describes only bytes that were synced before it was written, and it decides which segment files belong to
the log. So replacing it is the single step that commits a truncation, a retention or a compaction, and recovery reads
only the batches that came after it.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from skidway.broker.storage.epochs import Epochs
from skidway.broker.storage.layout import LogName
from skidway.broker.storage.producers import Producers
from skidway.broker.storage.segment import Segment
from skidway.wire.batch import BatchHeader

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


class Damage(NamedTuple):
    """Offsets that cannot be read. Good records resume at `end_offset`."""

    start_offset: int
    end_offset: int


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
    damage: list[Damage] = field(default_factory=list)
    obsolete: list[Segment] = field(default_factory=list)  # Their files must stay until the state is next saved.
    reshaped: bool = False  # Changed since it was saved, in a way that replaying batches would not repeat.
    unsaved_bytes: int = 0

    @classmethod
    def empty(cls, name: LogName, offset: int = 0) -> LogState:
        return cls(name, [Segment(name.directory, offset, offset)], offset, offset)

    @property
    def end_offset(self) -> int:
        return self.segments[-1].next_offset

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def segment_number(self, offset: int) -> int:
        """The place in `segments` of the one that holds `offset`."""
        return max(0, bisect_right(self.segments, offset, key=_base_offset) - 1)

    def holds(self, segment: Segment) -> bool:
        return self.segments[self.segment_number(segment.base_offset)] is segment

    def note_batch(self, header: BatchHeader, epoch: int, now_ms: int) -> None:
        """Accounts for a batch written at the end of the log."""
        segment = self.segments[-1]
        base_offset = segment.next_offset
        if not segment.size:
            segment.first_write_ms = now_ms
        segment.last_write_ms = now_ms
        segment.note(header.size, base_offset + header.last_offset_delta + 1, header.max_timestamp)
        self.epochs.note_batch(epoch, base_offset)
        if header.producer_id >= 0:
            self.producers.note_batch(header, base_offset, now_ms)
        self.unsaved_bytes += header.size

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
        return True

    def raise_start(self, offset: int) -> None:
        self.start_offset = offset
        self.high_watermark = max(self.high_watermark, offset)
        self.epochs.drop_before(offset)
        self._keep_damage([Damage(max(start, offset), end) for start, end in self.damage if end > offset])

    def _keep_damage(self, remaining: list[Damage]) -> None:
        if len(remaining) < len(self.damage):
            self.compacted_below = 0  # Compaction has been passing over the damaged segment and all before it.
        self.damage = remaining

    def drop_segments_before_start(self) -> None:
        if count := self.segment_number(self.start_offset):
            self.obsolete += self.segments[:count]
            del self.segments[:count]
            self.reshaped = True

    def forget_from(self, offset: int) -> None:
        """Undoes what the batches from `offset` on contributed. The caller sees to the segments."""
        self.cuts += 1
        self.epochs.cut_from(offset)
        self.producers.cut_from(offset)
        self.high_watermark = max(self.start_offset, min(self.high_watermark, offset))
        self.compacted_below = min(self.compacted_below, offset)
        self._keep_damage([Damage(start, min(end, offset)) for start, end in self.damage if start < offset])

    def restart_at(self, offset: int) -> None:
        """Replaces all segments with an empty one. It is staged, as an old file may have its name."""
        self.cuts += 1
        self.obsolete += self.segments
        self.segments = [Segment(self.name.directory, offset, offset, version=self.next_serial(), staged=True)]
        self.start_offset = self.high_watermark = self.compacted_below = offset
        self.damage = []

    def snapshot(self) -> dict[str, Any]:
        """A copy that shares nothing mutable, so another thread can encode it."""
        return {
            **{name: getattr(self, name) for name in _NUMBERS},
            "segment_fields": _SEGMENT_FIELDS,
            "segments": [_segment_row(segment) for segment in self.segments],
            "epochs": list(self.epochs.entries),
            "producers": self.producers.to_stored(),
            "damage": list(self.damage),
        }

    @classmethod
    def decode(cls, name: LogName, payload: bytes) -> LogState:
        stored = json.loads(payload)
        rows = (dict(zip(stored["segment_fields"], row, strict=True)) for row in stored["segments"])
        return cls(
            name,
            [Segment(name.directory, **row) for row in rows],
            epochs=Epochs(stored["epochs"]),
            producers=Producers.from_stored(stored["producers"]),
            damage=[Damage(*pair) for pair in stored["damage"]],
            **{number: stored[number] for number in _NUMBERS},
        )


def encode(snapshot: object) -> bytes:
    return json.dumps(snapshot, separators=(",", ":")).encode() + b"\n"
