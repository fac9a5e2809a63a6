"""Producer and AsyncProducer. They differ only in how they wait."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import datetime
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from skidway.client import _checks as check
from skidway.client import _tracing as tracing
from skidway.client._connection import forking, io_thread
from skidway.client._connection.facade import RunOnIoThread, by_awaiting, by_blocking, finish
from skidway.client._credentials import Security
from skidway.client._errors import DeliveryError, ForkError, InvalidRecordError, UnknownTopicError
from skidway.client._producer.accumulator import Handle, NoRoom
from skidway.client._producer.added_headers import AddedHeaders
from skidway.client._producer.core import ProducerCore, SendCall, SendManyCall
from skidway.client._producer.delivery import AsyncBulkDelivery, AsyncDelivery, BulkDelivery, Delivery
from skidway.client._producer.rows import (
    Arrow,
    Data,
    Encode,
    HeadersGiven,
    Sent,
    as_bytes,
    as_headers,
    checked_rows,
    encoded,
    encoded_column,
    headers_bytes,
)
from skidway.client._producer.settings import Acks, Compression, Partitioner, checked_settings
from skidway.client._producer.transaction_block import (
    INTERRUPTED_TIMEOUT,
    AsyncTransactionBlock,
    Reader,
    TransactionBlock,
)

Bulk = TypeVar("Bulk", BulkDelivery, AsyncBulkDelivery)


class _Producer(Generic[Handle, Sent]):
    _handle: type[Handle]

    def __init__(
        self,
        bootstrap: str | None = None,
        *,
        encode: Encode[Sent] | None = None,
        acks: Acks = "all",
        linger: float = 0.005,
        batch_bytes: int = 262_144,
        compression: Compression = None,
        partitioner: Partitioner = None,
        timeout: float = 30.0,
        buffer_bytes: int = 32 * 1024 * 1024,
        security: Security | None = None,
        transactional_id: str | None = None,
        transaction_timeout: float = 60.0,
    ) -> None:
        self._settings = checked_settings(
            *(bootstrap, acks, linger, batch_bytes, compression, partitioner, timeout, buffer_bytes, security),
            *(transactional_id, transaction_timeout),
        )
        check.converter("encode", encode)
        self._encode = encode
        self._is_usual = partitioner is None and encode is None
        self._start_afresh()
        forking.register(self)

    def _start_afresh(self) -> None:
        self._core = ProducerCore(self._settings, self._handle)
        io_thread.when_dropped(self, self._core.close_dropped)

    def _after_fork(self) -> None:
        inherited = self._core
        inherited.disown()
        forking.keep_inherited(inherited)
        self._start_afresh()
        if inherited.accumulator.closed_for_good:
            self._core.accumulator.close()
        if self._core.transactions and inherited.transactions:
            self._core.transactions.refusal = inherited.transactions.refusal
            if inherited.started:
                self._core.transactions.refusal = ForkError(
                    "This producer was in use before the process forked, and its transactional id belongs to the "
                    "parent. Make a new producer in the child, with an id of its own."
                )

    def send(
        self,
        topic: str,
        value: Sent | None,
        key: Data = None,
        *,
        headers: HeadersGiven | None = None,
        partition: int | None = None,
        timestamp_ms: int | None = None,
        delay: float | None = None,
        not_before: datetime | None = None,
    ) -> Handle:
        """Puts a record in the buffer and returns its delivery. A str is sent as UTF-8, and None as null.

        A work queue holds the record back for `delay` seconds, or until `not_before`. Consumers get it at once.
        If this raises, the record was not written and no flush mentions it again.
        """
        core = self._core
        may_add = delay is not None or not_before is not None or (tracing.INSTALLED and tracing.is_in_use())
        if may_add and (added := AddedHeaders(delay, not_before)):
            headers = added.after(() if headers is None else as_headers(headers))
        if headers is None and partition is None and timestamp_ms is None and self._is_usual:
            handle: Handle | None = None if core.backlog_bytes else core.accumulator.add_if_usual(topic, key, value)
            if handle is not None:
                return handle
        data: Any = value if self._encode is None or value is None else encoded(self._encode, value)
        if type(data) is not bytes:
            data = as_bytes("The value", data)
        if key is not None and type(key) is not bytes:
            key = as_bytes("The key", key)
        pairs = () if headers is None else as_headers(headers)
        if partition is not None:
            partition = check.integer("partition", partition)
        if timestamp_ms is not None:
            timestamp_ms = check.integer("timestamp_ms", timestamp_ms, 0, check.INT64_MAX)
        accumulator = core.accumulator
        if type(topic) is str and (buffer := accumulator.topics.get(topic)) is not None and not core.backlog_bytes:
            try:
                return accumulator.append(buffer, key, data, pairs, partition, timestamp_ms)
            except NoRoom as full:
                partition = full.partition
            except (InvalidRecordError, UnknownTopicError):
                pass  # Judged again, against fresh metadata.
        return self._send_slowly(SendCall(check.text("The topic", topic), key, data, pairs, partition, timestamp_ms))

    def _send_slowly(self, call: SendCall) -> Handle:
        """Takes a record without waiting."""
        delivery = self._handle()
        delivery._index = 0
        self._core.defer(call, delivery, len(call.key or b"") + len(call.value or b"") + headers_bytes(call.headers))
        return delivery

    def _defer_many(self, call: SendManyCall, delivery: Bulk) -> Bulk:
        self._core.defer(call, delivery, call.rows.total_bytes())
        return delivery

    def _many(
        self, topic: str, partition: int | None, added: AddedHeaders, values: object, *columns: object
    ) -> SendManyCall:
        if self._encode is not None:
            values = encoded_column(self._encode, values)
        topic, rows = check.text("The topic", topic), checked_rows(values, *columns)
        if added:
            own = rows.headers
            rows = rows._replace(headers=list(map(added.after, own)) if own else [added.after(())] * len(rows.values))
        return SendManyCall(topic, rows, None if partition is None else check.integer("partition", partition))

    async def _flush(self, run: RunOnIoThread) -> None:
        core = self._core
        if core in io_thread.state.residents:
            await run(core.flush())
            await self._wait_for_callbacks(run, None)
        if (error := core.accumulator.take_failures()) is not None:
            raise error

    async def _close(self, run: RunOnIoThread, timeout: float | None) -> None:
        core = self._core
        if timeout is not None:
            timeout = check.seconds("timeout", timeout)
        if io_thread.is_current():
            io_thread.Job(core.close_and_print(timeout))
            return
        if core in io_thread.state.residents and io_thread.started():
            try:
                await run(core.drain(timeout))
                await run(core.close(0))
            except (KeyboardInterrupt, SystemExit, asyncio.CancelledError):
                io_thread.Job(core.close_and_print(INTERRUPTED_TIMEOUT))  # An exit waits for this.
                raise
            await self._wait_for_callbacks(run, timeout)
        core.accumulator.close()
        if (error := core.accumulator.take_failures()) is not None:
            raise error

    async def _wait_for_callbacks(self, run: RunOnIoThread, timeout: float | None) -> None:
        """Not for ever, since a callback may want a lock that the caller holds."""
        if not (caught_up := self._core.accumulator.callbacks.caught_up()).is_set:
            await run(caught_up.wait_async(self._settings.timeout if timeout is None else timeout))

    async def _leave(self, run: RunOnIoThread, raised: BaseException | None) -> None:
        if raised is None:
            return await self._close(run, None)
        interrupted = isinstance(raised, KeyboardInterrupt | asyncio.CancelledError)
        try:
            await self._close(run, INTERRUPTED_TIMEOUT if interrupted else None)
        except DeliveryError as error:
            # The first exception is the one to handle, and may end the program without a traceback.
            raised.add_note(f"skidway: {error}")
            if not isinstance(raised, Exception):
                io_thread.report(error)


class Producer(_Producer[Delivery, Sent]):
    """Writes records in batches, in the background. It connects on first use, and any number of threads may share it.

    `send` waits only the first time that it sees a topic, and while the buffer is full.

    Args:
        bootstrap: A broker's HOST:PORT, or several joined by commas. By default SKIDWAY_BOOTSTRAP, or 127.0.0.1:7400.
        encode: Turns each value that is not None into bytes or a str, as `json.dumps` does.
        acks: "all" waits for every in-sync replica and writes each record once however often it is retried. 1 waits for
            the leader and 0 for nobody; neither retries a batch that may have been written.
        linger: The seconds that a record waits for others to join its batch. It also waits for earlier batches.
        batch_bytes: The size, before compression, at which a batch goes at once.
        compression: "gzip", "snappy", "lz4", "zstd" or None.
        partitioner: None hashes the key as Kafka's Java client does, and without a key takes each partition in turn.
            "crc32" hashes it as librdkafka does. "round_robin" takes turns even with a key. "sticky" keeps records
            without a key together for a batch. Or a function (topic, key, value, partition_count) -> partition.
        timeout: The most seconds from `send` to the acknowledgement, retries included.
        buffer_bytes: The most record bytes held before `send` waits.
        security: TLS, and how to log in.
        transactional_id: Makes every send part of a `transaction`. It names this one producer across its restarts: the
            first transaction fences any earlier producer with the id.
        transaction_timeout: A transaction that has been open for this many seconds is aborted.
    """

    _handle = Delivery

    def transaction(self, consumer: Reader | None = None) -> AbstractContextManager[None]:
        """A `with` block whose sends, and the consumer's position if one is given, are committed as one.

        An exception aborts both and rolls the consumer back. A commit that fails raises TransactionAbortedError (go on
        with the next), FencedError (another producer has the id), or an error with `outcome_unknown`.
        """
        return TransactionBlock(self._core, consumer, by_blocking, self._settings.timeout)

    def _send_slowly(self, call: SendCall) -> Delivery:
        return super()._send_slowly(call) if io_thread.is_current() else finish(self._core.put(call, by_blocking))

    def send_many(
        self,
        topic: str,
        values: Iterable[Sent | None] | Arrow,
        keys: Iterable[Data] | Arrow | None = None,
        *,
        partition: int | None = None,
        headers: Iterable[HeadersGiven | None] | Arrow | None = None,
        timestamps_ms: Iterable[int | None] | Arrow | None = None,
        delay: float | None = None,
        not_before: datetime | None = None,
    ) -> BulkDelivery:
        """Like one `send` for each value, but faster. If this raises, no record was written.

        Keys, headers and timestamps have one item for each value. All four may be lists or Arrow arrays.
        """
        call = self._many(topic, partition, AddedHeaders(delay, not_before), values, keys, headers, timestamps_ms)
        if io_thread.is_current():
            return self._defer_many(call, BulkDelivery([]))
        return BulkDelivery(finish(self._core.put_many(call, by_blocking)))

    def flush(self) -> None:
        """Waits for every record sent so far. Raises DeliveryError if any has failed since the last flush."""
        finish(self._flush(by_blocking))

    def close(self, timeout: float | None = None) -> None:
        """Flushes and disconnects. Records that have no outcome after `timeout` seconds fail."""
        finish(self._close(by_blocking, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        finish(self._leave(by_blocking, raised))


class AsyncProducer(_Producer[AsyncDelivery, Sent]):
    """Producer for asyncio, with the same arguments.

    `send` and `send_many` take their records at once and never wait. Awaiting what they return waits for the
    acknowledgement. A loop that does not should await `wait_for_room()`, or it gets BufferFullError when it runs a
    whole buffer ahead.
    """

    _handle = AsyncDelivery

    def transaction(self, consumer: Reader | None = None) -> AbstractAsyncContextManager[None]:
        """An `async with` block whose sends, and the consumer's position if one is given, are committed as one.

        An exception aborts both and rolls the consumer back. A commit that fails raises TransactionAbortedError (go on
        with the next), FencedError (another producer has the id), or an error with `outcome_unknown`.
        """
        return AsyncTransactionBlock(self._core, consumer, by_awaiting, self._settings.timeout)

    def send_many(
        self,
        topic: str,
        values: Iterable[Sent | None] | Arrow,
        keys: Iterable[Data] | Arrow | None = None,
        *,
        partition: int | None = None,
        headers: Iterable[HeadersGiven | None] | Arrow | None = None,
        timestamps_ms: Iterable[int | None] | Arrow | None = None,
        delay: float | None = None,
        not_before: datetime | None = None,
    ) -> AsyncBulkDelivery:
        """Like one `send` for each value, but faster. If this raises, no record was written.

        Keys, headers and timestamps have one item for each value. All four may be lists or Arrow arrays.
        """
        return self._defer_many(
            self._many(topic, partition, AddedHeaders(delay, not_before), values, keys, headers, timestamps_ms),
            AsyncBulkDelivery([]),
        )

    async def wait_for_room(self) -> None:
        """Returns once the buffer has taken every record sent so far, which is at once unless it is full."""
        await self._core.clear_backlog()

    async def flush(self) -> None:
        """Waits for every record sent so far. Raises DeliveryError if any has failed since the last flush."""
        await self._flush(by_awaiting)

    async def close(self, timeout: float | None = None) -> None:
        """Flushes and disconnects. Records that have no outcome after `timeout` seconds fail."""
        await self._close(by_awaiting, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        await self._leave(by_awaiting, raised)
