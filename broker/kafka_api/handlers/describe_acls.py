"""DescribeAcls: users' permissions, as the ACLs that they stand for."""

from __future__ import annotations

from functools import partial

from skidway.broker.kafka_api import acls
from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_acls import (
    AclDescription,
    DescribeAclsRequest,
    DescribeAclsResource,
    DescribeAclsResponse,
)


async def handle(session: Session, request: Request[DescribeAclsRequest]) -> DescribeAclsResponse:
    try:
        users = await acls.secured_users(session, session.deadline())
        (matches,) = await session.operations.this_broker.compute(partial(acls.find, users, [request.body]))
    except Fault as fault:
        return DescribeAclsResponse(error_code=admin_error(fault), error_message=message_of(fault))
    resources: dict[tuple[int, str, int], list[AclDescription]] = {}
    async for match in paced(matches):
        resources.setdefault(match.binding[:3], []).append(AclDescription(*match.binding[3:]))
    return DescribeAclsResponse(resources=[DescribeAclsResource(*key, found) for key, found in resources.items()])
