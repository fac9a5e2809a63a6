"""JoinGroup, which is answered once the group's rebalance has all its members."""

from __future__ import annotations

import uuid

from skidway.broker.kafka_api.coordinators import client_id_of, coordinator, member_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Join
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.join_group import JoinGroupRequest, JoinGroupResponse, JoinGroupResponseMember

_FIRST_WITH_ID_FIRST = 4
_FIRST_WITH_SKIP_ASSIGNMENT = 9


async def handle(session: Session, request: Request[JoinGroupRequest]) -> JoinGroupResponse:
    body = request.body
    client_id = client_id_of(request)
    join = Join(
        group=body.group_id,
        member_id=body.member_id,
        fresh_id=f"{body.group_instance_id or client_id}-{uuid.UUID(session.operations.this_broker.random_id())}",
        protocol_type=body.protocol_type,
        protocols={protocol.name: protocol.metadata for protocol in body.protocols},
        session_timeout_ms=body.session_timeout_ms,
        rebalance_timeout_ms=body.session_timeout_ms if body.rebalance_timeout_ms < 0 else body.rebalance_timeout_ms,
        instance_id=body.group_instance_id or "",
        client_id=client_id,
        client_host=f"/{session.host}",
        id_first=request.version >= _FIRST_WITH_ID_FIRST,
        can_skip_assignment=request.version >= _FIRST_WITH_SKIP_ASSIGNMENT,
    )
    try:
        joined = await coordinator(session).join(session.caller, join, session.deadline())
    except Fault as fault:
        error = member_error(session, join.group, fault)
        return JoinGroupResponse(error_code=error, protocol_name=None, member_id=body.member_id)
    if joined.generation < 0:
        return JoinGroupResponse(error_code=Error.MEMBER_ID_REQUIRED, protocol_name=None, member_id=joined.member_id)
    return JoinGroupResponse(
        generation_id=joined.generation,
        protocol_type=body.protocol_type,
        protocol_name=joined.protocol,
        leader=joined.leader,
        skip_assignment=joined.skip_assignment,
        member_id=joined.member_id,
        members=[JoinGroupResponseMember(m.member_id, m.instance_id or None, m.metadata) for m in joined.members],
    )
