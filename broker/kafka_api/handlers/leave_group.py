"""LeaveGroup. Versions before 3 name one member."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import MemberIdentity, paced_map
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.leave_group import LeaveGroupRequest, LeaveGroupResponse, MemberResponse

_FIRST_WITH_MEMBERS = 3


async def handle(session: Session, request: Request[LeaveGroupRequest]) -> LeaveGroupResponse:
    body, has_members = request.body, request.version >= _FIRST_WITH_MEMBERS
    named = [(m.member_id, m.group_instance_id) for m in body.members] if has_members else [(body.member_id, None)]
    members = [MemberIdentity(body.group_id, member, instance_id=instance or "") for member, instance in named]
    try:
        faults = await coordinator(session).leave(session.caller, body.group_id, members, session.deadline())
    except Fault as fault:
        return LeaveGroupResponse(error_code=group_error(fault))
    if not has_members:
        return LeaveGroupResponse(error_code=group_error(faults[0]))
    errors = await paced_map(group_error, faults)
    return LeaveGroupResponse(members=[MemberResponse(*who, error) for who, error in zip(named, errors, strict=True)])
