"""Users in their stored form."""

from __future__ import annotations

from collections.abc import Iterable

from skidway.coordinator.metadata.access import Action, Permission, Resource, User
from skidway.coordinator.metadata.scram import Verifier
from skidway.internal.v1 import users_pb2 as pb


def user_record(user: User) -> pb.UserRecord:
    return pb.UserRecord(
        name=user.name,
        verifiers=verifier_records(user.verifiers),
        certificate=user.certificate,
        permissions=permission_records(user.permissions),
    )


def user_from(record: pb.UserRecord) -> User:
    permissions = tuple(Permission(Resource(p.resource), p.pattern, Action(p.action)) for p in record.permissions)
    return User(record.name, verifiers_from(record.verifiers), record.certificate, permissions)


def verifier_records(verifiers: Iterable[Verifier]) -> list[pb.VerifierRecord]:
    return [
        pb.VerifierRecord(
            hash=v.hash, salt=v.salt, iterations=v.iterations, stored_key=v.stored_key, server_key=v.server_key
        )
        for v in verifiers
    ]


def verifiers_from(records: Iterable[pb.VerifierRecord]) -> tuple[Verifier, ...]:
    return tuple(Verifier(r.hash, r.salt, r.iterations, r.stored_key, r.server_key) for r in records)


def permission_records(permissions: Iterable[Permission]) -> list[pb.PermissionRecord]:
    return [pb.PermissionRecord(resource=p.resource, action=p.action, pattern=p.pattern) for p in permissions]
