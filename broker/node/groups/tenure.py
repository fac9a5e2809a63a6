"""A loaded shard in service: it stores what the shard decides, and holds replies until that is replicated.

The shard runs ahead of the log. So the first write that fails ends the tenure, with every reply that still waits; what
is true is then whatever the log turns out to hold, and a new tenure begins by reading it.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import structlog

from skidway.broker.node.groups.state_log import StateLog
from skidway.broker.node.writes import Write
from skidway.coordinator.groups import PROBE, PROBE_INTERVAL, Assignment, Heartbeat, Shard
from skidway.coordinator.groups.classic_model import Rejected, Ticket
from skidway.wire.errors import Code, Fault

WRITE_TIMEOUT = 30.0

_log = structlog.get_logger()
_T = TypeVar("_T")


class Tenure:
    def __init__(self, shard: Shard, log: StateLog, now: Callable[[], float]) -> None:
        self._shard = shard
        self._log = log
        self._now = now
        self._writes: deque[tuple[Write, asyncio.Event]] = deque()
        self._last_write_at = -math.inf
        self._polls: dict[tuple[str, str], list[asyncio.Event]] = {}
        self._written = asyncio.Event()
        self._members_changed = asyncio.Event()
        self.failure: Fault | None = None

    async def serve(self) -> None:
        """Returns once the tenure has failed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._await_writes())
                tasks.create_task(self._keep_time())
        finally:
            self.end(Fault(Code.NOT_LEADER, "its coordinator has changed"))

    def end(self, cause: Fault) -> None:
        self.failure = self.failure or cause
        for _, replicated in self._writes:
            replicated.set()
        for polls in self._polls.values():
            for poll in polls:
                poll.set()
        self._written.set()
        self._members_changed.set()

    def apply(self, event: Callable[[Shard], object]) -> None:
        """For an event that nobody awaits a reply to."""
        if self.failure is None:
            event(self._shard)
            self._store()

    async def ask(self, event: Callable[[Shard], _T], deadline: float, *, newest: bool = False) -> _T:
        """The shard's answer or refusal, once all that it rests on is replicated.

        With `newest`, that includes a write begun now, which proves that no other coordinator has taken over.
        """
        answer = await self._decide(event, deadline, newest)
        await self._await_replication(deadline)
        return answer

    async def heartbeat(self, beat: Heartbeat, max_wait: float, deadline: float) -> Assignment:
        key, changed = (beat.group, beat.member_id), asyncio.Event()
        epoch = await self._decide(lambda shard: shard.heartbeat(beat, self._now()), deadline)
        if epoch == beat.epoch and max_wait > 0 and self.failure is None:
            session = self._shard.member(*key).session_timeout_ms / 1000
            self._polls.setdefault(key, []).append(changed)
            try:
                await _wait(changed, min(max_wait, session / 3, (deadline - self._now()) / 2))
            finally:
                self._polls[key].remove(changed)
                if not self._polls[key]:
                    del self._polls[key]
        return await self.ask(lambda shard: shard.assignment(*key), deadline)

    async def hold(self, event: Callable[[Shard], Ticket[_T]], deadline: float) -> _T:
        """Like `ask`, for a reply that a later event gives. The group's own timeouts bound the wait for that."""
        allowed = deadline - self._now()
        ticket = await self._decide(event, deadline)
        key, changed = (ticket.group, ticket.member_id), asyncio.Event()
        self._polls.setdefault(key, []).append(changed)
        try:
            while ticket.reply is None:
                self._check(Code.OUTCOME_UNKNOWN)
                await changed.wait()
                changed.clear()
        finally:
            self._polls[key].remove(changed)
            if not self._polls[key]:
                del self._polls[key]
        await self._await_replication(self._now() + allowed)
        if isinstance(ticket.reply, Rejected):
            raise ticket.reply
        return ticket.reply

    async def _decide(self, event: Callable[[Shard], _T], deadline: float, newest: bool = False) -> _T:
        """Returns an answer without yielding, and so before replication; raises a refusal only after it."""
        self._check(Code.NOT_COORDINATOR)
        probe = newest or self._now() - self._last_write_at >= PROBE_INTERVAL
        try:
            answer = event(self._shard)
        except Fault:
            self._store(probe=probe)
            await self._await_replication(deadline)
            raise
        except Exception as error:  # The shard may be half changed.
            self.end(Fault(Code.INTERNAL, f"its coordinator failed with {error!r}"))
            raise
        self._store(probe=probe)
        return answer

    def _store(self, *, probe: bool = False) -> None:
        ready = self._shard.take()
        if self.failure is not None:
            return
        try:
            for batch in self._log.batches(ready.records or ([PROBE] if probe else [])):
                self._writes.append((self._log.append(batch), asyncio.Event()))
                self._last_write_at = self._now()
                self._written.set()
        except Fault as fault:
            self.end(fault)
            return
        for removal in ready.expelled:
            _log.info("group member removed", group=removal.group, member=removal.member_id, reason=removal.reason)
        for group in ready.expired:
            _log.info("commits expired", group=group, reason="the group was idle for all of --commit-retention")
        for key in ready.changed:
            self._members_changed.set()
            for poll in self._polls.get(key, ()):
                poll.set()

    async def _await_replication(self, deadline: float) -> None:
        self._check(Code.OUTCOME_UNKNOWN)
        if self._writes and not await _wait(self._writes[-1][1], deadline - self._now()):
            raise Fault(
                Code.TIMED_OUT,
                f"the group's state was not replicated in time, in partition {self._log.partition} of the commits "
                "topic: the call may still take effect; see `skidway cluster status`, and try again",
            )
        self._check(Code.OUTCOME_UNKNOWN)

    def _check(self, code: Code) -> None:
        if self.failure is not None:
            outcome = "the call may have taken effect" if code.outcome_unknown else "nothing was changed"
            raise Fault(code, f"the group's state is being loaded again ({self.failure}): {outcome}; try again")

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
            self._members_changed.clear()
            deadline = self._shard.next_deadline()
            if deadline is None:
                await self._members_changed.wait()
            elif not await _wait(self._members_changed, deadline - self._now()):
                self._shard.expire(max(deadline, self._now()))  # A timer may fire a hair early.
                self._store()


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return event.is_set()
    return True
