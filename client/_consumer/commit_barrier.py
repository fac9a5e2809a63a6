"""`commit_after`: holds a consumer's commits back for a producer's sends. Lives on the I/O thread.

Offsets are chosen first and the producer is flushed second, so every send that was made for a record below them has
its outcome before they are committed. Nothing tells which record a failed send was made for. So after one, nothing is
committed until a rollback has gone back to the last commit.
"""

from __future__ import annotations

import asyncio
from typing import Any

from skidway.client._errors import DeliveryError, UnavailableError
from skidway.client._producer.core import ProducerCore


class CommitBarrier:
    def __init__(self, producer: ProducerCore[Any]) -> None:
        self._producer = producer
        self._forgiven = self._failures()

    def failure(self) -> DeliveryError | None:
        """Any thread may ask."""
        not_written, unknown = (now - before for now, before in zip(self._failures(), self._forgiven, strict=True))
        if not not_written and not unknown:
            return None
        cause, total = self._producer.accumulator.last_error, not_written + unknown
        error = DeliveryError(
            f"Not committed: {total} record{'s' * (total != 1)} of the commit_after producer failed. Call rollback() "
            f"to read again from the last commit. The last error: {cause}",
            code=None if cause is None else cause.code,
        )
        error.not_written, error.unknown, error.__cause__ = not_written, unknown, cause
        return error

    async def wait(self, timeout: float) -> None:
        """Returns if all that has been sent so far is written, and otherwise raises."""
        await self._flush(timeout)
        if (error := self.failure()) is not None:
            raise error

    async def forgive(self, timeout: float) -> None:
        """For a rollback, after which the records behind the sends made so far come again."""
        await self._flush(timeout)
        self._forgiven = self._failures()

    def _failures(self) -> tuple[int, int]:
        return self._producer.accumulator.ever_not_written, self._producer.accumulator.ever_unknown

    async def _flush(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._producer.flush()
        except TimeoutError:
            raise UnavailableError(
                f"Not committed: the commit_after producer still has records without an outcome after {timeout:.3g} s."
            ) from None
