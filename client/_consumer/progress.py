"""Which of the records that a consumer has returned are finished, and so may be committed.

They are finished when the application comes back for more. Those returned last are also finished by a commit or a
close, but only from code that can know it. A signal handler, an atexit handler or a `__del__` may have stopped the
program half way through them, and a thread or task that closes the consumer may not be the one that took them. When in
doubt they are left out, so that they repeat.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from skidway.client._consumer import caller
from skidway.client._consumer.record_batch import RecordBatch
from skidway.client._consumer.subscription import PartitionState, Subscription
from skidway.wire.records import Record


class Polled(list[Record[Any]]):
    """The list that `poll` returns. It notices a loop over it that ends early, by a `break` or by an exception."""

    _loop: Iterator[Record[Any]] | None = None

    def __iter__(self) -> Iterator[Record[Any]]:
        self._loop = loop = list.__iter__(self)
        return loop

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _left_early(self) -> bool:
        return self._loop is not None and operator.length_hint(self._loop) > 0


class _Loop(itertools.chain[Record[Any]]):
    """An iterator that can be referred to weakly."""


class WatchedPolled(Polled):
    """For a consumer that may be part of a transaction. It knows which loops over it are still under way."""

    def __init__(self) -> None:
        self._loops: WeakKeyDictionary[_Loop, Iterator[Record[Any]]] = WeakKeyDictionary()

    def __iter__(self) -> Iterator[Record[Any]]:
        inner = super().__iter__()
        self._loops[loop := _Loop(inner)] = inner
        return loop

    def _loops_under_way(self) -> list[Iterator[Record[Any]]]:
        return list(self._loops.values())


class Progress:
    def __init__(self, subscription: Subscription) -> None:
        self.unfinished: set[PartitionState] = set()  # Those whose `position` may be ahead of `finished`.
        self.streaming: PartitionState | None = None  # The one that gave the iterator its last record.
        self.polled: Polled | RecordBatch[Any] | None = None
        self._subscription = subscription
        self._reader: object = None  # The thread or task that asked for records last.
        self._read_under_main_module = False
        self._cut_short = False

    def come_back(self, *, stopped: bool) -> None:
        if stopped and self._left_early():  # This poll is only how the application's loop learns that it is over.
            self.put_back()
        self._finish_all()
        if (reader := caller.current()) is not self._reader:
            self._reader = caller.on_behalf_of(reader)
            self._read_under_main_module = caller.is_under_main_module()

    def passed_nothing(self, state: PartitionState) -> None:
        """The position has moved over offsets that hold no record."""
        if state not in self.unfinished and state.position is not None:
            if state.finished <= max(state.resumes_at, state.blank_until):
                state.blank_until = state.position
            state.finished = state.position

    def put_back(self) -> None:
        """The unfinished records will come again."""
        for state in list(self.unfinished):
            self._subscription.move(state, state.finished)

    def to_commit(self) -> dict[PartitionState, int]:
        """For a commit that names no offsets."""
        held = [state for state in self._subscription.announced() if state.position is not None]
        if self._cut_short or self._interrupted():
            return {s: s.finished for s in held if s.committed is None or s.finished > s.committed}
        self._finish_all()
        return {s: s.position for s in held if s.position is not None and s.position != s.committed}

    def end(self, raised: BaseException | None) -> None:
        """The consumer is being closed."""
        self._cut_short = (
            self._cut_short
            or raised is not None
            or (self._reader is not None and self._reader is not caller.current())
            or self._left_early()
            or self._interrupted()
        )
        if not self._cut_short:
            self._finish_all()
        elif not self._subscription.polling:
            self.put_back()  # So that `position` leaves them out too, for an `on_revoke` that stores it.

    def _left_early(self) -> bool:
        return self.polled is not None and self.polled._left_early()

    def _interrupted(self) -> bool:
        if not self.unfinished:
            return False
        # With gevent or eventlet, this can be the only sign of an atexit handler.
        if self._read_under_main_module and self._reader is caller.current() and not caller.is_under_main_module():
            return True
        return caller.is_interrupting()

    def _finish_all(self) -> None:
        self.streaming = self.polled = None
        while self.unfinished:
            state = self.unfinished.pop()
            if state.position is not None:
                state.finished = state.position
