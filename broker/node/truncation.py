"""Tells a reader that the log was cut beneath it, by the test that a leader applies to its followers.

An offset and the leader epoch that wrote it name one record for ever. So a reader that says in which epoch its last
record was written has read a prefix of this log if, and only if, the log has that offset in that epoch.
"""

from __future__ import annotations

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.replication.following import find_divergence
from skidway.wire.errors import Code, Fault


class LogTruncated(Fault):
    """The log has nothing of the reader's epochs after `epoch`, and agrees with the reader at most up to `offset`."""

    def __init__(self, message: str, epoch: int, offset: int) -> None:
        super().__init__(Code.LOG_TRUNCATED, message)
        self.epoch = epoch
        self.offset = offset


def epoch_before(leader: LeaderReplica, offset: int) -> int | None:
    """Of a committed record only: any other may be replaced with nothing lost."""
    log = leader.log
    return log.state.epochs.span_at(offset - 1)[0] if log.start_offset < offset <= log.high_watermark else None


def check_not_truncated(leader: LeaderReplica, offset: int, last_epoch: int) -> None:
    if last_epoch < 0:
        raise Fault(Code.INVALID_ARGUMENT, f"last_epoch is {last_epoch}: leave it unset if it is not known")
    if last_epoch > leader.epoch:
        raise Fault(
            Code.NOT_LEADER,
            f"the reader has seen epoch {last_epoch} of {leader.name}, and this leader knows only {leader.epoch}",
        )
    # A replica that was copied after retention had run knows no epochs from before its start.
    if offset > leader.log.start_offset and (divergence := find_divergence(leader.log, offset, last_epoch)):
        cut = min(offset, divergence.end_offset)
        raise LogTruncated(
            f"{leader.name} has lost records that were read from it, as after a forced election, and others may have "
            f"taken their offsets: what was read up to offset {offset} holds no further than offset {cut}",
            divergence.epoch,
            cut,
        )
