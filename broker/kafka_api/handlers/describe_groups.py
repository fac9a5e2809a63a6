"""DescribeGroups, for groups of either protocol."""

from __future__ import annotations

from skidway.broker.kafka_api.authorized import group_operations
from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import ClassicView, attempt_each, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_groups import (
    DescribedGroup,
    DescribedGroupMember,
    DescribeGroupsRequest,
    DescribeGroupsResponse,
)

_FIRST_WITH_NOT_FOUND = 6


async def handle(session: Session, request: Request[DescribeGroupsRequest]) -> DescribeGroupsResponse:
    names, describe = list(dict.fromkeys(request.body.groups)), coordinator(session).describe
    views = await attempt_each(names, lambda name: describe(session.caller, name, session.deadline()))
    response = DescribeGroupsResponse()
    async for name, view in paced(zip(names, views, strict=True)):
        group = _failed(name, view, request.version) if isinstance(view, Fault) else _described(view)
        if request.body.include_authorized_operations and not group.error_code:
            group.authorized_operations = group_operations(session, name)
        response.groups.append(group)
    return response


def _described(view: ClassicView) -> DescribedGroup:
    return DescribedGroup(
        group_id=view.name,
        group_state=view.phase.value,
        protocol_type=view.protocol_type,
        protocol_data=view.protocol,
        members=[
            DescribedGroupMember(m.id, m.instance_id or None, m.client_id, m.client_host, m.metadata, m.assignment)
            for m in view.members
        ],
    )


def _failed(name: str, fault: Fault, version: int) -> DescribedGroup:
    is_unknown = fault.code is Code.UNKNOWN_GROUP
    error = Error.NONE if is_unknown and version < _FIRST_WITH_NOT_FOUND else group_error(fault)
    return DescribedGroup(error, message_of(fault), name, "Dead" if is_unknown else "")
