"""This node's place in the cluster: its heartbeats, its copy of the metadata, and its requests to the controller.

Metadata replayed from disk may be old. So the node counts as registered, and acts on the metadata, only once the image
names this very process, which no image from before its start can do.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Protocol

import structlog

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.node.clock import Clock
from skidway.broker.node.environment import Environment
from skidway.broker.node.lease import Lease
from skidway.broker.node.peers import Peers
from skidway.broker.node.voter import Voter
from skidway.broker.node.waiting import Signal
from skidway.broker.version import VERSION
from skidway.coordinator.controller.sessions import SESSION_TIMEOUT
from skidway.coordinator.metadata.changes import decode_snapshot, encode_snapshot
from skidway.coordinator.metadata.image import BrokerState, Image, Outcome, Topic
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault

HEARTBEAT_SECONDS = 0.25
_HANDOVER_SECONDS = 8.0
_STEP_DOWN_SECONDS = 1.0
_LAPSE_SECONDS = 0.5
_CUT_OFF_WAIT_SECONDS = 1.0
_REMINDER_SECONDS = 5.0
_NO_EPOCH = -1  # It matches no registration, so the controller makes none.

log = structlog.get_logger()


class Member(Protocol):
    """The rest of the node, as its membership sees it."""

    def joined(self, cluster_id: str) -> None: ...
    def may_register(self) -> bool: ...
    def review_disk(self) -> None: ...
    def apply(self, image: Image) -> None: ...
    def report(self, status: pb.Status) -> None: ...
    def traffic(self) -> pb.Traffic: ...
    def wellbeing(self) -> pb.Wellbeing: ...
    def guard(self, function: Callable[..., None], *arguments: object) -> None: ...


class Membership:
    def __init__(self, config: NodeConfig, env: Environment, member: Member, clock: Clock) -> None:
        self.image = Image()
        self.epoch = 0
        """This process's broker epoch; 0 until it is registered."""
        self.changed = Signal()
        """Notified for a new image, a new controller, or news of a peer."""
        self.peers = Peers(config, env, lambda: self.image)
        self.lease = Lease(config, self.peers.sessions)
        self.voter: Voter | None = None
        self.seed: bytes | None = None
        """See `Status.seed`."""
        self.disk_trouble = pb.DISK_TROUBLE_UNSPECIFIED
        self.steps_aside = False
        """The node asks to be relieved of its partitions, as if it were stopping, because of its disk."""
        self._config = config
        self._env = env
        self._member = member
        self.clock = clock
        self._probed_at = -math.inf
        self._clean_epoch = 0
        self.is_leaving = False
        self._sequence = 0
        self._beat_due = False
        self._snapshots_sent: dict[int, tuple[int, float]] = {}

    def start(self, cluster_id: str, clean_epoch: int, *, may_found: bool) -> None:
        self.peers.cluster_id, self._clean_epoch = cluster_id, clean_epoch
        self._env.network.watch(self)
        if self._config.is_voter:
            self.voter = Voter(self._config, self._env, self.peers, self, self._member.guard, may_found=may_found)

    @property
    def state(self) -> BrokerState:
        return self.image.brokers[self._config.node_id].state if self.epoch else BrokerState.FENCED

    @property
    def has_lease(self) -> bool:
        return self._env.now() <= self.lease.expires_at

    @property
    def is_cut_off(self) -> bool:
        """A lease that has lapsed only for a moment, as it may while new metadata is on its way, does not count."""
        return self.epoch > 0 and self._env.now() > self.lease.expires_at + _LAPSE_SECONDS

    @property
    def is_current(self) -> bool:
        """Whether the image can be trusted to have every topic: creating one waits for the live brokers alone."""
        return self.state is BrokerState.LIVE and self.has_lease

    def topic(self, name: str) -> Topic:
        if name not in self.image.topics and not self.is_current:
            raise Fault(
                Code.UNAVAILABLE,
                f"node {self._config.node_id} is not in touch with its cluster, and knows of no topic {name[:300]!r}",
            )
        return self.image.topic(name)

    @property
    def controller(self) -> int | None:
        # A voter whose disk hangs hears no more from Raft, so it goes by the heartbeats as other brokers do.
        if self.voter is not None and not self.disk_trouble:
            return self.voter.status.leader
        sessions = self.peers.sessions
        claims = [
            (session.status.controller_term, node)
            for node in sessions.heard(self._env.now())
            if (session := sessions.get(node)) and session.status.HasField("controller_term") and not session.ended
        ]
        return max(claims)[1] if claims else None

    def obstacle(self) -> str:
        """Why the metadata may not be moving, in words for a user."""
        heard = {self._config.node_id, *self.peers.sessions.heard(self._env.now())}
        missing = [node for node in self._config.voters if node not in heard or self.peers.sessions.is_refusing(node)]
        if self.controller is not None:
            return f"the controller, node {self.controller}, has not answered"
        if not missing:
            return "the voters have not elected a controller"
        names = ", ".join(f"{node} at {self._config.voters[node]}" for node in missing)
        needed = "a majority of them" if self.peers.cluster_id else "all of them the first time"
        return f"there is no controller: start the voters that do not answer ({names}); it takes {needed}"

    async def run(self) -> None:
        remind_at = self._env.now() + _REMINDER_SECONDS / 2
        while True:
            self._member.guard(self._beat)
            if self.state is BrokerState.FENCED and self._env.now() >= remind_at:
                remind_at = self._env.now() + _REMINDER_SECONDS
                log.warning("waiting to join the cluster", reason=self.obstacle())
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def request(self, request: pb.Request, deadline: float) -> Outcome | None:
        """Repeat a request until its outcome is in this node's image. None if the deadline comes first.

        A node that is cut off gives up early, so that its client has time left to ask another.
        """
        began = self._env.now()
        while request.id not in self.image.outcomes:
            now = self._env.now()
            if now >= deadline or (self.is_cut_off and now >= began + _CUT_OFF_WAIT_SECONDS):
                return None
            controller = self.controller
            if self.voter is not None and controller == self._config.node_id:
                self.voter.submit(request)
            elif controller is not None:
                self.peers.send(controller, pb.LinkRequest(request=request))
            await self.changed.until(lambda: request.id in self.image.outcomes, min(deadline, now + HEARTBEAT_SECONDS))
        return self.image.outcomes[request.id]

    def is_spread(self, version: int) -> bool:
        """Whether every other live broker has put this version of the metadata in force."""
        sessions = self.peers.sessions
        return all(
            (session := sessions.get(node)) is not None and session.status.version >= version
            for node in self.image.live_epochs
            if node != self._config.node_id and not sessions.is_refusing(node)
        )

    async def confirm_lease(self, since: float) -> None:
        """Wait until the voters have confirmed this node's metadata after `since`, or the lease is over.

        A lease alone is not enough to say where a log ends: a node whose port refuses is replaced at once, without
        waiting for its lease to run out. One probe serves everyone who waits.
        """
        while self.lease.confirmed_at < since and self.has_lease and self.image.feature_level >= 2:
            now = self._env.now()
            if self.lease.confirmed_at >= self._probed_at or now - self._probed_at >= HEARTBEAT_SECONDS:
                self._probed_at = now
                for node in self._config.voters.keys() - {self._config.node_id}:
                    self.peers.send(node, pb.LinkRequest(probe=now))
            await self.changed.wait(now + HEARTBEAT_SECONDS)

    async def outlast_leases(self, deadline: float) -> bool:
        """Wait until no broker can hold a lease on metadata older than this node's, not even one that refuses."""
        version, sessions, over_at = self.image.version, self.peers.sessions, self._env.now() + SESSION_TIMEOUT

        def informed() -> bool:
            heard = (sessions.get(node) for node in sessions.heard(self._env.now()) if node != self._config.node_id)
            return all(session is None or session.status.version >= version for session in heard)

        return await self.changed.until(informed, min(deadline, over_at)) or over_at <= deadline

    async def leave(self) -> None:
        """Have this node's partitions and its office handed over. Gives up if no controller is left to do it."""
        self.is_leaving = True
        self.beat_soon()
        deadline = self._env.now() + _HANDOVER_SECONDS
        await self.changed.until(lambda: self.state is not BrokerState.LIVE or not self._has_quorum(), deadline)
        version = self.image.version
        if self.epoch and self._has_quorum():
            await self.changed.until(lambda: self.is_spread(version), min(deadline, self._env.now() + 2))
        if self.voter is not None and any(node in self._config.voters for node in self.image.live_epochs):
            self.voter.raft.step_down()
            if self.controller == self._config.node_id:
                await self.changed.until(
                    lambda: self.controller not in (None, self._config.node_id) or not self._has_quorum(),
                    self._env.now() + _STEP_DOWN_SECONDS,
                )

    def report_disk(self, trouble: pb.DiskTrouble.ValueType, *, steps_aside: bool) -> None:
        if (trouble, steps_aside) != (self.disk_trouble, self.steps_aside):
            self.disk_trouble, self.steps_aside = trouble, steps_aside
            self.beat_soon()

    def beat_soon(self) -> None:
        if not self._beat_due:
            self._beat_due = True
            asyncio.get_running_loop().call_soon(self._member.guard, self._beat)

    def receive(self, message: pb.LinkRequest) -> None:
        if not self.peers.admit(message):
            return
        match message.WhichOneof("body"):
            case "raft" if self.voter is not None:
                self.voter.raft.receive(message.sender, message.raft)
            case "request" if self.voter is not None:
                self.voter.submit(message.request)
            case "snapshot" if self.voter is None or self.disk_trouble:
                self.adopt(decode_snapshot(message.snapshot))
            case "status":
                self._record(message.sender, message.status)
            case "probe":
                echo = pb.Echo(sent_at=message.probe, version=self.image.version)
                self.peers.send(message.sender, pb.LinkRequest(echo=echo))
            case "echo":
                self.lease.note_echo(message.sender, message.incarnation, message.echo)
                self.lease.renew(self.image, self._env.now())
                self.changed.notify()

    def link_refused(self, address: str) -> None:
        for node in self.peers.nodes_at(address):
            self.peers.sessions.refused(node)
            if self.voter is not None and node in self._config.voters:
                self.voter.raft.peer_refused(node)
        self._peers_changed()

    def link_connected(self, address: str) -> None:
        for node in self.peers.nodes_at(address):
            self.peers.sessions.connected(node)
        self.beat_soon()

    def controller_changed(self) -> None:
        self.beat_soon()
        self.changed.notify()

    def adopt(self, image: Image) -> None:
        if image.version <= self.image.version:
            return
        self._member.joined(image.cluster_id)
        self.peers.cluster_id = image.cluster_id
        me = image.brokers.get(self._config.node_id)
        if me is not None and me.incarnation == self.peers.incarnation:
            self.epoch = me.epoch
        elif self.epoch and me is None:
            raise NodeError("this broker was drained, and has been removed from the cluster: start it again to rejoin")
        elif self.epoch:
            raise NodeError(
                f"another process has taken node id {self._config.node_id} while this one was out of reach: "
                "give each broker its own --node-id"
            )
        before, self.image = self.image, image
        self.lease.renew(image, self._env.now())
        if self.epoch:
            if image.feature_level > before.feature_level:
                log.info("feature level rose", feature_level=image.feature_level)
            _log_broker_changes(before, image)
            self._member.apply(image)
        self.beat_soon()
        self.changed.notify()

    def _record(self, node: int, status: pb.Status) -> None:
        session = self.peers.sessions.get(node)
        if session is not None and session.status.sequence == 0:
            self.beat_soon()  # A process that has just started needs to hear from us before it can go live.
        if session is not None and status.sequence > session.status.sequence:
            self.clock.record(node, status)
        self.peers.sessions.record(node, status, self._env.now())
        self._peers_changed()

    def _peers_changed(self) -> None:
        self.lease.renew(self.image, self._env.now())
        if self.voter is not None:
            self.voter.decide_soon()
            self._send_snapshots()
        self.changed.notify()

    def _has_quorum(self) -> bool:
        sessions, now = self.peers.sessions, self._env.now()
        up = [n for n in self._config.voters if not sessions.is_refusing(n) and not sessions.is_silent(n, now)]
        return len(up) >= self._config.majority

    def _beat(self) -> None:
        self._member.review_disk()  # First, so that a node that its disk has held up does not ask to serve again.
        self._beat_due = False
        node_id, now, sessions = self._config.node_id, self._env.now(), self.peers.sessions
        sessions.admit(node_id, self.peers.incarnation, now)
        self._sequence += 1
        me = self.image.brokers.get(node_id)
        brief = pb.Status(
            sequence=self._sequence,
            address=self._config.advertise,
            kafka_address=self._config.kafka_advertise,
            rack=self._config.rack,
            known_level=self.peers.known_level,
            release=VERSION,
            seed=None if self.image.version else self.seed,
            version=self.image.version,
            known_epoch=(me.epoch if me else 0) if self._member.may_register() else _NO_EPOCH,
            clean_epoch=self._clean_epoch,
            stopping=self.is_leaving or self.steps_aside,
            disk_trouble=self.disk_trouble,
            hears=self._heard(now),
            sent_at=now,
            wall_ms=self.clock.own_ms(),
            traffic=self._member.traffic(),
            wellbeing=self._member.wellbeing(),
            echoes=sessions.echoes(now),
            controller_term=self.voter.status.term if self.voter and self.voter.status.leading else None,
        )
        full = pb.Status()
        full.CopyFrom(brief)
        self._member.report(full)
        controller = self.controller
        for node in self.peers.others():
            self.peers.send(node, pb.LinkRequest(status=full if node == controller else brief))
        sessions.record(node_id, full, now)
        self._peers_changed()

    def _heard(self, now: float) -> list[int]:
        sessions = self.peers.sessions
        heard = sessions.heard(now)
        if self.state is BrokerState.STOPPING and not (self.is_leaving or self.steps_aside):
            # A controller of the first release takes a broker back only after fencing it, which it does to a deaf one.
            return [node for node in heard if (session := sessions.get(node)) and session.status.known_level >= 2]
        return heard

    def _send_snapshots(self) -> None:
        """The controller keeps up to date the brokers that are not voters, and voters whose disk may stall their Raft.

        A controller of the first release does not do the latter, so while there can be one, every voter does.
        """
        leading = self.voter is not None and self.voter.status.leading
        if not leading and self.image.feature_level >= 2:
            return
        now, version, snapshot = self._env.now(), self.image.version, b""
        for node in self.peers.sessions.heard(now):
            session = self.peers.sessions.get(node)
            if node == self._config.node_id or session is None or session.status.version >= version:
                continue
            if not (session.status.disk_trouble if node in self._config.voters else leading):
                continue
            sent_version, sent_at = self._snapshots_sent.get(node, (0, now))
            if sent_version < version or now - sent_at > 2 * HEARTBEAT_SECONDS:
                snapshot = snapshot or encode_snapshot(self.image)
                self._snapshots_sent[node] = (version, now)
                self.peers.send(node, pb.LinkRequest(snapshot=snapshot))


def _log_broker_changes(before: Image, after: Image) -> None:
    for node, broker in after.brokers.items():
        if node not in before.brokers or before.brokers[node].state is not broker.state:
            log.info("broker state changed", broker=node, state=broker.state.name.lower())
