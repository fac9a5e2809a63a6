"""Reads every object that a backup names, and lists those that are missing or damaged. It needs no cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from skidway.client._backup.archive import Archive, DamagedBackupError
from skidway.client._errors import InvalidArgumentError
from skidway.v1 import backup_pb2 as pb
from skidway.wire.batch import iter_batches, verify_checksum
from skidway.wire.errors import Fault

_AT_ONCE = 4


@dataclass(slots=True)
class Findings:
    taken_ms: int | None = None
    """Of the last complete run."""
    topics: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    """The topics of which that run, or the last that copied them, did not reach the end."""
    records: int = 0
    size_bytes: int = 0
    damage: list[DamagedBackupError] = field(default_factory=list)


def check(archive: Archive, update: Callable[[float, int], None]) -> Findings:
    """It blocks. `update` gets the share that is done, and the records so far."""
    findings, backup_id = Findings(), None
    count = archive.count_manifests(findings.damage.append)

    @contextmanager
    def noting_damage() -> Iterator[None]:
        try:
            yield
        except DamagedBackupError as damage:
            findings.damage.append(damage.with_traceback(None))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for number in range(1, count + 1):
            with noting_damage():
                manifest = archive.manifest(number, backup_id)
                backup_id = manifest.backup_id
                reads = [pool.submit(_check_object, archive, stored) for stored in manifest.objects]
                for place, (stored, read) in enumerate(zip(manifest.objects, reads, strict=True), 1):
                    with noting_damage():
                        read.result()
                        findings.records += sum(extent.records for extent in stored.extents)
                        findings.size_bytes += sum(extent.size for extent in stored.extents)
                    update((number - 1 + place / len(reads)) / count, findings.records)
                state = archive.state(manifest)
                if manifest.last_complete == number:
                    findings.taken_ms, findings.topics = manifest.taken_ms, [topic.name for topic in state.topics]
                    findings.incomplete = [
                        t.name for t in state.topics if any(p.next_offset < p.end_offset for p in t.partitions)
                    ]
    if findings.taken_ms is None and not findings.damage:
        raise InvalidArgumentError(f"{archive.place.name} holds no complete backup.")
    findings.damage.sort(key=lambda damage: damage.name)
    return findings


def _check_object(archive: Archive, stored: pb.BackupObject) -> None:
    """A batch's own checksum is the broker's, so it also shows what went wrong before the extent's was made."""
    for batches in archive.batches(stored.name, stored.extents):
        try:
            for position, header in iter_batches(batches):
                verify_checksum(batches, position, header)
        except Fault as fault:
            raise DamagedBackupError(archive.place, stored.name, f"is damaged: {fault}") from None
