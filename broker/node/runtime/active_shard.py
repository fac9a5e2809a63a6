"""A loaded shard in service: it stores what the shard decides, and holds replies until that is replicated.

The shard runs ahead of the log. So the first write that fails ends its service, and every reply that still waits
fails too. What is true is then whatever the log turns out to hold, which a new shard reads.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import structlog

from skidway.broker.node.runtime.definition import Machine, MachineDefinition
from skidway.broker.node.runtime.state_log import StateLog
from skidway.broker.node.writes import Write
from skidway.coordinator.state_machine import PROBE_INTERVAL
from skidway.wire.errors import Code, Fault

WRITE_TIMEOUT = 30.0

_ITEMS_PER_SLICE = 500

_log = structlog.get_logger()
_T = TypeVar("_T")
_Item = TypeVar("_Item")


class ActiveShard(Generic[Machine]):
    def __init__(
        self, shard: Machine, definition: MachineDefinition[Machine], log: StateLog, now: Callable[[], float]
    ) -> None:
        self._shard = shard
        self._definition = definition
        self._log = log
        self._now = now
        self._writes: deque[tuple[Write, asyncio.Event]] = deque()
        self._last_write_at = -math.inf
        self._watchers: dict[Hashable, list[asyncio.Event]] = {}
        self._written = asyncio.Event()
        self._keys_changed = asyncio.Event()
        self.failure: Fault | None = None

    async def serve(self) -> None:
        """Returns once the shard has failed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._await_writes())
                tasks.create_task(self._keep_time())
                if self._definition.background is not None:
                    tasks.create_task(self._definition.background(self))
        finally:
            self.end(Fault(Code.NOT_LEADER, "its coordinator has changed"))

    def end(self, cause: Fault) -> None:
        self.failure = self.failure or cause
        for _, replicated in self._writes:
            replicated.set()
        for watchers in self._watchers.values():
            for watcher in watchers:
                watcher.set()
        self._written.set()
        self._keys_changed.set()

    def apply(self, event: Callable[[Machine], object]) -> None:
        """For an event that nobody awaits a reply to."""
        if self.failure is None:
            event(self._shard)
            self._store()

    def peek(self, look: Callable[[Machine], _T]) -> _T:
        """What the shard holds now, which may never be replicated. It is not for a reply, and stores nothing."""
        return look(self._shard)

    async def ask(self, event: Callable[[Machine], _T], deadline: float, *, newest: bool = False) -> _T:
        """The shard's answer or refusal, once all that it rests on is replicated.

        With `newest`, that includes a write begun now, which proves that no other coordinator has taken over.
        """
        answer = await self.decide(event, deadline, newest=newest)
        await self.await_replication(deadline)
        return answer

    async def ask_in_slices(
        self, event: Callable[[Machine, Sequence[_Item]], Sequence[_T]], items: Sequence[_Item], deadline: float
    ) -> list[_T | Fault]:
        """As `ask`, for an event that answers each of many items by itself. Other events may come between slices.

        A refusal of the first slice is raised. That of a later one is the answer for the rest, as some have been done.
        """
        answers: list[_T | Fault] = []
        for first in range(0, len(items) or 1, _ITEMS_PER_SLICE):
            if first:
                await asyncio.sleep(0)
            part = items[first : first + _ITEMS_PER_SLICE]
            try:
                answers += await self.decide(lambda shard: event(shard, part), deadline)  # noqa: B023
            except Fault as fault:
                if not first:
                    raise
                answers += [fault] * (len(items) - first)
                break
        await self.await_replication(deadline)
        return answers

    async def decide(self, event: Callable[[Machine], _T], deadline: float, *, newest: bool = False) -> _T:
        """The first half of `ask`, for a call that goes on to wait for a change.

        A refusal is raised only once it is replicated. An answer is returned without yielding, so no change can be
        missed, and must not reach a client before `await_replication`.
        """
        self.check(Code.NOT_COORDINATOR)
        probe = newest or self._now() - self._last_write_at >= PROBE_INTERVAL
        try:
            answer = event(self._shard)
        except Fault:
            self._store(probe=probe)
            await self.await_replication(deadline)
            raise
        except Exception as error:  # The shard may be half changed.
            self.end(Fault(Code.INTERNAL, f"its coordinator failed with {error!r}"))
            raise
        self._store(probe=probe)
        return answer

    async def await_change(self, key: Hashable, seconds: float | None = None) -> None:
        """Until the shard reports the key as changed, or fails, or the time is up."""
        if self.failure is not None:
            return
        changed = asyncio.Event()
        self._watchers.setdefault(key, []).append(changed)
        try:
            await _wait(changed, seconds)
        finally:
            self._watchers[key].remove(changed)
            if not self._watchers[key]:
                del self._watchers[key]

    async def await_replication(self, deadline: float) -> None:
        """Until all that the shard has decided so far is replicated."""
        self.check()
        if self._writes and not await _wait(self._writes[-1][1], deadline - self._now()):
            raise Fault(
                Code.TIMED_OUT,
                f"the {self._definition.noun}'s state was not replicated in time, in {self._log.name}: the call may "
                "still take effect; see `skidway cluster status`, and try again",
            )
        self.check()

    def check(self, code: Code = Code.OUTCOME_UNKNOWN) -> None:
        """Raises if the shard has failed."""
        if self.failure is not None:
            outcome = "the call may have taken effect" if code.outcome_unknown else "nothing was changed"
            raise Fault(
                code,
                f"the {self._definition.noun}'s state is being loaded again ({self.failure}): {outcome}; try again",
            )

    def _store(self, *, probe: bool = False) -> None:
        effects = self._shard.take()
        if self.failure is not None:
            return
        try:
            for batch in self._log.batches(effects.records or ([self._definition.probe] if probe else [])):
                self._writes.append((self._log.append(batch), asyncio.Event()))
                self._last_write_at = self._now()
                self._written.set()
        except Fault as fault:
            self.end(fault)
            return
        for notice in effects.notices():
            _log.info(notice.event, **notice.fields)
        for key in effects.changed:
            self._keys_changed.set()
            for watcher in self._watchers.get(key, ()):
                watcher.set()

    async def _await_writes(self) -> None:
        while self.failure is None:
            if not self._writes:
                self._written.clear()
                await self._written.wait()
                continue
            write, replicated = self._writes[0]
            try:
                await write.wait(self._now() + WRITE_TIMEOUT)
            except Fault as fault:
                self.end(fault)
                return
            self._writes.popleft()
            replicated.set()

    async def _keep_time(self) -> None:
        while self.failure is None:
            self._keys_changed.clear()
            deadline = self._shard.next_deadline()
            if deadline is None:
                await self._keys_changed.wait()
            elif not await _wait(self._keys_changed, deadline - self._now()):
                self._shard.expire(max(deadline, self._now()))  # A timer may fire a hair early.
                self._store()


async def _wait(event: asyncio.Event, seconds: float | None) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return event.is_set()
    return True
