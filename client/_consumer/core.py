"""A consumer's half in the application's thread: it hands out records, runs callbacks, seeks, commits and closes.

Records are taken from their partitions after the last wait of a call, so a call that is cancelled loses none.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from skidway.client import _checks as check
from skidway.client._connection import exiting, forking, io_thread
from skidway.client._connection.facade import RunOnIoThread, by_awaiting
from skidway.client._connection.native import monotonic
from skidway.client._consumer.batching import take_batch
from skidway.client._consumer.decoding import decode_next
from skidway.client._consumer.membership import Membership
from skidway.client._consumer.progress import Polled, Progress, WatchedPolled
from skidway.client._consumer.record_batch import RecordBatch
from skidway.client._consumer.selection import checked_pair
from skidway.client._consumer.session import Session
from skidway.client._consumer.settings import Settings
from skidway.client._consumer.subscription import PartitionState, Subscription
from skidway.client._consumer.transaction_input import TransactionInput
from skidway.client._errors import (
    ClosedError,
    FencedError,
    ForkError,
    InvalidArgumentError,
    SkidwayError,
    UnavailableError,
    fresh,
)
from skidway.client._types import TopicPartition
from skidway.wire.records import Record, Value

Callback = Callable[[list[TopicPartition]], object] | None
Partitions = Iterable[tuple[str, int]] | None
T = TypeVar("T")

_POLL_BYTES = 4 * 1024 * 1024
_OPEN_WAIT = 3.0  # Longer than it takes to find that no broker is there, so that the first poll can say so.
_OPEN_STEP = 0.2  # How soon `stop` is noticed meanwhile.
_LONGEST_SLEEP = 5.0
_HURRIED_TIMEOUT = 3.0


class ConsumerCore(Generic[Value]):
    def __init__(self, settings: Settings, on_assign: Callback, on_revoke: Callback, run: RunOnIoThread) -> None:
        self._settings = settings
        self._on_assign = on_assign
        self._on_revoke = on_revoke
        self._run = run
        self._refusal: SkidwayError | None = None
        self.stopped = False
        self._reset()
        forking.register(self)

    def _reset(self) -> None:
        self._subscription = Subscription(self._settings)
        self._session = Session(self._settings, self._subscription)
        self._subscription.wake_io = functools.partial(io_thread.call_soon, self._session.fetcher.poke)
        self._progress = Progress(self._subscription)
        self._used = self._reading = self._in_callback = self._closing = False
        io_thread.when_dropped(self, self._session.at_exit)

    def _after_fork(self) -> None:
        forking.keep_inherited(self._session)
        if self._used:
            self._refusal = self._refusal or ForkError(
                "This consumer was in use before the process forked, and its position belongs to the parent. "
                "Make a new consumer in the child."
            )
        self._reset()

    def _require_usable(self) -> None:
        if self._refusal is not None:
            raise fresh(self._refusal)

    async def open(self, wait: float | None = None) -> bool:
        self._require_usable()
        if not self._subscription.opened:
            self._used = True
            exiting.watch()
            await self._run(self._session.open(wait))
        return self._subscription.opened

    async def _start_reading(self, wait: float | None) -> bool:
        if await self.open(wait) and not self._reading:
            self._reading, self._subscription.came_back_at = True, monotonic()
            io_thread.call_soon(self._session.start_reading)
        return self._reading

    # Taking records

    async def poll(self, timeout: float | None = 1.0, max_records: int | None = 500) -> list[Record[Value]]:
        """Returns records as soon as there are any, or an empty list after `timeout` seconds. None means no limit.

        Calling it declares the records of the call before finished. Callbacks run inside it.
        """
        wait, limit = _poll_limits(timeout, max_records)
        state = await self._wait_for_records(wait, self._next_decoded)
        try:
            records = self._progress.polled = self._take(state, limit)
            return records
        except BaseException:  # Ctrl-C: records that were taken but never returned must not count as finished.
            self._progress.put_back()
            raise

    async def poll_batch(self, timeout: float | None = 1.0, max_records: int | None = None) -> RecordBatch[Value]:
        """As `poll`, but makes no object for each record. A batch holds up to about 4 MiB, and may be empty."""
        wait, limit = _poll_limits(timeout, max_records)
        may_have_taken = False

        def take() -> RecordBatch[Value] | None:
            nonlocal may_have_taken
            may_have_taken = True
            taken = take_batch(self._subscription, self._progress, limit, _POLL_BYTES)
            may_have_taken = taken is not None
            return taken

        try:
            batch = self._progress.polled = await self._wait_for_records(wait, take) or RecordBatch[Value]()
            return batch
        except BaseException as error:
            # Our own errors come before any record is taken. Putting back then would undo a seek by `on_assign`.
            if may_have_taken and not isinstance(error, SkidwayError):
                self._progress.put_back()
            raise

    def _take(self, state: PartitionState | None, limit: int) -> Polled:
        records = Polled() if self._settings.auto_commit else WatchedPolled()
        size = 0
        while state is not None:
            self._progress.unfinished.add(state)
            decoded, wanted = state.decoded, limit - len(records)
            if len(decoded) <= wanted:
                records += decoded
                decoded.clear()
            else:
                records += [decoded.popleft() for _ in range(wanted)]
            state.position = records[-1].offset + 1 if decoded else state.decoded_until
            size += state.decoded_bytes
            if not decoded:
                self._subscription.end_turn(state)
            state = self._next_decoded(may_raise=False) if len(records) < limit and size < _POLL_BYTES else None
        return records

    def next_if_ready(self) -> Record[Value] | None:
        """The iterator's fast path: the next record of the partition that gave the last."""
        state, subscription = self._progress.streaming, self._subscription
        if (
            state is None
            or not (decoded := state.decoded)
            or subscription.attention
            or (now := monotonic()) >= subscription.lease
        ):
            return None
        subscription.came_back_at = now
        record = decoded.popleft()
        state.finished = record.offset
        state.position = record.offset + 1 if decoded else state.decoded_until
        return record

    async def next_record(self) -> Record[Value] | None:
        """Waits for one record. None means that the end was reached."""
        if (last := self._progress.streaming) is not None and not last.decoded:
            self._subscription.end_turn(last)
        if (state := await self._wait_for_records(math.inf, self._next_decoded)) is None:
            return None
        self._progress.unfinished.add(state)
        if not (decoded := state.decoded):  # A signal handler has paused or closed the consumer.
            return await self.next_record()
        record = decoded.popleft()
        state.position = record.offset + 1 if decoded else state.decoded_until
        self._progress.streaming = state
        return record

    def stop(self) -> None:
        """Ends iteration, and makes `poll` return no more records. Any thread or signal handler may call it.

        The record or list in hand is finished as usual. The consumer keeps its partitions until it is closed.
        """
        self.stopped = self._subscription.attention = True
        if self._reading and io_thread.started():
            io_thread.call_soon(self._subscription.tell)

    def at_end(self) -> bool:
        subscription = self._subscription
        return self.stopped or (
            self._settings.to_end
            and subscription.settled
            and all(state.live and state.at_end for state in subscription.all())
            and subscription.settled  # The I/O thread may have lost the partitions meanwhile.
        )

    async def _wait_for_records(self, timeout: float, find: Callable[[], T | None]) -> T | None:
        if self.stopped and self._closing:
            return None
        self._require_usable()
        if self._in_callback:
            raise InvalidArgumentError("A callback must not ask the consumer for records.")
        subscription, deadline = self._subscription, monotonic() + timeout
        subscription.polling = True
        try:
            self._progress.come_back(stopped=self.stopped)
            if self._run is by_awaiting:
                await asyncio.sleep(0)  # Other tasks get their turn even while records are always ready.
            while not self._reading and (self.stopped or not await self._start_reading(_OPEN_STEP)):
                if self.stopped or monotonic() >= deadline + max(0.0, _OPEN_WAIT - timeout):
                    return None
            while True:
                seen = subscription.news
                if subscription.attention:
                    await self._attend()
                if self.stopped:
                    return None
                if monotonic() < subscription.lease and (found := find()) is not None:
                    return found
                if (left := deadline - monotonic()) <= 0 or (self.at_end() and not subscription.attention):
                    return None
                if not subscription.attention:
                    await self._run(subscription.wait_for_news(seen, min(left, _LONGEST_SLEEP)))
                if self.stopped and self._closing:
                    return None
                self._require_usable()
        finally:
            subscription.came_back_at, subscription.polling = monotonic(), False

    def _next_decoded(self, *, may_raise: bool = True) -> PartitionState | None:
        subscription = self._subscription
        while (state := subscription.next_ready()) is not None:
            if state.decoded:
                return state
            buffer = state.buffer
            error = buffer.error  # Read first: it is set after the chunks that come before it.
            if buffer.chunks:
                decode_next(subscription, state, buffer)
                if not state.decoded:
                    self._progress.passed_nothing(state)
            elif error is not None:
                if not may_raise:
                    return None
                subscription.end_turn(state)
                raise fresh(error)
        return None

    # Changes of assignment

    async def _attend(self) -> None:
        subscription = self._subscription
        subscription.attention = False
        try:
            if leaving := [state for state in subscription.all() if subscription.must_let_go(state)]:
                await self._let_go(leaving)
            await self._call(self._on_assign, subscription.announce())
            if subscription.errors:
                raise subscription.errors.popleft()
            if (member := self._session.member) and member.barrier and (failure := member.barrier.failure()):
                raise failure
        except BaseException:
            subscription.attention = True
            raise

    async def _let_go(self, leaving: list[PartitionState]) -> None:
        try:
            await self._call(self._on_revoke, [state for state in leaving if state.announced])
        except BaseException as error:
            # The callback may have been what makes these records safe.
            for state in leaving:
                state.finished = state.auto_committed
            if not (isinstance(error, FencedError) and any(state.lost for state in leaving)):
                raise
        finally:
            for state in leaving:
                self._subscription.dropped_uncommitted |= state.has_uncommitted
                state.released = True
                state.decoded.clear()
            io_thread.call_soon(lambda: self._session.release(leaving))

    async def _call(self, callback: Callback, states: list[PartitionState]) -> None:
        if callback is None or not states:
            return
        # Time in a callback counts against the processing limit.
        shared, polling = self._subscription, self._subscription.polling
        shared.came_back_at, shared.polling, self._in_callback = monotonic(), False, True
        try:
            result = callback(sorted(state.name for state in states))
            if inspect.isawaitable(result):
                await result
        finally:
            shared.polling, self._in_callback = polling, False

    def assignment(self) -> list[TopicPartition]:
        """The partitions that this consumer holds, as of the last poll."""
        return sorted(state.name for state in self._subscription.announced())

    def pause(self, partitions: Partitions = None) -> None:
        """Stops returning records of these (topic, partition) pairs, or of all, now or when they are assigned."""
        self._pause(partitions, True)

    def resume(self, partitions: Partitions = None) -> None:
        """Undoes `pause` for these (topic, partition) pairs, or for all."""
        self._pause(partitions, False)

    def _pause(self, partitions: Partitions, paused: bool) -> None:
        self._require_usable()
        self._subscription.pause(None if partitions is None else [self._name(pair) for pair in partitions], paused)
        if self._reading:
            self._subscription.wake_io()

    def _name(self, pair: Any) -> TopicPartition:
        name = checked_pair(pair)
        if not self._settings.selection.has_topic(name.topic):
            raise InvalidArgumentError(f"This consumer reads {self._settings.selection}, not {name.topic!r}.")
        return name

    # Positions

    async def _state(self, name: TopicPartition, *, placed: bool = False) -> PartitionState:
        """Waits for the first assignment, so that a consumer can seek before it polls."""
        await self._start_reading(None)
        subscription, deadline = self._subscription, monotonic() + self._settings.timeout
        while True:
            seen, settled, state = subscription.news, subscription.settled, subscription.find(name)
            if state is not None and (state.position is not None or not placed):
                return state
            if subscription.errors:
                raise subscription.errors.popleft()
            if state is None and (settled or any(other.announced for other in subscription.all())):
                held = sorted(other.name.partition for other in subscription.all() if other.name.topic == name.topic)
                raise InvalidArgumentError(
                    f"This consumer does not hold partition {name.partition} of topic {name.topic!r}; it holds {held}."
                )
            if (left := deadline - monotonic()) <= 0:
                raise UnavailableError(f"Did not get {name} and its position within {self._settings.timeout:g} s.")
            await self._run(subscription.wait_for_news(seen, min(left, 0.1)))

    async def position(self, topic: str, partition: int) -> int:
        """The offset from which the next record of a partition will come."""
        return (await self._state(self._name((topic, partition)), placed=True)).position or 0

    async def seek(self, topic: str, partition: int, to: check.Place) -> int:
        """Moves to an offset, to the first record at or after a datetime, or to "earliest" or "latest".

        Returns the new position. In a group, the consumer must hold the partition.
        """
        name, place = self._name((topic, partition)), check.place("The place to seek to", to)
        state = await self._state(name)
        offset = place if isinstance(place, int) else (await self._run(self._session.locate([(name, place)])))[0]
        if state.position is None:
            await self._run(self._session.begin_at(state, offset))
        self._subscription.move(state, offset)
        self._progress.unfinished.add(state)
        self._progress.polled = None  # The application has said how far it got.
        self._subscription.wake_io()
        return offset

    async def rollback(self) -> None:
        """Moves every partition back to its last commit or, without one, to where this consumer began."""
        self._require_outside_transaction()
        await self._roll_back()

    def _require_outside_transaction(self) -> None:
        if self._subscription.in_transaction:
            raise InvalidArgumentError(
                "This consumer is part of an open transaction. Leaving its block commits, and raising rolls back."
            )

    async def _roll_back(self) -> None:
        self._require_usable()
        member = self._session.member
        commits = await self._run(member.last_commits()) if member is not None and self._reading else {}
        for state in self._subscription.all():
            if state.position is not None and not state.released:
                self._subscription.move(state, offset := commits.get(state, state.origin))
                state.finished = state.auto_committed = offset
        self._subscription.dropped_uncommitted = False
        if self._reading:
            self._subscription.wake_io()

    async def commit(self, offsets: Record[Any] | Mapping[tuple[str, int], int] | None = None) -> None:
        """Commits past every record returned so far, or up to and including one record, or the given next offsets.

        Offsets are a mapping from (topic, partition). In a signal or atexit handler, or on the way out after Ctrl-C or
        a cancellation, the first form leaves out the records returned last. Raises FencedError if the consumer has lost
        the partitions.
        """
        member = self._member()
        self._require_outside_transaction()
        if isinstance(offsets, Record):
            offsets = {(offsets.topic, offsets.partition): offsets.offset + 1}
        if offsets is None:
            chosen = self._progress.to_commit()
        elif isinstance(offsets, Mapping):
            chosen = await self._given_offsets(offsets)
        else:
            raise InvalidArgumentError(
                f'Commit a record, or a mapping such as {{("orders", 0): 42}}, not {offsets!r:.60}.'
            )

        def choose() -> dict[PartitionState, int]:
            if offsets is not None:
                for state in chosen:
                    state.auto_committed = state.finished  # Or auto-commit would undo this.
            return chosen

        if chosen:
            await self._run(member.commit(choose, self._settings.timeout, marks_finished=offsets is None))

    async def _given_offsets(self, offsets: Mapping[tuple[str, int], int]) -> dict[PartitionState, int]:
        chosen = {}
        for pair, offset in offsets.items():
            name, offset = self._name(pair), check.integer("An offset", offset, 0, check.INT64_MAX)
            try:
                chosen[await self._state(name, placed=True)] = offset
            except InvalidArgumentError as error:
                raise FencedError(f"Not committed. {error}", code="FENCED_MEMBER") from None
        return chosen

    def as_input(self, run: RunOnIoThread) -> TransactionInput:
        member = self._member()
        if self._settings.auto_commit:
            raise InvalidArgumentError("A transaction commits its consumer's position itself. Pass auto_commit=False.")
        if run is not self._run:
            raise InvalidArgumentError("Use a Consumer with a Producer, and an AsyncConsumer with an AsyncProducer.")
        return TransactionInput(self._subscription, self._progress, member, self._roll_back)

    def _member(self) -> Membership:
        self._require_usable()
        if self._session.member is None:
            raise InvalidArgumentError("This consumer has no group, so there is nowhere to commit. Pass group=.")
        return self._session.member

    # Closing

    async def close(self) -> None:
        """Leaves the group, committing first if auto_commit is on.

        The records returned last count as finished only if the thread or task that took them calls this in the normal
        course of things: not while it handles an exception, not from a signal or atexit handler, and not after
        leaving a loop over a polled list early.
        """
        await self.leave(sys.exception())

    def _refuse_further_calls(self) -> None:
        self._refusal, self._progress.streaming = ClosedError("This consumer is closed. Make a new one."), None

    async def leave(self, raised: BaseException | None) -> None:
        if self._refusal is not None:
            return
        if io_thread.is_current() or sys.is_finalizing():  # A `__del__`, which cannot wait.
            self._refuse_further_calls()
            if io_thread.started():
                io_thread.Job(self._session.at_exit())
            return
        held = self._subscription.announced()
        try:
            self._progress.end(raised)
            if self._in_callback:  # It has not returned, and may be what makes the records safe.
                for state in held:
                    if state.revoking or self._closing:
                        state.finished = state.auto_committed
            self._closing = True
            try:
                with contextlib.suppress(FencedError):
                    await self._call(None if self._in_callback else self._on_revoke, held)
            except BaseException:
                for state in held:
                    state.finished = state.auto_committed
                raise
        finally:
            self._refuse_further_calls()
            timeout = self._settings.timeout if raised is None else min(self._settings.timeout, _HURRIED_TIMEOUT)
            try:
                if self._used:
                    await self._run(self._session.close(timeout))
            except SkidwayError as error:
                if raised is None:
                    raise
                raised.add_note(f"skidway: {error}")


def _poll_limits(timeout: float | None, max_records: int | None) -> tuple[float, int]:
    wait = math.inf if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
    return wait, sys.maxsize if max_records is None else check.integer("max_records", max_records, 1, sys.maxsize)
