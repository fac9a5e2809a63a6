"""What a node counts as it works: plain numbers, touched once for each batch or request, and read only when asked."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

from skidway.wire.errors import Code, Fault

BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


@dataclass(slots=True)
class Traffic:
    """Between clients and leaders, in bytes as stored. Replication is not counted."""

    records_in: int = 0
    bytes_in: int = 0
    records_out: int = 0
    bytes_out: int = 0


class Timings:
    __slots__ = ("counts", "errors", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKET_SECONDS) + 1)
        self.seconds = 0.0
        self.errors: Counter[Code] = Counter()

    def observe(self, seconds: float, fault: Fault | None = None) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds
        if fault is not None:
            self.errors[fault.code] += 1


class Meters:
    def __init__(self) -> None:
        self.total = Traffic()
        self.topics: dict[str, Traffic] = defaultdict(Traffic)
        self.requests: dict[str, Timings] = defaultdict(Timings)
        self.direct_streams: Counter[str] = Counter()
        """Those that are open, by method."""

    def written(self, topic: str, records: int, size: int) -> None:
        for traffic in (self.total, self.topics[topic]):
            traffic.records_in += records
            traffic.bytes_in += size

    def read(self, topic: str, records: int, size: int) -> None:
        for traffic in (self.total, self.topics[topic]):
            traffic.records_out += records
            traffic.bytes_out += size
