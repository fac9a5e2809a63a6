"""Consumer and AsyncConsumer. They differ only in how they wait."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Generic, Literal, Self

from skidway.client import _checks as check
from skidway.client._connection.facade import (
    RunOnIoThread,
    awaitable,
    blocking,
    by_awaiting,
    by_blocking,
    finish,
    immediate,
)
from skidway.client._consumer.core import Callback, ConsumerCore
from skidway.client._consumer.selection import checked_selection
from skidway.client._consumer.settings import Settings
from skidway.client._consumer.transaction_input import TransactionInput
from skidway.client._consumer.values import ValueDecoder
from skidway.client._credentials import Security, credentials_for
from skidway.client._errors import InvalidArgumentError
from skidway.client._producer.producer import AsyncProducer, Producer
from skidway.v1 import broker_pb2 as pb
from skidway.wire.records import Record, Value

_LARGEST_REPLY = 32 * 1024 * 1024
_ISOLATIONS = {"committed": pb.ISOLATION_COMMITTED, "uncommitted": pb.ISOLATION_UNCOMMITTED}


class _Consumer(Generic[Value]):
    _blocks: bool

    def __init__(
        self,
        bootstrap: str | None = None,
        topics: str | Iterable[str] | re.Pattern[str] | None = None,
        *,
        group: str | None = None,
        partitions: Iterable[tuple[str, int]] | None = None,
        decode: Callable[[bytes], Value] | None = None,
        skip_undecodable: bool = False,
        start: check.Place = "earliest",
        isolation: Literal["committed", "uncommitted"] = "committed",
        auto_commit: bool = True,
        commit_after: Producer[Any] | AsyncProducer[Any] | None = None,
        min_bytes: int = 1,
        max_wait: float = 0.5,
        session_timeout: float = 10.0,
        processing_timeout: float = 300.0,
        instance_id: str | None = None,
        on_assign: Callback = None,
        on_revoke: Callback = None,
        skip_deleted: bool = False,
        to_end: bool = False,
        buffer_bytes: int = 16 * 1024 * 1024,
        timeout: float = 30.0,
        security: Security | None = None,
    ) -> None:
        check.converter("decode", decode)
        if not isinstance(isolation, str) or isolation not in _ISOLATIONS:
            raise InvalidArgumentError(f'isolation must be "committed" or "uncommitted", not {isolation!r:.60}.')
        settings = Settings(
            selection=checked_selection(topics, partitions),
            bootstrap=check.addresses(bootstrap),
            group=None if group is None else check.text("group", group),
            start=check.place("start", start),
            isolation=_ISOLATIONS[isolation],
            auto_commit=bool(auto_commit),
            commit_after=commit_after,
            min_bytes=max(1, check.integer("min_bytes", min_bytes, 0, _LARGEST_REPLY)),
            max_wait=max(0.005, check.seconds("max_wait", max_wait, 0, 60)),  # With no wait at all, fetching spins.
            session_timeout=check.seconds("session_timeout", session_timeout, 0.5, 1800),
            processing_timeout=check.seconds("processing_timeout", processing_timeout, 0.5),
            instance_id=None if instance_id is None else check.text("instance_id", instance_id),
            values=None if decode is None else ValueDecoder(decode, bool(skip_undecodable)),
            skip_deleted=bool(skip_deleted),
            to_end=bool(to_end),
            buffer_bytes=check.integer("buffer_bytes", buffer_bytes, 1, check.INT64_MAX),
            timeout=check.seconds("timeout", timeout, 0.001),
            credentials=credentials_for(security),
        )
        if partitions is not None and group is not None:
            raise InvalidArgumentError("A group shares out the partitions itself. Leave out partitions= or group=.")
        if instance_id is not None and group is None:
            raise InvalidArgumentError("instance_id names a member of a group, so it needs group= as well.")
        if not isinstance(commit_after, Producer | AsyncProducer | None):
            raise InvalidArgumentError(
                f"commit_after must be a Producer or an AsyncProducer, not {commit_after!r:.60}."
            )
        if commit_after is not None and group is None:
            raise InvalidArgumentError("commit_after holds a group's commits back, so it needs group= as well.")
        if commit_after is not None and commit_after._core.transactions is not None:
            raise InvalidArgumentError(
                "commit_after would commit past sends that are aborted later. Use producer.transaction(consumer)."
            )
        for name, callback in (("on_assign", on_assign), ("on_revoke", on_revoke)):
            if callback is not None and not callable(callback):
                raise InvalidArgumentError(f"{name} must be a function of a list of partitions, not {callback!r}.")
            if self._blocks and inspect.iscoroutinefunction(callback):
                raise InvalidArgumentError(f"{name} is a coroutine function, which only AsyncConsumer can run.")
        self._core = ConsumerCore[Value](settings, on_assign, on_revoke, by_blocking if self._blocks else by_awaiting)
        # "latest" has to mean the moment at which the program says so, or what it sends next would be skipped.
        self._opens_early = settings.start == "latest"
        if self._opens_early and self._blocks:
            finish(self._core.open())

    @property
    def at_end(self) -> bool:
        """Whether no more records will come: with `to_end` all have been returned, or `stop` has been called."""
        return self._core.at_end()

    @property
    def stopped(self) -> bool:
        """Whether `stop` has been called."""
        return self._core.stopped

    def _as_input(self, run: RunOnIoThread) -> TransactionInput:
        return self._core.as_input(run)

    stop = immediate(ConsumerCore.stop)
    assignment = immediate(ConsumerCore.assignment)
    pause = immediate(ConsumerCore.pause)
    resume = immediate(ConsumerCore.resume)


class Consumer(_Consumer[Value]):
    """Reads topics, alone or as a member of a group. It is for one thread at a time, but for `stop`.

    Delivery is at least once: auto-commit covers only the records that the application has come back for more after.

    Args:
        bootstrap: A broker's HOST:PORT, or several joined by commas. By default SKIDWAY_BOOTSTRAP, or 127.0.0.1:7400.
        topics: The topics to read, or a compiled pattern that their whole names match, now or when they are made.
        group: Members of a group share the partitions and resume from its commits. Without one, the consumer reads
            every partition and commits nothing.
        partitions: Read only these (topic, partition) pairs. Not with a group. `topics` may then be left out.
        decode: Turns each value that is not None into what the application gets, as `json.loads` does.
        skip_undecodable: Go on with a warning, instead of raising DecodeError, when `decode` raises.
        start: Where to begin in a partition without a commit: "earliest", "latest", a datetime or an offset.
        isolation: "committed" returns a transaction's records once it has committed. "uncommitted" returns them at
            once, even if it is aborted.
        auto_commit: Commit finished records every second, before handing a partition over, and on closing.
        commit_after: A producer. No commit passes a record for which a send of it is pending or has failed.
        min_bytes: A broker holds a fetch until it has this much, or for `max_wait` seconds.
        max_wait: See `min_bytes`.
        session_timeout: The seconds after a crash until the group gives this member's partitions to others.
        processing_timeout: The most seconds between two requests for records, after which the member leaves.
        instance_id: Makes the member static: it gets its partitions back if it restarts within `session_timeout`.
        on_assign: Called with the partitions gained, before their first records.
        on_revoke: Called with the partitions about to go, before their last commit.
        skip_deleted: Go on with a warning, instead of raising, when retention has deleted unread records.
        to_end: Stop at where each partition ended when the consumer began.
        buffer_bytes: About the most bytes to fetch ahead of the application.
        timeout: The most seconds that connecting, a commit or a seek may take.
        security: TLS, and how to log in.
    """

    _blocks = True

    poll = blocking(ConsumerCore.poll)
    poll_batch = blocking(ConsumerCore.poll_batch)
    commit = blocking(ConsumerCore.commit)
    rollback = blocking(ConsumerCore.rollback)
    seek = blocking(ConsumerCore.seek)
    position = blocking(ConsumerCore.position)
    close = blocking(ConsumerCore.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record[Value]:
        record = self._core.next_if_ready() or finish(self._core.next_record())
        if record is None:
            raise StopIteration
        return record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        finish(self._core.leave(raised))


class AsyncConsumer(_Consumer[Value]):
    """Consumer for asyncio, with the same arguments. It is for one task at a time, and callbacks may be coroutines."""

    _blocks = False

    poll = awaitable(ConsumerCore.poll)
    poll_batch = awaitable(ConsumerCore.poll_batch)
    commit = awaitable(ConsumerCore.commit)
    rollback = awaitable(ConsumerCore.rollback)
    seek = awaitable(ConsumerCore.seek)
    position = awaitable(ConsumerCore.position)
    close = awaitable(ConsumerCore.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[Value]:
        record = self._core.next_if_ready() or await self._core.next_record()
        if record is None:
            raise StopAsyncIteration
        return record

    async def __aenter__(self) -> Self:
        if self._opens_early:
            await self._core.open()
        return self

    async def __aexit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        await self._core.leave(raised)
