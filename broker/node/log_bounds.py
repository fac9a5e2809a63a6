"""Operations on the bounds of a log that this node leads: moving its start, and finding an offset's epoch."""

from __future__ import annotations

from bisect import bisect_right

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.node import Node
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.wire.errors import Code, Fault


def epoch_at(leader: LeaderReplica, offset: int) -> int:
    """The leader epoch that wrote the offset, or that will."""
    return bisect_right(range(leader.epoch), offset, key=lambda epoch: leader.log.end_of_epoch(epoch)[1])


async def delete_records_before(node: Node, topic: str, partition: int, offset: int | None) -> int:
    """Returns the log's start once this replica has stored it. None deletes all that can be read.

    Followers are told at once, but not waited for.
    """
    if is_internal(topic):
        raise Fault(Code.INVALID_TOPIC, f"only Skidway itself deletes from {topic[:300]!r}")
    leader = node.partitions.leader(topic, partition)
    log = leader.log
    if not leader.topic.config.deletes:
        raise Fault(Code.INVALID_CONFIG, f"topic {topic!r} is only compacted: add `delete` to its cleanup.policy")
    if not leader.watermark_is_current and (offset is None or offset > log.high_watermark):
        raise Fault(Code.UNAVAILABLE, f"the new leader of {leader.name} does not know yet where it ends: try again")
    offset = log.high_watermark if offset is None else offset
    if not 0 <= offset <= log.high_watermark:
        raise Fault(
            Code.OFFSET_OUT_OF_RANGE,
            f"{leader.name} has no offset {offset}, so nothing was deleted: use at most {log.high_watermark}",
        )
    log.advance_start(offset)
    node.replicas.appended(leader.key)  # Ends the followers' waits, and each reply carries the start.
    try:
        await log.save()
    except OSError as error:
        raise Fault(
            Code.STORAGE_FAILED, f"cannot store the new start of {leader.name}: {error.strerror}; check the disk"
        ) from error
    if leader.resigned:
        raise Fault(Code.OUTCOME_UNKNOWN, f"the leader of {leader.name} changed while deleting: try again")
    return log.start_offset
