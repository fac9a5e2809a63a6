"""A transactional producer's dealings with its coordinator, as TransactionService describes them.

The buffer takes records only between `begin` and the end of that transaction. A commit is asked for only if every
record since `begin` was acknowledged. A transaction whose end was not confirmed is unsettled, and no other begins until
the coordinator has said how it ended. All but `begin` runs on the I/O thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from skidway.client._connection.backoff import HEDGE_DELAY
from skidway.client._connection.tasks import spawn
from skidway.client._errors import (
    ClosedError,
    FencedError,
    PermissionDeniedError,
    SkidwayError,
    TransactionAbortedError,
    UnavailableError,
    fresh,
)
from skidway.client._producer.accumulator import Accumulator
from skidway.client._producer.sender import Sender
from skidway.client._producer.settings import Settings
from skidway.v1 import transaction_pb2 as pb
from skidway.v1.broker_pb2 import Transaction
from skidway.v1.group_pb2 import CommitRequest
from skidway.wire.errors import Code, Fault

_Reply = TypeVar("_Reply", pb.InitTransactionsResponse, pb.CommitTransactionResponse, pb.AbortTransactionResponse)
_FENCED = (Code.PRODUCER_FENCED.name, Code.UNKNOWN_TRANSACTIONAL_ID.name)
_BACKGROUND_TIMEOUT = 2.0
_DISCARDED = Fault(Code.TRANSACTION_ABORTED, "its transaction was aborted")


class Transactions:
    def __init__(
        self,
        settings: Settings,
        accumulator: Accumulator[Any],
        sender: Sender,
        clear_backlog: Callable[[], Awaitable[None]],
    ) -> None:
        self.is_open = False  # The application is inside its block.
        self.refusal: SkidwayError | None = None  # Why no further transaction can begin.
        self._settings = settings
        self._accumulator = accumulator
        self._sender = sender
        self._clear_backlog = clear_backlog
        self._init = pb.InitTransactionsRequest(
            transactional_id=settings.transactional_id or "",
            transaction_timeout_ms=round(settings.transaction_timeout * 1000),
            request_id=uuid.uuid4().hex,
        )
        self._current: Transaction | None = None
        self._coordinator: int | None = None
        self._unsettled = False
        self._commit: pb.CommitTransactionRequest | None = None  # Once it has been asked for.
        self._first_serial = self._earlier_failures = 0
        self._lock = asyncio.Lock()
        accumulator.admit(False)

    @property
    def is_ready(self) -> bool:
        return self._current is not None and not self._unsettled and self.refusal is None

    async def prepare(self) -> None:
        """Takes over the transactional id, or settles the last transaction."""
        async with self._lock:
            if self.refusal is not None:
                raise fresh(self.refusal)
            if self._current is None:
                reply = await self._call(self._init, pb.InitTransactionsResponse, self._settings.timeout)
                self._go_on_with(reply.transaction)
            elif self._unsettled:
                await self._settle(self._settings.timeout)
                self._accumulator.take_failures()

    def begin(self) -> None:
        self._first_serial, self._earlier_failures = self._accumulator.serial, self._failures()
        self._unsettled = True
        self._accumulator.admit(True)

    async def commit(self, commits: Sequence[CommitRequest]) -> None:
        async with self._lock:
            self._accumulator.require_not_closed()
            with self._sender.hurry():
                await self._clear_backlog()
                self._accumulator.admit(False)
                await self._sender.flush()
            if self._failures() > self._earlier_failures and (cause := self._accumulator.last_error) is not None:
                await self._abort(self._settings.timeout)
                raise self._not_committed(self._accumulator.take_failures() or cause)
            if not commits and self._accumulator.serial == self._first_serial:
                self._unsettled = False
                return
            self._commit = pb.CommitTransactionRequest(transaction=self._current, commits=commits)
            try:
                reply = await self._call(self._commit, pb.CommitTransactionResponse, self._settings.timeout)
            except FencedError:
                raise
            except SkidwayError as error:
                await self._after_refusal(error)
            else:
                self._go_on_with(reply.next)

    async def _after_refusal(self, error: SkidwayError) -> None:
        """Returns if an earlier try turns out to have committed."""
        in_doubt = error.outcome_unknown and error.code != Code.TRANSACTION_ABORTED.name
        if isinstance(error, UnavailableError | ClosedError):
            spawn(self._settle_in_background(self._commit))
            raise self._in_doubt(error)
        try:
            if await self._settle(self._settings.timeout):
                return
        except SkidwayError as second:
            if in_doubt:
                raise self._in_doubt(second) from None
        raise self.refusal or self._not_committed(error)

    async def _settle_in_background(self, commit: pb.CommitTransactionRequest | None) -> None:
        """Until it is settled, its readers and its group's next member wait for it."""
        while self._commit is commit and self.refusal is None and not self._accumulator.closed_for_good:
            await asyncio.sleep(HEDGE_DELAY)
            async with self._lock:
                if self._commit is commit:
                    with contextlib.suppress(SkidwayError):
                        await self._settle(_BACKGROUND_TIMEOUT)

    async def abort(self, timeout: float) -> None:
        """Raises only FencedError. If the coordinator cannot be told now, it is told later or times the work out."""
        async with self._lock:
            try:
                await self._abort(timeout)
            finally:
                self._accumulator.take_failures()

    async def _abort(self, timeout: float) -> None:
        if self._unsettled and self.refusal is None:
            with contextlib.suppress(UnavailableError, PermissionDeniedError):
                await self._settle(timeout)

    async def _settle(self, timeout: float) -> bool:
        """Aborts the transaction, unless it has been committed. Returns whether it was."""
        self._accumulator.admit(False)
        self._sender.discard(_DISCARDED)
        await self._clear_backlog()
        try:
            if self._commit is None and self._accumulator.serial == self._first_serial:
                self._unsettled = False
            else:
                request = pb.AbortTransactionRequest(transaction=self._current)
                self._go_on_with((await self._call(request, pb.AbortTransactionResponse, timeout)).next)
            return False
        except SkidwayError as error:
            if error.code != Code.INVALID_TRANSACTION_STATE.name or self._commit is None:
                raise
        self._go_on_with((await self._call(self._commit, pb.CommitTransactionResponse, timeout)).next)
        return True

    def _go_on_with(self, transaction: Transaction) -> None:
        self._sender.use(transaction.producer_id, transaction.epoch)
        self._current, self._commit, self._unsettled = transaction, None, False

    async def _call(self, request: Message, reply: type[_Reply], timeout: float) -> _Reply:
        commits = request is self._commit
        try:
            answer = await self._sender.cluster.call(request, reply, timeout, writes=commits, node=self._coordinator)
        except SkidwayError as error:
            if error.code not in _FENCED:
                raise
            self.refusal = FencedError(
                f"This producer no longer holds transactional id {self._init.transactional_id!r} "
                f"({str(error).rstrip('.')}). Close it.",
                code=error.code,
            )
            self._accumulator.take_failures()
            fenced = fresh(self.refusal)
            fenced.outcome_unknown = error.outcome_unknown
            raise fenced from None
        self._coordinator = answer.coordinator
        return answer

    def _failures(self) -> int:
        return self._accumulator.ever_not_written + self._accumulator.ever_unknown

    def _not_committed(self, cause: SkidwayError) -> SkidwayError:
        denied = cause.code == Code.PERMISSION_DENIED.name  # Trying again would not help.
        error = (PermissionDeniedError if denied else TransactionAbortedError)(
            f"The transaction of {self._init.transactional_id!r} was aborted, and nothing of it took effect. {cause}",
            code=cause.code,
        )
        error.__cause__ = cause
        return error

    def _in_doubt(self, cause: SkidwayError) -> SkidwayError:
        return type(cause)(
            f"The transaction of {self._init.transactional_id!r} may or may not be committed, as a whole. {cause}",
            code=cause.code,
            outcome_unknown=True,
        )
