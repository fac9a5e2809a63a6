"""Worker and AsyncWorker: they run handlers on the tasks of work queues."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, Literal, TypeVar

from skidway.client import _checks as check
from skidway.client._admin.queues import create_queue_request
from skidway.client._connection import forking
from skidway.client._connection.facade import RunOnIoThread, by_awaiting, by_blocking, finish
from skidway.client._connection.latch import Latch
from skidway.client._credentials import Security, credentials_for
from skidway.client._errors import ForkError, InvalidArgumentError, SkidwayError
from skidway.client._queue import supervision
from skidway.client._queue.feed import Feed
from skidway.client._queue.runners import Handler, Runner
from skidway.client._queue.session import Settings
from skidway.client._queue.task import Task

Function = TypeVar("Function", bound=Callable[[Task[Any]], object])

_MOST_CONCURRENCY = 10_000
_HURRIED_TIMEOUT = 3.0


class _Worker:
    def __init__(
        self, bootstrap: str | None = None, *, timeout: float = 30.0, security: Security | None = None
    ) -> None:
        self._bootstrap = check.addresses(bootstrap)
        self._timeout = check.seconds("timeout", timeout, 0.001)
        self._credentials = credentials_for(security)
        self._handlers: dict[str, Handler] = {}
        self._feeds: list[Feed] = []  # While it runs.
        self._stopped = Latch()
        forking.register(self)

    def _after_fork(self) -> None:
        for feed in self._feeds:
            feed.refusal = ForkError("This task was taken before the process forked, and is the parent's.")
            forking.keep_inherited(feed)
        self._feeds, self._stopped = [], Latch()

    def handle(
        self,
        topics: str | Iterable[str],
        *,
        queue: str,
        concurrency: int = 1,
        decode: Callable[[bytes], object] | None = None,
        key_order: bool | None = None,
        attempts: int | None = None,
        lease: float | None = None,
        backoff: float | None = None,
        max_backoff: float | None = None,
        max_lease: float | None = None,
        dead_letters: str | None = None,
        start: Literal["earliest", "latest"] | datetime = "earliest",
    ) -> Callable[[Function], Function]:
        """A decorator that makes a function, or a coroutine function, the handler of a queue's tasks.

        Returning acknowledges the task, raising has it tried again, and raising Reject makes it a dead letter.

        Args:
            topics: The topics that the queue reads.
            queue: The queue. If it does not exist, `run` makes it as `Admin.create_queue` would, from the arguments
                after `decode`. One that exists keeps its own settings.
            concurrency: How many tasks run at once: on threads, or as asyncio tasks for a coroutine function.
            decode: Turns each value that is not None into `task.value`. A record for which it raises is rejected.
        """
        check.converter("decode", decode)
        request = create_queue_request(
            *(queue, topics, key_order, attempts, lease, backoff, max_backoff, max_lease, dead_letters, start, True)
        )
        slots = check.integer("concurrency", concurrency, 1, _MOST_CONCURRENCY)

        def register(function: Function) -> Function:
            if not callable(function):
                raise InvalidArgumentError(f"A handler must be a function of one task, not {function!r:.60}.")
            if queue in self._handlers:
                raise InvalidArgumentError(f"This worker already has a handler for queue {queue!r}.")
            if self._feeds:
                raise InvalidArgumentError("This worker is running. Add its handlers before `run`.")
            self._handlers[queue] = Handler(function, request, slots, decode)
            return function

        return register

    def stop(self) -> None:
        """Has `run` finish the running tasks, give back the rest, and return. Any thread or handler may call it."""
        self._stopped.set()
        for feed in self._feeds:
            feed.stop()

    async def _run(self, until_idle: bool, run: RunOnIoThread) -> None:
        if not self._handlers:
            raise InvalidArgumentError(
                'This worker has no handler. Add one with @worker.handle("topic", queue="name").'
            )
        if self._feeds:
            raise InvalidArgumentError("This worker is running already.")
        feeds = self._feeds = [
            Feed(Settings(self._bootstrap, queue, self._timeout, self._credentials), handler.concurrency)
            for queue, handler in self._handlers.items()
        ]
        runners: list[Runner] = []
        try:
            try:
                await self._work(feeds, runners, until_idle, run)
            except (SkidwayError, asyncio.CancelledError):
                await self._finish(runners, run)
                raise
            await self._finish(runners, run)
        except BaseException as raised:
            self._abandon(runners)
            try:
                await run(supervision.close_feeds(feeds, min(self._timeout, _HURRIED_TIMEOUT)))
            except SkidwayError as error:
                raised.add_note(f"skidway: {error}")
            raise
        else:
            await run(supervision.close_feeds(feeds, self._timeout))
        finally:
            self._feeds, self._stopped = [], Latch()

    async def _work(self, feeds: list[Feed], runners: list[Runner], until_idle: bool, run: RunOnIoThread) -> None:
        pairs = list(zip(self._handlers.values(), feeds, strict=True))
        for handler, feed in pairs:
            await run(supervision.open_feed(feed, handler.queue))
        for handler, feed in pairs:
            if self._stopped.is_set:
                return
            runners.extend(Runner(handler, feed) for _ in range(handler.concurrency))
            await run(feed.open())
        while not await run(supervision.is_over(feeds, self._stopped, until_idle)):
            if any(runner.ended.is_set for runner in runners) and not any(f.stopping or f.refusal for f in feeds):
                raise SkidwayError("The worker stopped, because one of its asyncio tasks was cancelled from outside.")

    async def _finish(self, runners: list[Runner], run: RunOnIoThread) -> None:
        self.stop()
        ends = [runner.ended for runner in runners]
        while not await run(supervision.all_set(ends)):
            pass

    def _abandon(self, runners: list[Runner]) -> None:
        self.stop()
        for runner in runners:
            runner.abandon()

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """A signal that the application handles itself is left to it."""

        def stop(number: int, frame: object) -> None:
            if number == signal.SIGINT and self._stopped.is_set:
                raise KeyboardInterrupt
            self.stop()

        with contextlib.ExitStack() as restore:
            for number in (signal.SIGTERM, signal.SIGINT):
                if (usual := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler):
                    with contextlib.suppress(ValueError):  # Only the main thread may.
                        signal.signal(number, stop)
                        restore.callback(signal.signal, number, usual)
            yield


class Worker(_Worker):
    """Runs handlers on the tasks of work queues, and extends each lease for as long as its handler runs.

    Args:
        bootstrap: A broker's HOST:PORT, or several joined by commas. By default SKIDWAY_BOOTSTRAP, or 127.0.0.1:7400.
        timeout: The most seconds that starting, or storing the last verdicts, may take. In between, a worker waits for
            a cluster that is down.
        security: TLS, and how to log in.
    """

    def run(self, *, until_idle: bool = False) -> None:
        """Works until `stop`, SIGTERM or Ctrl-C, and then finishes the running tasks. A second Ctrl-C does not wait.

        With `until_idle` it also stops once no task is running, ready, or due within 30 seconds. It then does not wait
        for a cluster that is down.
        """
        needs_loop = any(handler.is_async for handler in self._handlers.values())
        if needs_loop and asyncio._get_running_loop() is not None:
            raise InvalidArgumentError("An event loop is running in this thread. Use AsyncWorker, and await its run().")
        with self._stopping_on_signals():
            asyncio.run(self._run(until_idle, by_awaiting)) if needs_loop else finish(
                self._run(until_idle, by_blocking)
            )


class AsyncWorker(_Worker):
    """Worker for a program that has an event loop, on which its coroutine handlers run."""

    async def run(self, *, until_idle: bool = False) -> None:
        """Works until `stop`, SIGTERM or a cancellation, and then finishes the running tasks.

        A second cancellation does not wait. With `until_idle` it also stops once no task is running, ready, or due
        within 30 seconds.
        """
        with self._stopping_on_signals():
            await self._run(until_idle, by_awaiting)
