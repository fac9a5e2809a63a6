"""The leader's side of `Replicate`: one session for each follower, across all partitions.

A session remembers the follower's positions, so that the work of a request grows with what has changed and not with
the number of partitions. A position counts as progress only in the leader epoch that it names, and only if the
follower's log agrees with ours up to there.

Each request is taken in as it arrives, and is owed one reply. A follower sends a few ahead, so that a leader with much
to send need not wait for a round trip.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from skidway.broker.node.environment import Environment
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.waiting import Alarm, Signal
from skidway.broker.replication.following import find_divergence
from skidway.broker.replication.positions import WINDOW, Position, Positions
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.replication.throttle import Throttle
from skidway.broker.storage.log import NotCached
from skidway.coordinator.metadata.image import Image, PartitionKey
from skidway.v1 import replication_pb2 as pb
from skidway.wire.batch import offset_after
from skidway.wire.errors import Fault

_RESPONSE_BYTES = 4 * 1024 * 1024
_PARTITION_BYTES = 2 * 1024 * 1024
_MAX_WAIT_SECONDS = 5.0
_OVERTAKING_SECONDS = 1.0
_ABANDONED_SECONDS = 60.0
_AHEAD_BYTES = 64 * 1024  # Less than this waits for the reply in flight, so that small writes share their replies.
_OFFSETS_SECONDS = 0.1  # How often busy replies also bring the offsets of the partitions that have no batches.
_THROTTLE_SECONDS = 0.02
_FIRST_PROMPT_SECONDS = 0.005
_PROMPTING_SECONDS = 1.0
_COLD_READS_SECONDS = 0.05  # How long reads from the disk may hold up the rest of a reply.
_NEW_LOGS_PER_REPLY = 64  # The follower makes a directory and a file for each, while the session's other logs wait.


@dataclass(slots=True)
class _Session:
    follower: int
    broker_epoch: int
    session_id: int
    next_sequence: int = 0
    accepted: Signal = field(default_factory=Signal)
    owed: deque[OwedReply] = field(default_factory=deque)
    alarm: Alarm = field(init=False)
    """For a reply without news, or for giving up on a follower that does not confirm the last."""
    is_overdue: bool = False
    offsets_sent_at: float = -math.inf
    ended: bool = False
    positions: Positions = field(default_factory=Positions)
    unsent_bytes: int = 0
    urgent: dict[PartitionKey, None] = field(default_factory=dict)
    """Worth a reply of their own; the one that has waited longest first."""
    stale: dict[PartitionKey, None] = field(default_factory=dict)
    """Their offsets have moved, which can wait for a later reply."""
    throttled: dict[PartitionKey, None] = field(default_factory=dict)
    """They have batches to copy for a move, and wait for the throttle."""
    unreadable: dict[PartitionKey, None] = field(default_factory=dict)
    """Their last read failed. They are tried again with the next reply, which they do not hasten."""
    new_logs: dict[PartitionKey, None] = field(default_factory=dict)
    """The follower has none of their records, and earlier replies had their fill of such; the oldest first."""
    credited: dict[PartitionKey, tuple[int, int]] = field(default_factory=dict)
    """The leader epoch and the bytes appended in it, as of the last throttled read."""
    expected: set[PartitionKey] = field(default_factory=set)
    """New here, and not yet named by the follower. It can name them only in a request, which follows a reply."""
    expected_since: float = 0.0

    def __post_init__(self) -> None:
        self.alarm = Alarm(self._time_is_up)

    def wake(self) -> None:
        """Lets the next reply go, if it is time."""
        if self.owed and not (ready := self.owed[0].ready).done():
            may_go = self.unsent_bytes >= _AHEAD_BYTES or not self.positions.has_replies_in_flight
            if self.is_overdue or (may_go and (self.urgent or self.new_logs)):
                ready.set_result(None)

    def longest_wait(self, now: float) -> float:
        """For a reply without news."""
        wait = _THROTTLE_SECONDS if self.throttled else _MAX_WAIT_SECONDS
        if self.expected and now > self.expected_since + _PROMPTING_SECONDS:
            self.expected.clear()
        return min(wait, max(_FIRST_PROMPT_SECONDS, (now - self.expected_since) / 2)) if self.expected else wait

    def would_continue_with(self, request: pb.ReplicateRequest) -> bool:
        """False for a repeat, and for a late request from an earlier session or process."""
        is_ours = request.session == self.session_id and request.broker_epoch >= self.broker_epoch
        return is_ours and request.sequence >= self.next_sequence

    def end(self) -> None:
        self.ended = True
        self.alarm.close()
        for owed in self.owed:
            if not owed.ready.done():
                owed.ready.set_result(None)

    def _time_is_up(self) -> None:
        if self.positions.has_replies_in_flight:
            self.end()
        else:
            self.is_overdue = True
            self.wake()


class OwedReply(NamedTuple):
    session: _Session
    sequence: int
    ready: asyncio.Future[None]

    def expect_no_more_requests(self) -> None:
        """Replies that wait for a confirmation would wait in vain."""
        if len(self.session.owed) > 1 or self.session.positions.has_replies_in_flight:
            self.session.end()


class FollowerSessions:
    def __init__(
        self, env: Environment, leaders: Mapping[PartitionKey, LeaderReplica], image: Callable[[], Image]
    ) -> None:
        self._env = env
        self._leaders = leaders
        self._image = image
        self._sessions: dict[int, _Session] = {}
        self._throttle = Throttle(env.now())

    async def accept(self, request: pb.ReplicateRequest) -> OwedReply | None:
        """Takes in the positions. None means that the session is lost. Pass the result to `answer`."""
        owed = await self._accept(request)
        session = self._sessions.get(request.follower)
        if owed is None and session is not None and session.would_continue_with(request):
            session.end()  # Replies go in order, so the refusal would wait behind those that are owed.
        return owed

    async def _accept(self, request: pb.ReplicateRequest) -> OwedReply | None:
        session = self._session_for(request)
        if session is None:
            return None
        if request.sequence != session.next_sequence:  # It may have overtaken another, on a change of connection.
            await session.accepted.until(
                lambda: session.next_sequence >= request.sequence, self._env.now() + _OVERTAKING_SECONDS
            )
        applied = request.replies_applied if request.HasField("replies_applied") else request.sequence
        is_in_window = len(session.owed) < WINDOW and applied <= request.sequence - len(session.owed)
        if session.ended or request.sequence != session.next_sequence or not is_in_window:
            return None
        session.next_sequence += 1
        session.accepted.notify()
        for key in session.positions.report(applied, request.positions):
            self._check_position(session, key)
        if not session.positions.has_replies_in_flight:
            now = self._env.now()
            session.alarm.set(now + min(request.max_wait_ms / 1000, session.longest_wait(now)))
        session.owed.append(OwedReply(session, request.sequence, asyncio.get_running_loop().create_future()))
        session.wake()
        return session.owed[-1]

    async def answer(self, owed: OwedReply | None) -> ReplicateReply:
        if owed is None:
            return ReplicateReply.session_lost()
        session = owed.session
        try:
            await owed.ready
            if session.ended:
                return ReplicateReply.session_lost()
            reply = await self._respond(session)
        except asyncio.CancelledError:
            session.end()
            raise
        session.owed.popleft()
        session.wake()
        if not owed.sequence:
            reply.response.window = WINDOW
        return reply

    def end_all(self) -> None:
        for session in self._sessions.values():
            session.end()

    def appended(self, key: PartitionKey, size: int) -> None:
        for session in self._sessions.values():
            if key in session.positions.known:
                session.urgent[key] = None
                session.unsent_bytes += size
                session.wake()

    def hasten(self, key: PartitionKey) -> None:
        """Has the followers told of the partition now, though it has no new batch."""
        self.appended(key, 0)

    def offsets_moved(self, key: PartitionKey) -> None:
        for session in self._sessions.values():
            if key in session.positions.known:
                session.stale[key] = None

    def began_leading(self, key: PartitionKey) -> None:
        """Followers that heard of the election, or of a move, before we did have been waiting."""
        replicas, now = self._leaders[key].leadership.partition.replicas, self._env.now()
        for session in self._sessions.values():
            if session.follower in replicas and not session.ended:
                session.expected.add(key)
                session.expected_since = now
            self._check_position(session, key)
            if key in session.expected and not session.positions.has_replies_in_flight:
                session.alarm.set(now)
            session.wake()

    def _session_for(self, request: pb.ReplicateRequest) -> _Session | None:
        broker = self._image().brokers.get(request.follower)
        if broker is None or request.broker_epoch < broker.epoch:
            return None
        session = self._sessions.get(request.follower)
        asked = (request.broker_epoch, request.session)
        if request.sequence == 0 and (session is None or asked > (session.broker_epoch, session.session_id)):
            self._sessions[request.follower] = _Session(request.follower, *asked)
            if session is not None:
                session.end()
            return self._sessions[request.follower]
        return session if session is not None and asked == (session.broker_epoch, session.session_id) else None

    def _match(self, session: _Session, key: PartitionKey) -> tuple[LeaderReplica, Position] | None:
        leader, position = self._leaders.get(key), session.positions.known.get(key)
        if leader is None or position is None or position.leader_epoch != leader.epoch:
            return None
        return (leader, position) if session.follower in leader.leadership.partition.replicas else None

    def _check_position(self, session: _Session, key: PartitionKey) -> None:
        if (match := self._match(session, key)) is None:
            return
        leader, position = match
        session.expected.discard(key)
        if position.offset >= leader.log.start_offset:
            position.divergence = find_divergence(leader.log, position.offset, position.last_epoch)
            if position.divergence is None:
                leader.on_fetch(session.follower, session.broker_epoch, position.offset, position.saved_start)
            else:
                position.send_from = position.offset
        behind = position.send_from != leader.log.end_offset or leader.leadership.awaits_start(session.follower)
        if position.divergence is not None or behind:
            session.urgent[key] = None
        else:
            session.stale[key] = None

    def _allowance(self, session: _Session, leader: LeaderReplica) -> int | None:
        """The bytes that the throttle lets through now; None if it does not apply."""
        rate, now = self._image().move_throttle, self._env.now()
        if not rate or not leader.leadership.is_copying(session.follower, leader.log.end_offset, now):
            return None
        epoch, credited = session.credited.get(leader.key, (-1, 0))
        if epoch == leader.epoch:
            self._throttle.credit(leader.bytes_appended - credited)
        session.credited[leader.key] = (leader.epoch, leader.bytes_appended)
        return self._throttle.available(rate, now)

    async def _respond(self, session: _Session) -> ReplicateReply:
        response = pb.ReplicateResponse()
        payloads: list[bytes] = []
        now, room = self._env.now(), _RESPONSE_BYTES
        session.positions.begin_reply()
        session.alarm.set(now + _ABANDONED_SECONDS)
        session.unsent_bytes, session.is_overdue = 0, False
        _ration_new_logs(session)
        if session.throttled or session.unreadable:
            session.urgent |= session.throttled | session.unreadable
            session.throttled.clear()
            session.unreadable.clear()
        for key in list(session.urgent):
            if room <= 0:
                session.unsent_bytes += _AHEAD_BYTES
                break
            session.urgent.pop(key, None)
            session.stale.pop(key, None)
            if (match := self._match(session, key)) is None:
                continue
            leader, position = match
            log, batches, offset = leader.log, b"", position.send_from
            if position.divergence is None and offset >= log.start_offset:
                allowance = self._allowance(session, leader)
                if allowance is not None and allowance <= 0:
                    session.throttled[key] = None
                    continue
                max_bytes = min(room, allowance or room, _PARTITION_BYTES)
                try:
                    try:
                        batches, next_offset = leader.read_for_follower(offset, max_bytes)
                    except NotCached:
                        if self._env.now() > now + _COLD_READS_SECONDS:
                            session.urgent[key] = None
                            continue
                        batches = await log.read_from_disk(offset, max_bytes, log.end_offset)
                        # The log may have been cut and written again since, or the follower may want other batches.
                        if leader.resigned or session.positions.known.get(key) is not position:
                            continue
                        next_offset = offset_after(batches, offset)
                except Fault:
                    session.unreadable[key] = None  # The log has reported it.
                    continue
                if allowance is not None:
                    self._throttle.spend(len(batches))
            room -= len(batches)
            _add_update(response, session.follower, leader, position, batches)
            payloads.append(batches)
            if position.divergence is not None:
                del session.positions.known[key]
            elif batches:
                session.positions.note_batches(key, position, next_offset)
                if next_offset < log.end_offset and allowance is None:
                    session.urgent[key] = None
                    session.unsent_bytes += len(batches)
        if payloads and now < session.offsets_sent_at + _OFFSETS_SECONDS:
            return ReplicateReply(response, payloads)
        session.offsets_sent_at = now
        for key in session.stale:
            if (
                key not in session.urgent
                and key not in session.throttled
                and key not in session.new_logs
                and (match := self._match(session, key)) is not None
            ):
                _add_update(response, session.follower, *match, b"")
                payloads.append(b"")
        session.stale.clear()
        return ReplicateReply(response, payloads)


def _ration_new_logs(session: _Session) -> None:
    """Leaves only a few of them among the urgent, where they keep their places. The others wait for later replies."""
    if len(session.urgent) <= _NEW_LOGS_PER_REPLY and not session.new_logs:
        return
    new = [key for key in session.urgent if (position := session.positions.known.get(key)) and not position.send_from]
    for key in new[_NEW_LOGS_PER_REPLY:]:
        session.new_logs[key] = session.urgent.pop(key)
    for key in list(islice(session.new_logs, max(0, _NEW_LOGS_PER_REPLY - len(new)))):
        session.urgent[key] = session.new_logs.pop(key)


def _add_update(
    response: pb.ReplicateResponse, follower: int, leader: LeaderReplica, position: Position, batches: bytes
) -> None:
    log = leader.log
    response.updates.add(
        topic_id=leader.key[0],
        partition=leader.key[1],
        leader_epoch=position.leader_epoch,
        offset=position.send_from,
        batch_bytes=len(batches),
        high_watermark=log.high_watermark,
        log_start_offset=log.start_offset,
        # A log that lost its state assumes the most, and that must not make a complete follower start again.
        purged_below=min(log.purged_below, log.high_watermark),
        divergence=position.divergence,
        written_ms=log.written_ms(position.send_from, batches) if batches else 0,
        save_start=leader.leadership.awaits_start(follower),
    )
