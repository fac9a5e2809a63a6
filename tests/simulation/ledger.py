"""What one partition has promised: the records that were acknowledged or read, and how far its watermark has been.

Every record has a name of its own, so a record that moves, is repeated or comes from elsewhere shows at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from skidway.coordinator.metadata.image import Partition, Topic
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.wire.batch import iter_batches
from skidway.wire.records import decode_records
from tests.simulation.exposure import Exposure
from tests.simulation.loop import Violation
from tests.simulation.machine import EPOCH_MS, MAX_CLOCK_SKEW_MS

TRANSACTIONAL_PREFIX = "txn-"
MIRRORED_PREFIX = "mirrored-"


@dataclass(slots=True, eq=False)
class Sent:
    """A record that a client has made. Its name is its value; for a tombstone, its header."""

    name: bytes
    key: bytes | None
    is_tombstone: bool
    created_at: float
    producer_id: int
    sequence: int
    refused: bool = False
    """The broker said that it was not written, and it was never sent again."""
    backdated_ms: int = 0

    @property
    def timestamp_ms(self) -> int:
        return EPOCH_MS + int(self.created_at * 1000) - self.backdated_ms


class Stored(NamedTuple):
    offset: int
    record: Sent
    epoch: int


class Ledger:
    def __init__(self, topic: Topic, partition: Partition, now: Callable[[], float]) -> None:
        self.topic, self.index = topic, partition.index
        self.key = (topic.id, partition.index)
        self.exposure = Exposure(topic, partition)
        self.sent: dict[bytes, Sent] = {}
        self.promised: dict[int, tuple[Stored, float]] = {}
        """By offset, with the time of the promise."""
        self.acknowledged: set[bytes] = set()
        self.deletable_below = 0
        """How far a deletion has been asked for."""
        self.deleted_below = 0
        """How far one has been confirmed."""
        self._now = now
        self._watermarks: list[tuple[float, int, int]] = []
        """When, in which leader epoch, and how far; only those that went further than any before."""

    def __str__(self) -> str:
        return f"{self.topic.name}/{self.index}"

    @property
    def is_plain(self) -> bool:
        """Its records are judged here. Internal topics, transactions, mirrors and dead letters have other checkers."""
        name = self.topic.name
        return not (
            is_internal(name) or name.startswith((TRANSACTIONAL_PREFIX, MIRRORED_PREFIX)) or name.endswith(".dead")
        )

    @property
    def expires(self) -> bool:
        return self.deletable_below > 0 or not {"retention.ms", "retention.bytes"}.isdisjoint(self.topic.overrides)

    def watermark(self, up_to_epoch: float = math.inf) -> int:
        return next((offset for _, epoch, offset in reversed(self._watermarks) if epoch <= up_to_epoch), 0)

    def saw_watermark(self, epoch: int, offset: int) -> None:
        if self.exposure.is_promised(epoch) and offset > self.watermark():
            self._watermarks.append((self._now(), epoch, offset))

    def forfeit(self, since: float) -> None:
        kept = {offset: entry for offset, entry in self.promised.items() if entry[1] < since}
        self.promised = kept
        self._watermarks = [mark for mark in self._watermarks if mark[0] < since]

    def saw_acknowledged(self, records: list[Sent], base_offset: int, epoch: int) -> None:
        self.acknowledged.update(record.name for record in records)
        for offset, record in enumerate(records, base_offset):
            self._saw_committed(Stored(offset, record, epoch), "was acknowledged")

    def saw_read(self, batches: bytes, from_offset: int, how: str) -> list[Stored]:
        """Takes batches from below a high watermark, and returns their records."""
        found = []
        for position, header in iter_batches(batches):
            for record in decode_records(batches[position : position + header.size], from_offset=from_offset):
                sent = self.sent.get(record.value or (record.headers[0][1] if record.headers else b""))
                if sent is None or sent.key != record.key or sent.is_tombstone != (record.value is None):
                    raise Violation("foreign record", f"{self}: {record} {how}, but nobody sent it there")
                if sent.refused:
                    raise Violation("refused record", f"{self}: {sent.name} {how}, after it was reported unwritten")
                if record.offset != from_offset and not self.topic.config.compacts:
                    raise Violation("lost record", f"{self}: offset {record.offset} {how} in place of {from_offset}")
                found.append(Stored(record.offset, sent, header.leader_epoch))
                self._saw_committed(found[-1], how)
                from_offset = record.offset + 1
        return found

    def check_complete(self, stored: list[Stored], start_offset: int, holder: str) -> None:
        """`stored` is all that a replica holds, which must be everything that retention and compaction leave."""
        held = {entry.offset: entry.record for entry in stored}
        promised = [entry for _, (entry, _) in sorted(self.promised.items())]
        newest_promised = {entry.record.key: entry.offset for entry in promised}
        newest_held = {entry.record.key: entry for entry in stored}
        for offset, record, _ in promised:
            if held.get(offset) is record or (offset < start_offset and self.may_be_gone(offset, record)):
                continue
            if self.topic.config.compacts and offset not in held:
                newest = newest_held.get(record.key)
                if offset < newest_promised[record.key] or (newest is not None and newest.offset > offset):
                    continue
                if newest is None and (record.is_tombstone or self.may_be_deleted_unseen(record)):
                    continue
                if record.is_tombstone:
                    raise Violation("deleted key", f"{self}: {holder} has {newest}, which offset {offset} deleted")
            raise Violation("lost record", f"{self}: {holder} lacks {record.name} at offset {offset}")
        self._check_order(sorted({**held, **{entry.offset: entry.record for entry in promised}}.items()))

    def _check_order(self, records: list[tuple[int, Sent]]) -> None:
        offsets: dict[bytes, int] = {}
        latest: dict[int, Sent] = {}
        for offset, record in records:
            # A replica that starts again past what retention removed knows nothing of the producers that wrote it.
            if self.may_be_gone(offset, record):
                continue
            if offsets.setdefault(record.name, offset) != offset:
                raise Violation("duplicate", f"{self}: {record.name} is at {offsets[record.name]} and {offset}")
            before = latest.get(record.producer_id)
            if record.producer_id >= 0 and before is not None and before.sequence > record.sequence:
                raise Violation("reordered", f"{self}: {record.name} at offset {offset} is after {before.name}")
            latest[record.producer_id] = record

    def _saw_committed(self, stored: Stored, how: str) -> None:
        known, _ = self.promised.get(stored.offset, (None, None))
        if known is None:
            if self.exposure.is_promised(stored.epoch):
                self.promised[stored.offset] = (stored, self._now())
        elif known.record is not stored.record and not self.exposure.separates(stored.epoch, known.epoch):
            raise Violation(
                "offset reused",
                f"{self}: {stored.record.name} {how} at offset {stored.offset}, which named {known.record.name}",
            )

    def may_be_gone(self, offset: int, record: Sent) -> bool:
        return offset < self.deletable_below or self._may_have_expired(record)

    def _may_have_expired(self, record: Sent) -> bool:
        config = self.topic.config
        age_ms = (self._now() - record.created_at) * 1000 + MAX_CLOCK_SKEW_MS
        return config.deletes and (config.retention_bytes >= 0 or 0 <= config.retention_ms < age_ms)

    def may_be_deleted_unseen(self, record: Sent) -> bool:
        """By a tombstone that is not in the ledger, because its outcome is unknown or a breach gave it up."""
        known = {entry.record for entry, _ in self.promised.values()}
        return any(s.is_tombstone and s.key == record.key and s not in known for s in self.sent.values())
