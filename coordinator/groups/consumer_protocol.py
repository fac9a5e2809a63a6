"""The bytes that Kafka's consumers exchange through a classic group, read only to show who has what.

Membership never depends on them, as a client may send anything: what cannot be read counts as nothing. Every version
begins with the fields that are read here.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

CONSUMER = "consumer"

_INT16, _INT32 = struct.Struct(">h"), struct.Struct(">i")


def subscribed_topics(subscription: bytes) -> list[str]:
    return [name for name, _ in _read(subscription, with_partitions=False)]


def assigned_partitions(assignment: bytes) -> list[tuple[str, int]]:
    return [(name, number) for name, numbers in _read(assignment, with_partitions=True) for number in numbers]


def write_subscription(topics: Sequence[str]) -> bytes:
    return _write([_name(topic) for topic in topics])


def write_assignment(partitions: Mapping[str, Sequence[int]]) -> bytes:
    return _write([_name(topic) + struct.pack(f">i{len(ns)}i", len(ns), *ns) for topic, ns in partitions.items()])


def _read(data: bytes, *, with_partitions: bool) -> list[tuple[str, tuple[int, ...]]]:
    topics = []
    try:
        at = _INT16.size + _INT32.size
        for _ in range(_INT32.unpack_from(data, _INT16.size)[0]):
            (name,) = struct.unpack_from(f"{_INT16.unpack_from(data, at)[0]}s", data, at + _INT16.size)
            at += _INT16.size + len(name)
            numbers: tuple[int, ...] = ()
            if with_partitions:
                numbers = struct.unpack_from(f">{_INT32.unpack_from(data, at)[0]}i", data, at + _INT32.size)
                at += _INT32.size * (1 + len(numbers))
            topics.append((name.decode(), numbers))
    except (struct.error, UnicodeDecodeError):
        return []
    return topics


def _name(topic: str) -> bytes:
    return _INT16.pack(len(topic.encode())) + topic.encode()


def _write(topics: Sequence[bytes]) -> bytes:
    """Version 0, without user data."""
    return b"".join((_INT16.pack(0), _INT32.pack(len(topics)), *topics, _INT32.pack(-1)))
