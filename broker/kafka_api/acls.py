"""What the three requests about ACLs share: their form on the wire, and their filters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from skidway.broker.kafka_api.acl_mapping import KINDS, Acl, Operation, acls_of, folded
from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Action, Resource, User, check_user_name, checked_permission
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.messages.create_acls import AclCreation
from skidway.wire.kafka.messages.delete_acls import DeleteAclsFilter
from skidway.wire.kafka.messages.describe_acls import DescribeAclsRequest

_ANY = 1
_MATCH, _LITERAL, _PREFIXED = 2, 3, 4
_ALLOW = 3
_RESOURCE_TYPES = range(1, 8)
_CLUSTER_NAME = "kafka-cluster"
_USER = "User:"
_MAX_COMPARISONS = 250_000
"""Of one filter with one ACL. It bounds a reply too, and is enough for one filter on the largest cluster."""

Filter = DeleteAclsFilter | DescribeAclsRequest


class Binding(NamedTuple):
    """An ACL in the order of its fields on the wire."""

    resource_type: int
    resource_name: str
    pattern_type: int
    principal: str
    host: str
    operation: int
    permission_type: int


class Match(NamedTuple):
    user: str
    acl: Acl
    binding: Binding


async def secured_users(session: Session, deadline: float) -> Mapping[str, User]:
    if not session.operations.logins.required:
        raise Refusal(
            Error.SECURITY_DISABLED,
            "this broker runs without --auth, so it enforces no ACL: to prepare for it, use `skidway permission grant`",
        )
    return await session.operations.users.current(session.caller, deadline)


def parse(creation: AclCreation) -> tuple[str, Acl]:
    """The user's name and the ACL. Raises a `Fault` if no permission could be like it."""
    name, pattern_type = creation.resource_name, creation.resource_pattern_type
    resource = next((r for r, kind in KINDS.items() if kind.resource_type == creation.resource_type), None)
    if resource is None:
        raise _invalid(f"Skidway has no permissions on resources of type {creation.resource_type}")
    if creation.permission_type != _ALLOW:
        raise _invalid("Skidway has no rules that deny: whatever is not allowed is denied, so allow less instead")
    if creation.host != "*":
        raise _invalid("a permission on Skidway holds from every host: give the host as *")
    if not creation.principal.startswith(_USER) or creation.principal == f"{_USER}*":
        raise _invalid("a permission on Skidway belongs to one user: give the principal as User:NAME")
    if pattern_type not in (_LITERAL, _PREFIXED) or not Operation.ANY < creation.operation <= max(Operation):
        raise _invalid("an ACL needs one operation, and a pattern that is literal or prefixed")
    if resource is Resource.CLUSTER and (name, pattern_type) != (_CLUSTER_NAME, _LITERAL):
        raise _invalid(f"the cluster's name in an ACL is the literal {_CLUSTER_NAME!r}")
    if not name or ("*" in name and (name, pattern_type) != ("*", _LITERAL)):
        raise _invalid(f"{name[:300]!r} cannot name a resource: give a name or a prefix without *, or the literal *")
    user = creation.principal.removeprefix(_USER)
    pattern = "" if resource is Resource.CLUSTER else name + "*" * (pattern_type == _PREFIXED)
    check_user_name(user)
    checked_permission(resource, pattern, Action.DESCRIBE)
    return user, Acl(resource, pattern, Operation(creation.operation))


def find(users: Mapping[str, User], filters: Iterable[Filter]) -> list[list[Match]]:
    """What each filter matches. It may take a second, so it is for a thread.

    A filter for one operation also finds it within All, or removing Write could leave a user able to write.
    """
    views: dict[tuple[str, bool], list[Match]] = {}
    results, comparisons = [], 0
    for wanted in filters:
        _check(wanted)
        principal, folds = wanted.principal_filter, wanted.operation in (Operation.ANY, Operation.ALL)
        matches = []
        for name in sorted(users) if principal is None else users.keys() & {principal.removeprefix(_USER)}:
            if (name, folds) not in views:
                acls = acls_of(users[name].permissions)
                views[name, folds] = [_match(name, acl) for acl in sorted(folded(acls) if folds else acls)]
            comparisons += 1 + len(views[name, folds])
            if comparisons > _MAX_COMPARISONS:
                raise Fault(
                    Code.LIMIT_EXCEEDED, "the filters cover too many ACLs: send fewer, or name their principals"
                )
            matches += [match for match in views[name, folds] if _matches(wanted, match.binding)]
        results.append(matches)
    return results


def _match(user: str, acl: Acl) -> Match:
    is_prefix = len(acl.pattern) > 1 and acl.pattern.endswith("*")
    name, pattern_type = (acl.pattern[:-1], _PREFIXED) if is_prefix else (acl.pattern or _CLUSTER_NAME, _LITERAL)
    binding = Binding(KINDS[acl.resource].resource_type, name, pattern_type, _USER + user, "*", acl.operation, _ALLOW)
    return Match(user, acl, binding)


def _check(wanted: Filter) -> None:
    if not (
        wanted.resource_type_filter in _RESOURCE_TYPES
        and _ANY <= wanted.pattern_type_filter <= _PREFIXED
        and _ANY <= wanted.operation <= max(Operation)
        and _ANY <= wanted.permission_type <= _ALLOW
    ):
        raise _invalid("a filter has an unknown type of resource, pattern, operation or permission")


def _matches(wanted: Filter, binding: Binding) -> bool:
    name, own_name = wanted.resource_name_filter, binding.resource_name
    if wanted.pattern_type_filter != _MATCH:
        is_named = wanted.pattern_type_filter in (_ANY, binding.pattern_type) and name in (None, own_name)
    elif binding.pattern_type == _PREFIXED:
        is_named = name is None or name.startswith(own_name)
    else:
        is_named = name is None or own_name in (name, "*")
    return (
        is_named
        and wanted.resource_type_filter in (_ANY, binding.resource_type)
        and wanted.principal_filter in (None, binding.principal)
        and wanted.host_filter in (None, binding.host)
        and wanted.operation in (_ANY, binding.operation)
        and wanted.permission_type in (_ANY, binding.permission_type)
    )


def _invalid(reason: str) -> Refusal:
    return Refusal(Error.INVALID_REQUEST, reason)
