"""Derives a log's transactions again from its batches: after a deep cut, for a bad index, or once damage has healed.

It begins where the oldest transaction began that was open at the start of the first segment wanted, so it is exact from
that segment on. Damage may hide a marker, so the transactions that are open there count as damaged too.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from skidway.broker.storage.abort_index import Aborted
from skidway.broker.storage.reader import Reader
from skidway.broker.storage.scan import Hole
from skidway.broker.storage.segment import Segment
from skidway.broker.storage.state import Rescanned
from skidway.broker.storage.transactions import Transactions
from skidway.wire.batch import TRANSACTIONAL


@dataclass(frozen=True, slots=True)
class Rescan:
    """Each step returns a new one, so that a step can be taken again."""

    from_offset: int
    offset: int
    """The next to read."""
    transactions: Transactions = field(default_factory=Transactions)
    aborted: tuple[Aborted, ...] = ()
    open_from: tuple[tuple[int, int | None], ...] = ()

    @classmethod
    def of(cls, segment: Segment, start_offset: int) -> Rescan:
        offset = segment.base_offset if segment.open_from is None else max(segment.open_from, start_offset)
        return cls(segment.base_offset, min(offset, segment.base_offset))

    def step(self, reader: Reader, end_offset: int, high_watermark: int, now_ms: int) -> Rescan:
        """Takes in the batches of one segment that lie wholly below `end_offset`."""
        transactions, aborted = self.transactions.copy(), list(self.aborted)
        segment = reader.segment_of(self.offset)
        open_from = [(segment.base_offset, transactions.first_open)] if self.offset <= segment.base_offset else []
        reached = self.offset
        for item in reader.walk_from(segment, lambda mark: mark.offset <= self.offset)[2]:
            next_offset = (item.end_offset or 0) if isinstance(item, Hole) else item.header.next_offset
            if next_offset > end_offset:
                reached = end_offset
                break
            if next_offset <= self.offset:
                continue
            reached = next_offset
            if isinstance(item, Hole):
                doubtful_from = transactions.lose_track(next_offset)
                reader.note_hole(item if doubtful_from is None else item._replace(offset=doubtful_from))
            elif item.header.attributes & TRANSACTIONAL:
                transactions.note_batch(item.header, item.data, item.header.base_offset, now_ms)
                aborted += (a for a in transactions.settle(high_watermark) if a.marker_offset >= self.from_offset)
        return Rescan(self.from_offset, reached, transactions, tuple(aborted), (*self.open_from, *open_from))

    def result(self) -> Rescanned:
        return Rescanned(self.from_offset, self.transactions, self.aborted, dict(self.open_from))
