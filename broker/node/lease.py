"""Whether this node can trust that it still leads what its metadata says it leads.

A leader that was frozen or cut off may have been replaced. It can acknowledge nothing with acks=all, so no record
depends on this; but it would tell readers that the log ends where it no longer does. The lease runs from the time when
this node sent a heartbeat that a majority of the voters has echoed, so what queued up in a freeze renews nothing.
"""

from __future__ import annotations

import math

from skidway.broker.config import NodeConfig
from skidway.coordinator.controller.sessions import SESSION_TIMEOUT, Sessions

_CATCH_UP_SECONDS = 0.5
_DISOWN_SECONDS = 2 * SESSION_TIMEOUT


class Lease:
    def __init__(self, config: NodeConfig, sessions: Sessions) -> None:
        self.expires_at = -math.inf
        self._config = config
        self._sessions = sessions
        self._behind = (0, math.inf)
        """A newer version that a voter has, and when we heard of it."""
        self._vouched = {node: math.inf if node == config.node_id else -math.inf for node in config.voters}

    def renew(self, version: int, now: float) -> None:
        """Call after any news of a peer or of the metadata, whose `version` is in force here."""
        config = self._config
        if self._behind[0] <= version or self._is_disowned(now):
            self._behind = (0, math.inf)
        for node in config.voters:
            session = self._sessions.get(node)
            if session is not None and session.status.version > version and not self._behind[0]:
                self._behind = (session.status.version, now)
            # A voter with newer metadata may know that we were replaced, so its echo waits until we have caught up.
            if session is not None and session.status.version <= version:
                echo = session.status.echoes.get(config.node_id, -math.inf)
                if self._vouched[node] < echo <= now:
                    self._vouched[node] = echo
        if sum(not self._sessions.is_refusing(node) for node in config.voters) < config.majority:
            self.expires_at = math.inf  # Too few voters are alive to elect anyone else.
        else:
            vouched = sorted(self._vouched.values())[-config.majority]
            self.expires_at = min(vouched + SESSION_TIMEOUT, self._behind[1] + _CATCH_UP_SECONDS)

    def _is_disowned(self, now: float) -> bool:
        """A version that never arrives, and that no voter claims any more, must not stop reads for good."""
        awaited, since = self._behind
        sessions = map(self._sessions.get, self._config.voters)
        return now - since > _DISOWN_SECONDS and all(s is None or s.status.version < awaited for s in sessions)
