"""Users and their permissions. Whatever no permission allows is denied."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from skidway.coordinator.metadata.scram import Verifier
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.wire.errors import Code, Fault

ADMIN = "admin"
"""The user whom a broker's `--admin-secret-file` defines. It is never in the metadata."""

_USER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_TOPIC_PATTERN = re.compile(r"[A-Za-z0-9._-]{0,249}\*|[A-Za-z0-9._-]{1,249}")
_MAX_GROUP_PATTERN = 256


class Action(IntEnum):
    """The values are those of `skidway.v1.Action`, and are stored."""

    READ = 1
    WRITE = 2
    ADMIN = 3
    DESCRIBE = 4
    """To know that it exists, and its settings and offsets. It comes with each of the three above."""
    CREATE = 5
    """Of a topic. It comes with admin."""
    MIRROR = 6
    """Of a topic. It does not come with admin, because it writes records and moves any group's commits."""


_INCLUDED = {
    Action.READ: (Action.DESCRIBE,),
    Action.WRITE: (Action.DESCRIBE,),
    Action.MIRROR: (Action.DESCRIBE,),
    Action.ADMIN: (Action.DESCRIBE, Action.CREATE),
}


class Resource(IntEnum):
    """The values are those of `skidway.v1.Resource`, and are stored."""

    TOPIC = 1
    GROUP = 2
    CLUSTER = 3
    TRANSACTIONAL_ID = 4
    QUEUE = 5


class Permission(NamedTuple):
    resource: Resource
    pattern: str
    """A name, or a prefix followed by `*`. Empty for the cluster."""
    action: Action

    def __str__(self) -> str:
        return describe(self.action, self.resource, self.pattern)


@dataclass(frozen=True)
class User:
    name: str
    verifiers: tuple[Verifier, ...] = ()
    """Empty for a user who has no secret."""
    certificate: bool = False
    """Whether a certificate from the CA with this common name logs in."""
    permissions: tuple[Permission, ...] = ()

    def may(self, action: Action, resource: Resource, name: str | None) -> bool:
        """`name` None asks whether there is any name for which the user may."""
        index = self._index
        if (Resource.CLUSTER, Action.ADMIN) in index:
            return True
        if action is Action.DESCRIBE and (Resource.CLUSTER, Action.READ) in index:
            return True
        found = index.get((resource, action))
        if found is None:
            return False
        if name is None or resource is Resource.CLUSTER:
            return True
        if resource is Resource.TOPIC and is_internal(name):
            return False  # It holds the commits of every group, which `*` is not meant to give away.
        names, prefixes = found
        return name in names or name.startswith(prefixes)

    @cached_property
    def secret_ids(self) -> frozenset[bytes]:
        """One for each verifier. A login lasts while the verifier that it passed does."""
        return frozenset(verifier.stored_key for verifier in self.verifiers)

    @cached_property
    def _index(self) -> dict[tuple[Resource, Action], tuple[frozenset[str], tuple[str, ...]]]:
        patterns: dict[tuple[Resource, Action], list[str]] = {}
        for resource, pattern, action in self.permissions:
            for implied in (action, *_INCLUDED.get(action, ())):
                patterns.setdefault((resource, implied), []).append(pattern)
        return {
            key: (frozenset(found), tuple(pattern[:-1] for pattern in found if pattern.endswith("*")))
            for key, found in patterns.items()
        }


def describe(action: Action, resource: Resource, name: str | None) -> str:
    if resource is Resource.CLUSTER:
        return f"{action.name.lower()} on the cluster"
    kind = resource.name.lower().replace("_", " ")
    return f"{action.name.lower()} on " + (f"any {kind}" if name is None else f"{kind} {name[:300]!r}")


def check_user_name(name: str) -> None:
    if not _USER_NAME.fullmatch(name):
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"{name[:100]!r} cannot name a user: use up to 64 letters, digits and . _ @ -, a letter or digit first",
        )
    if name == ADMIN:
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"the user {ADMIN!r} is set by the brokers' --admin-secret-file alone: change that, or choose another name",
        )


def checked_permission(resource: int, pattern: str, action: int) -> Permission:
    def refuse(why: str) -> Fault:
        return Fault(Code.INVALID_ARGUMENT, why)

    if action not in tuple(Action) or resource not in tuple(Resource):
        raise refuse("a permission needs an action (such as read) and a resource (such as a topic)")
    kind = Resource(resource)
    if action == Action.MIRROR and kind is not Resource.TOPIC:
        raise refuse("mirror applies only to topics, and covers the commits of every group on them")
    if kind is Resource.TRANSACTIONAL_ID:
        if action in (Action.READ, Action.CREATE):
            raise refuse(f"{Action(action).name.lower()} does not apply to a transactional id: use write or describe")
        if not 0 < len(pattern) <= _MAX_GROUP_PATTERN or "*" in pattern[:-1]:
            raise refuse(f"{pattern[:300]!r} matches no transactional id: give one, or a prefix with one * at its end")
    elif action == Action.WRITE and kind is not Resource.TOPIC:
        raise refuse(
            f"write applies only to topics and transactional ids: for a {kind.name.lower()}, use read or admin"
        )
    if action == Action.CREATE and kind is not Resource.TOPIC:
        raise refuse(f"create applies only to topics: for a {kind.name.lower()}, use admin")
    if kind is Resource.CLUSTER and pattern:
        raise refuse("a permission on the cluster takes no name: leave the pattern empty")
    if kind is Resource.TOPIC and not _TOPIC_PATTERN.fullmatch(pattern):
        raise refuse(f"{pattern[:300]!r} matches no topic: give a name, or a prefix with one * at its end")
    if kind is Resource.TOPIC and is_internal(pattern):
        raise refuse(f"{pattern!r} names internal topics, which take admin on the cluster: grant that instead")
    if kind is Resource.GROUP and (not 0 < len(pattern) <= _MAX_GROUP_PATTERN or "*" in pattern[:-1]):
        raise refuse(f"{pattern[:300]!r} is no pattern for groups: give a name, or a prefix with one * at its end")
    if kind is Resource.QUEUE and not _TOPIC_PATTERN.fullmatch(pattern):
        raise refuse(f"{pattern[:300]!r} matches no queue: give a name, or a prefix with one * at its end")
    return Permission(kind, pattern, Action(action))
