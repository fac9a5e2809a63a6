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
import time
import uuid
from collections.abc import Callable, Iterable

from skidway.client import _runtime
from skidway.client._cluster import Cluster
from skidway.client._errors import FencedError, SkidwayError, UnavailableError, from_fault
from skidway.client._fetcher import report_stall
from skidway.client._pace import RETRY_PAUSE
from skidway.client._slots import Options, Slot, Slots
from skidway.client._tasks import Signal, spawn
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault

_COMMIT_INTERVAL = 1.0
_LONGEST_WAIT = 1.0  # Also how stale the offsets shown by `group describe` can be.
_REPLY_TIME = 3.0
_LEAVE_TIMEOUT = 2.0

Offsets = dict[Slot, int]


class Member:
    def __init__(
        self,
        options: Options,
        slots: Slots,
        cluster: Cluster,
        assign: Callable[[Iterable[pb.AssignedPartition]], None],
        poke: Callable[[], None],
    ) -> None:
        self._options = options
        self._group = options.group or ""
        self._slots = slots
        self._cluster = cluster
        self._assign = assign
        self._poke = poke
        self._id = ""
        self._epoch = 0
        self._changed = False
        self._heartbeat: asyncio.Task[pb.HeartbeatResponse] | None = None
        self._committing = asyncio.Lock()
        self._commit_due = Signal()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [spawn(self._stay_in_group()), spawn(self._commit_in_background())]

    # Heartbeats

    async def _stay_in_group(self) -> None:
        slots = self._slots
        while True:
            self._id, self._epoch = uuid.uuid4().hex, 0
            gave_up = await self._be_member()
            slots.settled = False
            for slot in slots.all():
                slot.lost = slot.revoking = True
            slots.lease = math.inf
            slots.tell(attention=True)
            left_at = time.monotonic()
            await self._leave(for_good=gave_up, timeout=self._options.timeout)
            # An application that is stuck must not be given partitions again.
            while slots.held or not (slots.polling or slots.came_back_at > left_at):
                await asyncio.sleep(RETRY_PAUSE)

    async def _be_member(self) -> bool:
        """Returns when the membership is over: True if the application is to blame."""
        options, slots = self._options, self._slots
        answered_at = time.monotonic()
        while (sent_at := time.monotonic()) < slots.lease:
            if not slots.polling and sent_at - slots.came_back_at > options.processing_timeout:
                self._report_slow_application()
                return True
            try:
                reply = await self._beat(sent_at)
            except SkidwayError as error:
                waited = time.monotonic() - answered_at
                if isinstance(error, FencedError):
                    break
                if isinstance(error, UnavailableError):
                    if waited >= options.timeout:
                        report_stall(options, slots, self._cluster, f"reach group {self._group!r}", str(error))
                        answered_at = time.monotonic()
                # A predecessor that crashed keeps the instance id until its session is over.
                elif error.code != Code.INSTANCE_IN_USE.name or waited > options.session_timeout + _LONGEST_WAIT:
                    slots.fail(error)
                    return False
                await asyncio.sleep(2 * RETRY_PAUSE)
                continue
            if reply is not None and reply.member_epoch >= self._epoch and time.monotonic() < slots.lease:
                answered_at, self._epoch = time.monotonic(), reply.member_epoch
                slots.lease = sent_at + options.session_timeout
                self._assign(reply.assignment)
                if slots.settled == reply.more_coming:
                    slots.settled = not reply.more_coming
                    slots.tell()
        if slots.held:
            _runtime.warn(
                "lost the group session; joining again, and uncommitted records will repeat", group=self._group
            )
        return False

    async def _beat(self, now: float) -> pb.HeartbeatResponse | None:
        """Returns None if a partition was given up meanwhile, since the reply may be older than its last commit."""
        options, slots = self._options, self._slots
        wait = 0.0 if self._changed else min(_LONGEST_WAIT, options.session_timeout / 4, options.processing_timeout / 4)
        request = pb.HeartbeatRequest(
            group=self._group,
            member_id=self._id,
            member_epoch=self._epoch,
            topics=options.topics,
            max_wait_ms=round(wait * 1000),
            session_timeout_ms=round(options.session_timeout * 1000),
            processing_timeout_ms=round(options.processing_timeout * 1000),
            instance_id=options.instance_id or "",
            client_name=f"{socket.gethostname()[:200]}:{os.getpid()}",
        )
        for slot in slots.all():
            request.owned.add(topic_id=slot.id[0], partition=slot.id[1], current_offset=slot.position)
        self._changed = False
        timeout = min(wait + _REPLY_TIME, slots.lease - now)
        call = self._heartbeat = spawn(self._cluster.call(request, pb.HeartbeatResponse, timeout, wait=wait))
        try:
            await asyncio.wait([call])
        finally:
            call.cancel()
        if call.cancelled():
            return None
        reply = call.result()
        return None if self._changed else reply

    def _report_slow_application(self) -> None:
        if any(slot.position not in (None, slot.finished) for slot in self._slots.all()):
            self._slots.fail(
                FencedError(
                    f"This consumer left group {self._group!r} because it did not ask for records within its "
                    f"processing_timeout of {self._options.processing_timeout:g} s, so its last records will repeat. "
                    "Raise that limit or lower max_records. Polling joins the group again."
                )
            )

    async def _leave(self, *, for_good: bool, timeout: float) -> None:
        request = pb.HeartbeatRequest(group=self._group, member_id=self._id, leave=True, for_good=for_good)
        with contextlib.suppress(SkidwayError):  # Then the session runs out instead.
            await self._cluster.call(request, pb.HeartbeatResponse, timeout)

    async def release(self, released: list[Slot]) -> None:
        """Commits what is due for partitions that the application has let go of, and gives them up."""
        try:
            await self.commit(lambda: self._due(released), self._options.timeout)
        except SkidwayError as error:
            if error.code != Code.UNKNOWN_TOPIC.name:
                _runtime.warn("handed partitions over without their last commit", group=self._group, cause=str(error))
        for slot in released:
            self._slots.remove(slot)
        self._changed = True
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        self._slots.tell()

    async def close(self, timeout: float) -> None:
        """Commits what is due and leaves. Raises if the commit failed for any reason but a lost partition."""
        try:
            await self.commit(lambda: self._due(self._slots.all()), timeout)
        except FencedError as error:
            _runtime.warn("closed without the last commit", group=self._group, cause=str(error))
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

    def _due(self, slots: list[Slot]) -> Offsets:
        due: Offsets = {}
        for slot in slots:
            if slot.position is None or slot.lost:
                continue
            if self._options.auto_commit and (finished := slot.finished) != slot.auto_committed:
                due[slot] = finished
            elif slot.must_commit_origin:
                due[slot] = slot.origin
        return due

    async def _commit_in_background(self) -> None:
        failing = False
        while True:
            waiting = any(s.must_commit_origin and s.position is not None and not s.lost for s in self._slots.all())
            if failing or not waiting:
                await self._commit_due.wait(_COMMIT_INTERVAL)
            try:
                await self.commit(lambda: self._due(self._slots.all()), self._options.timeout)
                failing = False
            except SkidwayError as error:
                failing = True
                # Heartbeats and metadata deal with those two.
                if error.code not in (Code.FENCED_MEMBER.name, Code.UNKNOWN_TOPIC.name):
                    _runtime.warn("cannot commit; still trying", group=self._group, cause=str(error))

    async def commit(self, choose: Callable[[], Offsets], timeout: float, *, marks_finished: bool = True) -> None:
        """Commits the offsets that `choose` gives once the commit before this one is over."""
        deadline = time.monotonic() + timeout
        try:
            async with asyncio.timeout(timeout):
                await self._committing.acquire()
        except TimeoutError:
            cause = self._cluster.trouble() or "an earlier commit is still unanswered"
            raise UnavailableError(f"Could not commit for group {self._group!r} in {timeout:g} s ({cause}).") from None
        try:
            await self._commit(choose(), deadline, marks_finished)
        finally:
            self._committing.release()

    async def _commit(self, offsets: Offsets, deadline: float, marks_finished: bool) -> None:
        refusal: SkidwayError | None = None
        while offsets:
            if time.monotonic() >= self._slots.lease or any(slot.lost for slot in offsets):
                raise FencedError(
                    f"Not committed: this consumer has lost its place in group {self._group!r}, and the records since "
                    "the last commit will repeat. Polling joins the group again.",
                    code=Code.FENCED_MEMBER.name,
                )
            request = pb.CommitRequest(group=self._group, member_id=self._id, member_epoch=self._epoch)
            for slot, offset in offsets.items():
                request.offsets.add(topic=slot.name.topic, topic_id=slot.id[0], partition=slot.id[1], offset=offset)
            left = max(deadline - time.monotonic(), RETRY_PAUSE)
            reply = await self._cluster.call(request, pb.CommitResponse, left, writes=True)
            again: Offsets = {}
            for (slot, offset), result in zip(offsets.items(), reply.results, strict=True):
                if not result.HasField("error"):
                    slot.committed = offset
                    if marks_finished and not (slot.must_commit_origin and offset == slot.origin):
                        slot.auto_committed = offset
                    slot.must_commit_origin = False
                elif (fault := Fault.from_proto(result.error)).code.retriable and time.monotonic() < deadline:
                    again[slot] = offset
                else:
                    refusal = refusal or from_fault(fault, outcome_unknown=fault.code.outcome_unknown)
            self._poke()
            if offsets := again:
                await asyncio.sleep(RETRY_PAUSE)
        if refusal is not None:
            raise refusal

    async def last_commits(self) -> Offsets:
        """Where a rollback goes. It first stops auto-commit from going further, then waits for a commit under way."""
        for slot in self._slots.all():
            slot.finished = slot.auto_committed
        await self.commit(dict, self._options.timeout)
        return {slot: slot.committed for slot in self._slots.all() if slot.committed is not None}
