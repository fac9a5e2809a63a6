"""What a mirror needs of the cluster that it copies, be that Kafka or Skidway."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from skidway.wire.batch import (
    CONTROL,
    HEADER_BYTES,
    LENGTH_PREFIX_BYTES,
    MAGIC,
    MAGIC_AT,
    TRANSACTIONAL,
    BatchHeader,
    Bytes,
    read_header,
)
from skidway.wire.errors import Code, Fault
from skidway.wire.mirrored import within

FETCH_BYTES = 8 * 1024 * 1024
PARTITION_FETCH_BYTES = 1024 * 1024
OF_THE_CLUSTER = (
    "min.insync.replicas",
    "unclean.leader.election.enable",
    "leader.replication.throttled.replicas",
    "follower.replication.throttled.replicas",
)
"""Settings that fit the source's brokers, and are not copied."""


class SourceTopic(NamedTuple):
    name: str
    id: str
    partitions: int


class Position(NamedTuple):
    topic: SourceTopic
    partition: int
    offset: int
    last_epoch: int | None
    """The leader epoch of the record before the offset. With it, the source checks that it still has that record."""


class SourceCommit(NamedTuple):
    topic: str
    partition: int
    offset: int
    metadata: str


@dataclass(slots=True)
class Fetched:
    """What the source holds from a position up to `next_offset`: the pieces, joined, are its committed batches."""

    next_offset: int
    start_offset: int = 0
    end_offset: int = 0
    """The high watermark, which an open transaction may keep a reader from reaching."""
    last_epoch: int | None = None
    pieces: list[Bytes] = field(default_factory=list)
    records: int = 0
    fault: Fault | None = None
    """With OFFSET_OUT_OF_RANGE, the start and the end are set too. LOG_TRUNCATED means that the check failed."""


class Source(Protocol):
    """Its calls raise UnavailableError if they may work later, and another SkidwayError if they will not."""

    name: str
    cluster_id: str
    """Once `topics` has answered."""

    async def topics(self, is_wanted: Callable[[str], bool]) -> list[SourceTopic]:
        """Without those that the cluster keeps for itself."""

    async def settings(self, topics: Collection[str]) -> dict[str, dict[str, str | None]]:
        """Those that a copy should share, with None for one at its default. A topic that is gone is left out."""

    async def ends(self, topics: Collection[SourceTopic]) -> dict[tuple[str, int], int]:
        """The high watermark of every partition, as of a moment after the call began."""

    def leader(self, topic: str, partition: int) -> int | None: ...

    async def fetch(self, leader: int, positions: Sequence[Position], wait: float) -> list[Fetched]: ...

    async def commits(
        self, is_wanted: Callable[[str], bool], *, settled: bool = False
    ) -> dict[str, list[SourceCommit]]:
        """By group. With `settled`, it fails while a transaction holds commits that may yet take effect."""

    async def close(self) -> None: ...


def take_committed(fetched: Fetched, batches: Bytes, aborted: Collection[tuple[int, int]] = ()) -> None:
    """Adds a reply's batches to `fetched`, without markers, aborted batches and the records before its offset.

    `aborted` has the first offset and the producer id of each aborted transaction that reaches into them.
    """
    data, coming, aborting = memoryview(batches), sorted(aborted, reverse=True), set[int]()
    run_start = run_end = 0  # Batches that are kept and lie side by side go as one piece.
    for position, header in _whole_batches(data):
        next_offset = header.next_offset
        while coming and coming[-1][0] < next_offset:
            aborting.add(coming.pop()[1])
        is_kept = header.count > 0 and not (header.attributes & TRANSACTIONAL and header.producer_id in aborting)
        if header.attributes & CONTROL:
            aborting.discard(header.producer_id)
            is_kept = False
        if next_offset <= fetched.next_offset:
            continue
        if is_kept and header.base_offset < fetched.next_offset:
            fetched.pieces.append(within(data[position : position + header.size], fetched.next_offset, next_offset))
            fetched.records += read_header(fetched.pieces[-1]).count
        elif is_kept:
            if position != run_end:
                fetched.pieces.append(data[run_start:run_end])
                run_start = position
            run_end = position + header.size
            fetched.records += header.count
        fetched.next_offset = next_offset
        fetched.last_epoch = header.leader_epoch if header.leader_epoch >= 0 else None
    fetched.pieces.append(data[run_start:run_end])
    # An empty view would keep the whole reply in memory, and so would a small one while other partitions move on.
    fetched.pieces = [bytes(piece) if len(piece) < PARTITION_FETCH_BYTES // 16 else piece for piece in fetched.pieces]


def _whole_batches(data: memoryview) -> Iterator[tuple[int, BatchHeader]]:
    """Kafka cuts its reply off at the size that was asked for, wherever that falls."""
    position = 0
    while position + MAGIC_AT < len(data):
        if data[position + MAGIC_AT] < MAGIC:
            offset = int.from_bytes(data[position : position + LENGTH_PREFIX_BYTES - 4])
            raise Fault(
                Code.INVALID_RECORD,
                f"offset {offset} is stored in a format from before Kafka 0.11, which Skidway does not read",
            )
        if position + HEADER_BYTES > len(data) or position + (header := read_header(data, position)).size > len(data):
            return
        yield position, header
        position += header.size
