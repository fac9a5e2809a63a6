"""How a follower's log is brought into line with its leader's.

A follower cuts its log only where the leader's epochs show that the two part, never to its own high watermark, which
it learns a round late and so may lie below records that are acknowledged.
"""

from __future__ import annotations

from typing import Protocol

from skidway.v1 import replication_pb2 as pb
from skidway.wire.batch import Bytes


class ReplicaLog(Protocol):
    high_watermark: int

    @property
    def start_offset(self) -> int: ...
    @property
    def end_offset(self) -> int: ...
    @property
    def purged_below(self) -> int: ...
    @property
    def compacted_below(self) -> int: ...
    def end_of_epoch(self, epoch: int) -> tuple[int, int]: ...
    def append_as_follower(self, batches: Bytes, max_epoch: int, now_ms: int, written_ms: int) -> object: ...
    def truncate(self, offset: int) -> None: ...
    def reset(self, offset: int, purged_below: int = 0) -> None: ...
    def lower_purged_below(self, offset: int) -> None: ...
    def advance_start(self, offset: int) -> None: ...


def find_divergence(log: ReplicaLog, offset: int, last_epoch: int) -> pb.Divergence | None:
    """On the leader: whether a follower that ends at `offset`, in `last_epoch`, holds anything that we do not."""
    epoch, end = log.end_of_epoch(last_epoch) if last_epoch >= 0 else (last_epoch, log.end_offset)
    if epoch < last_epoch or end < offset:
        return pb.Divergence(epoch=epoch, end_offset=max(end, 0))
    return None


def follow(log: ReplicaLog, update: pb.ReplicaUpdate, batches: Bytes, now_ms: int) -> bool:
    """On the follower: act on the leader's news of our present position. Returns whether that position is used up."""
    if update.HasField("divergence"):
        # One cut may not be enough: the next fetch tests the epoch that this one lays bare.
        _, own_end = log.end_of_epoch(update.divergence.epoch)
        cut(log, min(update.divergence.end_offset, own_end if own_end >= 0 else log.end_offset))
        return True
    missed_tombstones = update.purged_below > max(log.end_offset, log.purged_below)
    if update.log_start_offset > log.end_offset or missed_tombstones:
        log.reset(update.log_start_offset, update.purged_below)
        return True
    if log.purged_below > (purged_below := max(log.end_offset, update.purged_below)):
        # This copy began under a leader that had purged more. It may now take values whose tombstones that one lacks.
        log.lower_purged_below(purged_below)
        return True
    try:
        if batches:
            log.append_as_follower(batches, update.leader_epoch, now_ms, update.written_ms)
    finally:  # Even if the disk is full, since only the leader's start can make room on it.
        log.high_watermark = max(log.high_watermark, min(update.high_watermark, log.end_offset))
        if update.log_start_offset > log.start_offset:
            log.advance_start(update.log_start_offset)
    return bool(batches)


def cut(log: ReplicaLog, offset: int) -> None:
    if log.start_offset < offset < log.compacted_below:
        # Committed records were lost, and the older values that they had replaced are gone from this copy.
        log.reset(log.start_offset)
    elif offset > log.start_offset:
        log.truncate(offset)
    else:
        log.reset(offset)
