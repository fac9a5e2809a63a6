"""When the cluster's feature level rises, and what a feature that needs it is told until then.

What a broker knows is read from its heartbeats and never stored, because a voter of the first release would drop it
from its snapshots. A broker that is down holds the level back: it may be on its way to the release before.
"""

from __future__ import annotations

from dataclasses import replace

from skidway.coordinator.controller.sessions import Session, Sessions
from skidway.coordinator.metadata.image import BrokerState, Image
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from skidway.wire.errors import Code, Fault


def known_level(session: Session) -> int:
    return max(FIRST_LEVEL, session.status.known_level)


def common_level(image: Image, sessions: Sessions, now: float) -> int:
    """The highest level that every node of a new cluster knows."""
    nodes = {*image.brokers, *sessions.heard(now)}
    return min(known_level(session) if (session := sessions.get(node)) else FIRST_LEVEL for node in nodes)


def awaited(image: Image, sessions: Sessions, level: int, now: float) -> dict[int, str]:
    """The nodes that keep the cluster below `level`, each with the reason. One that is only joining counts too."""
    reasons = {}
    for node in sorted({*image.brokers, *sessions.heard(now)}):
        broker, session = image.brokers.get(node), sessions.get(node)
        if session is None or session.ended or sessions.is_silent(node, now):
            if broker is not None:
                reasons[node] = "is down: start it or, if it is not a voter, drain it"
        elif known_level(session) < level:
            reasons[node] = "runs an earlier release: upgrade it"
        elif broker is None or broker.incarnation != session.incarnation or broker.state is not BrokerState.LIVE:
            reasons[node] = "is not live yet"
        elif session.status.stopping:
            reasons[node] = "is stopping"
    return reasons


def raise_level(image: Image, sessions: Sessions, now: float) -> Image:
    level = image.feature_level + 1
    return image if awaited(image, sessions, level, now) else replace(image, feature_level=level)


def require_level(image: Image, sessions: Sessions, level: int, feature: str, now: float) -> None:
    """Refuse `feature`, which is named as in "<feature> needs feature level 2", unless the cluster has the level."""
    if image.feature_level < level:
        waits = "; ".join(f"broker {node} {why}" for node, why in awaited(image, sessions, level, now).items())
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"{feature} needs feature level {level}, and the cluster is at level {image.feature_level}. It rises once "
            f"every broker is upgraded and live: {waits or 'all are, so try again in a moment'}",
        )
