"""The leader's side of `Replicate`: one session for each follower, across all partitions.

A session remembers the follower's positions, so that the work of a request grows with what has changed and not with
the number of partitions. A position counts as progress only in the leader epoch that it names, and only if the
follower's log agrees with ours up to there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from skidway.broker.node.environment import Environment
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.waiting import Signal
from skidway.broker.replication.following import find_divergence
from skidway.broker.replication.shipment import Shipment
from skidway.broker.replication.throttle import Throttle
from skidway.coordinator.metadata.image import Image, PartitionKey
from skidway.v1 import replication_pb2 as pb
from skidway.wire.errors import Fault

_RESPONSE_BYTES = 4 * 1024 * 1024
_PARTITION_BYTES = 2 * 1024 * 1024
_MAX_WAIT_SECONDS = 5.0
_THROTTLE_SECONDS = 0.02


@dataclass(slots=True)
class _Position:
    leader_epoch: int
    offset: int
    last_epoch: int
    divergence: pb.Divergence | None = None


@dataclass(slots=True)
class _Feed:
    follower: int
    broker_epoch: int
    session: int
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
    credited: dict[PartitionKey, tuple[int, int]] = field(default_factory=dict)
    """The leader epoch and the bytes appended in it, as of the last throttled read."""
    signal: Signal = field(default_factory=Signal)


class Feeds:
    def __init__(
        self, env: Environment, leaders: Mapping[PartitionKey, LeaderReplica], image: Callable[[], Image]
    ) -> None:
        self._env = env
        self._leaders = leaders
        self._image = image
        self._feeds: dict[int, _Feed] = {}
        self._throttle = Throttle(env.now())

    async def serve(self, request: pb.ReplicateRequest) -> Shipment:
        feed = self._feed_for(request)
        if feed is None:
            return Shipment.session_lost()
        feed.sequence = request.sequence
        for sent in request.positions:
            key = (sent.topic_id, sent.partition)
            feed.positions[key] = _Position(sent.leader_epoch, sent.offset, sent.last_epoch)
            self._weigh(feed, key)
        deadline = self._env.now() + min(request.max_wait_ms / 1000, _MAX_WAIT_SECONDS)
        if feed.throttled:
            deadline = min(deadline, self._env.now() + _THROTTLE_SECONDS)
        await feed.signal.until(lambda: feed.urgent or self._feeds[feed.follower] is not feed, deadline)
        if self._feeds[feed.follower] is not feed:
            return Shipment.session_lost()
        return self._respond(feed)

    def appended(self, key: PartitionKey) -> None:
        for feed in self._feeds.values():
            if key in feed.positions:
                feed.urgent[key] = None
                feed.signal.notify()

    def offsets_moved(self, key: PartitionKey) -> None:
        for feed in self._feeds.values():
            if key in feed.positions:
                feed.stale[key] = None

    def began_leading(self, key: PartitionKey) -> None:
        """Followers that heard of the election, or of a move, before we did have been waiting."""
        for feed in self._feeds.values():
            self._weigh(feed, key)

    def _feed_for(self, request: pb.ReplicateRequest) -> _Feed | None:
        broker = self._image().brokers.get(request.follower)
        if broker is None or request.broker_epoch < broker.epoch:
            return None
        feed = self._feeds.get(request.follower)
        session = (request.broker_epoch, request.session)
        if request.sequence == 0 and (feed is None or session > (feed.broker_epoch, feed.session)):
            self._feeds[request.follower] = _Feed(request.follower, *session)
            if feed is not None:
                feed.signal.notify()
            return self._feeds[request.follower]
        if feed is not None and session == (feed.broker_epoch, feed.session) and request.sequence == feed.sequence + 1:
            return feed
        return None

    def _match(self, feed: _Feed, key: PartitionKey) -> tuple[LeaderReplica, _Position] | None:
        leader, position = self._leaders.get(key), feed.positions.get(key)
        if leader is None or position is None or position.leader_epoch != leader.epoch:
            return None
        return (leader, position) if feed.follower in leader.leadership.partition.replicas else None

    def _weigh(self, feed: _Feed, key: PartitionKey) -> None:
        if (match := self._match(feed, key)) is None:
            return
        leader, position = match
        if position.offset >= leader.log.start_offset:
            position.divergence = find_divergence(leader.log, position.offset, position.last_epoch)
            if position.divergence is None:
                leader.on_fetch(feed.follower, feed.broker_epoch, position.offset)
        if position.divergence is not None or position.offset != leader.log.end_offset:
            feed.urgent[key] = None
            feed.signal.notify()
        else:
            feed.stale[key] = None

    def _allowance(self, feed: _Feed, leader: LeaderReplica) -> int | None:
        """The bytes that the throttle lets through now; None if it does not apply."""
        rate, now = self._image().move_throttle, self._env.now()
        if not rate or not leader.leadership.is_copying(feed.follower, leader.log.end_offset, now):
            return None
        epoch, credited = feed.credited.get(leader.key, (-1, 0))
        if epoch == leader.epoch:
            self._throttle.credit(leader.bytes_appended - credited)
        feed.credited[leader.key] = (leader.epoch, leader.bytes_appended)
        return self._throttle.available(rate, now)

    def _respond(self, feed: _Feed) -> Shipment:
        response = pb.ReplicateResponse()
        shipped: list[bytes] = []
        room = _RESPONSE_BYTES
        feed.urgent |= feed.throttled | feed.unreadable
        feed.throttled.clear()
        feed.unreadable.clear()
        for key in list(feed.urgent):
            if room <= 0:
                break
            del feed.urgent[key]
            feed.stale.pop(key, None)
            if (match := self._match(feed, key)) is None:
                continue
            leader, position = match
            log, batches = leader.log, b""
            if position.divergence is None and position.offset >= log.start_offset:
                allowance = self._allowance(feed, leader)
                if allowance is not None and allowance <= 0:
                    feed.throttled[key] = None
                    continue
                try:
                    batches = log.read(position.offset, min(room, allowance or room, _PARTITION_BYTES), log.end_offset)
                except Fault:
                    feed.unreadable[key] = None  # The log has reported it.
                    continue
                if allowance is not None:
                    self._throttle.spend(len(batches))
            room -= len(batches)
            _add_update(response, leader, position, len(batches))
            shipped.append(batches)
            if batches or position.divergence is not None:
                del feed.positions[key]
        for key in feed.stale:
            if key not in feed.urgent and key not in feed.throttled and (match := self._match(feed, key)) is not None:
                _add_update(response, *match, 0)
                shipped.append(b"")
        feed.stale.clear()
        return Shipment(response, shipped)


def _add_update(response: pb.ReplicateResponse, leader: LeaderReplica, position: _Position, size: int) -> None:
    log = leader.log
    response.updates.add(
        topic_id=leader.key[0],
        partition=leader.key[1],
        leader_epoch=position.leader_epoch,
        offset=position.offset,
        batch_bytes=size,
        high_watermark=log.high_watermark,
        log_start_offset=log.start_offset,
        # A log that lost its state assumes the most, and that must not make a complete follower start again.
        purged_below=min(log.purged_below, log.high_watermark),
        divergence=position.divergence,
    )
