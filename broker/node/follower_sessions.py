"""The leader's side of `Replicate`: one session for each follower, across all partitions.

A session remembers the follower's positions, so that the work of a request grows with what has changed and not with
the number of partitions. A position counts as progress only in the leader epoch that it names, and only if the
follower's log agrees with ours up to there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from skidway.broker.node.environment import Environment
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.waiting import Signal
from skidway.broker.replication.following import find_divergence
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.replication.throttle import Throttle
from skidway.broker.storage.log import NotCached
from skidway.coordinator.metadata.image import Image, PartitionKey
from skidway.v1 import replication_pb2 as pb
from skidway.wire.errors import Fault

_RESPONSE_BYTES = 4 * 1024 * 1024
_PARTITION_BYTES = 2 * 1024 * 1024
_MAX_WAIT_SECONDS = 5.0
_THROTTLE_SECONDS = 0.02
_COLD_READS_SECONDS = 0.05  # How long reads from the disk may hold up the rest of a reply.
_NEW_LOGS_PER_REPLY = 64  # The follower makes a directory and a file for each, while the session's other logs wait.


@dataclass(slots=True)
class _Position:
    leader_epoch: int
    offset: int
    last_epoch: int
    saved_start: int | None
    divergence: pb.Divergence | None = None


@dataclass(slots=True)
class _Session:
    follower: int
    broker_epoch: int
    session_id: int
    sequence: int = -1
    positions: dict[PartitionKey, _Position] = field(default_factory=dict)
    """Those not yet answered with batches or a divergence."""
    urgent: dict[PartitionKey, None] = field(default_factory=dict)
    """Worth a reply of their own; the one that has waited longest first."""
    stale: dict[PartitionKey, None] = field(default_factory=dict)
    """Their offsets have moved, which can wait for the next reply."""
    throttled: dict[PartitionKey, None] = field(default_factory=dict)
    """They have batches to copy for a move, and wait for the throttle."""
    unreadable: dict[PartitionKey, None] = field(default_factory=dict)
    """Their last read failed. They are tried again with the next reply, which they do not hasten."""
    new_logs: dict[PartitionKey, None] = field(default_factory=dict)
    """The follower has none of their records, and earlier replies had their fill of such; the oldest first."""
    credited: dict[PartitionKey, tuple[int, int]] = field(default_factory=dict)
    """The leader epoch and the bytes appended in it, as of the last throttled read."""
    signal: Signal = field(default_factory=Signal)


class FollowerSessions:
    def __init__(
        self, env: Environment, leaders: Mapping[PartitionKey, LeaderReplica], image: Callable[[], Image]
    ) -> None:
        self._env = env
        self._leaders = leaders
        self._image = image
        self._sessions: dict[int, _Session] = {}
        self._throttle = Throttle(env.now())

    async def serve(self, request: pb.ReplicateRequest) -> ReplicateReply:
        session = self._session_for(request)
        if session is None:
            return ReplicateReply.session_lost()
        session.sequence = request.sequence
        for sent in request.positions:
            key = (sent.topic_id, sent.partition)
            saved_start = sent.saved_start_offset if sent.HasField("saved_start_offset") else None
            session.positions[key] = _Position(sent.leader_epoch, sent.offset, sent.last_epoch, saved_start)
            self._check_position(session, key)
        deadline = self._env.now() + min(request.max_wait_ms / 1000, _MAX_WAIT_SECONDS)
        if session.throttled:
            deadline = min(deadline, self._env.now() + _THROTTLE_SECONDS)
        await session.signal.until(
            lambda: session.urgent or session.new_logs or self._sessions[session.follower] is not session, deadline
        )
        if self._sessions[session.follower] is not session:
            return ReplicateReply.session_lost()
        return await self._respond(session)

    def appended(self, key: PartitionKey) -> None:
        for session in self._sessions.values():
            if key in session.positions:
                session.urgent[key] = None
                session.signal.notify()

    def offsets_moved(self, key: PartitionKey) -> None:
        for session in self._sessions.values():
            if key in session.positions:
                session.stale[key] = None

    def began_leading(self, key: PartitionKey) -> None:
        """Followers that heard of the election, or of a move, before we did have been waiting."""
        for session in self._sessions.values():
            self._check_position(session, key)

    def _session_for(self, request: pb.ReplicateRequest) -> _Session | None:
        broker = self._image().brokers.get(request.follower)
        if broker is None or request.broker_epoch < broker.epoch:
            return None
        session = self._sessions.get(request.follower)
        asked = (request.broker_epoch, request.session)
        if request.sequence == 0 and (session is None or asked > (session.broker_epoch, session.session_id)):
            self._sessions[request.follower] = _Session(request.follower, *asked)
            if session is not None:
                session.signal.notify()
            return self._sessions[request.follower]
        if (
            session is not None
            and asked == (session.broker_epoch, session.session_id)
            and request.sequence == session.sequence + 1
        ):
            return session
        return None

    def _match(self, session: _Session, key: PartitionKey) -> tuple[LeaderReplica, _Position] | None:
        leader, position = self._leaders.get(key), session.positions.get(key)
        if leader is None or position is None or position.leader_epoch != leader.epoch:
            return None
        return (leader, position) if session.follower in leader.leadership.partition.replicas else None

    def _check_position(self, session: _Session, key: PartitionKey) -> None:
        if (match := self._match(session, key)) is None:
            return
        leader, position = match
        if position.offset >= leader.log.start_offset:
            position.divergence = find_divergence(leader.log, position.offset, position.last_epoch)
            if position.divergence is None:
                leader.on_fetch(session.follower, session.broker_epoch, position.offset, position.saved_start)
        behind = position.offset != leader.log.end_offset or leader.leadership.awaits_start(session.follower)
        if position.divergence is not None or behind:
            session.urgent[key] = None
            session.signal.notify()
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
        room, cold_until = _RESPONSE_BYTES, self._env.now() + _COLD_READS_SECONDS
        _ration_new_logs(session)
        session.urgent |= session.throttled | session.unreadable
        session.throttled.clear()
        session.unreadable.clear()
        for key in list(session.urgent):
            if room <= 0:
                break
            session.urgent.pop(key, None)
            session.stale.pop(key, None)
            if (match := self._match(session, key)) is None:
                continue
            leader, position = match
            log, batches = leader.log, b""
            if position.divergence is None and position.offset >= log.start_offset:
                allowance = self._allowance(session, leader)
                if allowance is not None and allowance <= 0:
                    session.throttled[key] = None
                    continue
                wanted = (position.offset, min(room, allowance or room, _PARTITION_BYTES), log.end_offset)
                try:
                    try:
                        batches = log.read(*wanted)
                    except NotCached:
                        if self._env.now() > cold_until:
                            session.urgent[key] = None
                            continue
                        batches = await log.read_from_disk(*wanted)
                        if leader.resigned:  # The log may have been cut and written again since.
                            continue
                except Fault:
                    session.unreadable[key] = None  # The log has reported it.
                    continue
                if allowance is not None:
                    self._throttle.spend(len(batches))
            room -= len(batches)
            _add_update(response, session.follower, leader, position, batches)
            payloads.append(batches)
            if batches or position.divergence is not None:
                del session.positions[key]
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
    new = [key for key in session.urgent if (position := session.positions.get(key)) and not position.offset]
    for key in new[_NEW_LOGS_PER_REPLY:]:
        session.new_logs[key] = session.urgent.pop(key)
    for key in list(islice(session.new_logs, max(0, _NEW_LOGS_PER_REPLY - len(new)))):
        session.urgent[key] = session.new_logs.pop(key)


def _add_update(
    response: pb.ReplicateResponse, follower: int, leader: LeaderReplica, position: _Position, batches: bytes
) -> None:
    log = leader.log
    response.updates.add(
        topic_id=leader.key[0],
        partition=leader.key[1],
        leader_epoch=position.leader_epoch,
        offset=position.offset,
        batch_bytes=len(batches),
        high_watermark=log.high_watermark,
        log_start_offset=log.start_offset,
        # A log that lost its state assumes the most, and that must not make a complete follower start again.
        purged_below=min(log.purged_below, log.high_watermark),
        divergence=position.divergence,
        written_ms=log.written_ms(position.offset, batches) if batches else 0,
        save_start=leader.leadership.awaits_start(follower),
    )
