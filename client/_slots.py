"""What a consumer's two threads share: a slot for each partition that it holds.

The I/O thread adds slots and puts undecoded chunks in them. The application's thread decodes the chunks and alone moves
`position` and `finished` once they are set. A slot's chunks run without a gap from its position to its `fetch_offset`,
and `finished` never passes a record that the application may still be working on.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from skidway.client._checks import Place
from skidway.client._credentials import Credentials
from skidway.client._errors import SkidwayError
from skidway.client._tasks import Signal
from skidway.client._types import TopicPartition
from skidway.wire.records import Decoder, Record

SlotId = tuple[str, int]  # Topic id and partition.


@dataclass(frozen=True, slots=True)
class Options:
    bootstrap: tuple[str, ...]
    topics: tuple[str, ...]
    group: str | None
    start: Place
    auto_commit: bool
    min_bytes: int
    max_wait: float
    session_timeout: float
    processing_timeout: float
    instance_id: str | None
    skip_deleted: bool
    to_end: bool
    buffer_bytes: int
    timeout: float
    credentials: Credentials | None

    @property
    def partition_bytes(self) -> int:
        """How far ahead of the application one partition is fetched."""
        return max(self.min_bytes, min(1024 * 1024, self.buffer_bytes // 4))


class Chunk(NamedTuple):
    """Whole batches that decode to a bounded size. Without any, it only moves the position."""

    batches: bytes
    next_offset: int
    begun: Decoder | None = None  # In place of the batches, once their first records have been taken.


class Slot:
    def __init__(self, topic: str, topic_id: str, partition: int) -> None:
        self.name = TopicPartition(topic, partition)
        self.id: SlotId = topic_id, partition
        self.start: Place = "earliest"  # Where to begin, until `position` is set.
        self.end: float = math.inf

        self.position: int | None = None  # The next offset that the application gets.
        self.finished = 0  # The application is done with everything before this.
        self.origin = 0
        self.committed: int | None = None
        self.auto_committed = 0  # The value of `finished` that needs no commit.
        self.must_commit_origin = False
        self.floating = False  # It is to begin at the earliest record, wherever retention has moved that.

        self.fetch_offset = 0
        self.generation = 0  # Rises when fetches under way become useless.
        self.verified = False  # A leader has accepted the position.
        self.served = 0
        self.retry_at = 0.0
        self.failing_since: float | None = None
        self.trouble = ""
        self.chunks: deque[Chunk] = deque()
        self.buffered = 0
        self.decoded: deque[Record] = deque()
        self.decoded_until = 0
        self.decoded_bytes = 0
        self.error: SkidwayError | None = None  # Due after the chunks, and until a seek.

        self.paused = False
        self.announced = False  # The application knows that it has this partition.
        self.revoking = False
        self.lost = False  # It may be another member's already.
        self.released = False  # The application has let go.

    @property
    def live(self) -> bool:
        return not (self.revoking or self.released)

    @property
    def at_end(self) -> bool:
        if self.position is None or self.must_commit_origin:
            return False
        return self.position == self.end or (self.position > self.end and self.verified)


class Slots:
    def __init__(self, options: Options) -> None:
        self.lock = threading.RLock()  # A signal handler may close the consumer.
        self.held: dict[SlotId, Slot] = {}
        self.ready: dict[Slot, None] = {}  # Those with something for the application, in turn.
        self.errors: deque[SkidwayError] = deque(maxlen=16)
        self.buffered = 0
        self.attention = False  # The application has more to do than take records.
        self.opened = False
        self.settled = False  # No more partitions are on their way.
        self.lease = math.inf  # Until when the partitions are certainly ours.
        self.came_back_at = time.monotonic()
        self.polling = False
        self.news = 0
        self.wake_io: Callable[[], None] = lambda: None
        self._options = options
        self._news = Signal()
        self._paused_by_default = False
        self._pause_exceptions: set[TopicPartition] = set()

    def all(self) -> list[Slot]:
        with self.lock:
            return list(self.held.values())

    def find(self, name: TopicPartition) -> Slot | None:
        return next((slot for slot in reversed(self.all()) if slot.name == name and not slot.released), None)

    # On the I/O thread

    def tell(self, *, attention: bool = False) -> None:
        """Wakes the application if it is waiting."""
        self.attention |= attention
        self.news += 1
        self._news.notify()

    async def wait_for_news(self, seen: int, timeout: float) -> None:
        if self.news == seen:
            await self._news.wait(timeout)

    def fail(self, error: SkidwayError) -> None:
        """Has one poll raise this."""
        self.errors.append(error)
        self.tell(attention=True)

    def fail_once(self, error: SkidwayError) -> None:
        """For a state that lasts: each poll raises it, but none pile up."""
        if not self.errors:
            self.fail(error)

    def add(self, slot: Slot) -> None:
        with self.lock:
            slot.paused = self._paused_by_default != (slot.name in self._pause_exceptions)
            self.held[slot.id] = slot

    def remove(self, slot: Slot) -> None:
        with self.lock:
            self._drop_chunks(slot)
            if self.held.get(slot.id) is slot:
                del self.held[slot.id]

    def begin(self, slot: Slot, offset: int) -> None:
        with self.lock:
            slot.origin = offset
            if slot.position is None:
                slot.finished = slot.auto_committed = slot.fetch_offset = slot.position = offset

    def fetched(self, slot: Slot, generation: int, offset: int, chunks: list[Chunk] | SkidwayError) -> None:
        """Takes the result of a fetch, unless a seek or another fetch has got there first."""
        with self.lock:
            if slot.generation != generation or slot.fetch_offset != offset or self.held.get(slot.id) is not slot:
                return
            if isinstance(chunks, SkidwayError):
                slot.error = chunks
            else:
                slot.verified = True
                if not chunks:
                    return
                size = sum(len(chunk.batches) for chunk in chunks)
                slot.chunks += chunks
                slot.fetch_offset = chunks[-1].next_offset
                slot.floating &= not size
                slot.buffered += size
                self.buffered += size
            self.ready[slot] = None

    # In the application's thread

    def take_chunk(self, slot: Slot) -> Chunk | None:
        with self.lock:
            if not slot.chunks:
                return None
            chunk = slot.chunks.popleft()
            size, options = len(chunk.batches), self._options
            slot.buffered -= size
            self.buffered -= size
            made_room = (
                slot.buffered < options.partition_bytes <= slot.buffered + size
                or self.buffered < options.buffer_bytes <= self.buffered + size
            )
        if made_room:
            self.wake_io()
        return chunk

    def put_back(self, slot: Slot, generation: int, rest: Chunk) -> None:
        with self.lock:
            if slot.generation == generation:
                slot.chunks.appendleft(rest)

    def next_ready(self) -> Slot | None:
        """The slot whose turn it is. It keeps its turn until `end_turn`."""
        with self.lock:
            while self.ready:
                slot = next(iter(self.ready))
                if slot.announced and slot.live and not slot.paused and (slot.decoded or slot.chunks or slot.error):
                    return slot
                del self.ready[slot]
            return None

    def end_turn(self, slot: Slot) -> None:
        with self.lock:
            if slot.chunks and slot.chunks[0].begun:
                return  # A begun chunk is outside the buffer's count, so there must not be one for every slot.
            self.ready.pop(slot, None)
            self.ready[slot] = None

    def move(self, slot: Slot, offset: int) -> None:
        with self.lock:
            if slot.position is None:
                slot.finished = slot.auto_committed = offset
            self._drop_chunks(slot)
            slot.decoded.clear()
            slot.finished = min(slot.finished, offset)
            slot.fetch_offset = slot.position = offset
            slot.error, slot.verified, slot.floating = None, False, False

    def pause(self, names: Iterable[TopicPartition] | None, paused: bool) -> None:
        with self.lock:
            if names is None:
                self._paused_by_default = paused
                self._pause_exceptions.clear()
            elif paused == self._paused_by_default:
                self._pause_exceptions.difference_update(names)
            else:
                self._pause_exceptions.update(names)
            for slot in self.held.values():
                slot.paused = self._paused_by_default != (slot.name in self._pause_exceptions)
                if not slot.paused:
                    self.ready[slot] = None
                elif slot.position is not None:
                    # What it has fetched would take the others' share of the buffer.
                    self._drop_chunks(slot)
                    slot.decoded.clear()
                    slot.fetch_offset, slot.error = slot.position, None

    def _drop_chunks(self, slot: Slot) -> None:
        slot.chunks.clear()
        self.buffered -= slot.buffered
        slot.buffered = 0
        slot.generation += 1
