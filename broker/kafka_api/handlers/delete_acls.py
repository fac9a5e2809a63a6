"""DeleteAcls: revokes what the filters match, for each user all of it or none."""

from __future__ import annotations

from functools import partial

from skidway.broker.kafka_api import acls
from skidway.broker.kafka_api.acl_mapping import Acl, plan_revoke
from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Pacer, attempt_each, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.delete_acls import (
    DeleteAclsFilterResult,
    DeleteAclsMatchingAcl,
    DeleteAclsRequest,
    DeleteAclsResponse,
)


async def handle(session: Session, request: Request[DeleteAclsRequest]) -> DeleteAclsResponse:
    filters, deadline, operations = request.body.filters, session.deadline(), session.operations
    try:
        users = await acls.secured_users(session, deadline)
        found = await operations.this_broker.compute(partial(acls.find, users, filters))
    except Fault as fault:
        refused = DeleteAclsFilterResult(admin_error(fault), message_of(fault))
        return DeleteAclsResponse(filter_results=[refused] * len(filters))
    removed: dict[str, set[Acl]] = {}
    async for match in paced(match for matches in found for match in matches):
        removed.setdefault(match.user, set()).add(match.acl)

    async def revoke(name: str) -> None:
        plan = partial(plan_revoke, users[name].permissions, removed[name])
        revoked, granted = await operations.this_broker.compute(plan)
        await operations.users.change_permissions(session.caller, name, granted, revoked, deadline)

    faults = dict(zip(removed, await attempt_each(list(removed), revoke), strict=True))
    response, pacer = DeleteAclsResponse(), Pacer()
    async for matches in paced(found, pacer):
        results = [
            DeleteAclsMatchingAcl(admin_error(faults[match.user]), message_of(faults[match.user]), *match.binding)
            async for match in paced(matches, pacer)
        ]
        response.filter_results.append(DeleteAclsFilterResult(Error.NONE, None, results))
    return response
