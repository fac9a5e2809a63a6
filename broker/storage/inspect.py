"""Lists, reads and checks the logs of a data directory whose broker is stopped. Nothing here writes.

It sees each log as the next start would, by running the read-only half of recovery. Every function raises NewerFormat
for a directory from a later release, and OSError for one that cannot be read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from skidway.broker.storage.checkpoint import Progress, read_checkpoint
from skidway.broker.storage.disk import Disk
from skidway.broker.storage.files import DamagedFile
from skidway.broker.storage.layout import CHECKPOINT, LogName, find_logs
from skidway.broker.storage.recovery import Findings, examine
from skidway.broker.storage.scan import Batch, Hole, walk_segment
from skidway.broker.storage.state import Damage, LogState
from skidway.wire.batch import BatchHeader
from skidway.wire.errors import Fault
from skidway.wire.records import decode_records


@dataclass(frozen=True, slots=True)
class LogReport:
    name: LogName
    start_offset: int
    high_watermark: int
    end_offset: int
    segments: int
    size_bytes: int
    epochs: tuple[tuple[int, int], ...]  # Each with its first offset.
    damage: tuple[Damage, ...]
    losses: tuple[str, ...]  # Of records that had been flushed.
    repairs: tuple[str, ...]  # What the next start will put right by itself, with no loss.
    records: int | None = None  # The readable ones. Only `check_log` counts them.

    @property
    def sound(self) -> bool:
        return not self.damage and not self.losses


def list_logs(disk: Disk) -> list[LogReport]:
    """In order of topic and partition. Reads only what a start would, so it may not know of all damage."""
    recorded = _read_progress(disk)
    present, deleted = find_logs(disk)
    names = sorted({*present, *deleted, *(recorded or ())}, key=lambda name: (name.generation, name))
    current = {name.key: name for name in names}.values()
    return [_report(_examine(disk, name, recorded)) for name in sorted(set(current) - set(deleted))]


def check_log(disk: Disk, name: LogName) -> LogReport:
    """Reads and decodes every batch."""
    found = _examine(disk, name, _read_progress(disk))
    state, records = found.state, 0
    for item in _walk(disk, state, state.start_offset):
        if isinstance(item, Hole):
            state.note_damage(item.offset, item.end_offset or 0)
            continue
        try:
            records += len(decode_records(item.data, from_offset=state.start_offset))
        except Fault:
            state.note_damage(item.header.base_offset, item.header.next_offset)
    return replace(_report(found), records=records)


def read_batches(disk: Disk, name: LogName, from_offset: int = 0) -> Iterator[tuple[BatchHeader, bytes] | Damage]:
    """Each batch from the one that holds `from_offset`, and each damaged range in its place."""
    state = _examine(disk, name, _read_progress(disk)).state
    for item in _walk(disk, state, max(from_offset, state.start_offset)):
        yield Damage(item.offset, item.end_offset or 0) if isinstance(item, Hole) else (item.header, item.data)


def _read_progress(disk: Disk) -> dict[LogName, Progress] | None:
    try:
        return read_checkpoint(disk)
    except DamagedFile:
        return None


def _examine(disk: Disk, name: LogName, recorded: dict[LogName, Progress] | None) -> Findings:
    found = examine(disk, name, None if recorded is None else recorded.get(name, Progress()), now_ms=0)
    if recorded is None:
        found.repairs.append(f"the {CHECKPOINT} file is missing or damaged, so a shortened log could go unnoticed")
    return found


def _walk(disk: Disk, state: LogState, offset: int) -> Iterator[Batch | Hole]:
    for segment in state.segments[state.segment_number(offset) :]:
        for item in walk_segment(disk, segment, state.epochs.agrees, segment.start):
            if offset < (item.header.next_offset if isinstance(item, Batch) else item.end_offset or 0):
                yield item


def _report(found: Findings) -> LogReport:
    state = found.state
    return LogReport(
        state.name,
        state.start_offset,
        state.high_watermark,
        state.end_offset,
        len(state.segments),
        sum(segment.size for segment in state.segments),
        tuple(state.epochs.entries),
        tuple(state.damage),
        tuple(found.losses),
        (*found.repairs, *(f"{segment.index_path} is missing or wrong" for segment in found.bad_indexes)),
    )
