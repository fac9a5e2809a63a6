"""The limits on groups, and the checks that refuse a request before it changes anything."""

from __future__ import annotations

import re
from collections.abc import Sequence

from skidway.coordinator.groups.model import Heartbeat
from skidway.wire.errors import Code, Fault

MAX_NAME_BYTES = 255
MAX_METADATA_BYTES = 4096
MAX_TOPICS_PER_MEMBER = 500
MAX_MEMBERS_PER_GROUP = 1000
MAX_GROUPS_PER_SHARD = 10_000

_SHORTEST_TIMEOUT_MS = 500
_LONGEST_PROCESSING_MS = 86_400_000
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")


def check_group_name(name: str) -> None:
    check_name("group name", name)


def check_name(what: str, name: str, *, required: bool = True) -> None:
    if required and not name:
        raise Fault(Code.INVALID_ARGUMENT, f"the {what} is empty: give one of 1 to {MAX_NAME_BYTES} bytes")
    size = len(name.encode())
    if size > MAX_NAME_BYTES:
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"the {what} {name[:40]!r}... has {size} bytes: shorten it to {MAX_NAME_BYTES} or fewer",
        )
    if _CONTROL.search(name):
        raise Fault(Code.INVALID_ARGUMENT, f"the {what} {name!r} holds a control character: remove it")


def session_timeout_ms(asked_ms: int) -> int:
    """The session timeout in force for one that was asked for, where 0 asks for the default."""
    return _timeout_ms("session", asked_ms or 10_000, 1_800_000)


def processing_timeout_ms(asked_ms: int) -> int:
    """The same for the time allowed to give up a partition."""
    return _timeout_ms("processing", asked_ms or 300_000, _LONGEST_PROCESSING_MS)


def nearest_processing_timeout_ms(asked_ms: int) -> int:
    """For Kafka's clients, where the largest integer is a common way to say "never"."""
    return min(max(asked_ms, _SHORTEST_TIMEOUT_MS), _LONGEST_PROCESSING_MS)


def _timeout_ms(what: str, value_ms: int, most_ms: int) -> int:
    if not _SHORTEST_TIMEOUT_MS <= value_ms <= most_ms:
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"a {what} timeout of {value_ms} ms is not allowed: use {_SHORTEST_TIMEOUT_MS} to {most_ms:,} ms",
        )
    return value_ms


def check_heartbeat(beat: Heartbeat) -> None:
    check_group_name(beat.group)
    check_name("member id", beat.member_id)
    check_name("instance id", beat.instance_id, required=False)
    check_name("client name", beat.client_name, required=False)
    session_timeout_ms(beat.session_timeout_ms)
    processing_timeout_ms(beat.processing_timeout_ms)
    if not beat.topics:
        raise Fault(Code.INVALID_ARGUMENT, f"a member of group {beat.group!r} names no topics: name at least one")
    check_topics(beat.group, beat.topics)


def check_topics(group: str, topics: Sequence[str]) -> None:
    if len(topics) > MAX_TOPICS_PER_MEMBER:
        raise Fault(
            Code.LIMIT_EXCEEDED,
            f"a member of group {group!r} names {len(topics)} topics, and the limit is "
            f"{MAX_TOPICS_PER_MEMBER}: spread them over several members",
        )
    for topic in topics:
        check_name("topic name", topic)
