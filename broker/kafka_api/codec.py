"""Requests from bytes and replies to bytes. The only module that imports kafka-python.

A request's body has the schema's fields in snake case, with defaults for those that its version lacks. A reply is a
`Struct` with the fields of the newest version served; each version takes those that it has.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from types import SimpleNamespace as Struct
from typing import Any

from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.shapes import MAX_ITEMS, Shape, TooManyItems

__all__ = ["API_VERSIONS", "CONSUMER_GROUP_HEARTBEAT", "Codec", "Request", "Struct", "is_quick_to_encode"]

API_VERSIONS = 18
CONSUMER_GROUP_HEARTBEAT = 68

_PRODUCE, _FETCH = 0, 1
_QUICK_ITEMS = 2000
_QUICK_BYTES = 8 * 1024 * 1024
_HEADER = struct.Struct(">hhih")
_PREFIX = struct.Struct(">ii")
_INT16, _INT32 = struct.Struct(">h"), struct.Struct(">i")
_FETCH_TOP, _FETCH_TOP_7 = struct.Struct(">ii"), struct.Struct(">ihii")
_FETCHED, _FETCHED_5, _FETCHED_11 = struct.Struct(">ihqqii"), struct.Struct(">ihqqqii"), struct.Struct(">ihqqqiii")


@dataclass(slots=True)
class Request:
    key: int
    version: int
    correlation_id: int
    client_id: str
    body: Any = None
    items: int = 0
    """In all its lists."""


class Codec:
    def __init__(self) -> None:
        """Takes about a quarter of a second, as the library imports its whole client."""
        from kafka.protocol import admin, consumer, metadata, producer, sasl

        messages = [
            (name, getattr(module, name))
            for module in (admin, consumer, metadata, producer, sasl)
            for name in dir(module)
            if hasattr(getattr(module, name), "API_KEY")
        ]
        self._requests = {kind.API_KEY: kind for name, kind in messages if name.endswith("Request")}
        self._replies = {kind.API_KEY: kind for name, kind in messages if name.endswith("Response")}
        self._shapes: dict[tuple[int, int], Shape] = {}

    def decode_if_quick(self, frame: memoryview, *, header_only: bool = False) -> Request | None:
        """As `decode`; or None if that would hold the event loop too long, and must be done in a thread."""
        if len(frame) > _QUICK_BYTES and not header_only:
            return None
        try:
            return self.decode(frame, header_only=header_only, max_items=_QUICK_ITEMS)
        except TooManyItems:
            return None

    def decode(self, frame: memoryview, *, header_only: bool = False, max_items: int = MAX_ITEMS) -> Request:
        """For a key and version that are served. Raises `Hangup` if the request is malformed."""
        key, version, correlation_id, length = _HEADER.unpack_from(frame)
        at = _HEADER.size + max(length, 0)
        request = Request(key, version, correlation_id, str(frame[_HEADER.size : at], "utf-8", "replace"))
        if header_only or key == CONSUMER_GROUP_HEARTBEAT:
            return request
        kind = self._requests[key]
        shape = self._shapes.get((key, version))
        if shape is None:
            shape = self._shapes[key, version] = Shape(kind.json, version)
        body, request.items = shape.check(frame, at, max_items)
        try:
            request.body = kind.decode(frame[body:], version=version)
        except UnicodeDecodeError:
            raise Hangup("it sent a request with a string that is not UTF-8") from None
        return request

    def encode(self, request: Request, reply: Struct) -> list[bytes]:
        """The framed reply, in pieces."""
        if request.key == _FETCH:
            pieces = _fetch_pieces(reply, request.version)
        elif request.key == CONSUMER_GROUP_HEARTBEAT:
            pieces = [_heartbeat_refusal(reply)]
        else:
            kind = self._replies[request.key]
            pieces = [kind(**vars(reply)).encode(version=request.version)]
            if request.key != API_VERSIONS and kind.flexible_version_q(request.version):
                pieces.insert(0, b"\0")  # The header's tagged fields.
        return [_PREFIX.pack(sum(map(len, pieces)) + _INT32.size, request.correlation_id), *pieces]


def is_quick_to_encode(request: Request, reply: object) -> bool:
    """Whether the event loop can do it. A reply to a write or a fetch has as many items as its request."""
    if request.key in (_PRODUCE, _FETCH):
        return request.items <= _QUICK_ITEMS
    left, pending = _QUICK_ITEMS, [reply]
    while pending and left >= 0:
        for value in vars(pending.pop()).values():
            if isinstance(value, list) and value and isinstance(value[0], Struct):
                left -= len(value)
                pending += value
            elif isinstance(value, bytes | str):
                left -= len(value) * _QUICK_ITEMS // _QUICK_BYTES
    return left >= 0


def _heartbeat_refusal(reply: Struct) -> bytes:
    """The library lacks this message. The text must be under 127 bytes, so that its length takes one."""
    text = reply.error_message.encode()
    return struct.pack(f">xihb{len(text)}sbiibx", 0, reply.error_code, len(text) + 1, text, 0, 0, 0, -1)


def _fetch_pieces(reply: Struct, version: int) -> list[bytes]:
    """Versions 4 to 11, laid out here so that batches go to the socket as read: the library would copy them twice."""
    count = len(reply.responses)
    pieces = [_FETCH_TOP_7.pack(0, reply.error_code, 0, count) if version >= 7 else _FETCH_TOP.pack(0, count)]
    for topic in reply.responses:
        name = topic.topic.encode()
        pieces.append(_INT16.pack(len(name)) + name + _INT32.pack(len(topic.partitions)))
        for p in topic.partitions:
            # Without transactions the last stable offset is the high watermark, and none are aborted.
            common = (p.partition_index, p.error_code, p.high_watermark, p.high_watermark)
            if version >= 11:
                pieces.append(_FETCHED_11.pack(*common, p.log_start_offset, 0, -1, len(p.records)))
            elif version >= 5:
                pieces.append(_FETCHED_5.pack(*common, p.log_start_offset, 0, len(p.records)))
            else:
                pieces.append(_FETCHED.pack(*common, 0, len(p.records)))
            if p.records:
                pieces.append(p.records)
    return pieces
