"""CreateAcls: grants the permissions that the ACLs of each user add up to."""

from __future__ import annotations

from functools import partial

from skidway.broker.kafka_api import acls
from skidway.broker.kafka_api.acl_mapping import Acl, plan_grant
from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import attempt_each, paced, paced_map
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.create_acls import (
    AclCreation,
    AclCreationResult,
    CreateAclsRequest,
    CreateAclsResponse,
)


async def handle(session: Session, request: Request[CreateAclsRequest]) -> CreateAclsResponse:
    creations, deadline, operations = request.body.creations, session.deadline(), session.operations
    try:
        users = await acls.secured_users(session, deadline)
    except Fault as fault:
        return CreateAclsResponse(results=[_result(fault)] * len(creations))
    parsed = await paced_map(_parse, creations)
    asked: dict[str, set[Acl]] = {}
    async for name, acl in paced([item for item in parsed if not isinstance(item, Fault)]):
        asked.setdefault(name, set()).add(acl)
    faults: dict[tuple[str, Acl], Fault] = {}

    async def grant(name: str) -> None:
        held = users[name].permissions if name in users else ()
        granted, refusals = await operations.this_broker.compute(partial(plan_grant, held, asked[name]))
        try:
            await operations.users.change_permissions(session.caller, name, granted, (), deadline)
        except Fault as fault:
            faults.update(dict.fromkeys(((name, acl) for acl in asked[name]), fault))
        faults.update({(name, acl): refusal for acl, refusal in refusals.items()})

    await attempt_each(list(asked), grant)
    results = await paced_map(lambda item: _result(item if isinstance(item, Fault) else faults.get(item)), parsed)
    return CreateAclsResponse(results=results)


def _parse(creation: AclCreation) -> tuple[str, Acl] | Fault:
    try:
        return acls.parse(creation)
    except Fault as fault:
        return fault.with_traceback(None)


def _result(fault: Fault | None) -> AclCreationResult:
    return AclCreationResult(admin_error(fault), message_of(fault))
