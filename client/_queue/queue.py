"""Queue and AsyncQueue. They differ only in how they wait."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, Self

from skidway.client import _checks as check
from skidway.client._connection import exiting, forking, io_thread
from skidway.client._connection.facade import RunOnIoThread, awaitable, blocking, by_awaiting, by_blocking, finish
from skidway.client._credentials import Security, credentials_for
from skidway.client._errors import ClosedError, FencedError, ForkError, SkidwayError, fresh
from skidway.client._queue.session import Settings
from skidway.client._queue.taking import TakingSession
from skidway.client._queue.task import Task
from skidway.wire.records import Value

_MOST_TASKS = 10_000
_HURRIED_TIMEOUT = 3.0


class QueueCore(Generic[Value]):
    def __init__(self, settings: Settings, decode: Callable[[bytes], Value] | None, run: RunOnIoThread) -> None:
        self._settings = settings
        self._decode = decode
        self._run = run
        self._refusal: SkidwayError | None = None
        self._reset()
        forking.register(self)

    def _reset(self) -> None:
        self._session = TakingSession(self._settings)
        self._used, self._reported = False, 0
        io_thread.when_dropped(self, self._session.at_exit)

    def _after_fork(self) -> None:
        self._session.refusal = ForkError("This task was taken before the process forked, and is the parent's.")
        forking.keep_inherited(self._session)
        self._reset()

    async def take(self, max_tasks: int = 1, timeout: float | None = 1.0) -> list[Task[Value]]:
        """Returns tasks as soon as there are any, or an empty list after `timeout` seconds. None means no limit.

        Each is this caller's until it has a verdict or its lease runs out, which counts as a failed attempt.
        """
        count = check.integer("max_tasks", max_tasks, 1, _MOST_TASKS)
        wait = math.inf if timeout is None else check.seconds("timeout", timeout, 0, math.inf)
        if self._refusal is not None:
            raise fresh(self._refusal)
        self._used = True
        exiting.watch()
        tasks: list[Task[Any]] = []
        try:
            await self._run(self._session.take(count, wait, tasks))
        except BaseException:  # Ctrl-C or a cancellation, which the I/O thread sees first.
            if io_thread.started():
                io_thread.call_soon(lambda: self._release(tasks))
            raise
        for task in tasks:
            task._lease.owner = self
        return tasks if self._decode is None else [task for task in tasks if task._decode(self._decode)]

    @staticmethod
    def _release(tasks: list[Task[Any]]) -> None:
        with contextlib.suppress(SkidwayError):
            for task in tasks:
                task.release()

    async def flush(self) -> None:
        """Waits until the verdicts so far are stored. Raises FencedError if an `ack` or `reject` came too late."""
        if self._refusal is not None:
            raise fresh(self._refusal)
        if self._used:
            await self._run(self._session.flush(self._settings.timeout))
        if late := self._newly_late():
            raise FencedError(
                f"{late} tasks of queue {self._settings.queue!r} were finished after their lease had run out, so they "
                "count as failed attempts. Call task.extend() while one runs, or give the queue a longer lease."
            )

    def _newly_late(self) -> int:
        before, self._reported = self._reported, self._session.too_late
        return self._reported - before

    async def close(self) -> None:
        """Waits for the verdicts, and disconnects. A task without one comes again when its lease runs out."""
        await self.leave(None)

    async def leave(self, raised: BaseException | None) -> None:
        if self._refusal is not None:
            return
        self._refusal = ClosedError("This queue client is closed. Make a new one.")
        if not self._used or not io_thread.started():
            return
        if io_thread.is_current():  # A `__del__`, which cannot wait.
            io_thread.Job(self._session.at_exit())
            return
        timeout = self._settings.timeout if raised is None else min(self._settings.timeout, _HURRIED_TIMEOUT)
        try:
            await self._run(self._session.close(timeout))
        except SkidwayError as error:
            if raised is None:
                raise
            raised.add_note(f"skidway: {error}")
        if late := self._newly_late():
            io_thread.warn("tasks were finished after their lease had run out", queue=self._settings.queue, tasks=late)


class _Queue(Generic[Value]):
    _blocks: bool

    def __init__(
        self,
        bootstrap: str | None = None,
        name: str | None = None,
        *,
        decode: Callable[[bytes], Value] | None = None,
        timeout: float = 30.0,
        security: Security | None = None,
    ) -> None:
        check.converter("decode", decode)
        settings = Settings(
            queue=check.text("A queue's name", name),
            bootstrap=check.addresses(bootstrap),
            timeout=check.seconds("timeout", timeout, 0.001),
            credentials=credentials_for(security),
        )
        self._core = QueueCore[Value](settings, decode, by_blocking if self._blocks else by_awaiting)


class Queue(_Queue[Value]):
    """Takes tasks from a work queue, for a program that has its own loop. Any number of threads may share it.

    Args:
        bootstrap: A broker's HOST:PORT, or several joined by commas. By default SKIDWAY_BOOTSTRAP, or 127.0.0.1:7400.
        name: The queue, which `Admin.create_queue` has made.
        decode: Turns each value that is not None into `task.value`. A record for which it raises is rejected.
        timeout: The most seconds that connecting or a flush may take.
        security: TLS, and how to log in.
    """

    _blocks = True

    take = blocking(QueueCore.take)
    flush = blocking(QueueCore.flush)
    close = blocking(QueueCore.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        finish(self._core.leave(raised))


class AsyncQueue(_Queue[Value]):
    """Queue for asyncio, with the same arguments. A task's verdicts never wait, so they are not awaited."""

    _blocks = False

    take = awaitable(QueueCore.take)
    flush = awaitable(QueueCore.flush)
    close = awaitable(QueueCore.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        await self._core.leave(raised)
