"""Which transactions are open in a log, as its batches show. Every replica derives this, so a new leader knows it too.

A marker that the high watermark has not passed can still be cut away. Until then it is kept with what it changed, so
that the cut is undone in memory, and its transaction holds back the last stable offset. A cut that goes deeper needs
a `Rescan`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from skidway.broker.storage.abort_index import Aborted
from skidway.broker.storage.producers import EXPIRY_MS, MAX_PRODUCERS
from skidway.wire.batch import CONTROL, BatchHeader, Bytes
from skidway.wire.markers import read_marker

NOWHERE = 2**63


class Opened(NamedTuple):
    epoch: int
    first_offset: int
    opened_ms: int


class LastMarker(NamedTuple):
    number: int
    committed: bool
    offset: int
    written_ms: int


class _Ending(NamedTuple):
    producer_id: int
    marker: LastMarker
    opened: Opened | None
    previous: LastMarker | None
    stable_offset: int


class Transactions:
    __slots__ = ("ending", "first_unstable", "markers", "open", "settled_below")

    def __init__(self) -> None:
        self.open: dict[int, Opened] = {}
        """By producer id, the oldest first."""
        self.markers: dict[int, LastMarker] = {}
        """By producer id, the oldest first."""
        self.ending: list[_Ending] = []
        self.first_unstable = NOWHERE
        """The first offset of the oldest transaction that is open or ending."""
        self.settled_below = 0
        """A cut below this cannot be undone in memory."""

    def __bool__(self) -> bool:
        """Whether the log has ever held a transaction."""
        return bool(self.open or self.ending or self.settled_below)

    @property
    def first_open(self) -> int | None:
        return next((opened.first_offset for opened in self.open.values()), None)

    @property
    def first_unsettled_marker(self) -> int:
        return self.ending[0].marker.offset if self.ending else NOWHERE

    def note_batch(self, header: BatchHeader, batch: Bytes, base_offset: int, now_ms: int) -> None:
        """For a transactional batch or a marker."""
        producer_id = header.producer_id
        if not header.attributes & CONTROL:
            if producer_id not in self.open:
                self.open[producer_id] = Opened(header.producer_epoch, base_offset, now_ms)
                self.first_unstable = min(self.first_unstable, base_offset)
            return
        committed, number = read_marker(batch)
        opened, previous = self.open.pop(producer_id, None), self.markers.pop(producer_id, None)
        marker = self.markers[producer_id] = LastMarker(number, committed, base_offset, now_ms)
        first_open = self.first_open
        stable_offset = base_offset + 1 if first_open is None else first_open
        self.ending.append(_Ending(producer_id, marker, opened, previous, stable_offset))
        if len(self.markers) > MAX_PRODUCERS:
            del self.markers[next(self._forgettable())]

    def settle(self, high_watermark: int) -> list[Aborted]:
        """Lets go of the markers below the high watermark. Returns the transactions that they aborted."""
        if self.first_unsettled_marker >= high_watermark:
            return []
        settled = [ending for ending in self.ending if ending.marker.offset < high_watermark]
        del self.ending[: len(settled)]
        self.settled_below = max(self.settled_below, settled[-1].marker.offset + 1)
        self._find_first_unstable()
        return [
            Aborted(producer_id, opened.first_offset, marker.offset, stable_offset)
            for producer_id, marker, opened, _, stable_offset in settled
            if opened is not None and not marker.committed
        ]

    def lose_track(self, up_to_offset: int) -> int | None:
        """For offsets that cannot be read, where markers may lie. Returns where the transactions in doubt begin."""
        first_open = self.first_open
        if first_open is not None:
            self.open, self.settled_below = {}, max(self.settled_below, up_to_offset)
            self._find_first_unstable()
        return first_open

    def cut_from(self, offset: int) -> None:
        while self.ending and self.ending[-1].marker.offset >= offset:
            producer_id, _, opened, previous, _ = self.ending.pop()
            if opened is not None:
                self.open[producer_id] = opened
            if previous is not None:
                self.markers[producer_id] = previous
        still_open = (item for item in self.open.items() if item[1].first_offset < offset)
        self.open = dict(sorted(still_open, key=lambda item: item[1].first_offset))
        markers = (item for item in self.markers.items() if item[1].offset < offset)
        self.markers = dict(sorted(markers, key=lambda item: item[1].offset))
        self.settled_below = min(self.settled_below, offset)
        self._find_first_unstable()

    def adopt(self, rescanned: Transactions, from_offset: int) -> None:
        """Takes what a scan has found, which is exact from `from_offset` to the end of the log."""
        self.cut_from(from_offset)
        self.open = rescanned.open
        self.ending += [ending for ending in rescanned.ending if ending.marker.offset >= from_offset]
        for producer_id, marker in rescanned.markers.items():
            self.markers.pop(producer_id, None)
            self.markers[producer_id] = marker
        self.settled_below = max(self.settled_below, rescanned.settled_below)
        self._find_first_unstable()

    def expire(self, now_ms: int) -> None:
        expired = []
        for producer_id in self._forgettable():
            if now_ms - self.markers[producer_id].written_ms < EXPIRY_MS:
                break
            expired.append(producer_id)
        for producer_id in expired:
            del self.markers[producer_id]

    def copy(self) -> Transactions:
        return Transactions.from_stored(self.to_stored())

    def to_stored(self) -> dict[str, Any]:
        return {
            "open": list(self.open.items()),
            "markers": list(self.markers.items()),
            "ending": self.ending[:],
            "settled_below": self.settled_below,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Transactions:
        transactions = cls()
        transactions.open = {producer_id: Opened(*row) for producer_id, row in stored["open"]}
        transactions.markers = {producer_id: LastMarker(*row) for producer_id, row in stored["markers"]}
        transactions.ending = [
            _Ending(producer_id, LastMarker(*marker), opened and Opened(*opened), last and LastMarker(*last), stable)
            for producer_id, marker, opened, last, stable in stored["ending"]
        ]
        transactions.settled_below = stored["settled_below"]
        transactions._find_first_unstable()
        return transactions

    def _forgettable(self) -> Iterator[int]:
        """A producer's last marker is what protects its open transaction from a late one."""
        return (producer_id for producer_id in self.markers if producer_id not in self.open)

    def _find_first_unstable(self) -> None:
        first_open = self.first_open
        firsts = (ending.opened.first_offset for ending in self.ending if ending.opened is not None)
        self.first_unstable = min(NOWHERE if first_open is None else first_open, min(firsts, default=NOWHERE))
