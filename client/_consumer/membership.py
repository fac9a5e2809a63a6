"""A consumer's membership of its group: heartbeats and commits, as GroupService describes them. On the I/O thread.

A partition is reported as owned until the application has let go of it and its last commit has been answered. One
commit is in flight at a time, so commits cannot overtake each other.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import socket
import uuid
from collections.abc import Callable, Iterable

from skidway.client._connection import io_thread
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.cluster import Cluster
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import spawn
from skidway.client._consumer.commit_barrier import CommitBarrier
from skidway.client._consumer.fetcher import report_stall
from skidway.client._consumer.settings import Settings
from skidway.client._consumer.subscription import PartitionState, Subscription
from skidway.client._consumer.topics import Topics
from skidway.client._errors import DeliveryError, FencedError, SkidwayError, UnavailableError, from_fault
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault
from skidway.wire.waiting import Signal

_COMMIT_INTERVAL = 1.0
_LONGEST_WAIT = 1.0  # Also how stale the offsets shown by `group describe` can be.
_REPLY_TIME = 3.0
_LEAVE_TIMEOUT = 2.0

Offsets = dict[PartitionState, int]


class Membership:
    def __init__(
        self,
        settings: Settings,
        subscription: Subscription,
        cluster: Cluster,
        topics: Topics,
        assign: Callable[[Iterable[pb.AssignedPartition]], None],
        poke: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._group = settings.group or ""
        self._subscription = subscription
        self._cluster = cluster
        self._topics = topics
        self._names: list[str] = []
        self._assign = assign
        self._poke = poke
        self._id = ""
        self._epoch = 0
        self._coordinator: int | None = None
        self._changed = False
        self._heartbeat: asyncio.Task[pb.HeartbeatResponse] | None = None
        self._committing = asyncio.Lock()
        self._commit_due = Signal()
        self._tasks: list[asyncio.Task[None]] = []
        self.barrier: CommitBarrier | None = None

    def start(self) -> None:
        if self._settings.commit_after is not None:
            self.barrier = CommitBarrier(self._settings.commit_after._core)
        self._tasks = [spawn(self._stay_in_group()), spawn(self._commit_in_background())]

    # Heartbeats

    async def _stay_in_group(self) -> None:
        subscription = self._subscription
        while not self._topics.names():  # A pattern matches nothing yet, and a member must name a topic.
            if not subscription.settled:
                subscription.settled = True
                subscription.tell()
            await asyncio.sleep(_LONGEST_WAIT / 4)
        subscription.settled, self._names = False, self._topics.names()
        while True:
            self._id, self._epoch = uuid.uuid4().hex, 0
            gave_up = await self._be_member()
            subscription.settled = False
            for state in subscription.all():
                state.lost = state.revoking = True
            subscription.lease = math.inf
            subscription.tell(attention=True)
            left_at = monotonic()
            await self._leave(for_good=gave_up, timeout=self._settings.timeout)
            # An application that is stuck must not be given partitions again.
            while subscription.held or not (subscription.polling or subscription.came_back_at > left_at):
                await asyncio.sleep(RETRY_PAUSE)

    async def _be_member(self) -> bool:
        """Returns when the membership is over: True if the application is to blame."""
        settings, subscription = self._settings, self._subscription
        answered_at = monotonic()
        while (sent_at := monotonic()) < subscription.lease:
            if not subscription.polling and sent_at - subscription.came_back_at > settings.processing_timeout:
                self._report_slow_application()
                return True
            try:
                reply = await self._send_heartbeat(sent_at)
            except SkidwayError as error:
                waited = monotonic() - answered_at
                if isinstance(error, FencedError):
                    break
                if isinstance(error, UnavailableError):
                    if waited >= settings.timeout:
                        report_stall(settings, subscription, self._cluster, f"reach group {self._group!r}", str(error))
                        answered_at = monotonic()
                # A predecessor that crashed keeps the instance id until its session is over.
                elif error.code != Code.INSTANCE_IN_USE.name or waited > settings.session_timeout + _LONGEST_WAIT:
                    subscription.fail(error)
                    return False
                await asyncio.sleep(2 * RETRY_PAUSE)
                continue
            if reply is not None and reply.member_epoch >= self._epoch and monotonic() < subscription.lease:
                answered_at, self._epoch = monotonic(), reply.member_epoch
                subscription.lease = sent_at + settings.session_timeout
                self._assign(reply.assignment)
                if subscription.settled == reply.more_coming:
                    subscription.settled = not reply.more_coming
                    subscription.tell()
        if subscription.held:
            io_thread.warn(
                "lost the group session; joining again, and uncommitted records will repeat", group=self._group
            )
        return False

    async def _send_heartbeat(self, now: float) -> pb.HeartbeatResponse | None:
        """Returns None if a partition was given up meanwhile, since the reply may be older than its last commit."""
        settings, subscription = self._settings, self._subscription
        wait = (
            0.0 if self._changed else min(_LONGEST_WAIT, settings.session_timeout / 4, settings.processing_timeout / 4)
        )
        self._names = self._topics.names() or self._names  # The topics that a member names need not exist.
        request = pb.HeartbeatRequest(
            group=self._group,
            member_id=self._id,
            member_epoch=self._epoch,
            topics=self._names,
            max_wait_ms=round(wait * 1000),
            session_timeout_ms=round(settings.session_timeout * 1000),
            processing_timeout_ms=round(settings.processing_timeout * 1000),
            instance_id=settings.instance_id or "",
            client_name=f"{socket.gethostname()[:200]}:{os.getpid()}",
        )
        for state in subscription.all():
            request.owned.add(topic_id=state.id[0], partition=state.id[1], current_offset=state.position)
        self._changed = False
        timeout = min(wait + _REPLY_TIME, subscription.lease - now)
        asking = self._cluster.call(request, pb.HeartbeatResponse, timeout, wait=wait, node=self._coordinator)
        call = self._heartbeat = spawn(asking)
        try:
            await asyncio.wait([call])
        finally:
            call.cancel()
        if call.cancelled():
            return None
        self._coordinator = None  # If this try has failed, the next goes to any broker.
        reply = call.result()
        self._coordinator = reply.coordinator if reply.HasField("coordinator") else None
        return None if self._changed else reply

    def join_again(self) -> None:
        """Ends this membership, as if its session had run out."""
        self._subscription.lease = 0.0
        if self._heartbeat is not None:
            self._heartbeat.cancel()

    def _report_slow_application(self) -> None:
        if any(state.position not in (None, state.finished) for state in self._subscription.all()):
            self._subscription.fail(
                FencedError(
                    f"This consumer left group {self._group!r} because it did not ask for records within its "
                    f"processing_timeout of {self._settings.processing_timeout:g} s, so its last records will repeat. "
                    "Raise that limit or lower max_records. Polling joins the group again."
                )
            )

    async def _leave(self, *, for_good: bool, timeout: float) -> None:
        request = pb.HeartbeatRequest(group=self._group, member_id=self._id, leave=True, for_good=for_good)
        with contextlib.suppress(SkidwayError):  # Then the session runs out instead.
            await self._cluster.call(request, pb.HeartbeatResponse, timeout)

    async def release(self, released: list[PartitionState]) -> None:
        """Commits what is due for partitions that the application has let go of, and gives them up."""
        try:
            await self.commit(lambda: self._due(released), self._settings.timeout)
        except SkidwayError as error:
            if error.code != Code.UNKNOWN_TOPIC.name:
                io_thread.warn("handed partitions over without their last commit", group=self._group, cause=str(error))
        for state in released:
            self._subscription.remove(state)
        self._changed = True
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        self._subscription.tell()

    async def close(self, timeout: float) -> None:
        """Commits what is due and leaves. Raises if the commit failed for any reason but a lost partition."""
        try:
            await self.commit(lambda: self._due(self._subscription.all()), timeout)
        except FencedError as error:
            io_thread.warn("closed without the last commit", group=self._group, cause=str(error))
        finally:
            if self._epoch == 0 and self._heartbeat is not None:
                await asyncio.wait([self._heartbeat], timeout=_LONGEST_WAIT)  # A join must not arrive after the leave.
            for task in self._tasks:
                task.cancel()
            if self._id:
                await self._leave(for_good=False, timeout=min(timeout, _LEAVE_TIMEOUT))

    # Commits

    def commit_soon(self) -> None:
        self._commit_due.notify()

    def _due(self, states: list[PartitionState]) -> Offsets:
        due: Offsets = {}
        for state in states:
            if state.position is None or state.lost:
                continue
            if self._settings.auto_commit and (finished := state.finished) != state.auto_committed:
                due[state] = finished
            elif state.must_commit_origin:
                due[state] = state.origin
        return due

    async def _commit_in_background(self) -> None:
        failing = False
        while True:
            waiting = any(
                s.must_commit_origin and s.position is not None and not s.lost for s in self._subscription.all()
            )
            if failing or not waiting:
                await self._commit_due.wait_for(_COMMIT_INTERVAL)
            try:
                await self.commit(lambda: self._due(self._subscription.all()), self._settings.timeout)
                failing = False
            except DeliveryError:
                failing = True
                self._subscription.tell(attention=True)  # Polling raises it.
            except SkidwayError as error:
                failing = True
                # Heartbeats and metadata deal with those two.
                if error.code not in (Code.FENCED_MEMBER.name, Code.UNKNOWN_TOPIC.name):
                    io_thread.warn("cannot commit; still trying", group=self._group, cause=str(error))

    async def commit(self, choose: Callable[[], Offsets], timeout: float, *, marks_finished: bool = True) -> None:
        """Commits the offsets that `choose` gives once the commit before this one is over."""
        deadline = monotonic() + timeout
        try:
            async with asyncio.timeout(timeout):
                await self._committing.acquire()
        except TimeoutError:
            cause = self._cluster.trouble() or "an earlier commit is still unanswered"
            raise UnavailableError(f"Could not commit for group {self._group!r} in {timeout:g} s ({cause}).") from None
        try:
            if (offsets := choose()) and self.barrier is not None:
                await self.barrier.wait(max(deadline - monotonic(), RETRY_PAUSE))
            await self._commit(offsets, deadline, marks_finished)
        finally:
            self._committing.release()

    async def _commit(self, offsets: Offsets, deadline: float, marks_finished: bool) -> None:
        refusal: SkidwayError | None = None
        while offsets:
            if monotonic() >= self._subscription.lease or any(state.lost for state in offsets):
                raise FencedError(
                    f"Not committed: this consumer has lost its place in group {self._group!r}, and the records since "
                    "the last commit will repeat. Polling joins the group again.",
                    code=Code.FENCED_MEMBER.name,
                )
            left = max(deadline - monotonic(), RETRY_PAUSE)
            request = self.commit_request(offsets)
            reply = await self._cluster.call(request, pb.CommitResponse, left, writes=True, node=self._coordinator)
            again: Offsets = {}
            for (state, offset), result in zip(offsets.items(), reply.results, strict=True):
                if not result.HasField("error"):
                    state.committed = offset
                    if marks_finished and not (state.must_commit_origin and offset == state.origin):
                        state.auto_committed = offset
                    state.must_commit_origin = False
                elif (fault := Fault.from_proto(result.error)).code.retriable and monotonic() < deadline:
                    again[state] = offset
                else:
                    refusal = refusal or from_fault(fault, outcome_unknown=fault.code.outcome_unknown)
            self._poke()
            if offsets := again:
                await asyncio.sleep(RETRY_PAUSE)
        if refusal is not None:
            raise refusal

    def commit_request(self, offsets: Offsets) -> pb.CommitRequest:
        """Any thread may ask."""
        request = pb.CommitRequest(group=self._group, member_id=self._id, member_epoch=self._epoch)
        for state, offset in offsets.items():
            request.offsets.add(topic=state.name.topic, topic_id=state.id[0], partition=state.id[1], offset=offset)
        return request

    async def last_commits(self) -> Offsets:
        """Where a rollback goes. It first stops auto-commit from going further, then waits for a commit under way."""
        for state in self._subscription.all():
            state.finished = state.auto_committed
        await self.commit(dict, self._settings.timeout)
        for state in self._subscription.all():
            state.finished = state.auto_committed  # That commit has moved it.
        if self.barrier is not None:
            await self.barrier.forgive(self._settings.timeout)
        return {state: state.committed for state in self._subscription.all() if state.committed is not None}
