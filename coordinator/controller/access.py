"""Changes to users and their permissions. Each is made whole or not at all."""

from __future__ import annotations

from dataclasses import replace

from skidway.coordinator.metadata.access import Permission, User, check_user_name, checked_permission
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.metadata.scram import Verifier
from skidway.coordinator.metadata.user_records import verifiers_from
from skidway.internal.v1.users_pb2 import ChangeUser
from skidway.wire.errors import Code, Fault

MAX_USERS = 5_000
MAX_PERMISSIONS = 20_000
"""Of all users together: every snapshot of the metadata carries them."""


def change_user(image: Image, change: ChangeUser) -> Image:
    name = change.name
    check_user_name(name)
    if change.create or (change.implicit and name not in image.users):
        if name in image.users:
            raise Fault(Code.USER_EXISTS, f"user {name!r} exists: change it with `skidway user alter`")
        if len(image.users) >= MAX_USERS:
            raise Fault(Code.LIMIT_EXCEEDED, f"the cluster has {MAX_USERS} users, which is the limit: delete some")
    elif name not in image.users:
        raise Fault(Code.UNKNOWN_USER, f"there is no user {name!r}: check the name, or use `skidway user create`")
    others = {other: user for other, user in image.users.items() if other != name}
    if change.delete:
        return replace(image, users=others)
    before = image.users.get(name, User(name))
    user = User(
        name,
        _verifiers_after(before, change),
        change.certificate if change.HasField("certificate") else before.certificate,
        _permissions_after(before, change),
    )
    if not user.verifiers and not user.certificate:
        if change.implicit and not user.permissions:
            return replace(image, users=others)
        if not change.implicit and (change.create or before.verifiers or before.certificate):
            raise Fault(Code.INVALID_ARGUMENT, f"user {name!r} could not log in: give a secret, or allow a certificate")
    if len(user.permissions) + sum(len(other.permissions) for other in others.values()) > MAX_PERMISSIONS:
        raise Fault(Code.LIMIT_EXCEEDED, f"a cluster holds at most {MAX_PERMISSIONS} permissions: grant by prefix")
    return replace(image, users={**others, name: user})


def _verifiers_after(user: User, change: ChangeUser) -> tuple[Verifier, ...]:
    if change.set_secret:
        return verifiers_from(change.verifiers)
    added = verifiers_from(change.add_verifiers)
    # The verifiers of one secret share a salt. Replacing one must not leave that secret valid through the other.
    outdated = {old.salt for old in user.verifiers if any(new.hash == old.hash for new in added)}
    kept = [old for old in user.verifiers if old.salt not in outdated and old.hash not in change.remove_hashes]
    return tuple(sorted([*kept, *added], key=lambda verifier: verifier.hash))


def _permissions_after(user: User, change: ChangeUser) -> tuple[Permission, ...]:
    granted, revoked = (
        {checked_permission(p.resource, p.pattern, p.action) for p in records}
        for records in (change.grant, change.revoke)
    )
    held = set(user.permissions)
    # Passing over it would let an operator believe that a mistyped permission was gone.
    if not change.implicit and (absent := sorted(revoked - held)):
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"user {user.name!r} was not granted {absent[0]}, so nothing was revoked: see `skidway permission list`",
        )
    return tuple(sorted((held | granted) - revoked))
