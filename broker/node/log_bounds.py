"""Operations on the bounds of a log that this node leads: moving its start, and finding an offset's epoch."""

from __future__ import annotations

import math
from bisect import bisect_right

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.node import Node
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.wire.errors import Code, Fault

_LONGEST_WAIT_SECONDS = 30.0


def epoch_at(leader: LeaderReplica, offset: int) -> int:
    """The leader epoch that wrote the offset, or that will."""
    return bisect_right(range(leader.epoch), offset, key=lambda epoch: leader.log.end_of_epoch(epoch)[1])


async def delete_records_before(
    node: Node, topic: str, partition: int, offset: int | None, deadline: float = math.inf
) -> int:
    """Returns the log's start once every in-sync replica has stored it. None deletes all that can be read."""
    if is_internal(topic):
        raise Fault(Code.INVALID_TOPIC, f"only Skidway itself deletes from {topic[:300]!r}")
    leader = node.partitions.leader(topic, partition)
    log = leader.log
    if leader.topic.config.compacts and not leader.topic.config.deletes:
        raise Fault(Code.INVALID_CONFIG, f"topic {topic!r} is only compacted: add `delete` to its cleanup.policy")
    if not leader.watermark_is_current and (offset is None or offset > log.high_watermark):
        raise Fault(Code.UNAVAILABLE, f"the new leader of {leader.name} does not know yet where it ends: try again")
    offset = log.high_watermark if offset is None else offset
    if not 0 <= offset <= log.high_watermark:
        raise Fault(
            Code.OFFSET_OUT_OF_RANGE,
            f"{leader.name} has no offset {offset}, so nothing was deleted: use at most {log.high_watermark}",
        )
    leadership = leader.leadership
    if not leadership.has_min_isr:
        raise Fault(
            Code.NOT_ENOUGH_REPLICAS,
            f"{leader.name} has fewer replicas in sync than min.insync.replicas, so a failover could bring the records "
            "back, and nothing was deleted: start the brokers that are down",
        )
    log.advance_start(offset)
    start_offset = log.start_offset
    leadership.require_start(start_offset)
    node.replicas.follower_sessions.hasten(leader.key)  # Each reply carries the start.
    try:
        await log.save()
    except OSError as error:
        raise Fault(
            Code.STORAGE_FAILED, f"cannot store the new start of {leader.name}: {error.strerror}; check the disk"
        ) from error
    settled = await leader.start_saved.until(
        lambda: leader.resigned or leadership.start_is_replicated(start_offset),
        min(deadline, node.env.now() + _LONGEST_WAIT_SECONDS),
    )
    if not settled:
        raise Fault(
            Code.TIMED_OUT,
            f"not every in-sync replica of {leader.name} has stored the new start, so a failover may yet bring the "
            "records back: see `skidway cluster status`, and try again",
        )
    if leader.resigned:
        raise Fault(Code.OUTCOME_UNKNOWN, f"the leader of {leader.name} changed while deleting: try again")
    return start_offset
