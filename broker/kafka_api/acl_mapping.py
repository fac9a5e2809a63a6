"""Kafka's ACLs as Skidway's permissions, and back.

Each permission stands for a set of ACLs, and is granted only to a user who has or is given that whole set. So an ACL
never brings more than it names, with one exception that is part of the model: seeing a resource includes its settings.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from enum import IntEnum
from typing import NamedTuple

from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.operations import Action, Permission, Resource, User


class Operation(IntEnum):
    ANY = 1
    ALL = 2
    READ = 3
    WRITE = 4
    CREATE = 5
    DELETE = 6
    ALTER = 7
    DESCRIBE = 8
    CLUSTER_ACTION = 9
    DESCRIBE_CONFIGS = 10
    ALTER_CONFIGS = 11
    IDEMPOTENT_WRITE = 12
    CREATE_TOKENS = 13
    DESCRIBE_TOKENS = 14
    TWO_PHASE_COMMIT = 15

    def __str__(self) -> str:
        return self.name.title().replace("_", "")


class Kind(NamedTuple):
    resource_type: int
    """Kafka's number for it."""
    operations: Mapping[Action, Set[Operation]]
    """What each action is to Kafka."""


KINDS = {
    Resource.TOPIC: Kind(
        2,
        {
            Action.DESCRIBE: {Operation.DESCRIBE},
            Action.READ: {Operation.READ},
            Action.WRITE: {Operation.WRITE},
            Action.CREATE: {Operation.CREATE},
            Action.ADMIN: {Operation.CREATE, Operation.DELETE, Operation.ALTER, Operation.ALTER_CONFIGS},
        },
    ),
    Resource.GROUP: Kind(
        3, {Action.DESCRIBE: {Operation.DESCRIBE}, Action.READ: {Operation.READ}, Action.ADMIN: {Operation.DELETE}}
    ),
    Resource.TRANSACTIONAL_ID: Kind(
        5, {Action.DESCRIBE: {Operation.DESCRIBE}, Action.WRITE: {Operation.WRITE}, Action.ADMIN: {Operation.ALTER}}
    ),
    Resource.CLUSTER: Kind(
        4, {Action.DESCRIBE: {Operation.DESCRIBE}, Action.READ: {Operation.DESCRIBE}, Action.ADMIN: {Operation.ALL}}
    ),
}
"""A resource or an action that is left out has no ACLs. The actions are tried in this order, narrowest first."""

_ONLY_WITH = {(Resource.GROUP, Action.ADMIN): {Operation.READ}}
"""Admin on a group can move its commits, which Kafka counts as Read."""


class Acl(NamedTuple):
    """One that allows, from any host."""

    resource: Resource
    pattern: str
    """As in `Permission`."""
    operation: Operation

    def __str__(self) -> str:
        kind = self.resource.name.lower().replace("_", " ")
        return f"{self.operation} on " + (f"{kind} {self.pattern!r}" if self.pattern else f"the {kind}")


_IDEMPOTENT_WRITE = Acl(Resource.CLUSTER, "", Operation.IDEMPOTENT_WRITE)


def acls_of(permissions: Iterable[Permission]) -> set[Acl]:
    """With All written out, except on the cluster."""
    acls = set()
    for resource, pattern, action in permissions:
        if resource in KINDS:
            acls |= {Acl(resource, pattern, operation) for operation in KINDS[resource].operations.get(action, ())}
        if resource is Resource.CLUSTER and action is not Action.DESCRIBE:  # These reach every other resource too.
            everywhere = Operation.ALL if action is Action.ADMIN else Operation.DESCRIBE
            acls |= _written_out(Acl(other, "*", everywhere) for other in KINDS if other is not resource)
    return acls


def folded(acls: Set[Acl]) -> set[Acl]:
    """With All in the place of its parts, where none is missing."""
    candidates = {acl._replace(operation=Operation.ALL) for acl in acls}
    complete = {acl for acl in candidates if _written_out([acl]) <= acls}
    return set(acls - _written_out(complete)) | complete


def plan_grant(held: Iterable[Permission], asked: Set[Acl]) -> tuple[set[Permission], dict[Acl, Refusal]]:
    """The permissions to add, and the ACLs that none can express."""
    held = set(held)
    allowed = acls_of(held) | _written_out(asked)
    granted, refusals = set(), {}
    # Whoever can write needs nothing more for idempotence, as in Kafka since 2.8.
    for acl in sorted(asked - {_IDEMPOTENT_WRITE}):
        try:
            if acl.operation is not Operation.DESCRIBE_CONFIGS:
                granted |= {_narrowest(part, allowed) for part in sorted(_written_out([acl]))}
        except Refusal as refusal:
            refusals[acl] = refusal
    user = User("", permissions=tuple(held | granted))
    for acl in asked:
        if acl.operation is Operation.DESCRIBE_CONFIGS and not user.may(Action.DESCRIBE, acl.resource, acl.pattern):
            refusals[acl] = _refusal(f"{acl} comes with Describe on Skidway, and not alone: add that instead")
    redundant = {p._replace(action=Action.CREATE) for p in granted if p.action is Action.ADMIN}
    return granted - redundant - held, refusals


def plan_revoke(held: Iterable[Permission], removed: Set[Acl]) -> tuple[set[Permission], set[Permission]]:
    """The permissions to take away, and narrower ones to put in their place. Raises if the rest has no expression."""
    held, removed = set(held), _written_out(removed)
    revoked = {permission for permission in held if not acls_of([permission]).isdisjoint(removed)}
    granted, refusals = plan_grant(held - revoked, acls_of(revoked) - removed - acls_of(held - revoked))
    if refusals:
        others = ", ".join(map(str, sorted(refusals)[:10]))
        raise _refusal(f"this is part of one permission on Skidway, so nothing was removed: also remove {others}")
    return revoked, granted


def _narrowest(acl: Acl, allowed: Set[Acl]) -> Permission:
    lacking: Set[Acl] = set()
    for action, operations in KINDS[acl.resource].operations.items():
        if acl.operation in operations:
            permission = Permission(acl.resource, acl.pattern, action)
            companions = {acl._replace(operation=other) for other in _ONLY_WITH.get((acl.resource, action), ())}
            if not (lacking := (acls_of([permission]) | companions) - allowed):
                return permission
    if lacking:
        others = ", ".join(map(str, sorted(folded(lacking))))
        raise _refusal(f"Skidway has {acl} only as part of admin, which allows more: first or with it, add {others}")
    known = {Operation.ALL}.union(*KINDS[acl.resource].operations.values())
    raise _refusal(f"Skidway has no permission for {acl} alone: use {', '.join(map(str, sorted(known)))}")


def _written_out(acls: Iterable[Acl]) -> set[Acl]:
    return {
        acl._replace(operation=operation)
        for acl in acls
        for operation in (_parts_of_all(acl.resource) if acl.operation is Operation.ALL else [acl.operation])
    }


def _parts_of_all(resource: Resource) -> set[Operation]:
    """Describe is left out, since it comes with the others."""
    return set[Operation]().union(*KINDS[resource].operations.values()) - {Operation.DESCRIBE}


def _refusal(reason: str) -> Refusal:
    return Refusal(Error.INVALID_REQUEST, reason)
