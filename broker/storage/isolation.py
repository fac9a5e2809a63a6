"""Hides transactions from a reader that knows nothing of them, at a cost for each batch and none for a record."""

from __future__ import annotations

from collections.abc import Iterable

from skidway.broker.storage.abort_index import Aborted, AbortedBatches
from skidway.broker.storage.segment import fillers
from skidway.wire.batch import CONTROL, BatchHeader, Bytes, iter_batches


def without_transactions(batches: bytes, aborted: Iterable[Aborted]) -> tuple[bytes, int]:
    """The batches, with fillers in place of markers and of those that were aborted; and how many records that hid."""
    is_aborted, whole = AbortedBatches(aborted).find, memoryview(batches)
    pieces: list[Bytes] = []
    gap: BatchHeader | None = None  # The first of the hidden batches that one filler can stand for.
    gap_end = shown_from = hidden = 0
    for position, header in iter_batches(batches):
        hides = header.attributes & CONTROL or is_aborted(header)
        if gap is not None and (not hides or header.leader_epoch != gap.leader_epoch):
            pieces += fillers(gap.base_offset, gap_end, gap.leader_epoch)
            gap = None
        if hides:
            if gap is None:
                pieces.append(whole[shown_from:position])
                gap = header
            gap_end, shown_from, hidden = header.next_offset, position + header.size, hidden + header.count
    if not shown_from:
        return batches, 0
    if gap is not None:
        pieces += fillers(gap.base_offset, gap_end, gap.leader_epoch)
    return b"".join([*pieces, whole[shown_from:]]), hidden
