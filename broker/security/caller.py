"""Who is asking. A `Caller` holds no rights: each decision reads the metadata then in force, so a change to a user
reaches the connections and streams that are already open."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class LoginMethod(Enum):
    NONE = auto()
    SECRET = auto()
    CERTIFICATE = auto()
    MEMBER = auto()
    """Another node of the cluster, which showed the cluster secret."""


class Origin(NamedTuple):
    """Where a request came from. It goes into the audit log, and decides nothing."""

    api: str = ""
    host: str = ""


class Caller(NamedTuple):
    name: str = ""
    method: LoginMethod = LoginMethod.NONE
    secret_id: bytes = b""
    """Tells which secret was shown, so that changing the secret ends this login."""
    origin: Origin = Origin()

    @property
    def is_anonymous(self) -> bool:
        """Such a caller may do everything without `--auth`, and nothing with it."""
        return self.method is LoginMethod.NONE


ANONYMOUS = Caller()
