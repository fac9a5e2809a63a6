"""Virtual time. One scheduler runs an event loop for each simulated process, in an order that only a seed decides.

A task, future or timer belongs to the loop of the process that made it. So holding that loop's callbacks freezes the
whole process, and a crash is a freeze that never ends: nothing is cancelled, and no `finally` block runs.
"""

from __future__ import annotations

import asyncio
import heapq
import math
from collections import deque
from collections.abc import Callable, Coroutine

_MAX_STEPS_PER_INSTANT = 200_000


class Violation(AssertionError):
    """The cluster broke a promise. `rule` names the checker that saw it."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class Callback:
    __slots__ = ("arguments", "function", "loop")

    def __init__(self, loop: ProcessLoop, function, arguments) -> None:
        self.loop, self.function, self.arguments = loop, function, arguments

    def cancel(self) -> None:
        self.function = self.arguments = None


class Scheduler:
    def __init__(self) -> None:
        self.now = 0.0
        self.running: ProcessLoop | None = None
        self.ready: deque[Callback] = deque()
        self.timers: list[tuple[float, int, Callback]] = []
        self.timers_set = 0
        self.loops: list[ProcessLoop] = []
        self.finished = False
        self.at_end: list[Callable[[], None]] = []
        self._failure: BaseException | None = None
        self.world = ProcessLoop(self, "world")
        """The loop of the network, the clients and the faults. It never stops."""

    def fail(self, error: BaseException) -> None:
        """Ends the run after the present step. Unlike raising, this cannot be caught by the code under test."""
        if self._failure is None and not self.finished:
            self._failure = error

    def run(self, main: Coroutine):
        task = self.world.create_task(main)
        try:
            self._run_until(task.done)
            self._report_unseen_exceptions(task)
            if self._failure is not None:
                raise self._failure
            return task.result()
        finally:
            self._dismantle()
            asyncio._set_running_loop(None)

    def _run_until(self, done) -> None:
        ready, timers, steps = self.ready, self.timers, 0
        while self._failure is None and not done():
            if ready:
                callback = ready.popleft()
            elif timers:
                when, _, callback = heapq.heappop(timers)
                if when > self.now and callback.function is not None:
                    self.now, steps = when, 0
            else:
                raise Violation("deadlock", "nothing is left to run")
            if callback.function is None:
                continue
            loop = callback.loop
            if loop.frozen or loop.blocks:
                loop.held.append(callback)
                continue
            if (steps := steps + 1) > _MAX_STEPS_PER_INSTANT:
                raise Violation("busy loop", f"{loop.name} keeps calling {callback.function} while no time passes")
            if loop is not self.running:
                self.running = loop
                asyncio._set_running_loop(loop)
            try:
                callback.function(*callback.arguments)
            except Crashed:
                pass
            except Exception as error:
                loop.call_exception_handler({"exception": error})

    def _report_unseen_exceptions(self, main: asyncio.Task) -> None:
        # asyncio reports these when the task is collected, which is not a moment that a seed decides.
        for loop in self.loops:
            for task in () if loop.frozen else loop.tasks:
                if task is not main and task._log_traceback and not isinstance(task.exception(), Crashed):
                    loop.call_exception_handler({"exception": task.exception()})

    def _dismantle(self) -> None:
        """Unwinds every task, now that nothing it does can matter, so that none is left to the garbage collector."""
        self.finished, self._failure = True, None
        for unwind in self.at_end:
            unwind()
        for loop in self.loops:
            loop.blocks = 0
            loop.thaw()
        while pending := [task for loop in self.loops for task in loop.tasks if not task.done()]:
            for task in pending:
                task.cancel()
            self._run_until(lambda: not self.ready)


class Crashed(BaseException):
    """Unwinds the step in which a process died. It can no longer reach its disk or the network."""


class ProcessLoop(asyncio.AbstractEventLoop):
    """As much of an event loop as tasks, futures and timers need. Sockets and threads raise `NotImplementedError`."""

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self.name = name
        self.frozen = False
        self.blocks = 0
        """Disk calls made on the loop that have not returned. Their effect is at once, and the wait follows."""
        self._blocked_until = 0.0
        self.held: list[Callback] = []
        self.tasks: list[asyncio.Task] = []
        self._scheduler = scheduler
        scheduler.loops.append(self)

    def thaw(self) -> None:
        self.frozen = False
        self._scheduler.ready.extend(self.held)
        self.held = []

    def block_for(self, seconds: float) -> None:
        self._blocked_until = self.time() + seconds
        self.blocks += 1
        self._scheduler.world.call_at(self._blocked_until, self._unblock, lambda: False)

    def block_while(self, condition: Callable[[], bool]) -> None:
        self.blocks += 1
        self._scheduler.world.call_soon(self._unblock, condition)

    def _unblock(self, condition: Callable[[], bool]) -> None:
        if self._scheduler.finished:
            return
        if condition():
            self._scheduler.world.call_later(0.05, self._unblock, condition)
            return
        self.blocks -= 1
        if not self.frozen:
            self.thaw()

    def time(self) -> float:
        now = self._scheduler.now
        return now if now >= self._blocked_until else self._blocked_until

    def call_soon(self, callback, *args, context=None) -> Callback:
        handle = Callback(self, callback, args)
        self._scheduler.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None) -> Callback:
        return self.call_at(self._scheduler.now + delay, callback, *args)

    def call_at(self, when, callback, *args, context=None) -> Callback:
        scheduler, handle = self._scheduler, Callback(self, callback, args)
        if when < math.inf:
            scheduler.timers_set += 1
            heapq.heappush(scheduler.timers, (when, scheduler.timers_set, handle))
        return handle

    def create_future(self) -> asyncio.Future:
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options) -> asyncio.Task:
        task = asyncio.Task(coro, loop=self)
        self.tasks.append(task)
        return task

    def call_exception_handler(self, context) -> None:
        error = context.get("exception")
        if not isinstance(error, Violation):
            violation = Violation("exception", f"{self.name}: {error or context['message']!r}")
            violation.__cause__, error = error, violation
        self._scheduler.fail(error)

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False
