"""A consumer's part in one transaction, in the application's thread.

The transaction commits the position of every partition, so it may commit only if the consumer still holds each
partition from which it has returned uncommitted records. While it is open, partitions that the group asks for are kept.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from skidway.client._connection import io_thread
from skidway.client._connection.native import monotonic
from skidway.client._consumer.membership import Membership, Offsets
from skidway.client._consumer.progress import Progress, WatchedPolled
from skidway.client._consumer.subscription import Subscription
from skidway.client._errors import ClosedError, InvalidArgumentError, TransactionAbortedError
from skidway.client._types import TopicPartition
from skidway.v1.group_pb2 import CommitRequest
from skidway.wire.errors import Code
from skidway.wire.records import Record


class TransactionInput:
    def __init__(
        self,
        subscription: Subscription,
        progress: Progress,
        member: Membership,
        rollback: Callable[[], Awaitable[None]],
    ) -> None:
        self._subscription = subscription
        self._progress = progress
        self._member = member
        self._rollback = rollback
        self._offsets: Offsets = {}
        self._begun = False
        self._polled: list[Record[Any]] = []
        self._outer_loops: list[Iterator[Record[Any]]] = []

    def begin(self) -> None:
        if self._subscription.in_transaction:
            raise InvalidArgumentError("This consumer is already part of an open transaction.")
        self._subscription.in_transaction = self._begun = True
        if isinstance(polled := self._progress.polled, WatchedPolled):
            self._polled, self._outer_loops = polled, polled._loops_under_way()

    def offsets(self) -> list[CommitRequest]:
        subscription, untaken = self._subscription, self._first_untaken()
        held = [state for state in subscription.announced() if state.position is not None]
        positions = {state: untaken.get(state.name, state.position or 0) for state in held}
        self._offsets = {state: offset for state, offset in positions.items() if offset != state.resumes_at}
        expired = monotonic() >= subscription.lease
        if subscription.dropped_uncommitted or any(s.has_uncommitted and (s.lost or expired) for s in held):
            raise TransactionAbortedError(
                "The transaction was aborted, and nothing of it took effect: its consumer lost a partition after "
                "returning records from it. Poll again, and go on with the next.",
                code=Code.FENCED_MEMBER.name,
            )
        self._offsets = {state: offset for state, offset in self._offsets.items() if not (state.lost or expired)}
        return [self._member.commit_request(self._offsets)] if self._offsets else []

    def committed(self) -> None:
        for state, offset in self._offsets.items():
            state.committed = state.auto_committed = offset

    async def aborted(self) -> None:
        self._end_outer_loop()
        with contextlib.suppress(ClosedError):
            await self._rollback()

    def in_doubt(self) -> None:
        """Only the group knows where to go on, and it tells a new member once the transaction has ended."""
        self._end_outer_loop()
        for state in self._subscription.all():
            state.revoking = True
            if state.position is not None:
                self._subscription.move(state, state.resumes_at)
        self._subscription.dropped_uncommitted = False
        self._subscription.attention = True
        io_thread.call_soon(self._member.join_again)

    def end(self) -> None:
        if self._begun:
            self._begun = self._subscription.in_transaction = False
            if any(state.revoking for state in self._subscription.all()):
                self._subscription.attention = True

    # A block may lie inside the loop over a polled list. It then covers only the records that the loop has reached.

    def _reached(self) -> int:
        return len(self._polled) - max(map(operator.length_hint, self._outer_loops), default=0)

    def _first_untaken(self) -> dict[TopicPartition, int]:
        rest = self._polled[self._reached() :]
        return {TopicPartition(record.topic, record.partition): record.offset for record in reversed(rest)}

    def _end_outer_loop(self) -> None:
        """The rest of its records will come again."""
        del self._polled[self._reached() :]
