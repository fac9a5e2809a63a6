"""DeleteGroups, for groups of either protocol."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import attempt_each, paced
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.delete_groups import DeletableGroupResult, DeleteGroupsRequest, DeleteGroupsResponse


async def handle(session: Session, request: Request[DeleteGroupsRequest]) -> DeleteGroupsResponse:
    names, delete = list(dict.fromkeys(request.body.groups_names)), coordinator(session).delete
    faults = await attempt_each(names, lambda name: delete(session.caller, name, session.deadline()))
    results = paced(zip(names, faults, strict=True))
    return DeleteGroupsResponse(
        results=[DeletableGroupResult(n, group_error(f), message_of(f)) async for n, f in results]
    )
