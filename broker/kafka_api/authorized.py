"""Authorised operations (KIP-430): what the caller may do, as a set of bits numbered by Kafka's ACL operations."""

from __future__ import annotations

from collections.abc import Mapping

from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Action, Resource

_READ, _WRITE, _CREATE, _DELETE, _ALTER, _DESCRIBE = (1 << bit for bit in range(3, 9))
_CLUSTER_ACTION, _DESCRIBE_CONFIGS, _ALTER_CONFIGS, _IDEMPOTENT_WRITE = (1 << bit for bit in range(9, 13))

_TOPIC = {
    Action.DESCRIBE: _DESCRIBE | _DESCRIBE_CONFIGS,
    Action.READ: _READ,
    Action.WRITE: _WRITE,
    Action.CREATE: _CREATE,
    Action.ADMIN: _DELETE | _ALTER | _ALTER_CONFIGS,
}
_GROUP = {Action.DESCRIBE: _DESCRIBE | _DESCRIBE_CONFIGS, Action.READ: _READ, Action.ADMIN: _DELETE | _ALTER_CONFIGS}
_CLUSTER = {
    Action.DESCRIBE: _DESCRIBE | _DESCRIBE_CONFIGS,
    Action.ADMIN: _CREATE | _ALTER | _ALTER_CONFIGS | _CLUSTER_ACTION,
}


def topic_operations(session: Session, topic: str) -> int:
    return _bits(session, _TOPIC, Resource.TOPIC, topic)


def group_operations(session: Session, group: str) -> int:
    return _bits(session, _GROUP, Resource.GROUP, group)


def cluster_operations(session: Session) -> int:
    """Writing to any topic allows a producer id, which Kafka counts as an operation on the cluster."""
    idempotence = _bits(session, {Action.WRITE: _IDEMPOTENT_WRITE}, Resource.TOPIC, None)
    return _bits(session, _CLUSTER, Resource.CLUSTER, "") | idempotence


def _bits(session: Session, bits: Mapping[Action, int], resource: Resource, name: str | None) -> int:
    allows = session.operations.lookups.allows
    return sum(granted for action, granted in bits.items() if allows(session.caller, action, resource, name))
