"""What a handler is given and what it may return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from skidway.broker.kafka_api.advertised import Advertised
from skidway.broker.kafka_api.fetch_sessions import FetchSession
from skidway.broker.kafka_api.share_sessions import ShareMember, ShareSession
from skidway.broker.operations import Caller, FetchDeadline, LogLimiter, Operations, SaslLogin, Write
from skidway.wire.kafka.schema import Struct

DEFAULT_TIMEOUT = 10.0
"""For a request that names none. Less than any client waits, so that it hears why."""
MAX_TIMEOUT = 300.0

log = structlog.get_logger()


@dataclass(slots=True)
class Session:
    """All that is known of one connection's client."""

    operations: Operations
    advertised: Advertised
    fetch_session: FetchSession
    refusals: LogLimiter
    """Shared by all connections."""
    caller: Caller
    """Anonymous until the client has logged in."""
    number: int = 0
    """Higher for each connection that this process accepts."""
    certificate_name: str | None = None
    """The common name of the certificate that the client showed, if any."""
    sasl: SaslLogin | None = None
    close_reason: str = ""
    """Why the connection ends once the reply in hand is sent."""
    gone: bool = False
    """It will send no more, so no fetch should wait for it."""
    fetch_deadline: FetchDeadline | None = None
    """That of the fetch that is waiting."""
    share_member: ShareMember | None = None
    share_session: ShareSession = field(default_factory=ShareSession)

    @property
    def host(self) -> str:
        return self.caller.origin.host

    @property
    def is_unauthenticated(self) -> bool:
        """It must log in, and has shown nothing yet."""
        return self.operations.logins.required and self.caller.is_anonymous and self.certificate_name is None

    def now(self) -> float:
        return self.operations.this_broker.now()

    def deadline(self, seconds: float = DEFAULT_TIMEOUT) -> float:
        return self.now() + min(seconds, MAX_TIMEOUT)

    def topic_name(self, topic_id: bytes) -> str | None:
        return self.operations.lookups.topic_name(self.caller, topic_id.hex())

    def log_refusal(self, event: str, reason: str, **details: str) -> None:
        """For a refusal whose reason the client may not show. Clients retry in a loop, so only a few are logged."""
        if self.refusals.allows((self.host, reason)):
            log.warning(event, client=self.host, reason=reason, **details)

    def leave(self) -> None:
        self.gone = True
        if self.fetch_deadline is not None:
            self.fetch_deadline.expire()


class DelayedReply(NamedTuple):
    """A reply that can be made once these writes are settled. Further produce requests are appended meanwhile."""

    writes: Sequence[Write]
    deadline: float
    reply: Callable[[], Struct]
