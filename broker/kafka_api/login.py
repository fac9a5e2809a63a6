"""The gate that keeps requests from a client that is not logged in.

A client logs in once, by SASL or, if its first request is not SASL, by the certificate that it showed.
"""

from __future__ import annotations

from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault


async def admit(session: Session) -> None:
    """Before each request that needs a login. Raises `Hangup`, since not every reply has room for the reason."""
    logins = session.operations.logins
    try:
        if not session.caller.is_anonymous:
            await logins.confirm(session.caller)
        elif session.certificate_name is not None and session.sasl is None:
            session.caller = await logins.by_certificate(session.certificate_name, session.caller.origin)
        else:
            raise Hangup("it has not logged in: set security.protocol=SASL_SSL, or give it a client certificate")
    except Fault as fault:
        raise Hangup(fault.message) from None
