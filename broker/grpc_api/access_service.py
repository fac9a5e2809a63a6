"""`skidway.v1.AccessService`. A secret is hashed here, so it never reaches another node or the metadata."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import partial

from skidway.broker.grpc_api.calls import Context, deadline_of, handler
from skidway.broker.node.node import Node
from skidway.coordinator.metadata.access import User, check_user_name, checked_permission
from skidway.coordinator.metadata.scram import hash_secret
from skidway.coordinator.metadata.user_records import permission_records, verifier_records
from skidway.internal.v1.users_pb2 import ChangeUser, PermissionRecord
from skidway.v1 import access_pb2 as pb
from skidway.wire.errors import Code, Fault

_MAX_PERMISSIONS_AT_ONCE = 1000


class AccessServicer:
    def __init__(self, node: Node, *, has_tls: bool) -> None:
        self._node = node
        self._has_tls = has_tls

    @handler
    async def CreateUser(self, request: pb.CreateUserRequest, context: Context) -> pb.CreateUserResponse:
        change = ChangeUser(name=request.name, create=True, certificate=request.certificate)
        await self._change(change, request.request_id, context, request.secret)
        return pb.CreateUserResponse()

    @handler
    async def AlterUser(self, request: pb.AlterUserRequest, context: Context) -> pb.AlterUserResponse:
        secret = request.secret if request.HasField("secret") else None
        certificate = request.certificate if request.HasField("certificate") else None
        if secret is None and certificate is None:
            raise Fault(Code.INVALID_ARGUMENT, "there is nothing to change: give a secret, or set certificate")
        await self._change(ChangeUser(name=request.name, certificate=certificate), request.request_id, context, secret)
        return pb.AlterUserResponse()

    @handler
    async def DeleteUser(self, request: pb.DeleteUserRequest, context: Context) -> pb.DeleteUserResponse:
        await self._change(ChangeUser(name=request.name, delete=True), request.request_id, context)
        return pb.DeleteUserResponse()

    @handler
    async def ListUsers(self, request: pb.ListUsersRequest, context: Context) -> pb.ListUsersResponse:
        await self._node.admin.joined(deadline_of(context))
        users = self._node.image.users
        return pb.ListUsersResponse(users=[_user_message(users[name]) for name in sorted(users)])

    @handler
    async def Grant(self, request: pb.GrantRequest, context: Context) -> pb.GrantResponse:
        change = ChangeUser(name=request.user, grant=_records(request.permissions))
        await self._change(change, request.request_id, context)
        return pb.GrantResponse()

    @handler
    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        change = ChangeUser(name=request.user, revoke=_records(request.permissions))
        await self._change(change, request.request_id, context)
        return pb.RevokeResponse()

    async def _change(self, change: ChangeUser, request_id: str, context: Context, secret: str | None = None) -> None:
        node, deadline = self._node, deadline_of(context)
        check_user_name(change.name)
        request_id = request_id or node.env.random_id()
        change.set_secret = secret is not None
        if secret:
            if not self._has_tls:
                raise Fault(Code.INVALID_ARGUMENT, "a secret is taken only over TLS: start the brokers with --tls-cert")
            await node.admin.joined(deadline)
            # A salt need only be unique. Deriving it makes a repeated request the same change, through any broker.
            salt = hashlib.sha256(f"{node.image.cluster_id} {change.name} {request_id}".encode()).digest()[:16]
            change.verifiers.extend(verifier_records(await node.env.offload(partial(hash_secret, secret, salt))))
        await node.admin.change_user(change, deadline, request_id=request_id)


def _records(permissions: Sequence[pb.Permission]) -> list[PermissionRecord]:
    if not 0 < len(permissions) <= _MAX_PERMISSIONS_AT_ONCE:
        raise Fault(Code.INVALID_ARGUMENT, f"{len(permissions)} permissions given: use 1 to {_MAX_PERMISSIONS_AT_ONCE}")
    return permission_records(checked_permission(p.resource, p.pattern, p.action) for p in permissions)


def _user_message(user: User) -> pb.User:
    message = pb.User(name=user.name, has_secret=bool(user.verifiers), certificate=user.certificate)
    for resource, pattern, action in user.permissions:
        message.permissions.add(
            action=pb.Action.ValueType(action), resource=pb.Resource.ValueType(resource), pattern=pattern
        )
    return message
