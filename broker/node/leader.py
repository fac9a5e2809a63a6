"""A partition that this node leads, for one leader epoch: its log, the rules of `Leadership`, and who waits on it.

The object dies with its epoch and takes its waiting writes with it. A write can therefore never be acknowledged by a
high watermark that has passed other records at its offsets.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection
from typing import Protocol

import structlog

from skidway.broker.node.environment import Environment
from skidway.broker.node.waiting import Signal, Tasks
from skidway.broker.node.writes import Acks, WaitingWrites, Write
from skidway.broker.replication.leadership import Leadership
from skidway.broker.replication.recent_batches import RecentAllowance, RecentBatches
from skidway.broker.storage.abort_index import Aborted
from skidway.broker.storage.log import Log
from skidway.broker.storage.producers import USUAL_SEQUENCES, SequenceRule
from skidway.coordinator.metadata.image import Image, Partition, PartitionKey, Topic
from skidway.wire.batch import LOG_APPEND_TIME, BatchHeader, offset_after
from skidway.wire.errors import Code, Fault

_FLUSH_RETRY_SECONDS = 0.5

logger = structlog.get_logger()


class LeaderEvents(Protocol):
    def appended(self, key: PartitionKey, size: int) -> None: ...
    def offsets_moved(self, key: PartitionKey) -> None: ...
    def proposed(self) -> None: ...


class LeaderReplica:
    def __init__(
        self,
        image: Image,
        topic: Topic,
        partition: Partition,
        log: Log,
        env: Environment,
        tasks: Tasks,
        events: LeaderEvents,
        allowance: RecentAllowance,
    ) -> None:
        self.key = (topic.id, partition.index)
        self.name = f"partition {partition.index} of {topic.name!r}"
        self.topic = topic
        self.epoch = partition.leader_epoch
        self.log = log
        self.resigned = False
        self.is_stranded = False
        """It hears neither the voters nor a follower that it needs, so another probably leads by now."""
        self.is_handing_over = False
        """Its node has stepped aside, and another replica will lead if one is in sync."""
        self.cannot_read = False
        self.start_saved = Signal()
        """Notified when more replicas may have stored the log's start, and on resigning."""
        self.bytes_appended = 0
        self.watchers: dict[Callable[[], None], None] = {}
        """Called when there is more to read, and on resigning."""
        epoch_start = log.begin_epoch(self.epoch)
        self.leadership = Leadership(
            partition, topic.min_isr(partition), image.live_epochs, epoch_start, env.now(), log.start_offset
        )
        self._env = env
        self._tasks = tasks
        self._events = events
        self._recent = RecentBatches(allowance)
        self._end_at_last_tick = 0
        self._unreplicated = WaitingWrites()
        self._unflushed = WaitingWrites()
        self._flushing = False
        log.keep_tombstones_from = None
        self._advance()

    @property
    def watermark_is_current(self) -> bool:
        """False while a new leader's high watermark may be below one that readers saw under the last."""
        return self.log.high_watermark >= self.leadership.epoch_start

    @property
    def is_replicated(self) -> bool:
        return len(self.leadership.partition.replicas) > 1

    def append(
        self,
        batch: bytes,
        header: BatchHeader,
        acks: Acks,
        sequences: SequenceRule = USUAL_SEQUENCES,
        write: Write | None = None,
    ) -> Write:
        """Store a batch that has been validated. `write` is one that its sender holds already."""
        leadership, log = self.leadership, self.log
        if self.is_handing_over and len(leadership.partition.isr) > 1:
            raise Fault(
                Code.UNAVAILABLE,
                f"the leader of {self.name} has trouble with its disk, so this try was refused: another takes over",
            )
        if self.is_stranded:
            raise Fault(
                Code.UNAVAILABLE,
                f"the leader of {self.name} is cut off from its cluster, so this try was refused: try another broker",
            )
        if acks is Acks.ALL and not leadership.has_min_isr:
            raise Fault(
                Code.NOT_ENOUGH_REPLICAS,
                f"{self.name} has {len(leadership.partition.isr)} replica(s) in sync and min.insync.replicas is "
                f"{leadership.min_isr}, so this try was refused: start the brokers that are down",
            )
        previous_end = log.end_offset
        appended = log.append_as_leader(batch, header, self.epoch, self._env.wall_ms(), sequences, self._recent.add)
        # A repeat waits like its original, which may not be replicated yet either.
        if write is None:
            write = Write(self.name, appended.base_offset, appended.next_offset)
        else:
            write.base_offset, write.next_offset = appended.base_offset, appended.next_offset
        if acks is Acks.NONE:
            write.finish()
        else:
            (self._unreplicated if acks is Acks.ALL else self._unflushed).add(write)
        if appended.duplicate:
            write.append_time_ms = log.state.producers.append_time(header.producer_id, appended.base_offset)
        else:
            if header.attributes & LOG_APPEND_TIME:
                write.append_time_ms = header.max_timestamp
            self.bytes_appended += len(batch)
            leadership.on_append(previous_end, self._env.now())
            self._events.appended(self.key, len(batch))
        self._advance()
        return write

    def replication_of(self, offset: int) -> Write:
        """Done once the high watermark has passed an offset that is in the log."""
        write = Write(self.name, offset, offset + 1)
        self._unreplicated.add(write)
        self._advance()
        return write

    def read(self, offset: int, max_bytes: int, *, at_least_one: bool = True, below: int | None = None) -> bytes:
        """Batches as stored, from the one that holds the offset up to `below`, or else to the high watermark.

        Raises `NotCached` rather than wait for the disk.
        """
        log = self.log
        self._check_range(offset)
        below = log.high_watermark if below is None else below
        if offset >= below:
            return b""
        if log.damage is None and (recent := self._recent.read(offset, max_bytes, below, at_least_one)[0]):
            return recent
        try:
            return log.read(offset, max_bytes, below, at_least_one)
        except Fault as fault:
            raise self._for_readers(fault) from None

    def read_for_follower(self, offset: int, max_bytes: int) -> tuple[bytes, int]:
        """Batches, committed or not, and the offset after them. Raises `NotCached` rather than wait for the disk."""
        log = self.log
        if log.damage is None and (recent := self._recent.read(offset, max_bytes, log.end_offset, True))[0]:
            return recent
        batches = log.read(offset, max_bytes, log.end_offset)
        return batches, offset_after(batches, offset)

    async def read_from_disk(
        self, offset: int, max_bytes: int, *, at_least_one: bool = True, below: int | None = None
    ) -> bytes:
        below = self.log.high_watermark if below is None else below
        try:
            batches = await self.log.read_from_disk(offset, max_bytes, below, at_least_one)
        except Fault as fault:
            raise self._for_readers(fault) from None
        self.raise_if_resigned()
        self._check_range(offset)
        return batches

    async def aborted_from_disk(self, offset: int, end_offset: int) -> list[Aborted]:
        """For batches that were read just before the call. Raises if the answer might not be true of them."""
        rewrites = self.log.state.rewrites
        aborted = await self.log.aborted_from_disk(offset, end_offset)
        self.raise_if_resigned()
        self._check_range(offset)
        if self.log.state.rewrites != rewrites:
            raise Fault(Code.UNAVAILABLE, f"{self.name} was compacted or found damaged during the read: try again")
        return aborted

    def raise_if_resigned(self) -> None:
        """For after a wait, in which the log may have been cut and written again."""
        if self.resigned:
            raise Fault(Code.NOT_LEADER, f"the leader of {self.name} changed during the read: try again")

    def _check_range(self, offset: int) -> None:
        log = self.log
        if not log.start_offset <= offset <= log.end_offset:
            raise Fault(
                Code.OFFSET_OUT_OF_RANGE,
                f"{self.name} has no offset {offset}: its log runs from {log.start_offset} to {log.end_offset}",
            )

    def _for_readers(self, fault: Fault) -> Fault:
        if fault.code is Code.LOG_DAMAGED and len(self.leadership.partition.isr) > 1:
            return Fault(Code.UNAVAILABLE, f"another replica is taking over for repairs, as {fault}")
        return fault

    def on_fetch(self, follower: int, broker_epoch: int, offset: int, saved_start: int | None) -> None:
        self.leadership.on_fetch(follower, broker_epoch, offset, self.log.end_offset, self._env.now(), saved_start)
        self.start_saved.notify()
        self._advance()
        if follower not in self.leadership.partition.isr:
            self._review()

    def on_metadata(self, image: Image, topic: Topic, partition: Partition) -> None:
        if partition.isr != self.leadership.partition.isr:
            logger.info("in-sync set changed", topic=topic.name, partition=partition.index, isr=list(partition.isr))
        self.topic = topic
        self.leadership.on_metadata(partition, topic.min_isr(partition), image.live_epochs)
        self.start_saved.notify()
        self.tick()

    def check_contact(self, has_lease: bool, silent: Collection[int]) -> None:
        """Keep writers from waiting for followers that the network has cut off. `silent` nodes send no heartbeats."""
        stalled = self.leadership.stalled(self.log.end_offset, self._env.now())
        self.is_stranded = bool(stalled) and not has_lease
        if not has_lease:
            self._wake_watchers()  # Readers who wait at the end must look for another leader.
        if self.is_stranded:
            message = f"the leader of {self.name} was cut off before the write was confirmed; it may be kept"
            self._unreplicated.fail(Fault(Code.OUTCOME_UNKNOWN, message))
            return
        for node in stalled:
            if node in silent:
                self.leadership.give_up_on(node)

    def tick(self) -> None:
        log = self.log
        end = log.end_offset
        at_rest = log.high_watermark == end and self.leadership.all_hold(end) and not log.needs_flush
        if at_rest and not self.topic.config.compacts:
            return  # Time alone changes nothing here, and an idle broker may lead thousands of these.
        self._recent.drop_below(self._end_at_last_tick)  # A stalled partition must not use up the others' allowance.
        self._end_at_last_tick = end
        self.log.keep_tombstones_from = self.leadership.slowest_follower(self._env.now())
        self._advance()
        self._review()

    def resign(self) -> None:
        self.resigned = True
        self._recent.drop_below(math.inf)
        self.log.keep_tombstones_from = 0
        self.start_saved.notify()
        fault = Fault(
            Code.OUTCOME_UNKNOWN, f"the leader of {self.name} changed before the write was confirmed; it may be kept"
        )
        self._unreplicated.fail(fault)
        self._unflushed.fail(fault)
        self._wake_watchers()

    def _review(self) -> None:
        log = self.log
        if self.cannot_read:
            self.leadership.excuse_followers(self._env.now())
        # A follower could never copy an unreadable tail, and so could never take over.
        damaged = log.damage is not None or (self.cannot_read and self.is_handing_over)
        if self.leadership.review(log.high_watermark, log.end_offset, self._env.now(), damaged=damaged):
            self._events.proposed()

    def _advance(self) -> None:
        log = self.log
        own_progress = log.end_offset
        if log.needs_flush:
            own_progress = log.flushed_offset
            if not self._flushing:
                self._flushing = True
                self._tasks.spawn(self._flush())
        own_progress = min(own_progress, log.unchecked_from)
        if log.damage is not None and len(self.leadership.partition.isr) == 1:
            self._fail_damaged_writes()
        self._unflushed.release(own_progress)
        watermark = self.leadership.watermark(log.high_watermark, own_progress, log.end_offset, self._env.now())
        if watermark > log.high_watermark:
            log.high_watermark = watermark
            self._events.offsets_moved(self.key)
            if self.watchers:
                self._wake_watchers()
                asyncio.get_running_loop().call_soon(self._recent.drop_below, watermark)  # They read first.
            else:
                self._recent.drop_below(watermark)
        self._unreplicated.release(watermark)

    def _fail_damaged_writes(self) -> None:
        """A sync that works after the disk has lost a batch must not acknowledge it, nor a repeat of it."""
        fault = Fault(
            Code.OUTCOME_UNKNOWN, f"the only in-sync copy of this write to {self.name} is damaged: check the disk"
        )
        for start_offset, end_offset in self.log.state.damage:
            self._unflushed.fail_within(start_offset, end_offset, fault)
            self._unreplicated.fail_within(start_offset, end_offset, fault)

    async def _flush(self) -> None:
        """One sync covers every batch that arrived during the one before."""
        try:
            await self.log.flush()
        except Fault as fault:
            logger.error("flush failed", topic=self.topic.name, partition=self.key[1], reason=fault.message)
            await asyncio.sleep(_FLUSH_RETRY_SECONDS)
        self._flushing = False
        if not self.resigned:
            self._advance()

    def _wake_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()
