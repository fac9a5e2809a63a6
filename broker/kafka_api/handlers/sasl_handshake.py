"""SaslHandshake, in which a client chooses how to log in."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import SASL_MECHANISMS
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.sasl_handshake import SaslHandshakeRequest, SaslHandshakeResponse


async def handle(session: Session, request: Request[SaslHandshakeRequest]) -> SaslHandshakeResponse:
    error = Error.NONE
    if request.version == 0:  # Advertised because librdkafka looks for it. Its tokens would come without framing.
        error, session.close_reason = Error.UNSUPPORTED_VERSION, "it speaks the SASL of Kafka 0.10: upgrade it"
    elif session.sasl is not None or not session.caller.is_anonymous:
        error, session.close_reason = Error.ILLEGAL_SASL_STATE, "it tried to log in twice"
    elif request.body.mechanism not in SASL_MECHANISMS:
        error = Error.UNSUPPORTED_SASL_MECHANISM
        session.close_reason = f"use one of {', '.join(SASL_MECHANISMS)} for SASL"
    else:
        session.sasl = session.operations.logins.by_sasl(request.body.mechanism, session.caller.origin)
    return SaslHandshakeResponse(error, list(SASL_MECHANISMS))
