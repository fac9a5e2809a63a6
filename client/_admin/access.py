"""The methods of Admin that concern users and permissions."""

from __future__ import annotations

import uuid
from collections.abc import Iterable

from skidway.client import _checks as check
from skidway.client._access import Permission, User
from skidway.client._admin.calls import Calls
from skidway.client._credentials import Credentials
from skidway.client._errors import InvalidArgumentError
from skidway.v1 import access_pb2 as pb

Names = str | Iterable[str]

_ACTIONS = {
    "read": pb.ACTION_READ,
    "write": pb.ACTION_WRITE,
    "admin": pb.ACTION_ADMIN,
    "describe": pb.ACTION_DESCRIBE,
    "create": pb.ACTION_CREATE,
    "mirror": pb.ACTION_MIRROR,
}
_RESOURCES = {
    "topic": pb.RESOURCE_TOPIC,
    "group": pb.RESOURCE_GROUP,
    "queue": pb.RESOURCE_QUEUE,
    "transactional_id": pb.RESOURCE_TRANSACTIONAL_ID,
    "cluster": pb.RESOURCE_CLUSTER,
}
_MEANINGLESS_ON = {
    "read": {pb.RESOURCE_TRANSACTIONAL_ID},
    "write": set(_RESOURCES.values()) - {pb.RESOURCE_TOPIC, pb.RESOURCE_TRANSACTIONAL_ID},
    "create": set(_RESOURCES.values()) - {pb.RESOURCE_TOPIC},
    "mirror": set(_RESOURCES.values()) - {pb.RESOURCE_TOPIC},
}


class AccessCore(Calls):
    _credentials: Credentials | None

    async def create_user(self, name: str, *, secret: str | None = None, certificate: bool = False) -> None:
        """Adds a user without permissions, who logs in with the secret, by certificate, or either way."""
        request = pb.CreateUserRequest(
            name=check.text("A user's name", name),
            secret=self._secret(secret) or "",
            certificate=bool(certificate),
            request_id=uuid.uuid4().hex,
        )
        await self._call(request, pb.CreateUserResponse, writes=True)

    async def alter_user(
        self, name: str, *, secret: str | None = None, remove_secret: bool = False, certificate: bool | None = None
    ) -> None:
        """Changes how a user logs in. Clients that logged in the old way are cut off."""
        if remove_secret and secret is not None:
            raise InvalidArgumentError("Either give a new secret or remove the secret, not both.")
        request = pb.AlterUserRequest(
            name=check.text("A user's name", name),
            secret="" if remove_secret else self._secret(secret),
            certificate=None if certificate is None else bool(certificate),
            request_id=uuid.uuid4().hex,
        )
        await self._call(request, pb.AlterUserResponse, writes=True)

    async def delete_user(self, name: str) -> None:
        """Removes a user with the user's permissions, and cuts off the user's clients."""
        request = pb.DeleteUserRequest(name=check.text("A user's name", name), request_id=uuid.uuid4().hex)
        await self._call(request, pb.DeleteUserResponse, writes=True)

    async def list_users(self) -> list[User]:
        """The users, by name, with their permissions."""
        reply = await self._call(pb.ListUsersRequest(), pb.ListUsersResponse)
        return [User(u.name, u.has_secret, u.certificate, tuple(map(_permission, u.permissions))) for u in reply.users]

    async def grant(
        self,
        user: str,
        actions: Names,
        *,
        topic: Names = (),
        group: Names = (),
        queue: Names = (),
        transactional_id: Names = (),
        cluster: bool = False,
    ) -> None:
        """Allows each action on each topic, group, queue and transactional id, and on the cluster if asked.

        The actions are "read", "write", "admin", "describe", "create" and "mirror". Each applies where it can.
        A name that ends in `*` is a prefix. This returns once every live broker has the change.
        """
        request = pb.GrantRequest(
            user=check.text("A user's name", user),
            permissions=_messages(
                actions, cluster, topic=topic, group=group, queue=queue, transactional_id=transactional_id
            ),
            request_id=uuid.uuid4().hex,
        )
        await self._call(request, pb.GrantResponse, writes=True)

    async def revoke(
        self,
        user: str,
        actions: Names,
        *,
        topic: Names = (),
        group: Names = (),
        queue: Names = (),
        transactional_id: Names = (),
        cluster: bool = False,
    ) -> None:
        """Undoes a `grant`, for running clients too. Raises, changing nothing, unless each was granted just so."""
        request = pb.RevokeRequest(
            user=check.text("A user's name", user),
            permissions=_messages(
                actions, cluster, topic=topic, group=group, queue=queue, transactional_id=transactional_id
            ),
            request_id=uuid.uuid4().hex,
        )
        await self._call(request, pb.RevokeResponse, writes=True)

    def _secret(self, secret: object) -> str | None:
        if secret is not None and not (isinstance(secret, str) and secret and secret.isprintable()):
            raise InvalidArgumentError("The secret must be a string of one line that is not empty.")
        if secret is not None and self._credentials is None:
            raise InvalidArgumentError("A secret is sent only over TLS. Give this client the brokers' CA file.")
        return secret


def _messages(actions: Names, cluster: bool, **patterns: Names) -> list[pb.Permission]:
    targets = [(_RESOURCES[kind], pattern) for kind, given in patterns.items() for pattern in check.texts(kind, given)]
    targets += [(pb.RESOURCE_CLUSTER, "")] * bool(cluster)
    names = check.texts("An action", actions)
    if not names or not set(names) <= _ACTIONS.keys():
        raise InvalidArgumentError(
            f"The actions are read, write, admin, describe, create and mirror, not {', '.join(names)!r}."
        )
    if not targets:
        raise InvalidArgumentError(
            "Name what the permission is for: a topic, a group, a queue, a transactional id or the cluster."
        )
    pairs = [(name, kind, pattern) for name in names for kind, pattern in targets]
    # "read,write" on a topic and a group is plain enough. The broker refuses an action that can mean nothing.
    meant = [pair for pair in pairs if pair[1] not in _MEANINGLESS_ON.get(pair[0], ())]
    if len(names) > 1 and {name for name, _, _ in meant} == set(names):
        pairs = meant
    return [pb.Permission(action=_ACTIONS[name], resource=kind, pattern=pattern) for name, kind, pattern in pairs]


def _permission(message: pb.Permission) -> Permission:
    action = next((name for name, value in _ACTIONS.items() if value == message.action), "unknown")
    resource = next((name for name, value in _RESOURCES.items() if value == message.resource), "unknown")
    return Permission(action, resource, message.pattern)
