"""DescribeUserScramCredentials: the mechanisms by which users can log in with a secret."""

from __future__ import annotations

from collections import Counter

from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.scram import MECHANISMS
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_user_scram_credentials import (
    CredentialInfo,
    DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
    DescribeUserScramCredentialsResult,
)


async def handle(
    session: Session, request: Request[DescribeUserScramCredentialsRequest]
) -> DescribeUserScramCredentialsResponse:
    try:
        users = await session.operations.users.current(session.caller, session.deadline())
    except Fault as fault:
        return DescribeUserScramCredentialsResponse(error_code=admin_error(fault), error_message=message_of(fault))
    verifiers = {name: user.verifiers for name, user in users.items() if user.verifiers}
    asked = Counter([user.name for user in request.body.users or ()] or sorted(verifiers))
    response = DescribeUserScramCredentialsResponse(error_message=None)
    async for name, times in paced(asked.items()):
        result = DescribeUserScramCredentialsResult(name, Error.NONE, None)
        if times > 1:
            result.error_code, result.error_message = Error.DUPLICATE_RESOURCE, "the request names the user twice"
        elif name not in verifiers:
            result.error_code, result.error_message = Error.RESOURCE_NOT_FOUND, "no user of this name has a secret"
        else:
            result.credential_infos = [CredentialInfo(MECHANISMS[v.hash], v.iterations) for v in verifiers[name]]
        response.results.append(result)
    return response
