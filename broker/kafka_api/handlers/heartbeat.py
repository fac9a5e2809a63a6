"""Heartbeat, of a member of a classic group."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, group_error, member_of
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.heartbeat import HeartbeatRequest, HeartbeatResponse


async def handle(session: Session, request: Request[HeartbeatRequest]) -> HeartbeatResponse:
    try:
        await coordinator(session).heartbeat(session.caller, member_of(request.body), session.deadline())
    except Fault as fault:
        return HeartbeatResponse(error_code=group_error(fault))
    return HeartbeatResponse()
