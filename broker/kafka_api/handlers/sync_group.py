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
    member = member_of(body)._replace(protocol_type=body.protocol_type, protocol=body.protocol_name)
    try:
        assignment = await coordinator(session).sync(session.caller, member, assignments, session.deadline())
    except Fault as fault:
        return SyncGroupResponse(error_code=member_error(session, body.group_id, fault))
    return SyncGroupResponse(protocol_type=body.protocol_type, protocol_name=body.protocol_name, assignment=assignment)
