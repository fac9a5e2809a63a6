"""The handles that `send` and `send_many` return. A handle is a place in a batch; the batch holds the outcome."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, Self

from skidway.client import _checks as check
from skidway.client._connection import io_thread
from skidway.client._connection.logs import logger
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import spawn
from skidway.client._errors import InvalidArgumentError, SkidwayError, UnavailableError, fresh
from skidway.client._producer.batch import Batch, Placement
from skidway.client._producer.loops import Place
from skidway.client._types import Receipt

# With this many callbacks due, adding another waits for them.
_MOST_CALLBACKS = 100_000
_CALLBACKS_TIMEOUT = 30.0


def _still_on_its_way(timeout: float) -> UnavailableError:
    message = f"No outcome within {timeout:g} s. The producer is still trying; ask again to learn how it ends."
    return UnavailableError(message, outcome_unknown=True)


def _block(unfinished: Callable[[], Batch | None], timeout: float | None) -> None:
    limit = math.inf if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
    deadline = monotonic() + limit
    while (batch := unfinished()) is not None:
        if (left := deadline - monotonic()) <= 0:
            raise _still_on_its_way(limit)
        io_thread.wait(batch.settled, left)


async def _wait(unfinished: Callable[[], Batch | None], timeout: float | None) -> None:
    limit = None if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit):
            while (batch := unfinished()) is not None:
                await batch.settled.wait_async()
            return
    raise _still_on_its_way(limit or 0)


def _call(function: Callable[[Any], object], handle: _Handle) -> None:
    try:
        if inspect.iscoroutine(result := function(handle)):
            spawn(_await(result))
    except Exception:
        logger.exception("a delivery's callback raised")


async def _await(result: Awaitable[object]) -> None:
    try:
        await result
    except Exception:
        logger.exception("a delivery's callback raised")


class _Handle:
    __slots__ = ()

    def _unfinished(self) -> Batch | None:
        raise NotImplementedError

    def add_done_callback(self, function: Callable[[Self], object]) -> None:
        """Has `function(delivery)` called once the outcome is known, or now if it is. What it raises is logged.

        A blocking producer's callbacks run one at a time on a thread of their own, and may use the producer. An asyncio
        producer's run on the event loop that adds them, and may be coroutine functions. `flush` and `close` return
        after the callbacks of their records have been called.
        """
        loop = asyncio._get_running_loop() if inspect.isawaitable(self) else None
        if not callable(function) or (loop is None and inspect.iscoroutinefunction(function)):
            raise InvalidArgumentError(
                f"The callback must be a function of the delivery, not {function!r}. "
                "A coroutine function needs an AsyncProducer and a running event loop."
            )
        call = functools.partial(_call, function, self)
        batch = self._unfinished()
        if batch is None or (thread := batch.callbacks) is None:
            call()
        elif loop is not None:
            self._when_done(functools.partial(_call_on, loop, call))
        else:
            io_thread.state.callback_threads.add(thread)
            if thread.backlog >= _MOST_CALLBACKS and not io_thread.is_current():
                thread.caught_up().wait(_CALLBACKS_TIMEOUT)
            self._when_done(functools.partial(thread.submit, call))
            thread.start()

    def _when_done(self, then: Callable[[], None]) -> None:
        if (batch := self._unfinished()) is None:
            then()
        else:
            batch.settled.listen(functools.partial(self._when_done, then))


def _call_on(loop: asyncio.AbstractEventLoop, call: Callable[[], None]) -> None:
    try:
        loop.call_soon_threadsafe(call)
    except RuntimeError:
        io_thread.warn("a delivery's callback was not called, because its event loop was closed before the producer")


class OneRecord(Place, _Handle):
    __slots__ = ()

    _batch: Batch

    def done(self) -> bool:
        """Whether the outcome is known, so that `result` does not wait."""
        return self._batch.done

    @property
    def error(self) -> SkidwayError | None:
        """Why the record failed. None if it was written, or has no outcome yet."""
        error = self._batch.error
        return None if error is None else fresh(error)

    @property
    def append_time_ms(self) -> int | None:
        """The timestamp that a topic with LogAppendTime gave the record, once it is acknowledged. Otherwise None."""
        return self._batch.append_time_ms

    def _unfinished(self) -> Batch | None:
        batch = self._batch
        return None if batch.done else batch

    def _receipt(self) -> Receipt:
        batch = self._batch
        if batch.error is not None:
            raise fresh(batch.error)
        return Receipt(batch.partition, None if batch.base_offset is None else batch.base_offset + self._index)


class Delivery(OneRecord):
    """What becomes of one record. Dropping it changes nothing: `flush` and `close` report failures too."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> Receipt:
        """Waits for the acknowledgement, at most for the producer's timeout, and raises if the record failed."""
        if not self._batch.done:
            _block(self._unfinished, timeout)
        return self._receipt()


class AsyncDelivery(OneRecord):
    """What becomes of one record. Awaiting it is the same as awaiting `result()`; cancelling that recalls nothing."""

    __slots__ = ()

    async def result(self, timeout: float | None = None) -> Receipt:
        """Waits for the acknowledgement, at most for the producer's timeout, and raises if the record failed."""
        if not self._batch.done:
            await _wait(self._unfinished, timeout)
        return self._receipt()

    def __await__(self) -> Generator[Any, None, Receipt]:
        return self.result().__await__()


class ManyRecords(_Handle):
    __slots__ = ("_pending", "_placements")

    def __init__(self, placements: list[Placement]) -> None:
        self._placements: list[Placement] = []
        self._pending: list[Batch] = []
        self._fill(placements)

    def _fill(self, placements: list[Placement]) -> None:
        self._placements = placements
        self._pending = [batch for placement in placements for batch in placement.firsts]

    def done(self) -> bool:
        """Whether every outcome is known, so that `result` does not wait."""
        return self._unfinished() is None

    @property
    def error(self) -> SkidwayError | None:
        """Why the first record that failed did so. None if all were written, or until all have their outcome."""
        if not self.done() or all(batch.error is None for batch in self._pending):
            return None
        return fresh(next(outcome for outcome in self._outcomes() if isinstance(outcome, SkidwayError)))

    @property
    def append_times_ms(self) -> list[int | None]:
        """For each record, the timestamp that a topic with LogAppendTime gave it when acknowledging it, or None."""
        return [batch.append_time_ms for placement in self._placements for batch in placement.batches]

    def _unfinished(self) -> Batch | None:
        return next((batch for batch in reversed(self._pending) if not batch.done), None)

    def _outcomes(self) -> list[Any]:
        outcomes: list[Receipt | SkidwayError] = []
        for placement in self._placements:
            streams = {batch: _outcomes_from(batch, first) for batch, first in placement.firsts.items()}
            outcomes += map(next, map(streams.__getitem__, placement.batches))
        return outcomes

    def _receipts(self) -> list[Receipt]:
        if (error := self.error) is not None:
            raise error
        return self._outcomes()


def _outcomes_from(batch: Batch, first: int) -> Iterator[Receipt | SkidwayError]:
    if batch.error is not None or batch.base_offset is None:
        return itertools.repeat(batch.error or Receipt(batch.partition, None))
    places = zip(itertools.repeat(batch.partition), itertools.count(batch.base_offset + first))
    return map(tuple.__new__, itertools.repeat(Receipt), places)


class BulkDelivery(ManyRecords):
    """What becomes of the records of one `send_many`. Some can fail while the others are written."""

    __slots__ = ()

    def result(self, timeout: float | None = None) -> list[Receipt]:
        """Waits for every record, and returns the receipts in order or raises the error of the first that failed."""
        _block(self._unfinished, timeout)
        return self._receipts()

    def outcomes(self, timeout: float | None = None) -> list[Receipt | SkidwayError]:
        """Waits for every record, and returns the receipt or the error of each, in order."""
        _block(self._unfinished, timeout)
        return self._outcomes()


class AsyncBulkDelivery(ManyRecords):
    """What becomes of the records of one `send_many`. Awaiting it is the same as awaiting `result()`."""

    __slots__ = ()

    async def result(self, timeout: float | None = None) -> list[Receipt]:
        """Waits for every record, and returns the receipts in order or raises the error of the first that failed."""
        await _wait(self._unfinished, timeout)
        return self._receipts()

    async def outcomes(self, timeout: float | None = None) -> list[Receipt | SkidwayError]:
        """Waits for every record, and returns the receipt or the error of each, in order."""
        await _wait(self._unfinished, timeout)
        return self._outcomes()

    def __await__(self) -> Generator[Any, None, list[Receipt]]:
        return self.result().__await__()
