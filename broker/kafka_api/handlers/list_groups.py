"""ListGroups: those of any protocol that this broker coordinates. Clients ask every broker."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import CONSUMER_STATES, ClassicView, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.list_groups import ListedGroup, ListGroupsRequest, ListGroupsResponse


async def handle(session: Session, request: Request[ListGroupsRequest]) -> ListGroupsResponse:
    states = {state.strip().lower() for state in request.body.states_filter}
    types = {kind.strip().lower() for kind in request.body.types_filter}
    try:
        views = await coordinator(session).list_groups(session.caller, session.deadline())
    except Fault as fault:
        error = Error.COORDINATOR_LOAD_IN_PROGRESS if fault.code.retriable else group_error(fault)
        return ListGroupsResponse(error_code=error)
    groups = [_listed(view) async for view in paced(views)]
    return ListGroupsResponse(
        groups=[
            group
            for group in groups
            if (not states or group.group_state.lower() in states) and (not types or group.group_type in types)
        ]
    )


def _listed(view: ClassicView) -> ListedGroup:
    if view.consumer_state is None:
        return ListedGroup(view.name, view.protocol_type, view.phase.value, "classic")
    return ListedGroup(view.name, view.protocol_type, CONSUMER_STATES[view.consumer_state], "consumer")
