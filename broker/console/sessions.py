"""Sign-ins to the console. The browser keeps a random token, and never the secret. Each is good on one broker only."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import NamedTuple

from skidway.broker.operations import Caller
from skidway.wire.errors import Code, Fault

SESSION_SECONDS = 12 * 3600
MAX_SESSIONS_PER_USER = 64


class _Session(NamedTuple):
    caller: Caller
    ends_at: float


class Sessions:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._sessions: dict[str, _Session] = {}  # The oldest first.

    def begin(self, caller: Caller) -> str:
        now, token = self._now(), secrets.token_urlsafe(32)
        own = [each for each, session in self._sessions.items() if session.caller.name == caller.name]
        ended = [each for each, session in self._sessions.items() if session.ends_at <= now]
        for each in (*own[: 1 - MAX_SESSIONS_PER_USER], *ended):
            self.end(each)
        self._sessions[token] = _Session(caller, now + SESSION_SECONDS)
        return token

    def end(self, token: str) -> None:
        self._sessions.pop(token, None)

    def caller_of(self, token: str) -> Caller:
        """Whether its user still exists, with the same secret, is for the caller to confirm."""
        session = self._sessions.get(token)
        if session is None or session.ends_at <= self._now():
            raise Fault(Code.UNAUTHENTICATED, "the session has ended: sign in again")
        return session.caller
