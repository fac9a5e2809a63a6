"""SaslAuthenticate: one step of a login."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.sasl_authenticate import SaslAuthenticateRequest, SaslAuthenticateResponse


async def handle(session: Session, request: Request[SaslAuthenticateRequest]) -> SaslAuthenticateResponse:
    if session.sasl is None or not session.caller.is_anonymous:
        session.close_reason = "it sent SaslAuthenticate out of turn"
        return SaslAuthenticateResponse(Error.ILLEGAL_SASL_STATE, session.close_reason)
    try:
        reply = await session.sasl.step(request.body.auth_bytes)
    except Fault as fault:
        if fault.code.retriable:  # Clients give up for good on a failed login, but dial again after a lost connection.
            raise Hangup(fault.message) from None
        session.close_reason = fault.message
        return SaslAuthenticateResponse(Error.SASL_AUTHENTICATION_FAILED, message_of(fault))
    session.caller = session.sasl.caller
    return SaslAuthenticateResponse(Error.NONE, None, reply)
