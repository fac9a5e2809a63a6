"""Users and their permissions, all for administrators of the cluster.

A secret is hashed here, so it never reaches another node, the metadata or the audit log.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import partial

from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.parts import check_count
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Permission, Resource, User, check_user_name, checked_permission
from skidway.coordinator.metadata.scram import SaltedSecret, Verifier, hash_secret
from skidway.coordinator.metadata.user_records import permission_records, verifier_records
from skidway.internal.v1.users_pb2 import ChangeUser
from skidway.v1 import access_pb2 as pb
from skidway.wire.errors import Code, Fault

_MAX_PERMISSIONS_AT_ONCE = 1000


class UserOperations:
    def __init__(self, node: Node, authorizer: Authorizer, audit: AuditLog, *, has_tls: bool) -> None:
        self._node = node
        self._authorizer = authorizer
        self._audit = audit
        self._has_tls = has_tls

    async def create(self, caller: Caller, request: pb.CreateUserRequest, deadline: float) -> pb.CreateUserResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        change = ChangeUser(name=request.name, create=True, certificate=request.certificate)
        with self._audit.change(
            caller, "create user", name=request.name, has_secret=bool(request.secret), certificate=request.certificate
        ):
            await self._apply(change, request.request_id, deadline, request.secret)
        return pb.CreateUserResponse()

    async def alter(self, caller: Caller, request: pb.AlterUserRequest, deadline: float) -> pb.AlterUserResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        secret = request.secret if request.HasField("secret") else None
        certificate = request.certificate if request.HasField("certificate") else None
        if secret is None and certificate is None:
            raise Fault(Code.INVALID_ARGUMENT, "there is nothing to change: give a secret, or set certificate")
        has_secret = None if secret is None else bool(secret)
        with self._audit.change(
            caller, "alter user", name=request.name, has_secret=has_secret, certificate=certificate
        ):
            await self._apply(
                ChangeUser(name=request.name, certificate=certificate), request.request_id, deadline, secret
            )
        return pb.AlterUserResponse()

    async def delete(self, caller: Caller, request: pb.DeleteUserRequest, deadline: float) -> pb.DeleteUserResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        with self._audit.change(caller, "delete user", name=request.name):
            await self._apply(ChangeUser(name=request.name, delete=True), request.request_id, deadline)
        return pb.DeleteUserResponse()

    async def list_users(self, caller: Caller, request: pb.ListUsersRequest, deadline: float) -> pb.ListUsersResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        await self._node.admin.joined(deadline)
        users = self._node.image.users
        return pb.ListUsersResponse(users=[_user_message(users[name]) for name in sorted(users)])

    async def grant(self, caller: Caller, request: pb.GrantRequest, deadline: float) -> pb.GrantResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        permissions = _checked(request.permissions)
        change = ChangeUser(name=request.user, grant=permission_records(permissions))
        with self._audit.change(caller, "grant", name=request.user, permissions=map(str, permissions)):
            await self._apply(change, request.request_id, deadline)
        return pb.GrantResponse()

    async def revoke(self, caller: Caller, request: pb.RevokeRequest, deadline: float) -> pb.RevokeResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        permissions = _checked(request.permissions)
        change = ChangeUser(name=request.user, revoke=permission_records(permissions))
        with self._audit.change(caller, "revoke", name=request.user, permissions=map(str, permissions)):
            await self._apply(change, request.request_id, deadline)
        return pb.RevokeResponse()

    async def export(self, caller: Caller, deadline: float) -> pb.ExportUsersResponse:
        users = await self.current(caller, deadline)
        if any(user.verifiers for user in users.values()):
            self._require_tls()
        response = pb.ExportUsersResponse()
        with self._audit.change(caller, "export users"):
            async for name in paced(sorted(users)):
                user = _user_message(users[name])
                hashes = [pb.SecretHash(**asdict(verifier)) for verifier in users[name].verifiers]
                response.users.add(name=name, certificate=user.certificate, permissions=user.permissions, hashes=hashes)
        return response

    async def import_user(
        self, caller: Caller, request: pb.ImportUserRequest, deadline: float
    ) -> pb.ImportUserResponse:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        user = request.user
        check_count(len(user.permissions), "permissions")
        if len({each.hash for each in user.hashes}) < len(user.hashes):
            raise Fault(
                Code.INVALID_ARGUMENT, "the user has two hashes of the same kind: pass on what ExportUsers gave"
            )
        verifiers = [Verifier(h.hash, h.salt, h.iterations, h.stored_key, h.server_key).checked() for h in user.hashes]
        if verifiers:
            self._require_tls()
        permissions = [checked_permission(p.resource, p.pattern, p.action) async for p in paced(user.permissions)]
        await self._node.admin.joined(deadline)
        self._node.admin.require_level(2, "importing a user")
        change = ChangeUser(
            name=user.name,
            create=True,
            implicit=True,  # A user that was made through the Kafka port may have permissions and no login.
            certificate=user.certificate,
            add_verifiers=verifier_records(verifiers),
            grant=permission_records(permissions),
        )
        with self._audit.change(caller, "import user", name=user.name, permissions=map(str, permissions)):
            await self._apply(change, request.request_id, deadline)
        return pb.ImportUserResponse()

    # Kafka has no call that creates or deletes a user. In these, one exists while it has a login or a permission.

    async def current(self, caller: Caller, deadline: float) -> Mapping[str, User]:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        return (await self._node.admin.current_image(deadline)).users

    async def change_permissions(
        self, caller: Caller, name: str, grant: Collection[Permission], revoke: Collection[Permission], deadline: float
    ) -> None:
        """Grants come first, so that a permission which gives way to narrower ones leaves no gap."""
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        for operation, permissions in (("grant", sorted(grant)), ("revoke", sorted(revoke))):
            for first in range(0, len(permissions), _MAX_PERMISSIONS_AT_ONCE):
                self._node.admin.require_level(2, "changing ACLs")
                some = permissions[first : first + _MAX_PERMISSIONS_AT_ONCE]
                change = ChangeUser(name=name, implicit=True)
                (change.grant if operation == "grant" else change.revoke).extend(permission_records(some))
                with self._audit.change(caller, operation, name=name, permissions=map(str, some)):
                    await self._apply(change, "", deadline)

    async def change_credentials(
        self, caller: Caller, name: str, add: Sequence[SaltedSecret], remove: Collection[str], deadline: float
    ) -> None:
        """`remove` names hashes."""
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        self._node.admin.require_level(2, "changing SCRAM credentials")
        if add:
            self._require_tls()
        verifiers = verifier_records(secret.verifier() for secret in add)
        change = ChangeUser(name=name, implicit=True, add_verifiers=verifiers, remove_hashes=sorted(remove))
        added = [secret.hash for secret in add]
        with self._audit.change(caller, "alter user", name=name, set=added or None, removed=sorted(remove) or None):
            await self._apply(change, "", deadline)

    def _require_tls(self) -> None:
        if not self._has_tls:
            raise Fault(
                Code.INVALID_ARGUMENT, "a secret is taken or given only over TLS: start the brokers with --tls-cert"
            )

    async def _apply(self, change: ChangeUser, request_id: str, deadline: float, secret: str | None = None) -> None:
        node = self._node
        check_user_name(change.name)
        request_id = request_id or node.env.random_id()
        change.set_secret = secret is not None
        if secret:
            self._require_tls()
            await node.admin.joined(deadline)
            # A salt need only be unique. Deriving it makes a repeated request the same change, through any broker.
            salt = hashlib.sha256(f"{node.image.cluster_id} {change.name} {request_id}".encode()).digest()[:16]
            change.verifiers.extend(verifier_records(await node.env.offload(partial(hash_secret, secret, salt))))
        await node.admin.change_user(change, deadline, request_id=request_id)
        if not await node.membership.outlast_leases(deadline):
            raise Fault(Code.TIMED_OUT, "the change was made, but a broker that is out of reach may not know of it yet")


def _checked(permissions: Sequence[pb.Permission]) -> list[Permission]:
    if not 0 < len(permissions) <= _MAX_PERMISSIONS_AT_ONCE:
        raise Fault(Code.INVALID_ARGUMENT, f"{len(permissions)} permissions given: use 1 to {_MAX_PERMISSIONS_AT_ONCE}")
    return [checked_permission(p.resource, p.pattern, p.action) for p in permissions]


def _user_message(user: User) -> pb.User:
    message = pb.User(name=user.name, has_secret=bool(user.verifiers), certificate=user.certificate)
    for resource, pattern, action in user.permissions:
        message.permissions.add(
            action=pb.Action.ValueType(action), resource=pb.Resource.ValueType(resource), pattern=pattern
        )
    return message
