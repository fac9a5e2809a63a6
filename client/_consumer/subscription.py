"""What a consumer's two threads share: the state of each partition that it holds.

The I/O thread adds and removes partitions, and puts undecoded chunks in their buffers. The application's thread decodes
the chunks and alone moves `position` and `finished` once they are set. A partition's chunks run without a gap from its
position to its buffer's `next_offset`, and `finished` never passes a record that the application may still be using.

There is no lock, because a signal handler can stop the application's thread anywhere and then wait for the I/O thread.
Instead a field has one writer, chunks cross in a deque, and a seek replaces a partition's whole buffer, so that a fetch
that was under way fills one that nobody reads.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from skidway.client._checks import Place
from skidway.client._connection.native import monotonic
from skidway.client._consumer.epochs import FetchedEpochs
from skidway.client._consumer.settings import Settings
from skidway.client._errors import SkidwayError
from skidway.client._types import TopicPartition
from skidway.wire.records import Decoder, Record
from skidway.wire.waiting import Signal

PartitionId = tuple[str, int]  # Topic id and partition.


class Chunk(NamedTuple):
    """Whole batches that decode to a bounded size. Without any, it only moves the position."""

    batches: bytes
    next_offset: int
    begun: Decoder | None = None  # In place of the batches, once their first records have been taken.


class FetchBuffer:
    """What has been fetched for one partition since its position was last moved."""

    def __init__(self, offset: int, *, floating: bool = False) -> None:
        self.next_offset = offset
        self.floating = floating  # It is to begin at the earliest record, wherever retention has moved that.
        self.verified = False  # A leader has accepted the position.
        self.chunks: deque[Chunk] = deque()
        self.error: SkidwayError | None = None  # Due after the chunks, and until a seek.
        self.epochs = FetchedEpochs()
        self.bytes_added = 0
        self.bytes_taken = 0

    @property
    def size(self) -> int:
        return self.bytes_added - self.bytes_taken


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
        self.blank_until = 0  # No record has been returned between `resumes_at` and here.

        self.buffer = FetchBuffer(0)
        self.served = 0
        self.retry_at = 0.0
        self.failing_since: float | None = None
        self.trouble = ""
        self.decoded: deque[Record[Any]] = deque()
        self.decoded_until = 0
        self.decoded_bytes = 0

        self.paused = False
        self.announced = False  # The application knows that it has this partition.
        self.revoking = False
        self.lost = False  # It may be another member's already.
        self.released = False  # The application has let go.
        self._first: dict[None, str] = {}

    def first_to(self, step: Literal["announce", "revoke"]) -> bool:
        """Settles a race between the two threads: whichever step is asked for first is the one that happens."""
        return self._first.setdefault(None, step) == step

    @property
    def live(self) -> bool:
        return not (self.revoking or self.released)

    @property
    def resumes_at(self) -> int:
        """Where the partition's next owner would begin."""
        return self.origin if self.committed is None else self.committed

    @property
    def has_uncommitted(self) -> bool:
        """Whether the next owner would get records again that the application has had."""
        return self.position is not None and self.position > max(self.resumes_at, self.blank_until)

    @property
    def at_end(self) -> bool:
        if self.position is None or self.must_commit_origin:
            return False
        return self.position == self.end or (self.position > self.end and self.buffer.verified)


class Subscription:
    def __init__(self, settings: Settings) -> None:
        self.held: dict[PartitionId, PartitionState] = {}
        self.errors: deque[SkidwayError] = deque(maxlen=16)
        self.attention = False  # The application has more to do than take records.
        self.opened = False
        self.settled = False  # No more partitions are on their way.
        self.lease = math.inf  # Until when the partitions are certainly ours.
        self.came_back_at = monotonic()
        self.polling = False
        self.in_transaction = False
        self.dropped_uncommitted = False  # Since the last rollback, a partition with uncommitted records was let go.
        self.news = 0
        self.wake_io: Callable[[], None] = lambda: None
        self.settings = settings
        self._news = Signal()
        self._arrivals: deque[PartitionState] = deque()  # Those that the I/O thread has added something to.
        self._ready: OrderedDict[PartitionState, None] = OrderedDict()  # Those that the application reads, in turn.
        self._bytes_taken = 0
        self._room_after = -1  # The value of `_bytes_taken` beyond which the buffers together are no longer full.
        self._paused_by_default = False
        self._pause_exceptions: set[TopicPartition] = set()

    def all(self) -> list[PartitionState]:
        return list(self.held.values())

    def find(self, name: TopicPartition) -> PartitionState | None:
        return next((state for state in reversed(self.all()) if state.name == name and not state.released), None)

    # On the I/O thread

    def tell(self, *, attention: bool = False) -> None:
        """Wakes the application if it is waiting."""
        if attention:
            self.attention = True
        self.news += 1
        self._news.notify()

    async def wait_for_news(self, seen: int, timeout: float) -> None:
        if self.news == seen:
            await self._news.wait_for(timeout)

    def fail(self, error: SkidwayError) -> None:
        """Has one poll raise this."""
        self.errors.append(error)
        self.tell(attention=True)

    def fail_once(self, error: SkidwayError) -> None:
        """For a state that lasts: each poll raises it, but none pile up."""
        if not self.errors:
            self.fail(error)

    def add(self, state: PartitionState) -> None:
        state.paused = self._is_paused(state)
        self.held[state.id] = state

    def remove(self, state: PartitionState) -> None:
        state.buffer = FetchBuffer(0)
        if self.held.get(state.id) is state:
            del self.held[state.id]

    def begin(self, state: PartitionState, offset: int) -> None:
        state.origin = offset
        if state.position is None:
            state.buffer = FetchBuffer(offset, floating=state.start == "earliest")
            state.finished = state.auto_committed = state.position = offset

    def is_full(self) -> bool:
        """Whether the buffers together hold `buffer_bytes`. If so, `wake_io` is called once they no longer do."""
        taken = self._bytes_taken
        self._room_after = taken + sum(state.buffer.size for state in self.all()) - self.settings.buffer_bytes
        return self._bytes_taken <= self._room_after

    def fetched(
        self, state: PartitionState, buffer: FetchBuffer, offset: int, chunks: list[Chunk] | SkidwayError
    ) -> None:
        """Takes the result of a fetch, unless a seek or another fetch has got there first."""
        if state.buffer is not buffer or buffer.next_offset != offset:
            return
        if isinstance(chunks, SkidwayError):
            buffer.error = chunks
        else:
            buffer.verified = True
            if not chunks:
                return
            size = sum(len(chunk.batches) for chunk in chunks)
            buffer.next_offset = chunks[-1].next_offset
            buffer.floating &= not size
            buffer.bytes_added += size
            buffer.chunks += chunks
        self._arrivals.append(state)

    # In the application's thread

    def announce(self) -> list[PartitionState]:
        """Lets the application have the partitions that are new to it, and returns them."""
        new = [state for state in self.all() if state.live and not state.announced and state.first_to("announce")]
        for state in new:
            state.paused = self._is_paused(state)  # A `pause` may have crossed with `add`.
            self._ready[state] = None
            state.announced = True
        return new

    def must_let_go(self, state: PartitionState) -> bool:
        return state.revoking and not state.released and (state.lost or not self.in_transaction)

    def announced(self) -> list[PartitionState]:
        return [state for state in self.all() if state.announced and not state.released]

    def take_chunk(self, buffer: FetchBuffer) -> Chunk:
        chunk = buffer.chunks.popleft()
        size = len(chunk.batches)
        buffer.bytes_taken += size
        self._bytes_taken += size
        left, taken = buffer.size, self._bytes_taken
        if left < self.settings.partition_bytes <= left + size or taken - size <= self._room_after < taken:
            self.wake_io()
        return chunk

    def next_ready(self) -> PartitionState | None:
        """The partition whose turn it is. It keeps its turn until `end_turn`."""
        while self._arrivals:
            self._ready[self._arrivals[0]] = None  # Before it is removed, so that Ctrl-C cannot lose it.
            self._arrivals.popleft()
        while self._ready:
            state = next(iter(self._ready))
            has_some = state.decoded or state.buffer.chunks or state.buffer.error
            if has_some and state.announced and state.live and not state.paused:
                return state
            del self._ready[state]
        return None

    def end_turn(self, state: PartitionState) -> None:
        chunks = state.buffer.chunks
        # A begun chunk is outside the buffer's count, so there must not be one for every partition.
        if state in self._ready and not (chunks and chunks[0].begun):
            self._ready.move_to_end(state)

    def move(self, state: PartitionState, offset: int) -> None:
        """For a partition that has begun."""
        state.finished, state.blank_until = min(state.finished, offset), 0
        state.buffer, state.decoded = FetchBuffer(offset), deque()
        state.decoded_until = state.position = offset

    def pause(self, names: Iterable[TopicPartition] | None, paused: bool) -> None:
        if names is None:
            self._paused_by_default = paused
            self._pause_exceptions.clear()
        elif paused == self._paused_by_default:
            self._pause_exceptions.difference_update(names)
        else:
            self._pause_exceptions.update(names)
        for state in self.all():
            state.paused = self._is_paused(state)
            if not state.paused:
                self._ready[state] = None
            elif state.position is not None:
                # What it has fetched would take the others' share of the buffer.
                empty = FetchBuffer(state.position, floating=state.buffer.floating)
                empty.verified, empty.epochs = state.buffer.verified, state.buffer.epochs.before(empty.next_offset)
                state.buffer, state.decoded, state.decoded_until = empty, deque(), empty.next_offset

    def _is_paused(self, state: PartitionState) -> bool:
        return self._paused_by_default != (state.name in self._pause_exceptions)
