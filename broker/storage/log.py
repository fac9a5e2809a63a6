"""One replica of one partition: batches at consecutive offsets, in segment files.

Everything here runs on the event loop. An append either happens whole or leaves the log as it was, and offsets are
reused only after a cut has been made durable. No plain method syncs, or reads what the page cache lacks: it raises
`NotCached`, and a coroutine beside it does the same work on a worker thread.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from skidway.broker.storage.abort_index import Aborted, AbortedBatches
from skidway.broker.storage.cold_reads import CachedOnly, ColdReads
from skidway.broker.storage.copies import accept_copies
from skidway.broker.storage.disk import Disk, NotCached
from skidway.broker.storage.durability import Durability
from skidway.broker.storage.producers import USUAL_SEQUENCES, SequenceRule
from skidway.broker.storage.reader import Reader
from skidway.broker.storage.reserve import DISK_FULL, Reserve
from skidway.broker.storage.segment import Segment
from skidway.broker.storage.state import CutPoint, Damage, LogState
from skidway.broker.storage.transaction_reader import TransactionReader
from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.wire.batch import CONTROL, BatchHeader, Bytes, iter_batches, stamp
from skidway.wire.errors import Code, Fault

__all__ = ["Appended", "CutNotCached", "Damage", "Log", "NotCached", "Shared"]

T = TypeVar("T")

DEFAULT_CONFIG = TopicConfig()
_MIN_RETENTION_ROLL_BYTES = 1024 * 1024
_NOWHERE = 2**63
_OWN_WRITE_BYTES = 64 * 1024  # From here on, a system call costs less than copying.


class Appended(NamedTuple):
    base_offset: int
    next_offset: int
    duplicate: bool


class CutNotCached(NotCached):
    def __init__(self, offset: int) -> None:
        self.offset = offset


@dataclass(slots=True)
class Shared:
    """What the logs of one store have in common."""

    disk: Disk
    reserve: Reserve
    cold_reads: ColdReads
    on_damage: Callable[[Log], None]
    unflushed_since_ms: dict[Log, int] = field(default_factory=dict)


class Log:
    """`state`, `durability` and `reader` are for the rest of this package only."""

    def __init__(self, shared: Shared, state: LogState, durability: Durability, config: TopicConfig | None) -> None:
        self.topic, self.topic_id, self.partition, _ = state.name
        self.config = config
        self.is_follower = False
        """Retention then leaves the start to the leader."""
        self.keep_tombstones_from: int | None = None
        self.state = state
        self.durability = durability
        self.reader = Reader(CachedOnly(shared.disk), state, lambda: shared.on_damage(self))
        self.unchecked_from = _NOWHERE
        """From here on a failed sync may have lost batches, which `restore` has yet to look for."""
        self._shared = shared
        self._disk = shared.disk
        self._transactions = TransactionReader(shared.disk, shared.cold_reads, state, self._on_worker)

    @property
    def start_offset(self) -> int:
        return self.state.start_offset

    @property
    def end_offset(self) -> int:
        return self.state.segments[-1].next_offset

    @property
    def high_watermark(self) -> int:
        return self.state.high_watermark

    @high_watermark.setter
    def high_watermark(self, offset: int) -> None:
        self.state.set_high_watermark(offset)

    @property
    def stable_offset(self) -> int:
        return self.state.stable_offset

    @property
    def flushed_offset(self) -> int:
        return self.durability.flushed_offset

    @property
    def needs_flush(self) -> bool:
        """Whether flush.messages asks for it, or a cut has yet to be made durable."""
        durability = self.durability
        unflushed = self.state.segments[-1].next_offset - durability.flushed_offset
        return unflushed >= (self.config or DEFAULT_CONFIG).flush_messages or durability.blocks_writes

    @property
    def failed(self) -> bool:
        """Whether a sync failed. Writes are then refused until the unflushed tail is cut, or until `restore`."""
        return self.durability.sync_failure is not None

    @property
    def disk_is_full(self) -> bool:
        return self._shared.reserve.is_full

    @property
    def needs_restoring(self) -> bool:
        return self.failed or self.unchecked_from != _NOWHERE

    @property
    def last_epoch(self) -> int:
        return self.state.epochs.last

    @property
    def size_bytes(self) -> int:
        return sum(segment.size for segment in self.state.segments)

    @property
    def damage(self) -> Damage | None:
        """The lowest range that is known to be damaged."""
        return self.state.damage[0] if self.state.damage else None

    @property
    def purged_below(self) -> int:
        """Compaction may have dropped tombstones below this offset."""
        return self.state.purged_below

    @property
    def compacted_below(self) -> int:
        """Records below this offset may have made compaction drop earlier ones."""
        return self.state.compacted_below

    def written_ms(self, offset: int, batches: Bytes) -> int:
        """A time by which these batches, read from `offset`, had all been written."""
        if offset < self.state.segments[-1].base_offset:
            offset = max((header.next_offset - 1 for _, header in iter_batches(batches)), default=offset)
        return self.state.segments[self.state.segment_number(offset)].last_write_ms

    def begin_epoch(self, epoch: int) -> int:
        """Starts leading. Returns the epoch's first offset."""
        return self.state.begin_epoch(epoch)

    def end_of_epoch(self, epoch: int) -> tuple[int, int]:
        """The largest known epoch up to `epoch` and where it ends, or (-1, -1) if `epoch` is above all known."""
        return self.state.epochs.end_of(epoch, self.state.start_offset, self.end_offset)

    def append_as_leader(
        self,
        batch: bytes,
        header: BatchHeader,
        epoch: int,
        now_ms: int,
        sequences: SequenceRule = USUAL_SEQUENCES,
        on_stored: Callable[[bytes, int, int], None] | None = None,
    ) -> Appended:
        """Stamps and stores a validated batch, unless it is a producer's retry of one that is already here.

        `on_stored` gets the stamped batch, its base offset and the offset after it.
        """
        state = self.state
        if epoch < state.epochs.last:
            raise ValueError(f"leader epoch {epoch} cannot write after a batch of epoch {state.epochs.last}")
        base_offset = self.end_offset
        if header.producer_id >= 0 and not header.attributes & CONTROL:
            original = state.producers.check(header, base_offset == 0, sequences)
            if original is not None:
                return Appended(original, original + header.last_offset_delta + 1, True)
        stored = stamp(batch, base_offset, epoch)
        try:
            self._write(stored, now_ms)
        except OSError as error:
            raise self._storage_failed("write to", error) from error
        state.note_batch(header, stored, epoch, now_ms)
        next_offset = self.end_offset
        if on_stored is not None:
            on_stored(stored, base_offset, next_offset)
        return Appended(base_offset, next_offset, False)

    def append_as_follower(self, batches: Bytes, max_epoch: int, now_ms: int, written_ms: int = 0) -> None:
        """Stores the leader's batches up to the first that is stamped above `max_epoch`, or that is refused.

        Their age counts from `written_ms` if the leader gave it, so that copying a log does not make it new.
        """
        accepted: list[tuple[BatchHeader, Bytes]] = []
        try:
            accept_copies(self.state, batches, max_epoch, accepted)
        finally:
            try:
                self._write_copies(accepted, now_ms, written_ms or now_ms)
            except OSError as error:
                raise self._storage_failed("write to", error) from error

    def _write_copies(self, batches: list[tuple[BatchHeader, Bytes]], now_ms: int, written_ms: int) -> None:
        first = 0
        if batches and batches[0][0].base_offset < self.end_offset:
            self._begin_before_start(*batches[0], written_ms)
            return  # That is a cut, so the rest must wait for a flush.
        while first < len(batches):
            # One write for as many small ones as fit in the segment.
            last, room = first + 1, self._segment_bytes() - batches[first][0].size
            if self.state.segments[-1].size <= room:
                room -= self.state.segments[-1].size
            room = min(room, _OWN_WRITE_BYTES - batches[first][0].size)
            while last < len(batches) and (room := room - batches[last][0].size) >= 0:
                last += 1
            pieces = [data for _, data in batches[first:last]]
            self._write(b"".join(pieces) if len(pieces) > 1 else pieces[0], now_ms)
            for header, batch in batches[first:last]:
                self.state.note_batch(header, batch, header.leader_epoch, written_ms)
            first = last

    def _begin_before_start(self, header: BatchHeader, batch: Bytes, now_ms: int) -> None:
        """Gives an empty log a first segment that begins with this batch, and keeps the log's start."""
        state = self.state
        self._raise_if_unwritable()
        self._shared.reserve.claim(len(batch))
        segment = Segment(
            state.name.directory, header.base_offset, header.base_offset, version=state.next_serial(), staged=True
        )
        self.durability.create_file(segment)
        self._disk.write(segment.path, 0, batch)
        state.begin_before_start(segment)
        self._note_cut()
        state.note_batch(header, batch, header.leader_epoch, now_ms)

    def _segment_bytes(self) -> int:
        """Retention removes whole segments, so a small limit needs segments to match."""
        config = self.config or DEFAULT_CONFIG
        if config.retention_bytes >= 0 and config.deletes:
            return min(config.segment_bytes, max(config.retention_bytes, _MIN_RETENTION_ROLL_BYTES))
        return config.segment_bytes

    def _write(self, data: Bytes, now_ms: int) -> None:
        state, durability = self.state, self.durability
        self._shared.reserve.claim(len(data))
        if durability.retired or durability.blocks_writes:
            self._raise_if_unwritable()
        segment = state.segments[-1]
        # New batches are kept out of a damaged file, which may even be shorter than it should be.
        if segment.size + len(data) > self._segment_bytes() or (
            state.damage and state.damage[-1].end_offset > segment.base_offset
        ):
            self.roll()
            segment = state.segments[-1]
        if not segment.size:
            durability.create_file(segment)
        try:
            self._disk.write(segment.path, segment.size, data)
        except OSError:
            self._shared.reserve.look_again()
            durability.undo_write(segment)
            self._shared.unflushed_since_ms.setdefault(self, now_ms)
            raise
        self.reader.note_append(segment.next_offset, segment.size)
        segment.store_marks(self._disk)
        self._shared.unflushed_since_ms.setdefault(self, now_ms)

    def roll(self) -> None:
        """Starts a new segment, unless the newest is empty. Its file is made when it is first needed."""
        state = self.state
        if state.segments[-1].next_offset > state.segments[-1].base_offset:
            state.add_segment(self.end_offset)

    def read(self, offset: int, max_bytes: int, limit_offset: int, at_least_one: bool = True) -> bytes:
        """Whole batches wholly below `limit_offset`, from the one that holds `offset`. Some may hold no records."""
        self._raise_if_retired()
        try:
            return self.reader.read(offset, max_bytes, limit_offset, at_least_one)
        except OSError as error:
            raise self._storage_failed("read", error) from error

    async def read_from_disk(self, offset: int, max_bytes: int, limit_offset: int, at_least_one: bool = True) -> bytes:
        """As `read`, but from one segment only."""
        return await self._on_worker(offset, lambda reader: reader.read(offset, max_bytes, limit_offset, at_least_one))

    def aborted(self, offset: int, end_offset: int) -> list[Aborted]:
        """The aborted transactions that have a batch or their marker among these offsets, which must be stable."""
        try:
            return self._transactions.aborted(offset, end_offset)
        except OSError as error:
            raise self._storage_failed("read", error) from error

    async def aborted_from_disk(self, offset: int, end_offset: int) -> list[Aborted]:
        try:
            return await self._transactions.aborted_from_disk(offset, end_offset, self._raise_if_retired)
        except OSError as error:
            raise self._storage_failed("read", error) from error

    async def offset_for_time(
        self, timestamp_ms: int, limit_offset: int, *, committed: bool = False
    ) -> tuple[int, int] | None:
        """The offset and timestamp of the first record below `limit_offset` that is not older than `timestamp_ms`."""
        state, offset = self.state, 0
        self._raise_if_retired()
        while True:
            segments = state.segments[state.segment_number(max(offset, state.start_offset)) :]
            likely = (s for s in segments if s.max_timestamp >= timestamp_ms and s.next_offset > offset)
            segment = next(likely, None)
            if segment is None or max(offset, segment.base_offset) >= limit_offset:
                return None
            offset = min(segment.next_offset, limit_offset)
            aborted = AbortedBatches(await self.aborted_from_disk(segment.base_offset, offset) if committed else ())
            search = partial(Reader.offset_for_time, timestamp_ms=timestamp_ms, limit_offset=offset, aborted=aborted)
            async with self._shared.cold_reads.decoding:
                found = await self._on_worker(segment.base_offset, search)
            if found is not None:
                return found

    async def examine(self, offset: int) -> None:
        """Records the damage at `offset`, if there is any."""
        with suppress(Fault):
            await self._on_worker(offset, lambda reader: reader.examine(offset))

    async def _on_worker(self, offset: int, work: Callable[[Reader], T]) -> T:
        """Runs `work` on a copy of the segment that holds `offset`, again if that segment changes meanwhile."""
        state = self.state
        while True:
            self._raise_if_retired()
            segment = state.segments[state.segment_number(max(offset, state.start_offset))]
            cuts, path, view = state.cuts, segment.path, state.view(segment)
            reader = self.reader.copy_for(self._disk, view)
            outcome: T | Fault | OSError
            try:
                outcome = await self._shared.cold_reads.run(partial(work, reader))
            except (Fault, OSError) as error:
                outcome = error
            if self.durability.retired or state.cuts != cuts or segment.path != path or not state.holds(segment):
                continue
            if isinstance(outcome, OSError):
                raise self._storage_failed("read", outcome) from outcome
            self.reader.adopt_position(reader)
            if reader.rebuilt_index:
                state.replace_index(segment, view.segments[0])
            self._note_damage(view.damage)
            if isinstance(outcome, Fault):
                raise outcome
            return outcome

    def _note_damage(self, ranges: Iterable[tuple[int, int]]) -> None:
        news = [self.state.note_damage(*pair) for pair in ranges]
        if any(news):
            self._shared.on_damage(self)

    def truncate(self, offset: int) -> None:
        """Drops the batch that holds `offset` and all after it. Below the start, the log restarts there.

        The log takes no writes until the next `flush` has made that durable. `CutNotCached` leaves it unchanged.
        """
        self._raise_if_retired()
        offset = max(offset, 0)
        if self._needs_rescan(offset):
            raise CutNotCached(offset)
        if offset < self.end_offset:
            try:
                self._cut(offset, self.reader.find_cut(offset) if offset >= self.start_offset else None)
            except NotCached:
                raise CutNotCached(offset) from None
            except OSError as error:
                raise self._storage_failed("truncate", error) from error

    async def truncate_from_disk(self, offset: int) -> None:
        state = self.state
        while True:
            before = state.cuts, state.rewrites
            rescanned = await self._transactions.rescan(offset) if self._needs_rescan(offset) else None
            point = await self._on_worker(offset, lambda reader: reader.find_cut(offset))
            if not self._needs_rescan(offset):
                rescanned = None
            elif rescanned is None or before != (state.cuts, state.rewrites):
                continue
            if offset < self.end_offset:
                self._cut(offset, point if offset >= self.start_offset else None)
            if rescanned is not None:
                state.adopt(rescanned)
            return

    def _needs_rescan(self, offset: int) -> bool:
        """Whether a cut there would remove a marker whose transaction is no longer known."""
        return self.state.start_offset <= offset < self.state.transactions.settled_below

    def _cut(self, offset: int, point: CutPoint | None) -> None:
        self.state.cut(offset, point)
        self._note_cut()

    def reset(self, offset: int, purged_below: int = 0) -> None:
        """Drops every batch, epoch and producer, and starts again at `offset`. It is durable as `truncate` is."""
        self._raise_if_retired()
        self.state.reset(offset, purged_below)
        self._note_cut()

    def lower_purged_below(self, offset: int) -> None:
        """It drops nothing, but is durable as `truncate` is."""
        self._raise_if_retired()
        self.state.lower_purged_below(offset)
        self._note_cut()

    def _note_cut(self) -> None:
        self.reader.forget_positions()
        self.durability.note_cut()
        self._shared.unflushed_since_ms.setdefault(self, 0)

    async def restore(self) -> None:
        """Puts right what a failing disk has left behind. What it has lost becomes damage. Raises `OSError`."""
        state, durability = self.state, self.durability
        short = await durability.replace_lost_files()
        self._note_damage([(segment.base_offset, segment.next_offset) for segment in short if state.holds(segment)])
        if self.failed:
            self.unchecked_from = min(durability.flushed_offset, self.unchecked_from)
            await durability.rewrite_unflushed()
        try:
            while (offset := self.unchecked_from) < self.end_offset:
                self.unchecked_from = await self._on_worker(offset, partial(Reader.check_from, offset=offset))
        except Fault as fault:
            if not durability.retired:
                raise OSError(errno.EIO, fault.message) from fault
        self.unchecked_from = _NOWHERE

    def advance_start(self, offset: int) -> None:
        """Raises the start, at most to the high watermark. It is durable after the store's next `maintain`."""
        offset = min(offset, self.state.high_watermark)
        if offset > self.state.start_offset:
            self.state.raise_start(offset)

    async def flush(self) -> None:
        """Makes durable all that was appended before the call and has not been cut or deleted since."""
        try:
            await self.durability.flush()
        except OSError as error:
            raise self._storage_failed("flush", error) from error

    async def save(self) -> None:
        """Flushes, and makes the start durable too. Raises `OSError`."""
        await self.durability.save()

    def _raise_if_retired(self) -> None:
        if self.durability.retired:
            raise Fault(Code.NOT_LEADER, f"this broker no longer serves {self.state.name}; look up its leader again")

    def _raise_if_unwritable(self) -> None:
        self._raise_if_retired()
        if (failure := self.durability.sync_failure) is not None:
            raise OSError(failure.errno, f"a sync failed ({failure.strerror})")
        if self.durability.blocks_writes:
            raise Fault(Code.UNAVAILABLE, f"{self.state.name} is being cut back, so this try was refused: try again")

    def _storage_failed(self, action: str, error: OSError) -> Fault:
        if self.failed:
            remedy = "check the disk, and writes resume by themselves once it works"
        elif error.errno in DISK_FULL:
            remedy = "free some space, delete a topic or lower its retention, and writes resume by themselves"
        else:
            remedy = "check the broker's disk"
        return Fault(Code.STORAGE_FAILED, f"cannot {action} {self.state.name}: {error.strerror or error}; {remedy}")
