"""The loops that call a handler: a thread for each of its slots, or an asyncio task if it is a coroutine function.

Every task that a runner starts gets a verdict, whatever the handler raises, unless the runner has been abandoned.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from skidway.client import _tracing as tracing
from skidway.client._connection.latch import Latch
from skidway.client._connection.logs import logger
from skidway.client._connection.native import monotonic
from skidway.client._errors import SkidwayError
from skidway.client._queue.feed import Feed
from skidway.client._queue.task import Reject, Task
from skidway.v1.queue_pb2 import CreateQueueRequest

# A handler that never waits must still let the event loop's other tasks run.
_TASKS_PER_TURN = 64


@dataclass(frozen=True, slots=True)
class Handler:
    function: Callable[[Task[Any]], Any]
    queue: CreateQueueRequest
    concurrency: int
    decode: Callable[[bytes], object] | None

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))


class Runner:
    def __init__(self, handler: Handler, feed: Feed) -> None:
        self.ended = Latch()
        self.task: asyncio.Task[None] | None = None
        self._handler = handler
        self._feed = feed
        self._is_abandoned = False
        self._is_traced = tracing.is_in_use()
        if handler.is_async:
            self.task = asyncio.create_task(self._run_async())
            self.task.add_done_callback(lambda _: self.ended.set())
        else:
            threading.Thread(target=self._run, name=f"skidway-worker-{handler.queue.name}", daemon=True).start()

    def abandon(self) -> None:
        """The lease of its running task is left to run out. A thread cannot be stopped, and goes on."""
        self._is_abandoned = True
        if self.task is not None:
            self.task.cancel()

    def _next(self) -> Task[Any] | Latch | None:
        """A task to start, or what to wait for, or None when it is time to end."""
        feed, decode = self._feed, self._handler.decode
        while not feed.stopping:
            try:
                task = feed.inbox.popleft()
            except IndexError:
                feed.idle_runners.append(woken := Latch())
                if not feed.inbox and not feed.stopping:
                    return woken
                with contextlib.suppress(ValueError):  # Or it has been woken already.
                    feed.idle_runners.remove(woken)
                continue
            if monotonic() > task._lease.start_by:
                task.release()
            elif decode is None or task._decode(decode):
                return task
            else:
                logger.warning("queue %r: rejected %r, which cannot be decoded", self._handler.queue.name, task)
        return None

    def _run(self) -> None:
        function, queue = self._handler.function, self._handler.queue.name
        try:
            with contextlib.suppress(SkidwayError):  # The feed has ended, and `run` raises its error.
                while (task := self._next()) is not None:
                    if isinstance(task, Latch):
                        task.wait()
                        continue
                    try:
                        if self._is_traced and task.record.headers:
                            with tracing.handling(queue, task.record, task.attempt):
                                result = function(task)
                        else:
                            result = function(task)
                        if result is not None and inspect.iscoroutine(result):
                            result.close()
                            raise TypeError("the handler returned a coroutine, so it must be declared with `async def`")
                    except BaseException as error:
                        self._failed(task, error)
                    if task._verdict is None:
                        task.ack()
        finally:
            self.ended.set()

    async def _run_async(self) -> None:
        function, queue, started = self._handler.function, self._handler.queue.name, 0
        with contextlib.suppress(SkidwayError):
            while (task := self._next()) is not None:
                if isinstance(task, Latch):
                    await task.as_future()
                    continue
                try:
                    if self._is_traced and task.record.headers:
                        with tracing.handling(queue, task.record, task.attempt):
                            await function(task)
                    else:
                        await function(task)
                except BaseException as error:
                    if self._is_abandoned or isinstance(error, KeyboardInterrupt | GeneratorExit):
                        raise
                    self._failed(task, error)
                while self.task is not None and self.task.cancelling():  # A handler's TaskGroup can leave that set.
                    self.task.uncancel()
                if task._verdict is None:
                    task.ack()
                if not (started := started + 1) % _TASKS_PER_TURN:
                    await asyncio.sleep(0)

    def _failed(self, task: Task[Any], error: BaseException) -> None:
        rejected = isinstance(error, Reject)
        if rejected:
            logger.warning("queue %r: the handler rejected %r", self._handler.queue.name, task)
        else:
            logger.error("queue %r: the handler raised for %r", self._handler.queue.name, task, exc_info=error)
        if task._verdict is None:
            task.reject(error) if rejected else task.retry(error=error)
