"""JoinGroup, SyncGroup, Heartbeat and LeaveGroup; and the refusal of the newer group protocol."""

from __future__ import annotations

import uuid
from typing import Any

import structlog

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Join, MemberIdentity
from skidway.wire.errors import Fault

_FIRST_WITH_ID_FIRST = 4
_FIRST_WITH_BATCHED_LEAVE = 3
_MAX_CLIENT_ID = 100
_ONLY_CLASSIC = "Skidway does not support group.protocol=consumer: set group.protocol=classic"
_ROUTINE = frozenset(
    {
        Error.UNKNOWN_MEMBER_ID,
        Error.ILLEGAL_GENERATION,
        Error.REBALANCE_IN_PROGRESS,
        Error.NOT_COORDINATOR,
        Error.COORDINATOR_NOT_AVAILABLE,
        Error.COORDINATOR_LOAD_IN_PROGRESS,
    }
)

log = structlog.get_logger()


async def join_group(session: Session, request: Request) -> Struct:
    body = request.body
    client_id = "".join(c if c.isprintable() else "?" for c in request.client_id[:_MAX_CLIENT_ID])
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
    )
    try:
        joined = await coordinator(session).join(session.caller, join, session.deadline())
    except Fault as fault:
        return Struct(error_code=_explained(session, join.group, fault), protocol_name="", member_id=body.member_id)
    return Struct(
        error_code=Error.MEMBER_ID_REQUIRED if joined.generation < 0 else Error.NONE,
        generation_id=joined.generation,
        protocol_name=joined.protocol,
        leader=joined.leader,
        member_id=joined.member_id,
        members=[
            Struct(member_id=m.member_id, group_instance_id=m.instance_id or None, metadata=m.metadata)
            for m in joined.members
        ],
    )


async def sync_group(session: Session, request: Request) -> Struct:
    member = _member(request.body)
    assignments = {given.member_id: given.assignment for given in request.body.assignments}
    try:
        return Struct(
            assignment=await coordinator(session).sync(session.caller, member, assignments, session.deadline())
        )
    except Fault as fault:
        return Struct(error_code=_explained(session, member.group, fault))


async def heartbeat(session: Session, request: Request) -> Struct:
    try:
        await coordinator(session).heartbeat(session.caller, _member(request.body), session.deadline())
    except Fault as fault:
        return Struct(error_code=group_error(fault))
    return Struct()


async def leave_group(session: Session, request: Request) -> Struct:
    group, batched = request.body.group_id, request.version >= _FIRST_WITH_BATCHED_LEAVE
    named = request.body.members if batched else [Struct(member_id=request.body.member_id, group_instance_id=None)]
    members = [MemberIdentity(group, m.member_id, instance_id=m.group_instance_id or "") for m in named]
    try:
        faults = await coordinator(session).leave(session.caller, group, members, session.deadline())
    except Fault as fault:
        return Struct(error_code=group_error(fault))
    if not batched:
        return Struct(error_code=group_error(faults[0]))
    return Struct(
        members=[
            Struct(member_id=m.member_id, group_instance_id=m.group_instance_id, error_code=group_error(fault))
            for m, fault in zip(named, faults, strict=True)
        ]
    )


async def consumer_group_heartbeat(session: Session, request: Request) -> Struct:
    log.warning("refused a Kafka group member", client=session.host, reason=_ONLY_CLASSIC)
    return Struct(error_code=Error.UNSUPPORTED_VERSION, error_message=_ONLY_CLASSIC)


def _member(body: Any) -> MemberIdentity:
    return MemberIdentity(body.group_id, body.member_id, body.generation_id, body.group_instance_id or "")


def _explained(session: Session, group: str, fault: Fault) -> Error:
    """These replies have no room for a message, so what a client cannot get over by itself is logged."""
    error = group_error(fault)
    if error not in _ROUTINE:
        log.warning("refused a Kafka group member", group=group[:300], client=session.host, reason=fault.message)
    return error
