"""SaslHandshake and SaslAuthenticate, and the gate that keeps every other request from a client that is not logged in.

A client logs in once, by SASL or, if its first request is not SASL, by the certificate that it showed.
"""

from __future__ import annotations

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import SASL_MECHANISMS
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


async def sasl_handshake(session: Session, request: Request) -> Struct:
    error = Error.NONE
    if request.version == 0:  # Advertised because librdkafka looks for it. Its tokens would come without framing.
        error, session.close_reason = Error.UNSUPPORTED_VERSION, "it speaks the SASL of Kafka 0.10: upgrade it"
    elif session.sasl is not None or not session.caller.is_anonymous:
        error, session.close_reason = Error.ILLEGAL_SASL_STATE, "it tried to log in twice"
    elif request.body.mechanism not in SASL_MECHANISMS:
        error, session.close_reason = (
            Error.UNSUPPORTED_SASL_MECHANISM,
            f"use one of {', '.join(SASL_MECHANISMS)} for SASL",
        )
    else:
        session.sasl = session.operations.logins.by_sasl(request.body.mechanism, session.caller.origin)
    return Struct(error_code=error, mechanisms=list(SASL_MECHANISMS))


async def sasl_authenticate(session: Session, request: Request) -> Struct:
    if session.sasl is None or not session.caller.is_anonymous:
        session.close_reason = "it sent SaslAuthenticate out of turn"
        return Struct(error_code=Error.ILLEGAL_SASL_STATE, error_message=session.close_reason, auth_bytes=b"")
    try:
        reply = await session.sasl.step(bytes(request.body.auth_bytes))
    except Fault as fault:
        if fault.code.retriable:  # Clients give up for good on a failed login, but dial again after a lost connection.
            raise Hangup(fault.message) from None
        session.close_reason = fault.message
        return Struct(error_code=Error.SASL_AUTHENTICATION_FAILED, error_message=message_of(fault), auth_bytes=b"")
    session.caller = session.sasl.caller
    return Struct(error_message=None, auth_bytes=reply)
