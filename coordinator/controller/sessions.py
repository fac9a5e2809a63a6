"""What one node knows of the others' processes: who was last heard when, and whose port refuses connections.

Every node keeps this, not only the controller, so a new controller can act at once on what it has already seen.
A refusal is reason enough to replace a node, which is always safe. It is no proof of death: a firewall refuses too.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from skidway.internal.v1 import peer_pb2 as pb

SESSION_TIMEOUT = 3.0
"""Seconds of silence after which a broker is fenced."""

_CONTEST_SECONDS = 1.0
_ECHO_SECONDS = 0.5
"""How old the echo in a heartbeat may be when all is well: each side sends one four times a second."""


@dataclass(slots=True)
class Session:
    incarnation: str
    heard_at: float
    confirmed_at: float
    """When it last showed that it hears this node too."""
    status: pb.Status = field(default_factory=pb.Status)
    ended: bool = False
    """Its port has refused a connection since it was last heard."""
    rival: tuple[str, float] | None = None
    """Another process that claims the node id, and since when."""


class Sessions:
    def __init__(self, node_id: int, now: float) -> None:
        self._node_id = node_id
        self._started_at = now
        self._sessions: dict[int, Session] = {}
        self._refusing: set[int] = set()

    def get(self, node: int) -> Session | None:
        return self._sessions.get(node)

    def nodes(self) -> list[int]:
        return sorted(self._sessions)

    def admit(self, node: int, incarnation: str, now: float) -> bool:
        """Note a message, and say whether to heed it. One process holds a node id until it dies or falls silent."""
        session = self._sessions.get(node)
        if session is not None and session.incarnation == incarnation:
            session.heard_at, session.ended = now, False
        elif session is None or session.ended or now - session.heard_at > SESSION_TIMEOUT:
            self._sessions[node] = Session(incarnation, heard_at=now, confirmed_at=now)
            self._refusing.discard(node)  # That was the process before it, perhaps at another address.
        else:
            if session.rival is None or session.rival[0] != incarnation:
                session.rival = (incarnation, now)
            return False
        return True

    def is_duplicate(self, node: int, incarnation: str) -> bool:
        """Whether the holder of the node id has answered a heartbeat sent well after this other process appeared.

        Hearing from it is not enough: a dead process's messages may still be arriving.
        """
        session = self._sessions[node]
        if session.rival is None or session.rival[0] != incarnation:
            return False
        return session.rival[1] + _CONTEST_SECONDS < session.status.echoes.get(self._node_id, 0) <= session.heard_at

    def record(self, node: int, status: pb.Status, now: float) -> None:
        """Keep the status of a process that `admit` has passed."""
        session = self._sessions[node]
        if status.sequence > session.status.sequence:
            session.status = status
            if self._node_id in status.hears:
                # A node that has gone deaf lists us in `hears` for a whole session more, but its echo stands still.
                echo = status.echoes.get(self._node_id, now) if node != self._node_id else now
                session.confirmed_at = max(session.confirmed_at, min(now, echo + _ECHO_SECONDS))

    def refused(self, node: int) -> None:
        self._refusing.add(node)
        if node in self._sessions:
            self._sessions[node].ended = True

    def connected(self, node: int) -> None:
        self._refusing.discard(node)

    def is_refusing(self, node: int) -> bool:
        return node in self._refusing

    def is_silent(self, node: int, now: float) -> bool:
        session = self._sessions.get(node)
        return now - (session.confirmed_at if session else self._started_at) > SESSION_TIMEOUT

    def heard(self, now: float) -> list[int]:
        return [node for node in self.nodes() if now - self._sessions[node].heard_at <= SESSION_TIMEOUT]

    def echoes(self, now: float) -> dict[int, float]:
        statuses = {node: self._sessions[node].status for node in self.heard(now)}
        return {node: status.sent_at for node, status in statuses.items() if status.sequence}
