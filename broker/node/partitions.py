"""Writing to and reading from the partitions that this node leads. Every front end comes through here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from skidway.broker.node.environment import Environment
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.membership import Membership
from skidway.broker.node.meters import Meters
from skidway.broker.node.truncation import check_not_truncated, epoch_before
from skidway.broker.node.waiting import Signal
from skidway.broker.node.writes import Acks, Write
from skidway.coordinator.metadata.image import Partition, PartitionKey, Topic
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.wire.batch import CODEC_MASK, HEADER_BYTES, BatchHeader, iter_batches, read_header
from skidway.wire.errors import Code, Fault
from skidway.wire.validation import validate_batch

MAX_FETCH_BYTES = 32 * 1024 * 1024
MAX_WAITING_FETCHES = 10_000
_VALIDATE_INLINE_BYTES = 1_100_000


class Position(NamedTuple):
    topic: str
    partition: int
    offset: int
    max_bytes: int = MAX_FETCH_BYTES
    topic_id: str = ""
    """If set, the topic must have this id."""
    last_epoch: int | None = None
    """If set, the record before the offset must be of this leader epoch."""


@dataclass(slots=True)
class Fetched:
    batches: bytes = b""
    high_watermark: int = 0
    log_start_offset: int = 0
    fault: Fault | None = None
    last_epoch: int | None = None
    """For a position that has none."""


@dataclass(slots=True)
class Offsets:
    log_start_offset: int = 0
    high_watermark: int = 0
    log_end_offset: int = 0
    size_bytes: int = 0
    found: tuple[int, int] | None = None
    """The offset and timestamp of the first record at or after the time asked for."""
    fault: Fault | None = None
    follower_ends: Mapping[int, int] = field(default_factory=dict)


class Patience:
    """How long a fetch may wait for records. Its owner can cut that short."""

    __slots__ = ("deadline", "signal")

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.signal = Signal()

    def give_up(self) -> None:
        self.deadline = float("-inf")
        self.signal.notify()


class Partitions:
    def __init__(
        self, node_id: int, env: Environment, membership: Membership, leaders: Mapping[PartitionKey, LeaderReplica]
    ) -> None:
        self._node_id = node_id
        self._env = env
        self._membership = membership
        self._leaders = leaders
        self._waiting_fetches = 0
        self.meters = Meters()

    def locate(self, topic: str, partition: int, topic_id: str = "") -> tuple[Topic, Partition]:
        membership = self._membership
        if not membership.epoch:
            raise Fault(Code.UNAVAILABLE, f"node {self._node_id} has not joined its cluster: {membership.obstacle()}")
        found = membership.topic(topic)
        if topic_id and topic_id != found.id:
            raise Fault(Code.UNKNOWN_TOPIC, f"topic {topic!r} was deleted, and the one of that name is a new one")
        return found, found.partition(partition)

    def leader(self, topic: str, partition: int, topic_id: str = "") -> LeaderReplica:
        found, placed = self.locate(topic, partition, topic_id)
        leader = self._leaders.get((found.id, partition))
        if leader is not None:
            return leader
        name = f"partition {partition} of {topic!r}"
        if placed.leader is None:
            awaited = list(placed.awaited)
            raise Fault(Code.NO_LEADER, f"{name} has no leader: it waits for node(s) {awaited}, so start them")
        if placed.leader == self._node_id:
            raise Fault(Code.NOT_LEADER, f"node {self._node_id} is stopping and no longer leads {name}")
        raise Fault(Code.NOT_LEADER, f"{name} is led by node {placed.leader}, not by node {self._node_id}")

    def readable(self, topic: str, partition: int, topic_id: str = "") -> LeaderReplica:
        """The leader, provided that what it would say of the log's end can be believed."""
        leader = self.leader(topic, partition, topic_id)
        if self._env.now() > self._membership.lease.expires_at and len(leader.leadership.partition.replicas) > 1:
            raise Fault(
                Code.UNAVAILABLE,
                f"node {self._node_id} is out of touch with the voters, and may no longer lead {leader.name}",
            )
        return leader

    def append(
        self, topic: str, partition: int, batch: bytes, acks: Acks = Acks.ALL, *, internal: bool = False
    ) -> Write:
        """Validate and store a batch without yielding, for a caller that made the batch itself."""
        leader = self._writable(topic, partition, internal)
        return leader.append(*self._validation(leader, batch)(), acks)

    async def produce(self, topic: str, partition: int, batch: bytes, acks: Acks) -> Write:
        """Validate and store a client's batch. The write is yet to be waited for, or holds the refusal."""
        began = self._env.now()
        try:
            leader = self._writable(topic, partition, internal=False)
            validate = self._validation(leader, batch)
            if _is_quick_to_validate(batch):
                validated = validate()
            else:
                validated = await self._env.offload(validate)
                leader = self.leader(topic, partition, leader.topic.id)
            end = leader.log.end_offset
            write = leader.append(*validated, acks)
            if records := leader.log.end_offset - end:
                self.meters.written(topic, records, len(batch))
        except Fault as fault:
            write = Write.refused(fault)
        return write.time(self.meters.requests["produce"], began)

    async def fetch(
        self, positions: Sequence[Position], min_bytes: int, max_bytes: int, patience: Patience
    ) -> list[Fetched]:
        """Committed batches for each position, once there are `min_bytes`, a position fails, or patience ends."""
        began = self._env.now()
        fetch = _Fetch(self, positions, min(max_bytes, MAX_FETCH_BYTES))
        fetch.read(range(len(positions)))
        if positions and not fetch.satisfies(min_bytes) and patience.deadline > self._env.now():
            if self._waiting_fetches >= MAX_WAITING_FETCHES:
                limit = Fault(Code.LIMIT_EXCEEDED, f"{MAX_WAITING_FETCHES} fetches are waiting: use fewer consumers")
                return [Fetched(fault=limit) for _ in positions]
            self._waiting_fetches += 1
            try:
                await fetch.wait(min_bytes, patience)
            finally:
                self._waiting_fetches -= 1
        fault = None
        for position, result in zip(positions, fetch.results, strict=True):
            fault = fault or result.fault
            if result.batches:
                records = sum(header.count for _, header in iter_batches(result.batches))
                self.meters.read(position.topic, records, len(result.batches))
        self.meters.requests["fetch"].observe(self._env.now() - began, fault)
        return fetch.results

    def offsets(self, topic: str, partition: int, timestamp_ms: int | None = None) -> Offsets:
        offsets = Offsets()
        try:
            leader = self.readable(topic, partition)
            log = leader.log
            offsets = Offsets(log.start_offset, log.high_watermark, log.end_offset, log.size_bytes)
            offsets.follower_ends = leader.leadership.follower_ends()
            if timestamp_ms is not None:
                offsets.found = log.offset_for_time(timestamp_ms, log.high_watermark)
            if offsets.found is None and not leader.watermark_is_current:
                raise Fault(
                    Code.OFFSET_NOT_AVAILABLE,
                    f"the new leader of {leader.name} has yet to hear from enough replicas to know where it ends",
                )
        except Fault as fault:
            offsets.fault = fault
        return offsets

    def _writable(self, topic: str, partition: int, internal: bool) -> LeaderReplica:
        if not internal and is_internal(topic):
            raise Fault(Code.INVALID_TOPIC, f"only Skidway itself writes to {topic[:300]!r}: use another topic")
        return self.leader(topic, partition)

    def _validation(self, leader: LeaderReplica, batch: bytes) -> Callable[[], tuple[bytes, BatchHeader]]:
        config, now_ms = leader.topic.config, self._env.wall_ms()
        return partial(
            validate_batch, batch, max_bytes=config.max_message_bytes, needs_key=config.compacts, now_ms=now_ms
        )


def _is_quick_to_validate(batch: bytes) -> bool:
    """A compressed batch may expand to seconds of work, for which the event loop cannot stop."""
    if len(batch) < HEADER_BYTES:
        return True
    return len(batch) <= _VALIDATE_INLINE_BYTES and not read_header(batch).attributes & CODEC_MASK


class _Fetch:
    """One fetch, which gathers batches as they are committed."""

    def __init__(self, partitions: Partitions, positions: Sequence[Position], max_bytes: int) -> None:
        self.results = [Fetched() for _ in positions]
        self._partitions = partitions
        self._positions = positions
        self._max_bytes = max_bytes
        self._leaders: dict[int, LeaderReplica] = {}
        self._total = 0
        self._finished = False

    def satisfies(self, min_bytes: int) -> bool:
        return self._finished or self._total >= max(min_bytes, 1)

    def read(self, indexes: Sequence[int]) -> None:
        for index in indexes:
            position, result = self._positions[index], self.results[index]
            try:
                leader = self._partitions.readable(position.topic, position.partition, position.topic_id)
                if self._leaders.setdefault(index, leader) is not leader:
                    self._finished = True
                    continue
                result.high_watermark, result.log_start_offset = leader.log.high_watermark, leader.log.start_offset
                if position.last_epoch is None:
                    result.last_epoch = epoch_before(leader, position.offset)
                else:
                    check_not_truncated(leader, position.offset, position.last_epoch)
                offset = _end_of(result.batches) if result.batches else position.offset
                room = min(self._max_bytes - self._total, position.max_bytes - len(result.batches))
                batches = leader.read(offset, max(room, 0), at_least_one=self._total == 0)
            except Fault as fault:
                result.fault = None if result.batches else fault
                self._finished = True
                continue
            result.batches += batches
            self._total += len(batches)
            if offset < result.high_watermark and self._total and not batches:
                self._finished = True  # No room for the next batch, so waiting could add nothing.

    async def wait(self, min_bytes: int, patience: Patience) -> None:
        woken: dict[int, None] = {}

        def wake(index: int) -> None:
            woken[index] = None
            patience.signal.notify()

        watchers = [(leader, partial(wake, index)) for index, leader in self._leaders.items()]
        for leader, watcher in watchers:
            leader.watchers[watcher] = None
        try:
            # What the first read left behind for want of room shows on a second.
            self.read([index for index, result in enumerate(self.results) if result.batches])
            while not self.satisfies(min_bytes) and await patience.signal.wait(patience.deadline):
                indexes = sorted(woken)
                woken.clear()
                self.read(indexes)
        finally:
            for leader, watcher in watchers:
                del leader.watchers[watcher]


def _end_of(batches: bytes) -> int:
    return max(header.next_offset for _, header in iter_batches(batches))
