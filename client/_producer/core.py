"""The ways into a producer's buffer that may have to wait: for a topic's metadata, or for room.

A blocking producer waits in the caller's thread. An asyncio producer's `send` cannot wait, so it leaves the call in a
bounded backlog that the I/O thread works through in order. If the application has its own partitioner, another thread
does that work. Under the backlog's lock there is no call, for the reason given in `accumulator`.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

from skidway.client._connection import exiting, io_thread, native
from skidway.client._connection.facade import RunOnIoThread, by_blocking, finish
from skidway.client._connection.latch import Latch
from skidway.client._connection.tasks import spawn
from skidway.client._errors import (
    BufferFullError,
    ClosedError,
    ForkError,
    InvalidArgumentError,
    InvalidRecordError,
    SkidwayError,
    UnavailableError,
    UnknownTopicError,
)
from skidway.client._producer.accumulator import Accumulator, Handle, NoRoom, TopicBuffer, require_partition
from skidway.client._producer.batch import Batch, Placement
from skidway.client._producer.delivery import ManyRecords, OneRecord
from skidway.client._producer.loops import choose_partitions
from skidway.client._producer.rows import Rows
from skidway.client._producer.sender import Sender
from skidway.client._producer.settings import Settings
from skidway.client._producer.transactions import Transactions
from skidway.wire.records import Headers

T = TypeVar("T")

_SLICE_RECORDS = 8192
_REFRESH_TIMEOUT = 1.0
_EXIT_TIMEOUT = 10.0
_ABORT_TIMEOUT = 5.0
_DROPPED_DELAY = 1.0
_CALL_OVERHEAD = 200  # What a call in the backlog costs beyond its records.


class SendCall(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    headers: Headers
    partition: int | None
    timestamp: int | None


class SendManyCall(NamedTuple):
    topic: str
    rows: Rows
    partition: int | None


_Deferred = tuple[SendCall | SendManyCall, OneRecord | ManyRecords, int]


async def _already_there(work: Coroutine[Any, Any, T]) -> T:
    return await work


class ProducerCore(Generic[Handle]):
    """Everything that one producer has in one process."""

    def __init__(self, settings: Settings, handle: type[Handle]) -> None:
        self.accumulator = Accumulator(settings, handle)
        self.sender = Sender(settings, self.accumulator)
        self.started = False
        self.backlog_bytes = 0
        self._settings = settings
        self._lock = native.Mutex()
        self._backlog: list[_Deferred] = []
        self._gate = self._new_gate()  # What the handles of the calls in the backlog wait for.
        self._taken_gate: Batch | None = None  # The same for the calls that are being worked through.
        self._working: asyncio.Task[None] | None = None
        self.transactions: Transactions | None = None
        if settings.transactional_id is not None:
            self.transactions = Transactions(settings, self.accumulator, self.sender, self.clear_backlog)

    # Taking records

    def start(self) -> None:
        if not self.started:
            exiting.watch()
            io_thread.state.residents.add(self)
            self.started = True

    async def _topic_buffer(self, topic: str, run: RunOnIoThread) -> TopicBuffer:
        self.accumulator.require_open()
        if (buffer := self.accumulator.topics.get(topic)) is None:
            self.start()
            buffer = await run(self.sender.learn(topic, self._settings.timeout))
        return buffer

    async def _refresh_limits(self, buffer: TopicBuffer, run: RunOnIoThread) -> None:
        """Before a record is refused for a limit, makes sure that the limit has not just been raised."""
        with contextlib.suppress(UnavailableError, UnknownTopicError):
            await run(self.sender.learn(buffer.topic, min(_REFRESH_TIMEOUT, self._settings.timeout)))

    async def put(self, call: SendCall, run: RunOnIoThread) -> Handle:
        topic, key, value, headers, partition, timestamp = call
        looked = topic not in self.accumulator.topics
        buffer = await self._topic_buffer(topic, run)
        while True:
            try:
                return self.accumulator.append(buffer, key, value, headers, partition, timestamp)
            except NoRoom as full:
                partition, size = full.partition, full.size
            except (InvalidRecordError, UnknownTopicError):
                if looked:
                    raise
                size = 0
            if size:
                await run(self.sender.wait_for_room(size))
            else:
                looked = True
                await self._refresh_limits(buffer, run)

    async def put_many(self, call: SendManyCall, run: RunOnIoThread) -> list[Placement]:
        """Raises only if no record was taken. After that, failures go to the handle and to the next flush."""
        topic, rows, partition = call
        length = len(rows.values)
        buffer = await self._topic_buffer(topic, run)
        if (partition or 0) >= buffer.count:
            await self._refresh_limits(buffer, run)
        if partition is not None:
            require_partition(buffer, partition)
        # The application's function may raise, so it has its say on every record before any is taken.
        chosen = self._choose(buffer, rows, partition) if callable(self._settings.partitioner) else None
        placements: list[Placement] = []
        refusals: dict[str, Batch] = {}
        looked = False
        try:
            for start in range(0, length, _SLICE_RECORDS):
                cut = slice(start, start + _SLICE_RECORDS)
                some, at = rows if length <= _SLICE_RECORDS else rows.cut(cut), 0
                partitions = chosen[cut] if chosen else self._choose(buffer, some, partition)
                while at < len(partitions):
                    try:
                        at = self.accumulator.append_many(buffer, partitions, some, at, placements)
                    except NoRoom as full:
                        await run(self.sender.wait_for_room(max(full.size, self._settings.buffer_bytes // 8)))
                    except InvalidRecordError as error:
                        if looked:
                            self._refuse_one(error, refusals, placements)
                            at += 1
                        else:
                            looked = True
                            await self._refresh_limits(buffer, run)
                if run is _already_there:
                    await asyncio.sleep(0)  # Heartbeats share this thread.
        except SkidwayError as error:
            if not placements and not isinstance(error, BufferFullError | ClosedError):
                raise
            rest = length - sum(len(placement.batches) for placement in placements)
            abandoned = Batch.refused(error)
            self._note_refusal(abandoned, rest)
            placements.append(Placement.within(abandoned, rest))
        return placements

    def _choose(self, buffer: TopicBuffer, rows: Rows, partition: int | None) -> list[int]:
        partitioner, length = self._settings.partitioner, len(rows.values)
        if partition is not None or (buffer.count == 1 and not callable(partitioner)):
            return [partition or 0] * length
        if partitioner in (None, "round_robin"):
            return choose_partitions(buffer, rows.keys if partitioner is None else None, length)
        pairs = zip(rows.keys or [None] * length, rows.values, strict=True)
        return [self.accumulator.choose(buffer, key, value) for key, value in pairs]

    def _refuse_one(self, error: SkidwayError, refusals: dict[str, Batch], placements: list[Placement]) -> None:
        """A million records may fail alike, so they share what they can."""
        if (refusal := refusals.get(str(error))) is None:
            refusal = refusals[str(error)] = Batch.refused(error.with_traceback(None))
        self._note_refusal(refusal, 1)
        if placements and placements[-1].batches[-1] is refusal:
            placements[-1].batches.append(refusal)
        else:
            placements.append(Placement.within(refusal, 1))

    def _note_refusal(self, refusal: Batch, records: int) -> None:
        if refusal.error is not None:
            self.accumulator.note_failure(refusal.error, records)

    # The backlog

    def _new_gate(self) -> Batch:
        gate = Batch("", -1)
        gate.callbacks = self.accumulator.callbacks
        return gate

    def defer(self, call: SendCall | SendManyCall, handle: OneRecord | ManyRecords, size: int) -> None:
        size += _CALL_OVERHEAD
        only, accumulator, capacity = [(call, handle, size)], self.accumulator, self._settings.buffer_bytes
        accumulator.require_open()
        self.start()
        if io_thread.state.loop is None:
            io_thread.state.start()  # If that fails, the call must not be in the backlog.
        while True:
            _point(handle, gate := self._gate, 1)
            token = self._lock.token
            try:
                first, full = not self._backlog, self.backlog_bytes and self.backlog_bytes + size > capacity
                if gate is self._gate and not full and not accumulator.closed:
                    self._backlog += only
                    self.backlog_bytes += size
                    break
            finally:
                self._lock.token = token
            accumulator.require_open()
            if full:
                raise BufferFullError(
                    f"Not written: the producer's buffer of {capacity} bytes is full. "
                    "Await `wait_for_room()` or a delivery between sends."
                )
        if first:
            io_thread.call_soon(self._start_working)

    def _start_working(self) -> None:
        if self._working is None:
            self._working = spawn(self._work_through_backlog())

    async def _work_through_backlog(self) -> None:
        while self._backlog:
            empty, next_gate = list[_Deferred](), self._new_gate()
            token = self._lock.token
            try:
                self._taken_gate = gate = self._gate
                calls, self._backlog, self._gate = self._backlog, empty, next_gate
            finally:
                self._lock.token = token
            if callable(self._settings.partitioner):
                await self._put_all_elsewhere(calls)
            else:
                await self._put_all(calls, _already_there)
            size = sum(size for _, _, size in calls)
            token = self._lock.token
            try:
                self.backlog_bytes -= size
                self._taken_gate = None
            finally:
                self._lock.token = token
            gate.settled.set()
        self._working = None

    async def _put_all_elsewhere(self, calls: list[_Deferred]) -> None:
        done = Latch()

        def put_all() -> None:
            try:
                finish(self._put_all(calls, by_blocking))
            finally:
                done.set()

        try:
            native.start_thread(put_all, "skidway-partitioner")
        except RuntimeError as error:
            refusal = Batch.refused(SkidwayError(f"Not written: the partitioner needs a thread ({error})."))
            for call, handle, _ in calls:
                self._refuse_deferred(call, handle, refusal)
        else:
            await done.as_future()

    async def _put_all(self, calls: list[_Deferred], run: RunOnIoThread) -> None:
        hopeless: dict[str, Batch] = {}  # Saves each call from waiting out the same timeout in turn.
        for number, (call, handle, _) in enumerate(calls, 1):
            if refusal := hopeless.get(call.topic) or await self._put_deferred(call, handle, hopeless, run):
                self._refuse_deferred(call, handle, refusal)
            if number % 4096 == 0 and run is _already_there:
                await asyncio.sleep(0)

    def _refuse_deferred(self, call: SendCall | SendManyCall, handle: OneRecord | ManyRecords, refusal: Batch) -> None:
        records = len(call.rows.values) if isinstance(call, SendManyCall) else 1
        self._note_refusal(refusal, records)
        _point(handle, refusal, records)

    async def _put_deferred(
        self,
        call: SendCall | SendManyCall,
        handle: OneRecord | ManyRecords,
        hopeless: dict[str, Batch],
        run: RunOnIoThread,
    ) -> Batch | None:
        try:
            if isinstance(call, SendCall) and isinstance(handle, OneRecord):
                placed = await self.put(call, run)
                handle._index = placed._index
                handle._batch = placed._batch
            elif isinstance(call, SendManyCall) and isinstance(handle, ManyRecords):
                handle._fill(await self.put_many(call, run))
        except SkidwayError as error:
            refusal = Batch.refused(error)
            if call.topic not in self.accumulator.topics or isinstance(error, BufferFullError):
                hopeless[call.topic] = refusal
            return refusal
        except (Exception, SystemExit) as error:  # The application's partitioner, whose caller has long since returned.
            failure = InvalidArgumentError(f"Not written: the partitioner raised {error!r}.")
            failure.__cause__ = error
            return Batch.refused(failure)
        return None

    async def clear_backlog(self) -> None:
        token = self._lock.token
        try:
            gate = self._gate if self._backlog else self._taken_gate
        finally:
            self._lock.token = token
        if gate is not None:
            if io_thread.is_current():
                self._start_working()  # Ctrl-C may have kept `defer` from asking for that.
            await gate.settled.wait_async()

    # Finishing, on the I/O thread

    async def flush(self) -> None:
        with self.sender.hurry():
            await self.clear_backlog()
            await self.sender.flush()

    async def drain(self, timeout: float | None) -> None:
        """Refuses further records, and gives those it has this long to get their outcome."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                if self.transactions is not None:
                    await self._abort_on_closing(self.transactions)
                with self.sender.hurry():
                    await self.clear_backlog()
                self.accumulator.close()
                await self.sender.flush()

    async def _abort_on_closing(self, transactions: Transactions) -> None:
        if not self.accumulator.closed_for_good:
            self.accumulator.close()
            with contextlib.suppress(SkidwayError):  # Then the transaction times out instead.
                await transactions.abort(min(self._settings.timeout, _ABORT_TIMEOUT))

    async def close(self, timeout: float | None) -> None:
        try:
            await self.drain(timeout)
        finally:
            await self.sender.stop()
            await self.clear_backlog()
            self.accumulator.callbacks.stop()
            io_thread.state.residents.discard(self)

    async def close_and_print(self, timeout: float | None = None) -> None:
        """For when there is no caller to raise to."""
        try:
            await self.close(timeout)
        finally:
            if (error := self.accumulator.take_failures()) is not None:
                io_thread.report(error)

    async def close_dropped(self) -> None:
        """If the producer was part of a cycle, its owner's `__del__` runs after this is called, and may still send."""
        if not self.accumulator.closed:
            with self.sender.hurry():
                await asyncio.sleep(_DROPPED_DELAY)
        await self.close_and_print()

    async def at_exit(self) -> None:
        await self.close_and_print(_EXIT_TIMEOUT)

    async def pause(self) -> None:
        self.sender.paused = True
        if not self._settings.idempotent:
            await self.sender.wait_for_answers()

    def resume(self) -> None:
        self.sender.paused = False
        self.sender.poke()

    def disown(self) -> None:
        """In a forked child: the parent sends what was buffered, so nothing here may wait for it."""
        error = ForkError(
            "This record was sent before a fork; only the parent learns its outcome.", outcome_unknown=True
        )
        queued = (batch for queue in self.sender.active.values() for batch in queue.batches)
        for batch in (*queued, *self.accumulator.new, self._gate, self._taken_gate):
            if batch is not None and not batch.done:
                batch.error, batch.done = error, True


def _point(handle: OneRecord | ManyRecords, batch: Batch, records: int) -> None:
    if isinstance(handle, OneRecord):
        handle._batch = batch
    else:
        handle._fill([Placement.within(batch, records)])
