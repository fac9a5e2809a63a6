"""Checks the batches that a leader sends before a follower stores them.

What is accepted continues the log: its offsets have no gap, and its epochs never fall.
"""

from __future__ import annotations

from skidway.broker.storage.scan import MAX_STORED_BATCH_BYTES
from skidway.broker.storage.segment import fillers, is_filler
from skidway.broker.storage.state import LogState
from skidway.wire.batch import BatchHeader, Bytes, iter_batches, read_header, verify_checksum
from skidway.wire.errors import Code, Fault

_MAX_GAP_OFFSETS = 2**44


def accept_copies(state: LogState, batches: Bytes, max_epoch: int, accepted: list[tuple[BatchHeader, Bytes]]) -> None:
    """Adds to `accepted`, which therefore keeps the good batches before one that raises."""
    offset, epoch = state.end_offset, state.epochs.last
    for position, header in iter_batches(batches):
        if header.leader_epoch > max_epoch:
            return
        verify_checksum(batches, position, header)
        base_offset, next_offset = header.base_offset, header.next_offset
        # Compaction on the leader merges fillers, and its log may start in the middle of a batch.
        may_overlap = not accepted and (is_filler(header) or offset == state.start_offset)
        if (
            next_offset <= max(offset, base_offset)
            or not (0 if may_overlap else offset) <= base_offset <= offset + _MAX_GAP_OFFSETS
            or header.leader_epoch < max(epoch, 0)
            or header.size > MAX_STORED_BATCH_BYTES
        ):
            raise Fault(
                Code.CORRUPT_BATCH,
                f"a batch at offset {base_offset} in epoch {header.leader_epoch} cannot follow "
                f"offset {offset} in epoch {epoch} of {state.name}",
            )
        if base_offset > offset:
            gap = fillers(offset, base_offset, header.leader_epoch if epoch < 0 else epoch)
            accepted += ((read_header(filler), filler) for filler in gap)
        if base_offset < offset and is_filler(header):
            accepted += ((read_header(rest), rest) for rest in fillers(offset, next_offset, header.leader_epoch))
        else:
            accepted.append((header, batches[position : position + header.size]))
        offset, epoch = next_offset, header.leader_epoch
