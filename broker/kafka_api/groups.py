"""ListGroups, DescribeGroups and DeleteGroups. They cover groups of either protocol."""

from __future__ import annotations

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import ClassicView, attempt_each
from skidway.wire.errors import Code, Fault


async def list_groups(session: Session, request: Request) -> Struct:
    """Those that this broker coordinates: clients ask every broker."""
    states = {state.lower() for state in request.body.states_filter}
    try:
        views = await coordinator(session).list_groups(session.caller, session.deadline())
    except Fault as fault:
        return Struct(error_code=Error.COORDINATOR_LOAD_IN_PROGRESS if fault.code.retriable else group_error(fault))
    return Struct(
        groups=[
            Struct(group_id=view.name, protocol_type=view.protocol_type, group_state=view.phase.value)
            for view in views
            if not states or view.phase.value.lower() in states
        ]
    )


async def describe_groups(session: Session, request: Request) -> Struct:
    names, describe = list(dict.fromkeys(request.body.groups)), coordinator(session).describe
    views = await attempt_each(names, lambda name: describe(session.caller, name, session.deadline()))
    return Struct(groups=[_description(name, view) for name, view in zip(names, views, strict=True)])


def _description(name: str, view: ClassicView | Fault) -> Struct:
    group = Struct(
        error_code=Error.NONE,
        group_id=name,
        group_state="",
        protocol_type="",
        protocol_data="",
        members=[],
        authorized_operations=None,
    )
    if isinstance(view, ClassicView):
        group.group_state, group.protocol_type, group.protocol_data = (
            view.phase.value,
            view.protocol_type,
            view.protocol,
        )
        group.members = [
            Struct(
                member_id=member.id,
                group_instance_id=member.instance_id or None,
                client_id=member.client_id,
                client_host=member.client_host,
                member_metadata=member.metadata,
                member_assignment=member.assignment,
            )
            for member in view.members
        ]
    elif view.code is Code.UNKNOWN_GROUP:
        group.group_state = "Dead"
    else:
        group.error_code = group_error(view)
    return group


async def delete_groups(session: Session, request: Request) -> Struct:
    names, delete = list(dict.fromkeys(request.body.groups_names)), coordinator(session).delete
    faults = await attempt_each(names, lambda name: delete(session.caller, name, session.deadline()))
    return Struct(results=[Struct(group_id=n, error_code=group_error(f)) for n, f in zip(names, faults, strict=True)])
