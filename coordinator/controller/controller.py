"""One term of office: from the image, the sessions and the time, the next image.

Nothing decided here counts until Raft has committed it on top of the very version that it was decided on, so a
controller that has been deposed without knowing it can do no harm.
"""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import replace

from skidway.coordinator.controller import (
    access,
    assignments,
    brokers,
    forced_elections,
    mirrors,
    plans,
    topics,
    upgrades,
)
from skidway.coordinator.controller.reports import Reports
from skidway.coordinator.controller.sessions import Sessions
from skidway.coordinator.metadata.changes import change_between, decode_snapshot
from skidway.coordinator.metadata.image import Broker, BrokerState, Image, Outcome
from skidway.coordinator.metadata.levels import LATEST_LEVEL, beyond_level, knows_code
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault

PREFERRED_LEADER_INTERVAL = 5.0
_GRACE = 0.75
"""How long heartbeats get to arrive before silence counts, after taking office or after a stall of our own."""
_MAX_WAITING_REQUESTS = 1000
_REQUESTS_PER_CHANGE = 16


class Controller:
    def __init__(
        self, node_id: int, voters: Mapping[int, str], sessions: Sessions, rng: random.Random, now: float
    ) -> None:
        self._node_id = node_id
        self._voters = voters
        self._sessions = sessions
        self._rng = rng
        self._requests: dict[str, pb.Request] = {}
        self._unclean_elections = forced_elections.UncleanElections()
        self._decided_at = now
        self._patient_until = now + _GRACE
        self._prefer_at = now + PREFERRED_LEADER_INTERVAL

    def submit(self, request: pb.Request) -> None:
        """Queue a request. Its sender repeats it until the outcome shows, so one that finds no room can be dropped."""
        if len(self._requests) < _MAX_WAITING_REQUESTS:
            self._requests.setdefault(request.id, request)

    def decide(self, image: Image, now: float) -> Image | None:
        """The next image, or None if all is as it should be. Call it several times a second."""
        if now - self._decided_at > _GRACE:
            self._patient_until = now + _GRACE
        self._decided_at = now

        if not image.cluster_id:
            return self._found(now)
        new = image
        for node in sorted({*new.brokers, *self._sessions.nodes()}):
            new = self._review_broker(new, node, now)
        if new.feature_level < LATEST_LEVEL:
            new = upgrades.raise_level(new, self._sessions, now)
        reports = Reports(new, self._sessions)
        if reports or new is not image:
            new = new.map_partitions(reports.settle)
        if new is not image and (relieved := brokers.hand_over_the_rest(new)) is not new:
            new = relieved.map_partitions(reports.settle)
        if now >= self._prefer_at:
            self._prefer_at = now + PREFERRED_LEADER_INTERVAL
            new = plans.grow_internal_topics(new.map_partitions(reports.prefer))
            new = self._unclean_elections.review(new, reports)
        for request_id in list(self._requests)[:_REQUESTS_PER_CHANGE]:
            request = self._requests.pop(request_id)
            if request_id not in new.outcomes:
                new = self._answer(new, request, reports, now)
        if new is not image and new.moving():
            new = new.map_partitions(reports.finish_move)
        new = brokers.remove_drained(new, self._gone(new, now))
        return None if new is image else replace(new, version=image.version + 1)

    def _found(self, now: float) -> Image | None:
        """The first image: a new cluster's, or that of an old one whose voters were changed while it was stopped."""
        sessions = [self._sessions.get(node) for node in sorted(self._voters)]
        statuses = [session.status for session in sessions if session is not None and session.status.sequence]
        seeds = [decode_snapshot(status.seed) for status in statuses if status.HasField("seed")]
        old = max(seeds, key=lambda seed: seed.version, default=Image(cluster_id=self._random_id()))
        if len(statuses) < len(self._voters) or not old.cluster_id:
            return None
        members = {node: Broker(node, address) for node, address in self._voters.items()} | dict(old.brokers)
        first = replace(old, version=old.version + 1, brokers=dict(sorted(members.items())))
        if old.version:
            too_old = any(session and upgrades.known_level(session) < old.feature_level for session in sessions)
            return None if too_old else first
        return replace(first, feature_level=min(LATEST_LEVEL, upgrades.common_level(first, self._sessions, now)))

    def _gone(self, image: Image, now: float) -> list[int]:
        """The brokers without a vote that have been down for a while."""
        fenced = [n for n, broker in image.brokers.items() if broker.state is BrokerState.FENCED]
        return [n for n in fenced if n not in self._voters and self._sessions.is_silent(n, now)]

    def _review_broker(self, image: Image, node: int, now: float) -> Image:
        broker = image.brokers.get(node)
        session = self._sessions.get(node)
        refusing, silent = self._sessions.is_refusing(node), self._sessions.is_silent(node, now)
        if session is not None and (broker is None or broker.incarnation != session.incarnation):
            # Naming the epoch to be replaced keeps a dead process's late heartbeat from ousting its successor.
            status = session.status
            current = status.version > 0 and status.known_epoch == (broker.epoch if broker else 0)
            # One that is too old may have been heard while the level was rising. It is about to be rejected.
            too_old = upgrades.known_level(session) < image.feature_level
            if current and not (refusing or silent or status.stopping or too_old):
                return brokers.register(image, node, session, epoch=image.version + 1)
            session, refusing = None, True
        if broker is None:
            return image
        if broker.state is BrokerState.FENCED:
            if session is None or session.ended or refusing or silent or session.status.stopping:
                return image
            informed = session.status.version >= broker.epoch and self._node_id in session.status.hears
            return brokers.unfence(image, broker) if informed else image
        if refusing or (silent and now >= self._patient_until):
            return brokers.fence(image, broker)
        if session is not None and session.status.stopping and broker.state is BrokerState.LIVE:
            return brokers.relieve(image, broker)
        if session is not None and not session.status.stopping and broker.state is BrokerState.STOPPING:
            return brokers.unfence(image, broker)  # It had stepped aside, and its disk works again.
        return image

    def _answer(self, image: Image, request: pb.Request, reports: Reports, now: float) -> Image:
        """A refusal is committed like a change, because only a commit proves that it was judged on current metadata."""
        try:
            changed, number = self._carry_out(image, request, reports)
            if image.feature_level < LATEST_LEVEL and (part := beyond_level(change_between(image, changed))):
                upgrades.require_level(image, self._sessions, image.feature_level + 1, part, now)
            image, outcome = changed, Outcome(number=number)
        except Fault as fault:
            code = fault.code if knows_code(image.feature_level, fault.code) else Code.INVALID_ARGUMENT
            outcome = Outcome(code, fault.message)
        return replace(image, outcomes={**image.outcomes, request.id: outcome})

    def _carry_out(self, image: Image, request: pb.Request, reports: Reports) -> tuple[Image, int]:
        match request.WhichOneof("kind"):
            case "create_topic":
                if request.create_topic.if_missing and request.create_topic.name in image.topics:
                    return image, 0
                created = topics.create_topic(image, request.create_topic, self._random_id())
                return (image if request.create_topic.dry_run else created), 1
            case "alter_topic":
                altered = topics.alter_topic(image, request.alter_topic)
                return (image if request.alter_topic.dry_run else altered), 0
            case "delete_topic":
                return topics.delete_topic(image, request.delete_topic), 0
            case "mirror_topic":
                return mirrors.mirror_topic(image, request.mirror_topic, self._random_id())
            case "promote_topic":
                return mirrors.promote_topic(image, request.promote_topic)
            case "allocate_producer_ids":
                first = image.next_producer_id
                return replace(image, next_producer_id=first + request.allocate_producer_ids.count), first
            case "move":
                planned = plans.carry_out(image, request.move)
                return planned, max(0, len(image.moving()) - len(planned.moving()))
            case "reassign":
                return assignments.reassign(image, request.reassign), 0
            case "set_throttle":
                return plans.set_standing_throttle(image, request.set_throttle.rate), 0
            case "elect_leaders":
                return forced_elections.elect_named(image, request.elect_leaders, reports), 0
            case "change_user":
                return access.change_user(image, request.change_user), 0
            case "force_election":
                return forced_elections.force_one(image, request.force_election, reports)
            case "force_elections":
                return forced_elections.force_all(image, request.force_elections, reports), 0
        raise Fault(Code.INVALID_ARGUMENT, "the controller does not know this request: upgrade every broker first")

    def _random_id(self) -> str:
        return f"{self._rng.getrandbits(128):032x}"
