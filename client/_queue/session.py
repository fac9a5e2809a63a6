"""One worker's stream to a queue's dispatcher, as QueueService.Work describes it. Lives on the I/O thread.

A verdict is kept until the dispatcher confirms it, and is sent again on each new stream. Credit belongs to one stream.
A subclass says how much credit it wants, and takes the tasks.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import socket
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from skidway.client._connection import io_thread
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.cluster import Cluster
from skidway.client._connection.link import Lost, Stream
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import Scheduler, spawn
from skidway.client._credentials import Credentials
from skidway.client._errors import ClosedError, SkidwayError, UnavailableError, fresh, from_fault
from skidway.client._queue.task import Lease, Task, Verdict
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Fault
from skidway.wire.waiting import Signal

_UNCONFIRMED_REQUESTS = 4
_REQUEST_VERDICTS = 2_000
_REQUEST_OFFSETS = 50_000
# The dispatcher says nothing on an idle stream, so only a question shows whether it is still there.
_PING_INTERVAL = 2.0
_OVERDUE = 1.0
_GIVE_UP = 5.0
_EXIT_TIMEOUT = 5.0
_FINISHING = (pb.OUTCOME_ACKNOWLEDGE, pb.OUTCOME_REJECT)


@dataclass(frozen=True, slots=True)
class Settings:
    bootstrap: tuple[str, ...]
    queue: str
    timeout: float
    credentials: Credentials | None


class _Sent(NamedTuple):
    request: pb.WorkRequest
    tasks: int
    at: float


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cluster = Cluster(settings.bootstrap, settings.credentials)
        self.inbox: deque[Task[Any]] = deque()
        self.refusal: SkidwayError | None = None  # Why the session is over.
        self.too_late = 0  # Tasks that were finished after their lease had run out.
        self.changed = Signal()
        self._worker = pb.Worker(
            queue=settings.queue,
            id=f"{socket.gethostname().encode('ascii', 'ignore').decode()[:40]}:{os.getpid()}:{uuid.uuid4().hex[:12]}",
            batches=True,
        )
        self._stream: Stream[pb.WorkResponse] | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._down_since: float | None = None
        self._trouble = ""
        self._given: deque[Task[Any]] = deque()
        self._extending: set[int] = set()
        self._unconfirmed: deque[_Sent] = deque()
        self._to_repeat: deque[_Sent] = deque()
        self._sequence = self._tasks_sent = self._tasks_confirmed = 0
        self._sent_at = -math.inf
        self._credit = 0
        self._withdrawing = self._woken = self._closing = False
        self._tick = 0.1
        self._scheduler = Scheduler(self._pump)
        self.poke = self._scheduler.poke

    # For subclasses

    def _wanted_credit(self, now: float) -> tuple[int, int]:
        """The least and the most credit that should be open."""
        raise NotImplementedError

    def _on_tasks(self, lease: Lease, tasks: list[Task[Any]]) -> None:
        self.inbox += tasks

    def _on_settled(self, lease: Lease, verdict: Verdict, count: int) -> None:
        """Some tasks' verdict is about to be sent."""

    def _tend(self, now: float) -> None:
        """Runs before each chance to send."""

    def _byte_credit(self, *, first: bool) -> int:
        return 0

    # For any thread

    def give(self, task: Task[Any]) -> None:
        if self.refusal is not None:
            task._verdict = None
            raise fresh(self.refusal)
        self._given.append(task)
        if not self._woken:
            self._woken = True
            io_thread.call_soon(self.poke)

    def extend(self, lease_id: int) -> None:
        if self.refusal is not None:
            raise fresh(self.refusal)
        io_thread.call_soon(lambda: self._extending.add(lease_id))
        io_thread.call_soon(self.poke)

    # Connecting

    async def open(self) -> None:
        """Raises if there is no such queue, or no broker."""
        if self.refusal is not None:
            raise fresh(self.refusal)
        if self not in io_thread.state.residents:
            dispatcher = await self._find_dispatcher()
            if self not in io_thread.state.residents and self.refusal is None:
                io_thread.state.residents.add(self)
                self.cluster.keep_fresh()
                self._down_since, self._connecting = monotonic(), spawn(self._connect(dispatcher))

    async def describe(self, *, settings_only: bool = False) -> pb.DescribeQueueResponse:
        request = pb.DescribeQueueRequest(name=self.settings.queue, settings_only=settings_only)
        return await self.cluster.call(request, pb.DescribeQueueResponse, self.settings.timeout)

    async def _find_dispatcher(self) -> int:
        return (await self.describe(settings_only=True)).queue.dispatcher

    async def _connect(self, dispatcher: int | None) -> None:
        while dispatcher is None or (route := self.cluster.route(dispatcher)) is None:
            await asyncio.sleep(RETRY_PAUSE / 10 if dispatcher is not None else RETRY_PAUSE)
            try:
                dispatcher = await self._find_dispatcher()
            except UnavailableError as error:
                dispatcher, self._trouble = None, str(error)
                io_thread.warn("cannot reach a queue; still trying", queue=self.settings.queue, cause=str(error))
            except SkidwayError as error:
                return self._fail(error)
        self._stream = Stream(route.link, pb.WorkRequest, pb.WorkResponse, self._on_reply, self._on_end)
        self._send(pb.WorkRequest(worker=self._worker, credit_bytes=self._byte_credit(first=True)), 0)
        self.poke()

    def _on_end(self, fault: Fault) -> None:
        if (stream := self._stream) is None:
            return
        stream.close()
        self._stream, self._credit, self._withdrawing = None, 0, False
        self._to_repeat.extendleft(sent for sent in reversed(self._unconfirmed) if sent.tasks or sent.request.extend)
        self._unconfirmed.clear()
        if isinstance(fault, Lost):
            self.cluster.report(stream.link, fault)
        if not fault.code.retriable:
            return self._fail(from_fault(fault))
        self._down_since, self._trouble = self._down_since or monotonic(), fault.message
        self._connecting = spawn(self._connect(None))
        self.changed.notify()

    def _fail(self, error: SkidwayError) -> None:
        self.refusal = self.refusal or error
        self._scheduler.stop()
        self.changed.notify()

    def require_contact(self) -> None:
        if self.refusal is not None:
            raise fresh(self.refusal)
        if self._down_since is not None and monotonic() - self._down_since >= self.settings.timeout:
            self._down_since = monotonic()
            raise UnavailableError(
                f"Could not reach queue {self.settings.queue!r} for {self.settings.timeout:g} s ({self._why_down()})."
            )

    def _why_down(self) -> str:
        return (self.cluster.trouble() or self._trouble or "its dispatcher does not answer").rstrip(".")

    # Sending

    def _pump(self) -> None:
        self._woken, now = False, monotonic()
        self._scheduler.run_in(self._tick)
        self._tend(now)
        if self._stream is not None and self._unconfirmed and (late := now - self._unconfirmed[0].at) > _OVERDUE:
            self.cluster.check(self._stream.link)
            if late > _GIVE_UP:
                self._on_end(Lost(self._stream.link.address, "no answer", silent=True))
        while self._stream is not None and len(self._unconfirmed) < _UNCONFIRMED_REQUESTS:
            request, tasks = self._next_verdicts()
            request.extend.extend(self._extending)
            self._extending.clear()
            self._add_credit(request, now)
            if not request.ByteSize() and (self._unconfirmed or now - self._sent_at < _PING_INTERVAL):
                break
            self._send(request, tasks)

    def _next_verdicts(self) -> tuple[pb.WorkRequest, int]:
        if self._to_repeat:
            earlier, tasks, _ = self._to_repeat.popleft()
            return pb.WorkRequest(verdicts=earlier.verdicts, extend=earlier.extend), tasks
        groups: dict[tuple[Lease, Any], list[int]] = {}
        tasks = 0
        while self._given and tasks < _REQUEST_OFFSETS and len(groups) < _REQUEST_VERDICTS:
            task = self._given.popleft()
            groups.setdefault((task._lease, task._verdict), []).append(task._offset)
            tasks += 1
        request = pb.WorkRequest()
        for (lease, verdict), offsets in groups.items():
            request.verdicts.add(
                topic=lease.topic, partition=lease.partition, lease_id=lease.id, offsets=offsets, **verdict._asdict()
            )
            self._on_settled(lease, verdict, len(offsets))
        self._tasks_sent += tasks
        return request, tasks

    def _add_credit(self, request: pb.WorkRequest, now: float) -> None:
        if self._withdrawing:  # Until that is confirmed, nothing says how much is open.
            return
        least, most = (0, 0) if self._closing else self._wanted_credit(now)
        if self._credit > most:
            request.withdraw_credit = self._withdrawing = True
        elif self._credit < least:
            request.credit, self._credit = least - self._credit, least
        request.credit_bytes = self._byte_credit(first=False)

    def _send(self, request: pb.WorkRequest, tasks: int) -> None:
        if self._stream is not None:
            request.sequence = self._sequence = self._sequence + 1
            self._sent_at = monotonic()
            self._unconfirmed.append(_Sent(request, tasks, self._sent_at))
            self._stream.send(request)

    # Replies

    def _on_reply(self, reply: pb.WorkResponse) -> None:
        self._down_since = None
        for message in reply.leases:
            self._credit = max(0, self._credit - len(message.offsets))
            lease = Lease(message, self.give, self.extend)
            try:
                self._on_tasks(lease, lease.tasks(message))
            except Fault as fault:  # Its lease runs out.
                io_thread.warn("cannot read leased records", queue=self.settings.queue, cause=fault.message)
        if reply.stale:
            self._count_too_late(reply)
        while self._unconfirmed and self._unconfirmed[0].request.sequence <= reply.confirmed_sequence:
            request, tasks, _ = self._unconfirmed.popleft()
            self._tasks_confirmed += tasks
            if request.withdraw_credit:
                self._credit, self._withdrawing = 0, False
        self.changed.notify()
        self.poke()

    def _count_too_late(self, reply: pb.WorkResponse) -> None:
        """A lost retry or release is no news: the record comes again either way."""
        lost = {(stale.lease_id, offset) for stale in reply.stale for offset in stale.lost}
        finishing = (each for sent in self._unconfirmed for each in sent.request.verdicts if each.outcome in _FINISHING)
        self.too_late += sum((each.lease_id, offset) in lost for each in finishing for offset in each.offsets)

    # Waiting

    async def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Raises if the session ends first."""
        deadline = monotonic() + timeout
        while not condition():
            if self.refusal is not None:
                raise fresh(self.refusal)
            if (left := deadline - monotonic()) <= 0:
                return False
            await self.changed.wait_for(left)
        return True

    async def flush(self, timeout: float) -> None:
        """Waits until every verdict that has been given so far is confirmed."""
        goal = self._tasks_sent + len(self._given)
        self.poke()
        if not await self.wait_until(lambda: self._tasks_confirmed >= goal, timeout):
            raise UnavailableError(
                f"The verdicts on {goal - self._tasks_confirmed} tasks of queue {self.settings.queue!r} were not "
                f"confirmed within {timeout:.3g} s ({self._why_down()}). Those tasks may run again.",
                outcome_unknown=True,
            )

    async def close(self, timeout: float) -> None:
        """Gives back what the application never got, and waits for the verdicts."""
        self._closing, deadline = True, monotonic() + timeout
        try:
            if self.refusal is None and self in io_thread.state.residents:
                self.poke()
                await self.wait_until(lambda: not self._credit and not self._withdrawing, timeout / 2)
                self.release_inbox()
            if self in io_thread.state.residents:
                await self.flush(max(deadline - monotonic(), RETRY_PAUSE))
        finally:
            self._fail(ClosedError(f"The client of queue {self.settings.queue!r} is closed, and takes no verdicts."))
            io_thread.state.residents.discard(self)
            if self._connecting is not None:
                self._connecting.cancel()
            if self._stream is not None:
                self._stream.close()
                self._stream = None
            await self.cluster.close()

    def release_inbox(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take from it too.
            while self.refusal is None:
                self.inbox.popleft().release()

    async def at_exit(self) -> None:
        try:
            await self.close(_EXIT_TIMEOUT)
        except SkidwayError as error:
            io_thread.report(error)

    async def pause(self) -> None:
        """Everything that a session sends can be sent again, so a fork need wait for nothing."""

    def resume(self) -> None:
        self.poke()
