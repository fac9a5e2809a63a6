"""A consumer's half in the application's thread: it hands out records, runs callbacks and tracks what is finished.

A record counts as finished when the application comes back for more, or commits, or closes without an exception.
Records are taken from their slots after the last wait of a call, so a call that is cancelled loses none.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from skidway.client import _checks as check
from skidway.client import _runtime
from skidway.client._errors import (
    ClosedError,
    FencedError,
    ForkError,
    InvalidArgumentError,
    SkidwayError,
    UnavailableError,
    fresh,
    from_fault,
)
from skidway.client._facade import RunOnIoThread, by_awaiting
from skidway.client._member import Member
from skidway.client._session import Session
from skidway.client._slots import Chunk, Options, Slot, Slots
from skidway.client._types import TopicPartition
from skidway.wire.errors import Fault
from skidway.wire.records import Decoder, Record

Callback = Callable[[list[TopicPartition]], object] | None
Partitions = Iterable[tuple[str, int]] | None

_POLL_BYTES = 4 * 1024 * 1024
# Fewer than the 700 new objects that set the garbage collector off, so a loop that drops its records never does.
_DECODED_RECORDS = 500
_OPEN_PATIENCE = 3.0  # Longer than it takes to find that no broker is there, so that the first poll can say so.
_LONGEST_SLEEP = 5.0
_HURRIED_TIMEOUT = 3.0


class Reader:
    def __init__(self, options: Options, on_assign: Callback, on_revoke: Callback, run: RunOnIoThread) -> None:
        self._options = options
        self._on_assign = on_assign
        self._on_revoke = on_revoke
        self._run = run
        self._refusal: SkidwayError | None = None
        self._reset()
        _runtime.register(self)

    def _reset(self) -> None:
        self._slots = Slots(self._options)
        self._session = Session(self._options, self._slots)
        self._slots.wake_io = functools.partial(_runtime.call_soon, self._session.fetcher.poke)
        self._unfinished: set[Slot] = set()
        self._streaming: Slot | None = None
        self._used = self._reading = self._in_callback = False
        _runtime.when_dropped(self, self._session.at_exit)

    def _after_fork(self) -> None:
        _runtime.keep_inherited(self._session)
        if self._used:
            self._refusal = self._refusal or ForkError(
                "This consumer was in use before the process forked, and its position belongs to the parent. "
                "Make a new consumer in the child."
            )
        self._reset()

    def _require_usable(self) -> None:
        if self._refusal is not None:
            raise fresh(self._refusal)

    async def open(self, patience: float | None = None) -> bool:
        self._require_usable()
        if not self._slots.opened:
            self._used = True
            await self._run(self._session.open(patience))
        return self._slots.opened

    async def _start_reading(self, patience: float | None) -> bool:
        if await self.open(patience) and not self._reading:
            self._reading, self._slots.came_back_at = True, time.monotonic()
            _runtime.call_soon(self._session.start_reading)
        return self._reading

    # Taking records

    async def poll(self, timeout: float | None = 1.0, max_records: int | None = 500) -> list[Record]:
        """Returns records as soon as there are any, or an empty list after `timeout` seconds. None means no limit.

        Calling it declares the records of the call before finished. Callbacks run inside it.
        """
        wait = math.inf if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
        limit = sys.maxsize if max_records is None else check.integer("max_records", max_records, 1, sys.maxsize)
        slot = await self._wait_for_records(wait)
        try:
            return self._take(slot, limit)
        except BaseException:  # Ctrl-C: records that were taken but never returned must not count as finished.
            self._put_back_unfinished()
            raise

    def _put_back_unfinished(self) -> None:
        for slot in list(self._unfinished):
            self._slots.move(slot, slot.finished)

    def _take(self, slot: Slot | None, limit: int) -> list[Record]:
        records: list[Record] = []
        size = 0
        while slot is not None:
            self._unfinished.add(slot)
            decoded, wanted = slot.decoded, limit - len(records)
            if len(decoded) <= wanted:
                records += decoded
                decoded.clear()
            else:
                records += [decoded.popleft() for _ in range(wanted)]
            slot.position = records[-1].offset + 1 if decoded else slot.decoded_until
            size += slot.decoded_bytes
            if not decoded:
                self._slots.end_turn(slot)
            slot = self._next_decoded(may_raise=False) if len(records) < limit and size < _POLL_BYTES else None
        return records

    def next_if_ready(self) -> Record | None:
        """The iterator's fast path: the next record of the slot that gave the last."""
        slot, slots = self._streaming, self._slots
        if slot is None or not slot.decoded or slots.attention or (now := time.monotonic()) >= slots.lease:
            return None
        slots.came_back_at = now
        record = slot.decoded.popleft()
        slot.finished = record.offset
        slot.position = record.offset + 1 if slot.decoded else slot.decoded_until
        return record

    async def next_record(self) -> Record | None:
        """Waits for one record. None means that the end was reached."""
        if self._streaming is not None and not self._streaming.decoded:
            self._slots.end_turn(self._streaming)
        if (slot := await self._wait_for_records(math.inf)) is None:
            return None
        record = slot.decoded.popleft()
        slot.position = record.offset + 1 if slot.decoded else slot.decoded_until
        self._unfinished.add(slot)
        self._streaming = slot
        return record

    def at_end(self) -> bool:
        slots = self._slots
        with slots.lock:
            return self._options.to_end and slots.settled and all(s.live and s.at_end for s in slots.held.values())

    async def _wait_for_records(self, timeout: float) -> Slot | None:
        self._require_usable()
        if self._in_callback:
            raise InvalidArgumentError("A callback must not ask the consumer for records.")
        slots, deadline = self._slots, time.monotonic() + timeout
        slots.polling = True
        try:
            self._finish_all()
            if self._run is by_awaiting:
                await asyncio.sleep(0)  # Other tasks get their turn even while records are always ready.
            if not self._reading and not await self._start_reading(min(max(timeout, _OPEN_PATIENCE), 1e9)):
                return None
            while True:
                seen = slots.news
                if slots.attention:
                    await self._attend()
                if time.monotonic() < slots.lease and (slot := self._next_decoded(may_raise=True)) is not None:
                    return slot
                if (left := deadline - time.monotonic()) <= 0 or (self.at_end() and not slots.attention):
                    return None
                if not slots.attention:
                    await self._run(slots.wait_for_news(seen, min(left, _LONGEST_SLEEP)))
                self._require_usable()
        finally:
            slots.came_back_at, slots.polling = time.monotonic(), False

    def _finish_all(self) -> None:
        self._streaming = None
        while self._unfinished:
            slot = self._unfinished.pop()
            if slot.position is not None:
                slot.finished = slot.position

    def _next_decoded(self, *, may_raise: bool) -> Slot | None:
        slots = self._slots
        while (slot := slots.next_ready()) is not None:
            if slot.decoded:
                return slot
            if slot.chunks:
                self._decode(slot)
            elif slot.error is not None:
                if not may_raise:
                    return None
                slots.end_turn(slot)
                raise fresh(slot.error)
        return None

    def _decode(self, slot: Slot) -> None:
        position, generation = slot.position or 0, slot.generation
        try:
            if (chunk := self._slots.take_chunk(slot)) is not None:
                self._decode_some(slot, chunk, position, generation)
        except BaseException as error:  # Ctrl-C too: the chunk may have been taken, so it must be fetched again.
            with self._slots.lock:
                self._slots.move(slot, position)
                if isinstance(error, Fault):
                    where = f"topic {slot.name.topic!r} partition {slot.name.partition} at offset {position}"
                    slot.error = from_fault(error, f"Cannot read {where}: {error}. Seek to try again or to move on.")
                    return
            self._slots.wake_io()
            raise

    def _decode_some(self, slot: Slot, chunk: Chunk, position: int, generation: int) -> None:
        decoder, next_offset = chunk.begun or Decoder(chunk.batches, *slot.name, position), chunk.next_offset
        consumed = decoder.consumed
        records = decoder.take(_DECODED_RECORDS)
        if len(records) == _DECODED_RECORDS and records[-1].offset + 1 < min(next_offset, slot.end):
            self._slots.put_back(slot, generation, Chunk(b"", next_offset, decoder))
            next_offset = records[-1].offset + 1
        if next_offset > slot.end:
            records = [record for record in records if record.offset < slot.end]
            next_offset = max(position, int(slot.end))
        slot.decoded_until, slot.decoded_bytes = next_offset, decoder.consumed - consumed
        slot.decoded += records
        if not records:
            slot.position = next_offset
            if slot not in self._unfinished:
                slot.finished = next_offset

    # Changes of assignment

    async def _attend(self) -> None:
        slots = self._slots
        slots.attention = False
        try:
            if leaving := [slot for slot in slots.all() if slot.revoking and not slot.released]:
                await self._let_go(leaving)
            with slots.lock:
                arriving = [slot for slot in slots.held.values() if slot.live and not slot.announced]
                for slot in arriving:
                    slot.announced = True
                    slots.ready[slot] = None
            await self._call(self._on_assign, arriving)
            if slots.errors:
                raise slots.errors.popleft()
        except BaseException:
            slots.attention = True
            raise

    async def _let_go(self, leaving: list[Slot]) -> None:
        try:
            await self._call(self._on_revoke, [slot for slot in leaving if slot.announced])
        except BaseException as error:
            # The callback may have been what makes these records safe.
            for slot in leaving:
                slot.finished = slot.auto_committed
            if not (isinstance(error, FencedError) and any(slot.lost for slot in leaving)):
                raise
        finally:
            for slot in leaving:
                slot.released = True
                slot.decoded.clear()
            _runtime.call_soon(lambda: self._session.release(leaving))

    async def _call(self, callback: Callback, slots: list[Slot]) -> None:
        if callback is None or not slots:
            return
        # Time in a callback counts against the processing limit.
        shared, polling = self._slots, self._slots.polling
        shared.came_back_at, shared.polling, self._in_callback = time.monotonic(), False, True
        try:
            result = callback(sorted(slot.name for slot in slots))
            if inspect.isawaitable(result):
                await result
        finally:
            shared.polling, self._in_callback = polling, False

    def assignment(self) -> list[TopicPartition]:
        """The partitions that this consumer holds, as of the last poll."""
        return sorted(slot.name for slot in self._slots.all() if slot.announced and not slot.released)

    def pause(self, partitions: Partitions = None) -> None:
        """Stops returning records of these (topic, partition) pairs, or of all, now or when they are assigned."""
        self._pause(partitions, True)

    def resume(self, partitions: Partitions = None) -> None:
        """Undoes `pause` for these (topic, partition) pairs, or for all."""
        self._pause(partitions, False)

    def _pause(self, partitions: Partitions, paused: bool) -> None:
        self._require_usable()
        self._slots.pause(None if partitions is None else [self._name(pair) for pair in partitions], paused)
        if self._reading:
            self._slots.wake_io()

    def _name(self, pair: Any) -> TopicPartition:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidArgumentError(f'A partition is named by a pair such as ("orders", 0), not by {pair!r}.')
        if pair[0] not in self._options.topics:
            raise InvalidArgumentError(f"This consumer reads {list(self._options.topics)}, not {pair[0]!r}.")
        return TopicPartition(pair[0], check.integer("partition", pair[1]))

    # Positions

    async def _slot(self, name: TopicPartition, *, placed: bool = False) -> Slot:
        """Waits for the first assignment, so that a consumer can seek before it polls."""
        await self._start_reading(None)
        slots, deadline = self._slots, time.monotonic() + self._options.timeout
        while True:
            seen, settled, slot = slots.news, slots.settled, slots.find(name)
            if slot is not None and (slot.position is not None or not placed):
                return slot
            if slots.errors:
                raise slots.errors.popleft()
            if slot is None and (settled or any(other.announced for other in slots.all())):
                held = sorted(other.name.partition for other in slots.all() if other.name.topic == name.topic)
                raise InvalidArgumentError(
                    f"This consumer does not hold partition {name.partition} of topic {name.topic!r}; it holds {held}."
                )
            if (left := deadline - time.monotonic()) <= 0:
                raise UnavailableError(f"Did not get {name} and its position within {self._options.timeout:g} s.")
            await self._run(slots.wait_for_news(seen, min(left, 0.1)))

    async def position(self, topic: str, partition: int) -> int:
        """The offset from which the next record of a partition will come."""
        return (await self._slot(self._name((topic, partition)), placed=True)).position or 0

    async def seek(self, topic: str, partition: int, to: check.Place) -> int:
        """Moves to an offset, to the first record at or after a datetime, or to "earliest" or "latest".

        Returns the new position. In a group, the consumer must hold the partition.
        """
        name, place = self._name((topic, partition)), check.place("The place to seek to", to)
        slot = await self._slot(name)
        offset = place if isinstance(place, int) else (await self._run(self._session.locate([(name, place)])))[0]
        self._slots.move(slot, offset)
        self._unfinished.add(slot)
        self._slots.wake_io()
        return offset

    async def rollback(self) -> None:
        """Moves every partition back to its last commit or, without one, to where this consumer began."""
        self._require_usable()
        member = self._session.member
        commits = await self._run(member.last_commits()) if member is not None and self._reading else {}
        for slot in self._slots.all():
            if slot.position is not None and not slot.released:
                self._slots.move(slot, offset := commits.get(slot, slot.origin))
                slot.finished = slot.auto_committed = offset
        if self._reading:
            self._slots.wake_io()

    async def commit(self, offsets: Mapping[tuple[str, int], int] | None = None) -> None:
        """Commits past every record returned so far, or else the given next offsets by (topic, partition).

        Raises FencedError if the consumer has lost the partitions.
        """
        member = self._member()
        if offsets is None:
            self._finish_all()
            held = [slot for slot in self._slots.all() if slot.announced and not slot.released]
            chosen = {s: s.position for s in held if s.position is not None and s.position != s.committed}
        elif not isinstance(offsets, Mapping):
            raise InvalidArgumentError(f'offsets must be a mapping such as {{("orders", 0): 42}}, not {offsets!r:.60}.')
        else:
            chosen = {}
            for pair, offset in offsets.items():
                name, offset = self._name(pair), check.integer("An offset", offset, 0, check.INT64_MAX)
                try:
                    chosen[await self._slot(name, placed=True)] = offset
                except InvalidArgumentError as error:
                    raise FencedError(f"Not committed. {error}", code="FENCED_MEMBER") from None
            for slot in chosen:
                slot.auto_committed = slot.finished
        if chosen:
            await self._run(member.commit(lambda: chosen, self._options.timeout, marks_finished=offsets is None))

    def _member(self) -> Member:
        self._require_usable()
        if self._session.member is None:
            raise InvalidArgumentError("This consumer has no group, so there is nowhere to commit. Pass group=.")
        return self._session.member

    # Closing

    async def close(self) -> None:
        """Leaves the group, committing first if auto_commit is on.

        The records returned last count as finished, unless this is called while an exception is being handled.
        """
        await self.leave(sys.exception())

    async def leave(self, raised: BaseException | None) -> None:
        if self._refusal is not None:
            return
        held = [slot for slot in self._slots.all() if slot.announced and not slot.released]
        try:
            if raised is None:
                self._finish_all()
            else:
                self._put_back_unfinished()  # So that a callback's commit leaves them out too.
            try:
                with contextlib.suppress(FencedError):
                    await self._call(None if self._in_callback else self._on_revoke, held)
            except BaseException:
                for slot in held:
                    slot.finished = slot.auto_committed
                raise
        finally:
            self._refusal, self._streaming = ClosedError("This consumer is closed. Make a new one."), None
            timeout = self._options.timeout if raised is None else min(self._options.timeout, _HURRIED_TIMEOUT)
            try:
                if self._used:
                    await self._run(self._session.close(timeout))
            except SkidwayError as error:
                if raised is None:
                    raise
                raised.add_note(f"skidway: {error}")
            finally:
                for slot in self._slots.all():
                    slot.decoded.clear()
                    self._slots.remove(slot)
