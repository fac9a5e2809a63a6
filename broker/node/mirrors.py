"""Writes to the mirrored partitions that this node leads.

A write says what the source holds in a range of offsets. The part that the log has already is skipped, and the rest is
appended only where the log ends, with fillers for the offsets that have no record. So a range may be sent any number of
times and in any order, and no record can land anywhere but at its own offset.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from skidway.broker.node.environment import Environment
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.pacing import LimitedOffload, Pacer
from skidway.broker.node.partitions import Offsets, Partitions
from skidway.broker.node.writes import Acks, Write
from skidway.broker.storage.log import Log
from skidway.coordinator.controller.mirrors import check_mirror
from skidway.coordinator.metadata.topic_settings import MAX_BATCH_BYTES
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import CODEC_MASK, iter_batches, read_header
from skidway.wire.errors import Code, Fault
from skidway.wire.mirrored import NO_EPOCH, Stored, adopt, filler, source_epoch_of

MAX_RANGE_OFFSETS = 2**44
"""In one write. It bounds the fillers that a few bytes can ask for."""

_LAST_OFFSET = 2**62 - 1
_FILLER_OFFSETS = 2**31 - 1
_CHECK_INLINE_BYTES = 8 * 1024
_BYTES_PER_ITEM = 32 * 1024


@dataclass(slots=True)
class Progress:
    """What one partition's leader knows of the source. It is not stored, so a new leader waits for the next write."""

    heard_at: float
    """Until the first write, when the leader began to wait for one."""
    has_heard: bool = False
    source_start: int = 0
    source_end: int | None = None
    last_batch: tuple[int, int] = (0, NO_EPOCH)
    """Where the log ended when its last batch was seen, and that batch's leader epoch in the source."""

    def follow_start(self, log: Log) -> None:
        log.advance_start(self.source_start)


class Mirrors:
    def __init__(self, env: Environment, partitions: Partitions) -> None:
        self._env = env
        self._partitions = partitions
        self._progress: WeakKeyDictionary[LeaderReplica, Progress] = WeakKeyDictionary()
        self._check_in_thread = LimitedOffload(env.offload)
        self._pacer = Pacer()

    async def write(self, topic: str, partition: int, batches: bytes, span: pb.MirrorRange) -> Write:
        """The write is yet to be waited for, or holds the refusal. One that fails may have stored its first batches."""
        began = self._env.now()
        try:
            _check_range(span)
            leader = self._partitions.leader(topic, partition, span.topic_id)
            _check_may_write(leader, span)
            if span.first_offset > leader.log.end_offset:
                raise await self._out_of_step(leader, span.first_offset)
            check = partial(adopt, batches, span.first_offset, span.next_offset, MAX_BATCH_BYTES)
            adopted = check() if _is_quick_to_check(batches) else await self._check_in_thread(check)
            write = await self._append(leader, adopted, span)
        except Fault as fault:
            write = Write.refused(fault)
        return write.time(self._partitions.meters.requests["mirror"], began)

    def progress(self, leader: LeaderReplica) -> Progress:
        if (progress := self._progress.get(leader)) is None:
            progress = self._progress[leader] = Progress(self._env.now())
            # The start cannot pass the high watermark, so it follows as that moves, and before any reader looks.
            leader.watchers[partial(progress.follow_start, leader.log)] = None
        return progress

    async def describe(self, topic: str, partition: int, offsets: Offsets) -> None:
        """Adds the mirror's progress to the offsets of a partition, if it is mirrored and led here."""
        with suppress(Fault):
            leader = self._partitions.leader(topic, partition)
            if not leader.topic.is_mirrored:
                return
            progress, end = self.progress(leader), offsets.log_end_offset
            silent_ms = int((self._env.now() - progress.heard_at) * 1000) if progress.has_heard else None
            offsets.mirror = pb.MirrorProgress(source_end_offset=progress.source_end, silent_ms=silent_ms)
            if progress.last_batch[0] < end and leader.log.start_offset < end:
                batch = await leader.log.read_from_disk(end - 1, 0, end)
                if batch and not leader.resigned:
                    progress.last_batch = max(progress.last_batch, (end, source_epoch_of(read_header(batch))))
            if progress.last_batch[0] == end and progress.last_batch[1] != NO_EPOCH:
                offsets.mirror.source_epoch = progress.last_batch[1]

    async def _append(self, leader: LeaderReplica, adopted: list[Stored], span: pb.MirrorRange) -> Write:
        log, progress = leader.log, self.progress(leader)
        for batch, header in _without_gaps(log, adopted, span):
            if self._pacer.spend(1 + len(batch) // _BYTES_PER_ITEM):
                await self._pacer.give_way()
            _check_may_write(leader, span)
            if header.next_offset <= log.end_offset:
                continue
            if header.base_offset != log.end_offset:
                raise await self._out_of_step(leader, header.base_offset)
            leader.append(batch, header, Acks.ALL)
            progress.last_batch = (header.next_offset, source_epoch_of(header))
            if header.count:
                self._partitions.meters.written(leader.topic.name, header.count, len(batch))
        _check_may_write(leader, span)
        progress.heard_at, progress.has_heard = self._env.now(), True
        progress.source_start = max(progress.source_start, min(span.source_start_offset, span.next_offset))
        if span.HasField("source_end_offset"):
            progress.source_end = span.source_end_offset
        progress.follow_start(log)
        # A repeat waits like its original, which may not be replicated yet either.
        return leader.replication_of(span.next_offset - 1)

    async def _out_of_step(self, leader: LeaderReplica, offset: int) -> Fault:
        """It may stop the mirror, so it must not come from a leader that has been replaced."""
        end = leader.log.end_offset
        await self._partitions.confirm_leadership()
        if leader.resigned or self._partitions.may_be_replaced(leader):
            return Fault(Code.UNAVAILABLE, f"this broker may no longer lead {leader.name}: try again")
        return Fault(
            Code.MIRROR_OUT_OF_STEP, f"{leader.name} ends at offset {end}, so it takes no batch at offset {offset}"
        )


def _check_range(span: pb.MirrorRange) -> None:
    first, last = span.first_offset, span.next_offset
    if not 0 <= first <= last <= min(first + MAX_RANGE_OFFSETS, _LAST_OFFSET):
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"a mirror cannot write offsets {first} to {last}: they must rise, and by at most {MAX_RANGE_OFFSETS}",
        )


def _check_may_write(leader: LeaderReplica, span: pb.MirrorRange) -> None:
    """After every wait, in which the topic may have been promoted or taken over."""
    if leader.resigned:
        raise Fault(Code.NOT_LEADER, f"the leader of {leader.name} changed during the write: try again")
    check_mirror(leader.topic, span.topic_id, span.epoch)


def _without_gaps(log: Log, adopted: list[Stored], span: pb.MirrorRange) -> Iterator[Stored]:
    """The batches, and before each and after the last, fillers from wherever the log ends by then."""
    for batch, header in adopted:
        yield from _fillers(log, header.base_offset, source_epoch_of(header))
        yield batch, header
    last_epoch = span.source_epoch if span.HasField("source_epoch") else NO_EPOCH
    yield from _fillers(log, span.next_offset, max(last_epoch, NO_EPOCH))


def _fillers(log: Log, next_offset: int, source_epoch: int) -> Iterator[Stored]:
    while (end := log.end_offset) < next_offset:
        yield filler(end, min(next_offset, end + _FILLER_OFFSETS), source_epoch)


def _is_quick_to_check(batches: bytes) -> bool:
    """A compressed batch may expand to seconds of work, for which the event loop cannot stop."""
    if len(batches) > _CHECK_INLINE_BYTES:
        return False
    return not any(header.attributes & CODEC_MASK for _, header in iter_batches(batches))
