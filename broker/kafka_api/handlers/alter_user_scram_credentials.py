"""AlterUserScramCredentials: sets and removes users' secrets, which the client has salted. Each user changes whole."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import Error, Refusal, message_of
from skidway.broker.kafka_api.scram import HASHES
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import SaltedSecret, attempt_each, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.alter_user_scram_credentials import (
    AlterUserScramCredentialsRequest,
    AlterUserScramCredentialsResponse,
    AlterUserScramCredentialsResult,
    ScramCredentialDeletion,
    ScramCredentialUpsertion,
)


async def handle(
    session: Session, request: Request[AlterUserScramCredentialsRequest]
) -> AlterUserScramCredentialsResponse:
    users, deadline = session.operations.users, session.deadline()
    changes: dict[str, list[ScramCredentialDeletion | ScramCredentialUpsertion]] = {}
    every: list[ScramCredentialDeletion | ScramCredentialUpsertion] = [
        *request.body.deletions,
        *request.body.upsertions,
    ]
    async for change in paced(every):
        changes.setdefault(change.name, []).append(change)

    async def alter(name: str) -> None:
        user = (await users.current(session.caller, deadline)).get(name)
        mechanisms = {change.mechanism for change in changes[name]}
        if not name:
            raise Refusal(Error.UNACCEPTABLE_CREDENTIAL, "the user's name is empty")
        if not mechanisms <= HASHES.keys():
            raise Refusal(Error.UNSUPPORTED_SASL_MECHANISM, "the mechanisms are SCRAM-SHA-256 and SCRAM-SHA-512")
        if len(mechanisms) < len(changes[name]):
            raise Refusal(Error.DUPLICATE_RESOURCE, "the request names one of the user's mechanisms twice")
        added = [
            SaltedSecret(HASHES[change.mechanism], change.salt, change.iterations, change.salted_password)
            for change in changes[name]
            if isinstance(change, ScramCredentialUpsertion)
        ]
        removed = {HASHES[mechanism] for mechanism in mechanisms} - {secret.hash for secret in added}
        if not removed <= {verifier.hash for verifier in (user.verifiers if user else ())}:
            raise Refusal(Error.RESOURCE_NOT_FOUND, "the user has no credential of this mechanism to delete")
        await users.change_credentials(session.caller, name, added, removed, deadline)

    outcomes = zip(changes, await attempt_each(list(changes), alter), strict=True)
    results = [AlterUserScramCredentialsResult(name, _error(f), message_of(f)) async for name, f in paced(outcomes)]
    return AlterUserScramCredentialsResponse(results=results)


def _error(fault: Fault | None) -> Error:
    is_unacceptable = fault is not None and fault.code is Code.INVALID_ARGUMENT and not isinstance(fault, Refusal)
    return Error.UNACCEPTABLE_CREDENTIAL if is_unacceptable else admin_error(fault)
