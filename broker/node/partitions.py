"""Writing to and reading from the partitions that this node leads. Every front end comes through here."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from skidway.broker.node.environment import Environment
from skidway.broker.node.fetching import MAX_FETCH_BYTES, Fetch, FetchDeadline, Fetched, Position, end_unknown
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.membership import Membership
from skidway.broker.node.memory import Pool
from skidway.broker.node.meters import Meters
from skidway.broker.node.pacing import LimitedOffload, Pacer
from skidway.broker.node.repeats import FIRST_UNARY_PRODUCER_ID, check_is_repeat
from skidway.broker.node.topic_rules import admit
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.transactions.verification import Verifier
from skidway.broker.node.writes import Acks, Write
from skidway.broker.storage.producers import USUAL_SEQUENCES, SequenceRule
from skidway.coordinator.metadata.image import Partition, PartitionKey, Topic
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.v1.broker_pb2 import MirrorProgress
from skidway.wire.bad_records import find_bad_records
from skidway.wire.batch import CODEC_MASK, HEADER_BYTES, TRANSACTIONAL, BatchHeader, read_header
from skidway.wire.errors import Code, Fault
from skidway.wire.timestamps import with_append_time
from skidway.wire.validation import Validation

__all__ = ["MAX_FETCH_BYTES", "FetchDeadline", "Fetched", "Offsets", "Partitions", "Position"]

MAX_WAITING_FETCHES = 10_000
_VALIDATE_INLINE_BYTES = 1_100_000
_RECORDS_PER_ITEM = 100
_BYTES_PER_ITEM = 32 * 1024


@dataclass(slots=True)
class Offsets:
    log_start_offset: int = 0
    high_watermark: int = 0
    """For a reader of committed records, the last stable offset."""
    log_end_offset: int = 0
    size_bytes: int = 0
    found: tuple[int, int] | None = None
    """The offset and timestamp of the first record at or after the time asked for."""
    fault: Fault | None = None
    follower_ends: Mapping[int, int] = field(default_factory=dict)
    mirror: MirrorProgress | None = None


class Partitions:
    verifier: Verifier
    """Set by the node, as it needs the node's other parts."""

    def __init__(
        self,
        node_id: int,
        env: Environment,
        membership: Membership,
        leaders: Mapping[PartitionKey, LeaderReplica],
        replies: Pool,
    ) -> None:
        self._node_id = node_id
        self._env = env
        self._membership = membership
        self._leaders = leaders
        self._replies = replies
        self._waiting_fetches = 0
        self._validate_in_thread = LimitedOffload(env.offload)  # Its own threads, so that reads cannot delay writes.
        self._pacer = Pacer()  # One for all callers, which may bring thousands of batches, one after another.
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

    async def confirm_leadership(self, asked_at: float | None = None) -> None:
        """Call before `offsets`, so that a leader that was replaced before the question came does not answer it."""
        await self._membership.confirm_lease(self._env.now() if asked_at is None else asked_at)

    def may_be_replaced(self, leader: LeaderReplica) -> bool:
        """If so, what it has committed is still right, but the log may go on elsewhere."""
        return not self._membership.has_lease and leader.is_replicated

    def append(
        self, topic: str, partition: int, batch: bytes, acks: Acks = Acks.ALL, *, internal: bool = False
    ) -> Write:
        """Validate and store a batch without yielding, for a caller that made the batch itself."""
        leader = self._writable(topic, partition, internal)
        validated = self._validation(leader, batch)()
        if leader.topic.config.uses_append_time:
            validated = with_append_time(*validated, self._env.wall_ms())
        return leader.append(*validated, acks)

    async def produce(
        self,
        topic: str,
        partition: int,
        batch: bytes,
        acks: Acks,
        topic_id: str = "",
        may_carry_on: bool = False,
        claim: TransactionClaim | None = None,
    ) -> Write:
        """Validate and store a client's batch. The write is yet to be waited for, or holds the refusal.

        With `may_carry_on`, a producer's sequence may go on from where it was in a deleted topic of the same name.
        """
        began = self._env.now()
        try:
            if self._pacer.spend(1 + len(batch) // _BYTES_PER_ITEM):
                await self._pacer.give_way()
            leader = self._writable(topic, partition, internal=False, topic_id=topic_id)
            config = leader.topic.config
            if _is_quick_to_validate(batch) and not config.codec:  # Compressing it is not quick either.
                validation = Validation(
                    batch, config.max_message_bytes, config.compacts, self._latest_ms(), config.timestamp_bounds
                )
                while (validated := validation.advance()) is None:
                    if self._pacer.spend(validation.steps // _RECORDS_PER_ITEM):
                        await self._pacer.give_way()
                        leader = self.leader(topic, partition, leader.topic.id)
                self._pacer.spend(validation.steps // _RECORDS_PER_ITEM)
            else:
                validated = await self._validate_in_thread(self._validation(leader, batch))
                leader = self.leader(topic, partition, leader.topic.id)
            if config.uses_append_time:
                validated = with_append_time(*validated, self._env.wall_ms())
            end = leader.log.end_offset
            carries_on = may_carry_on and not end and self._membership.image.first_leader_epoch(topic) > 0
            header = validated[1]
            sequences = SequenceRule(header.base_sequence) if carries_on else USUAL_SEQUENCES
            if claim or header.attributes & TRANSACTIONAL or header.producer_id in leader.log.state.transactions.open:
                write = self.verifier.append(leader, *validated, acks, sequences, claim)
                is_unary = claim is not None and claim.sequence_gaps
            else:
                write = leader.append(*validated, acks, sequences)
                is_unary = header.producer_id >= FIRST_UNARY_PRODUCER_ID
                if records := leader.log.end_offset - end:
                    self.meters.written(topic, records, len(batch))
            if is_unary and 0 <= write.base_offset < end:
                await check_is_repeat(leader, batch, write.base_offset, self._validate_in_thread)
        except Fault as fault:
            write = Write.refused(fault)
        return write.time(self.meters.requests["produce"], began)

    async def bad_records(self, topic: str, batch: bytes, limit: int) -> list[tuple[int, str]]:
        """Of a batch that `produce` has refused."""
        config, now_ms = self._membership.topic(topic).config, self._latest_ms()
        needs_key, bounds = config.compacts, config.timestamp_bounds
        return await self._validate_in_thread(
            partial(find_bad_records, batch, needs_key=needs_key, now_ms=now_ms, bounds=bounds, limit=limit)
        )

    async def fetch(
        self, positions: Sequence[Position], min_bytes: int, max_bytes: int, fetch_deadline: FetchDeadline
    ) -> list[Fetched]:
        """Committed batches for each position, once there are `min_bytes`, a position fails, or the deadline passes."""
        began = self._env.now()
        fetch = Fetch(self.leader, self.may_be_replaced, self._replies, positions, max_bytes)
        with fetch.held:  # From here on, the caller counts the batches for as long as it keeps them.
            await fetch.read(range(len(positions)))
            may_wait = fetch.lacks_memory or fetch_deadline.at > self._env.now()
            if positions and may_wait and not fetch.satisfies(min_bytes):
                if self._waiting_fetches >= MAX_WAITING_FETCHES:
                    limit = f"{MAX_WAITING_FETCHES} fetches are waiting: use fewer consumers"
                    return [Fetched(fault=Fault(Code.LIMIT_EXCEEDED, limit)) for _ in positions]
                self._waiting_fetches += 1
                try:
                    await fetch.wait(min_bytes, fetch_deadline, began)
                finally:
                    self._waiting_fetches -= 1
            if fetch.refuses_an_offset() or (fetch.tells_end() and fetch_deadline.at > -math.inf):
                await self.confirm_leadership(began)
                await fetch.read(fetch.doubtful())
        for index, records in fetch.records.items():
            self.meters.read(positions[index].topic, records, len(fetch.results[index].batches))
        fault = next((result.fault for result in fetch.results if result.fault), None)
        self.meters.requests["fetch"].observe(self._env.now() - began, fault)
        return fetch.results

    def offsets(self, topic: str, partition: int, *, committed: bool = True) -> Offsets:
        offsets = Offsets()
        try:
            leader = self.leader(topic, partition)
            log = leader.log
            readable_end = log.stable_offset if committed else log.high_watermark
            offsets = Offsets(log.start_offset, readable_end, log.end_offset, log.size_bytes)
            offsets.follower_ends = leader.leadership.follower_ends()
            if self.may_be_replaced(leader):
                raise end_unknown(leader, Code.OFFSET_NOT_AVAILABLE)
            if not leader.watermark_is_current:
                raise Fault(
                    Code.OFFSET_NOT_AVAILABLE,
                    f"the new leader of {leader.name} has yet to hear from enough replicas to know where it ends",
                )
        except Fault as fault:
            offsets.fault = fault
        return offsets

    async def offsets_at(
        self, topic: str, partition: int, timestamp_ms: int | None = None, *, committed: bool = True
    ) -> Offsets:
        """As `offsets`, and with the first record at or after the time, if one is given."""
        offsets = self.offsets(topic, partition, committed=committed)
        if timestamp_ms is None:
            return offsets
        try:
            leader = self.leader(topic, partition)
            if not self.may_be_replaced(leader):
                offsets.found = await leader.log.offset_for_time(
                    timestamp_ms, offsets.high_watermark, committed=committed
                )
                leader.raise_if_resigned()
        except Fault as fault:
            offsets.found, offsets.fault = None, fault
        if offsets.found is not None:  # That answer does not depend on where the log ends.
            offsets.fault = None
        return offsets

    def _latest_ms(self) -> int:
        """When every clock jumps at once, as after a laptop's sleep, the cluster's time lags for a heartbeat."""
        return max(self._membership.clock.latest_ms(), self._membership.clock.own_ms())

    def _writable(self, topic: str, partition: int, internal: bool, topic_id: str = "") -> LeaderReplica:
        if not internal and is_internal(topic):
            raise Fault(Code.INVALID_TOPIC, f"only Skidway itself writes to {topic[:300]!r}: use another topic")
        leader = self.leader(topic, partition, topic_id)
        if leader.topic.is_mirrored:
            raise Fault(
                Code.TOPIC_MIRRORED,
                f"topic {topic!r} is mirrored: write to its source, or end that with `skidway topic promote`",
            )
        return leader

    def _validation(self, leader: LeaderReplica, batch: bytes) -> Callable[[], tuple[bytes, BatchHeader]]:
        return partial(admit, batch, leader.topic.config, self._latest_ms())


def _is_quick_to_validate(batch: bytes) -> bool:
    """A compressed batch may expand to seconds of work, for which the event loop cannot stop."""
    if len(batch) < HEADER_BYTES:
        return True
    return len(batch) <= _VALIDATE_INLINE_BYTES and not read_header(batch).attributes & CODEC_MASK
