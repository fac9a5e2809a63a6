"""SyncGroup, in which the group's leader hands out the assignments and each member gets its own."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, member_error, member_of
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.sync_group import SyncGroupRequest, SyncGroupResponse


async def handle(session: Session, request: Request[SyncGroupRequest]) -> SyncGroupResponse:
    body = request.body
    assignments = {given.member_id: given.assignment for given in body.assignments}
    try:
        assignment = await coordinator(session).sync(session.caller, member_of(body), assignments, session.deadline())
    except Fault as fault:
        return SyncGroupResponse(error_code=member_error(session, body.group_id, fault))
    # A generation has one protocol, and the member had these from the reply that began it.
    return SyncGroupResponse(protocol_type=body.protocol_type, protocol_name=body.protocol_name, assignment=assignment)
