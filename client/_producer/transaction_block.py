"""`with producer.transaction(consumer):`, in the application's thread.

However the block ends, the consumer is left where the group's commits are or will be, so that no input is processed
twice or passed over.
"""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import Any, Protocol

from skidway.client._connection.facade import RunOnIoThread, finish
from skidway.client._errors import InvalidArgumentError, SkidwayError, TransactionAbortedError
from skidway.client._producer.core import ProducerCore
from skidway.v1.group_pb2 import CommitRequest

# After Ctrl-C, the user wants the program to end more than to wait for a broker that is down.
INTERRUPTED_TIMEOUT = 2.0


class Input(Protocol):
    """A consumer's part in one transaction."""

    def begin(self) -> None: ...

    def offsets(self) -> list[CommitRequest]:
        """Raises TransactionAbortedError if the consumer has lost a partition whose records it returned."""

    def committed(self) -> None: ...

    async def aborted(self) -> None: ...

    def in_doubt(self) -> None: ...

    def end(self) -> None: ...


class Reader(Protocol):
    """A Consumer or an AsyncConsumer."""

    def _as_input(self, run: RunOnIoThread) -> Input: ...


class _Block:
    def __init__(self, core: ProducerCore[Any], consumer: Reader | None, run: RunOnIoThread, timeout: float) -> None:
        if core.transactions is None:
            raise InvalidArgumentError("This producer has no transactions. Pass transactional_id= when you make it.")
        if consumer is not None and not hasattr(consumer, "_as_input"):
            raise InvalidArgumentError(f"A transaction takes a consumer or nothing, not {consumer!r:.60}.")
        self._core = core
        self._transactions = core.transactions
        self._input = None if consumer is None else consumer._as_input(run)
        self._run = run
        self._timeout = timeout

    async def _enter(self) -> None:
        transactions = self._transactions
        self._core.accumulator.require_not_closed()
        if transactions.is_open:
            raise InvalidArgumentError("A producer has one transaction at a time, and this one's is still open.")
        transactions.is_open = True
        try:
            if self._input is not None:
                self._input.begin()
            if not transactions.is_ready:
                await self._prepare()
            transactions.begin()
        except BaseException:
            self._end()
            raise

    async def _prepare(self) -> None:
        self._core.start()
        try:
            await self._run(self._transactions.prepare())
        except BaseException:
            if self._input is not None:  # The records that were polled for this block will not be processed.
                await self._input.aborted()
            raise

    async def _exit(self, raised: BaseException | None) -> None:
        try:
            await (self._commit() if raised is None else self._abort_for(raised))
        finally:
            self._end()

    def _end(self) -> None:
        self._core.accumulator.admit(False)
        self._transactions.is_open = False
        if self._input is not None:
            self._input.end()

    async def _commit(self) -> None:
        if self._input is None:
            return await self._run(self._transactions.commit([]))
        try:
            offsets = self._input.offsets()
        except TransactionAbortedError:
            await self._abort(self._timeout)
            raise
        try:
            await self._run(self._transactions.commit(offsets))
        except BaseException as error:
            if isinstance(error, SkidwayError) and not error.outcome_unknown:
                await self._input.aborted()
            else:
                self._input.in_doubt()
            raise
        self._input.committed()

    async def _abort(self, timeout: float) -> None:
        try:
            if self._input is not None:
                await self._input.aborted()
        finally:
            await self._run(self._transactions.abort(timeout))

    async def _abort_for(self, raised: BaseException) -> None:
        """The application's exception is the one to handle. If the producer is fenced, its next block says so."""
        with contextlib.suppress(SkidwayError):
            await self._abort(self._timeout if isinstance(raised, Exception) else INTERRUPTED_TIMEOUT)


class TransactionBlock(_Block):
    def __enter__(self) -> None:
        finish(self._enter())

    def __exit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        finish(self._exit(raised))


class AsyncTransactionBlock(_Block):
    async def __aenter__(self) -> None:
        await self._enter()

    async def __aexit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        await self._exit(raised)
