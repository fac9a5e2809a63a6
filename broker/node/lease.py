"""Whether this node can trust that its metadata is current, and so that it still leads what the metadata says it leads.

A node that was frozen or cut off may have been replaced. It can acknowledge nothing with acks=all, so no record depends
on this; but it would tell readers that the log ends where it no longer does, and let in users who were deleted.

The lease runs from the time when this node sent a message that a majority of the voters has echoed, so what queued up
in a freeze renews nothing. Voters that refuse connections renew nothing either: they may be dead, or they may be
electing another leader behind a firewall.
"""

from __future__ import annotations

import math

from skidway.broker.config import NodeConfig
from skidway.coordinator.controller.sessions import SESSION_TIMEOUT, Sessions
from skidway.coordinator.metadata.image import Image
from skidway.internal.v1 import peer_pb2 as pb

_CATCH_UP_SECONDS = 0.5
_DISOWN_SECONDS = 2 * SESSION_TIMEOUT


class Lease:
    def __init__(self, config: NodeConfig, sessions: Sessions) -> None:
        self.expires_at = -math.inf
        self.confirmed_at = -math.inf
        """After this time, a majority of the voters had no newer metadata than this node has now."""
        self._config = config
        self._sessions = sessions
        self._behind = (0, math.inf)
        """A newer version that a voter has, and when we heard of it."""
        self._vouched = {node: math.inf if node == config.node_id else -math.inf for node in config.voters}
        self._echoes: dict[int, tuple[str, pb.Echo]] = {}
        """Each voter's last answer to a probe, and the process that gave it."""

    def note_echo(self, node: int, incarnation: str, echo: pb.Echo) -> None:
        if node in self._vouched:
            self._echoes[node] = (incarnation, echo)

    def renew(self, image: Image, now: float) -> None:
        """Call after any news of a peer or of the metadata. `image` is the one in force here."""
        config, version = self._config, image.version
        if self._behind[0] <= version or self._is_disowned(now):
            self._behind = (0, math.inf)
        for node in config.voters:
            if (session := self._sessions.get(node)) is None:
                continue
            status = session.status
            if status.version > version and not self._behind[0]:
                self._behind = (status.version, now)
            self._vouch(node, session.incarnation, status.echoes.get(config.node_id), status.version, image, now)
            if node in self._echoes:
                incarnation, echo = self._echoes[node]
                self._vouch(node, incarnation, echo.sent_at, echo.version, image, now)
        vouched = [-math.inf if self._sessions.is_refusing(node) else at for node, at in self._vouched.items()]
        self.confirmed_at = sorted(vouched)[-config.majority]
        self.expires_at = min(self.confirmed_at + SESSION_TIMEOUT, self._behind[1] + _CATCH_UP_SECONDS)

    def lapsed_voters(self, now: float) -> list[int]:
        """Those that do not keep the lease up."""
        return [n for n, at in self._vouched.items() if now > at + SESSION_TIMEOUT or self._sessions.is_refusing(n)]

    def _vouch(self, node: int, incarnation: str, echo: float | None, version: int, image: Image, now: float) -> None:
        # A voter with newer metadata may know that this node was replaced, so its echo counts only once this node has
        # that version too. One that has restarted may have forgotten such a version, until it has registered again.
        registered = node in image.brokers and image.brokers[node].incarnation == incarnation
        if echo is not None and registered and version <= image.version and self._vouched[node] < echo <= now:
            self._vouched[node] = echo

    def _is_disowned(self, now: float) -> bool:
        """A version that never arrives, and that no voter claims any more, must not stop reads for good."""
        awaited, since = self._behind
        sessions = map(self._sessions.get, self._config.voters)
        return now - since > _DISOWN_SECONDS and all(s is None or s.status.version < awaited for s in sessions)
