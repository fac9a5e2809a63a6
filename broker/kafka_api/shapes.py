"""Checks a request against its schema before the library decodes it.

The library is written for replies from a broker that it trusts. It shortens a cut field in silence, takes null
anywhere, reads a varint of any length and builds as many objects as it is told to. Nothing that passes here does that.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from skidway.broker.kafka_api.framing import Hangup

MAX_ITEMS = 65_536
"""In all the lists of one request: every partition that a cluster can have, and a topic for each."""
MAX_TAGS = 64

_MAX_STRING_BYTES = 32_767
_WIDTHS = {"bool": 1, "int8": 1, "int16": 2, "uint16": 2, "int32": 4, "int64": 8, "float64": 8, "uuid": 16}
_INT16, _INT32 = struct.Struct(">h").unpack_from, struct.Struct(">i").unpack_from
_FIXED, _STRING, _BYTES, _LIST, _TAGS = range(5)


class TooManyItems(Hangup):
    pass


class _Step(NamedTuple):
    kind: int
    width: int = 0
    nullable: bool = False
    item: tuple[_Step, ...] = ()


class Shape:
    """The layout of one version of a request, from Kafka's JSON schema of it."""

    def __init__(self, schema: Mapping[str, Any], version: int) -> None:
        self._flexible = _covers(schema["flexibleVersions"], version)
        self._steps = _struct_steps(schema["fields"], version, self._flexible)

    def check(self, frame: memoryview, at: int, max_items: int = MAX_ITEMS) -> tuple[int, int]:
        """Given where the header's client id ends, returns where the body begins and how many items its lists have.

        Bytes after the body are ignored.
        """
        walk = _Walk(frame, self._flexible, max_items)
        try:
            body = walk.over((_Step(_TAGS),), at) if self._flexible else at
            if walk.over(self._steps, body) <= len(frame):
                return body, walk.items
        except (IndexError, struct.error):
            pass
        raise Hangup("it sent a request that ends before its fields do")


class _Walk:
    __slots__ = ("_data", "_flexible", "_max_items", "_tags", "items")

    def __init__(self, data: memoryview, flexible: bool, max_items: int) -> None:
        self._data = data
        self._max_items = max_items
        self._flexible = flexible
        self.items = self._tags = 0

    def over(self, steps: Sequence[_Step], at: int) -> int:
        data = self._data
        for kind, width, nullable, item in steps:
            if kind == _FIXED:
                at += width
                continue
            if kind == _TAGS:
                at = self._over_tags(at)
                continue
            if self._flexible:
                length, at = self._varint(at)
                length -= 1
            elif kind == _STRING:
                length, at = _INT16(data, at)[0], at + 2
            else:
                length, at = _INT32(data, at)[0], at + 4
            if length < 0:
                if length < -1 or not nullable:
                    raise Hangup(f"it sent a request with a length of {length} where a value is required")
            elif kind == _LIST:
                self.items += length
                if self.items > self._max_items:
                    raise TooManyItems(f"it sent a request that lists more than {MAX_ITEMS} items: ask for fewer")
                for _ in range(length):
                    at = self.over(item, at)
            elif kind == _STRING and length > _MAX_STRING_BYTES:
                raise Hangup(f"it sent a request with a string of {length} bytes")
            else:
                at += length
        return at

    def _over_tags(self, at: int) -> int:
        count, at = self._varint(at)
        self._tags += count
        if self._tags > MAX_TAGS:
            raise Hangup(f"it sent a request with more than {MAX_TAGS} tagged fields")
        for _ in range(count):
            size, at = self._varint(self._varint(at)[1])
            at += size
        return at

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for index in range(5):
            byte = self._data[at + index]
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80 and value < 2**31:
                return value, at + index + 1
        raise Hangup("it sent a request with a length that does not fit in 31 bits")


def _struct_steps(fields: Sequence[Mapping[str, Any]], version: int, flexible: bool) -> tuple[_Step, ...]:
    steps: list[_Step] = []
    for field in fields:
        if not _covers(field["versions"], version) or _covers(field.get("taggedVersions", "none"), version):
            continue
        nullable = _covers(field.get("nullableVersions", "none"), version)
        if not field["type"].startswith("[]"):
            step = _plain_step(field["type"], nullable)
        elif "fields" in field:
            step = _Step(_LIST, 0, nullable, _struct_steps(field["fields"], version, flexible))
        else:
            step = _Step(_LIST, 0, nullable, (_plain_step(field["type"][2:], False),))
        if steps and step.kind == steps[-1].kind == _FIXED:
            step = _Step(_FIXED, steps.pop().width + step.width)
        steps.append(step)
    return (*steps, _Step(_TAGS)) if flexible else tuple(steps)


def _plain_step(name: str, nullable: bool) -> _Step:
    if name in _WIDTHS:
        return _Step(_FIXED, _WIDTHS[name])
    return _Step({"string": _STRING, "bytes": _BYTES, "records": _BYTES}[name], 0, nullable)


def _covers(versions: str, version: int) -> bool:
    if versions == "none":
        return False
    if versions.endswith("+"):
        return version >= int(versions[:-1])
    low, _, high = versions.partition("-")
    return int(low) <= version <= int(high or low)
