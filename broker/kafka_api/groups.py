"""ListGroups, DescribeGroups and DeleteGroups. They cover groups of either protocol."""

from __future__ import annotations

from functools import partial

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.coordinators import coordinate, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session, attempt_each
from skidway.coordinator.groups.classic_model import ClassicView
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Code, Fault


async def list_groups(session: Session, request: Request) -> Struct:
    """Those that this broker coordinates: clients ask every broker."""
    states = {state.lower() for state in request.body.states_filter}

    async def outlines(deadline: float) -> list[ClassicView]:
        await session.node.admin.joined(deadline)
        return await session.node.groups.classic.outlines(deadline)

    try:
        views = await coordinate(session, None, outlines)
    except Fault as fault:
        return Struct(error_code=Error.COORDINATOR_LOAD_IN_PROGRESS if fault.code.retriable else group_error(fault))
    return Struct(
        groups=[
            Struct(group_id=view.name, protocol_type=view.protocol_type, group_state=view.phase.value)
            for view in views
            if not states or view.phase.value.lower() in states
            if session.may(Action.DESCRIBE, Resource.GROUP, view.name)
        ]
    )


async def describe_groups(session: Session, request: Request) -> Struct:
    names, describe = list(dict.fromkeys(request.body.groups)), session.node.groups.classic.describe
    views = await attempt_each(names, lambda name: coordinate(session, name, partial(describe, name), Action.DESCRIBE))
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
    names, delete = list(dict.fromkeys(request.body.groups_names)), session.node.groups.delete
    faults = await attempt_each(names, lambda name: coordinate(session, name, partial(delete, name), Action.ADMIN))
    return Struct(results=[Struct(group_id=n, error_code=group_error(f)) for n, f in zip(names, faults, strict=True)])
