"""The handles that `send` and `send_many` return. A handle is a place in a batch; the batch holds the outcome."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from skidway.client import _checks as check
from skidway.client._connection import io_thread
from skidway.client._errors import SkidwayError, UnavailableError, fresh
from skidway.client._producer.batch import Batch, Placement
from skidway.client._types import Receipt


def _still_on_its_way(timeout: float) -> UnavailableError:
    message = f"No outcome within {timeout:g} s. The producer is still trying; ask again to learn how it ends."
    return UnavailableError(message, outcome_unknown=True)


def _block(unfinished: Callable[[], Batch | None], timeout: float | None) -> None:
    limit = math.inf if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
    deadline = time.monotonic() + limit
    while (batch := unfinished()) is not None:
        if (left := deadline - time.monotonic()) <= 0:
            raise _still_on_its_way(limit)
        io_thread.wait(batch.future, left)


async def _wait(unfinished: Callable[[], Batch | None], timeout: float | None) -> None:
    limit = None if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit):
            while (batch := unfinished()) is not None:
                await batch.wait()
            return
    raise _still_on_its_way(limit or 0)


class OneRecord:
    __slots__ = ("_batch", "_index")

    # Set by whoever makes the handle: running an __init__ would cost as much as encoding the record.
    _batch: Batch
    _index: int

    def done(self) -> bool:
        """Whether the outcome is known, so that `result` does not wait."""
        return self._batch.done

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


class ManyRecords:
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

    def _unfinished(self) -> Batch | None:
        return next((batch for batch in reversed(self._pending) if not batch.done), None)

    def _outcomes(self) -> list[Any]:
        outcomes: list[Receipt | SkidwayError] = []
        for placement in self._placements:
            streams = {batch: _outcomes_from(batch, first) for batch, first in placement.firsts.items()}
            outcomes += map(next, map(streams.__getitem__, placement.batches))
        return outcomes

    def _receipts(self) -> list[Receipt]:
        if any(batch.error is not None for batch in self._pending):
            raise fresh(next(outcome for outcome in self._outcomes() if isinstance(outcome, SkidwayError)))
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
