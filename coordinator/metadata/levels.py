"""Feature levels, and what the metadata may hold at each.

A voter of an earlier release stops at a value that it does not know, and drops an unknown field when it writes a
snapshot. So a change may hold only what every release that knows the cluster's level can read. The tables here describe
releases that exist, and are never edited: whatever they lack needs the next level.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from skidway.internal.v1 import metadata_pb2 as pb

FIRST_LEVEL = 1
"""That of Skidway 0.1, whose nodes report no level."""
LATEST_LEVEL = 2

_FIRST_FIELDS = {
    "Change": {*range(1, 12), 30, 31},
    "BrokerRecord": set(range(1, 9)),
    "TopicRecord": set(range(1, 5)),
    "PartitionRecord": set(range(1, 11)),
    "OutcomeRecord": set(range(1, 5)),
    "UserRecord": set(range(1, 5)),
    "VerifierRecord": set(range(1, 6)),
    "PermissionRecord": set(range(1, 4)),
}
_FIRST_CODES = {*range(7), *range(10, 17), *range(20, 27), *range(30, 36), *range(40, 47), *range(60, 64)}
_FIRST_BROKER_STATES = _FIRST_RESOURCES = _FIRST_ACTIONS = frozenset({1, 2, 3})
_FIRST_POLICIES = {"delete", "compact", "compact,delete"}
_FIRST_RANGES = {"max.message.bytes": range(128, 2**25 + 1), "segment.bytes": range(1024, 2**31 - 2**25)}
FIRST_SETTINGS = {
    *("cleanup.policy", "delete.retention.ms", "flush.messages", "flush.ms", "max.message.bytes"),
    *("min.insync.replicas", "retention.bytes", "retention.ms", "segment.bytes", "segment.ms"),
}


def knows_code(level: int, code: int) -> bool:
    return level > FIRST_LEVEL or code in _FIRST_CODES


def later_settings(settings: Mapping[str, str]) -> Iterator[str]:
    """Names those that the first level does not allow."""
    yield from (f"the topic setting {name}" for name in sorted(settings.keys() - FIRST_SETTINGS))
    if (policy := settings.get("cleanup.policy", "delete")) not in _FIRST_POLICIES:
        yield f"cleanup.policy={policy}" if policy else "an empty cleanup.policy"
    for name, allowed in _FIRST_RANGES.items():
        if name in settings and int(settings[name]) not in allowed:
            yield f"{name}={settings[name]}"


def beyond_level(change: pb.Change) -> str | None:
    """Names a part of the change that its format, which is a feature level, does not allow."""
    return next(_beyond_first_level(change), None) if change.format == FIRST_LEVEL else None


def _beyond_first_level(change: pb.Change) -> Iterator[str]:
    for topic in change.topics:
        yield from later_settings(topic.overrides)
    for user in change.users:
        if any(p.resource not in _FIRST_RESOURCES or p.action not in _FIRST_ACTIONS for p in user.permissions):
            yield "a permission of this kind"
    yield from (f"broker state {b.state}" for b in change.brokers if b.state not in _FIRST_BROKER_STATES)
    yield from (f"error code {o.code}" for o in change.outcomes if not knows_code(FIRST_LEVEL, o.code))
    yield from _later_fields(change)


def _later_fields(message: Message) -> Iterator[str]:
    for field, value in message.ListFields():
        if _is_later(field):
            yield f"storing {field.name.replace('_', ' ')}"
        elif field.message_type is not None and _may_hold_later_fields(field.message_type):
            for inner in [value] if isinstance(value, Message) else value:
                yield from _later_fields(inner)


def _is_later(field: FieldDescriptor) -> bool:
    return field.containing_type is not None and field.number not in _FIRST_FIELDS[field.containing_type.name]


@cache
def _may_hold_later_fields(kind: Descriptor) -> bool:
    """Saves a walk through thousands of partition records, if their kind has gained no field."""
    return not kind.GetOptions().map_entry and any(
        _is_later(field) or (field.message_type is not None and _may_hold_later_fields(field.message_type))
        for field in kind.fields
    )
