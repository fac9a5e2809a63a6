"""A batch on its way from `send` to a broker.

Application threads add records under the accumulator's lock until the batch is closed. From then on only the I/O thread
changes it, and `done` is set last, so whoever sees it also sees the outcome.
"""

from __future__ import annotations

from skidway.client._connection.callback_thread import CallbackThread
from skidway.client._connection.latch import Latch
from skidway.client._errors import SkidwayError
from skidway.client._producer.loops import BatchBody
from skidway.wire.batch import HEADER_BYTES, TRANSACTIONAL, producer_header
from skidway.wire.compression import Codec, compress

Identity = tuple[int, int, int]  # Producer id, epoch and first sequence.
NO_IDENTITY: Identity = (-1, -1, -1)


class Batch(BatchBody):
    def __init__(self, topic: str, partition: int, now: float = 0.0) -> None:
        self.topic = topic
        self.partition = partition
        self.created = now
        self.serial = 0
        self.limit = 0  # The topic's max.message.bytes.
        self.full = False
        self.closed = False

        self.identity: Identity | None = None
        self.maybe_written = False
        self.finished = False  # The sender has no more to do. With acks=0 that is later than `done`.
        self._sealed: tuple[Codec, bytes] | None = None

        self.done = False
        self.base_offset: int | None = None
        self.append_time_ms: int | None = None
        self.error: SkidwayError | None = None
        self.settled = Latch()
        self.callbacks: CallbackThread | None = None  # Its producer's.

    @classmethod
    def refused(cls, error: SkidwayError) -> Batch:
        """Stands for records that never entered a batch."""
        batch = cls("", -1)
        batch.resolve(None, error)
        return batch

    def seal(self, codec: Codec, *, transactional: bool = False) -> tuple[bytes, bytes]:
        """The header and the payload to send, which are the same every time unless the identity has changed."""
        if self._sealed is None:
            body = self.take_body()
            payload = compress(codec, body)
            if len(payload) > self.limit - HEADER_BYTES >= len(body):  # Compression can make data larger.
                codec, payload = Codec.NONE, body
            self._sealed = codec, payload
        codec, payload = self._sealed
        identity, attributes = self.identity or NO_IDENTITY, codec | (TRANSACTIONAL if transactional else 0)
        header = producer_header(payload, self.count, self.base_timestamp, self.max_timestamp, attributes, identity)
        return header, payload

    def resolve(self, base_offset: int | None, error: SkidwayError | None) -> None:
        if not self.done:
            self.base_offset, self.error = base_offset, error
            self.done = True
            self.settled.set()

    def drop_records(self) -> None:
        """Handles outlive their batch, and must not keep its bytes."""
        self._sealed = None
        self.drop_body()


class Placement:
    """Where some consecutive records of a `send_many` went. Those that share a batch follow each other in it."""

    def __init__(self, batches: list[Batch], firsts: dict[Batch, int]) -> None:
        self.batches = batches  # Of each record.
        self.firsts = firsts  # The place in each batch of the first of them.

    @classmethod
    def within(cls, batch: Batch, records: int) -> Placement:
        """For the first records of one batch, or for those that a stand-in speaks for."""
        return cls([batch] * records, {batch: 0})
