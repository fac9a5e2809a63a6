"""What a consumer's two threads share: the state of each partition that it holds.

The I/O thread adds partitions and puts undecoded chunks in them. The application's thread decodes the chunks and alone
moves `position` and `finished` once they are set. A partition's chunks run without a gap from its position to its
`fetch_offset`, and `finished` never passes a record that the application may still be working on.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from skidway.client._checks import Place
from skidway.client._connection.tasks import Signal
from skidway.client._consumer.settings import Settings
from skidway.client._errors import SkidwayError
from skidway.client._types import TopicPartition
from skidway.wire.records import Decoder, Record

PartitionId = tuple[str, int]  # Topic id and partition.


class Chunk(NamedTuple):
    """Whole batches that decode to a bounded size. Without any, it only moves the position."""

    batches: bytes
    next_offset: int
    begun: Decoder | None = None  # In place of the batches, once their first records have been taken.


class PartitionState:
    def __init__(self, topic: str, topic_id: str, partition: int) -> None:
        self.name = TopicPartition(topic, partition)
        self.id: PartitionId = topic_id, partition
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


class Subscription:
    def __init__(self, settings: Settings) -> None:
        self.lock = threading.RLock()  # A signal handler may close the consumer.
        self.held: dict[PartitionId, PartitionState] = {}
        self.ready: dict[PartitionState, None] = {}  # Those with something for the application, in turn.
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
        self._settings = settings
        self._news = Signal()
        self._paused_by_default = False
        self._pause_exceptions: set[TopicPartition] = set()

    def all(self) -> list[PartitionState]:
        with self.lock:
            return list(self.held.values())

    def find(self, name: TopicPartition) -> PartitionState | None:
        return next((state for state in reversed(self.all()) if state.name == name and not state.released), None)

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

    def add(self, state: PartitionState) -> None:
        with self.lock:
            state.paused = self._paused_by_default != (state.name in self._pause_exceptions)
            self.held[state.id] = state

    def remove(self, state: PartitionState) -> None:
        with self.lock:
            self._drop_chunks(state)
            if self.held.get(state.id) is state:
                del self.held[state.id]

    def begin(self, state: PartitionState, offset: int) -> None:
        with self.lock:
            state.origin = offset
            if state.position is None:
                state.finished = state.auto_committed = state.fetch_offset = state.position = offset

    def fetched(self, state: PartitionState, generation: int, offset: int, chunks: list[Chunk] | SkidwayError) -> None:
        """Takes the result of a fetch, unless a seek or another fetch has got there first."""
        with self.lock:
            if state.generation != generation or state.fetch_offset != offset or self.held.get(state.id) is not state:
                return
            if isinstance(chunks, SkidwayError):
                state.error = chunks
            else:
                state.verified = True
                if not chunks:
                    return
                size = sum(len(chunk.batches) for chunk in chunks)
                state.chunks += chunks
                state.fetch_offset = chunks[-1].next_offset
                state.floating &= not size
                state.buffered += size
                self.buffered += size
            self.ready[state] = None

    # In the application's thread

    def take_chunk(self, state: PartitionState) -> Chunk | None:
        with self.lock:
            if not state.chunks:
                return None
            chunk = state.chunks.popleft()
            size, settings = len(chunk.batches), self._settings
            state.buffered -= size
            self.buffered -= size
            made_room = (
                state.buffered < settings.partition_bytes <= state.buffered + size
                or self.buffered < settings.buffer_bytes <= self.buffered + size
            )
        if made_room:
            self.wake_io()
        return chunk

    def put_back(self, state: PartitionState, generation: int, rest: Chunk) -> None:
        with self.lock:
            if state.generation == generation:
                state.chunks.appendleft(rest)

    def next_ready(self) -> PartitionState | None:
        """The partition whose turn it is. It keeps its turn until `end_turn`."""
        with self.lock:
            while self.ready:
                state = next(iter(self.ready))
                if (
                    state.announced
                    and state.live
                    and not state.paused
                    and (state.decoded or state.chunks or state.error)
                ):
                    return state
                del self.ready[state]
            return None

    def end_turn(self, state: PartitionState) -> None:
        with self.lock:
            if state.chunks and state.chunks[0].begun:
                return  # A begun chunk is outside the buffer's count, so there must not be one for every partition.
            self.ready.pop(state, None)
            self.ready[state] = None

    def move(self, state: PartitionState, offset: int) -> None:
        with self.lock:
            if state.position is None:
                state.finished = state.auto_committed = offset
            self._drop_chunks(state)
            state.decoded.clear()
            state.finished = min(state.finished, offset)
            state.fetch_offset = state.position = offset
            state.error, state.verified, state.floating = None, False, False

    def pause(self, names: Iterable[TopicPartition] | None, paused: bool) -> None:
        with self.lock:
            if names is None:
                self._paused_by_default = paused
                self._pause_exceptions.clear()
            elif paused == self._paused_by_default:
                self._pause_exceptions.difference_update(names)
            else:
                self._pause_exceptions.update(names)
            for state in self.held.values():
                state.paused = self._paused_by_default != (state.name in self._pause_exceptions)
                if not state.paused:
                    self.ready[state] = None
                elif state.position is not None:
                    # What it has fetched would take the others' share of the buffer.
                    self._drop_chunks(state)
                    state.decoded.clear()
                    state.fetch_offset, state.error = state.position, None

    def _drop_chunks(self, state: PartitionState) -> None:
        state.chunks.clear()
        self.buffered -= state.buffered
        state.buffered = 0
        state.generation += 1
