"""Requests and responses with their headers. What is written starts with its size; what is read has had it cut off."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from skidway.wire.kafka.reading import MAX_ITEMS, Allowance, Malformed, read
from skidway.wire.kafka.schema import Struct
from skidway.wire.kafka.writing import Piece, write

API_VERSIONS = 18

_REQUEST_HEADER = struct.Struct(">hhih")
_INT32 = struct.Struct(">i")
_SIZE_AND_ID = struct.Struct(">ii")
_NO_TAGS = b"\0"

_Body = TypeVar("_Body", bound=Struct)


@dataclass(slots=True)
class Request(Generic[_Body]):
    key: int
    version: int
    correlation_id: int
    client_id: str
    body: _Body
    items: int = 0
    """In all its lists."""


@dataclass(slots=True)
class _HeaderTags(Struct):
    """None are defined."""

    FLEXIBLE_SINCE = 0


def read_header(frame: memoryview) -> tuple[int, int, int]:
    """A request's key, version and correlation id, which every version has in the same place."""
    if len(frame) < _REQUEST_HEADER.size:
        raise Malformed("fewer bytes than its header needs")
    return _REQUEST_HEADER.unpack_from(frame)[:3]


def read_request(body_type: type[_Body], frame: memoryview, max_items: int = MAX_ITEMS) -> Request[_Body]:
    """Raises `Malformed`. Bytes after the body are ignored, as Kafka ignores them."""
    if len(frame) < _REQUEST_HEADER.size:
        raise Malformed("fewer bytes than its header needs")
    key, version, correlation_id, length = _REQUEST_HEADER.unpack_from(frame)
    at = _REQUEST_HEADER.size + max(length, 0)
    client_id = str(frame[_REQUEST_HEADER.size : at], "utf-8", "replace")
    allowance = Allowance(max_items)
    if body_type.is_flexible(version):
        at = read(_HeaderTags, 0, frame, at, allowance)[1]
    body = read(body_type, version, frame, at, allowance)[0]
    return Request(key, version, correlation_id, client_id, body, allowance.items)


def write_response(key: int, version: int, correlation_id: int, body: Struct) -> list[Piece]:
    pieces: list[Piece] = [b"", _NO_TAGS] if _response_header_has_tags(key, version, type(body)) else [b""]
    write(body, version, pieces)
    pieces[0] = _SIZE_AND_ID.pack(_INT32.size + sum(map(len, pieces)), correlation_id)
    return pieces


def write_request(request: Request[Any]) -> list[Piece]:
    client_id = request.client_id.encode()
    header = _REQUEST_HEADER.pack(request.key, request.version, request.correlation_id, len(client_id)) + client_id
    pieces: list[Piece] = [header, _NO_TAGS] if request.body.is_flexible(request.version) else [header]
    write(request.body, request.version, pieces)
    return [_INT32.pack(sum(map(len, pieces))), *pieces]


def read_response(
    key: int, version: int, body_type: type[_Body], frame: memoryview, max_items: int = MAX_ITEMS
) -> tuple[int, _Body]:
    """Its correlation id and its body. Raises `Malformed`."""
    at, allowance = _INT32.size, Allowance(max_items)
    if _response_header_has_tags(key, version, body_type):
        at = read(_HeaderTags, 0, frame, at, allowance)[1]
    body = read(body_type, version, frame, at, allowance)[0]
    return _INT32.unpack_from(frame)[0], body


def _response_header_has_tags(key: int, version: int, body_type: type[Struct]) -> bool:
    """That of ApiVersions never has: a client must read it before it knows which versions the broker speaks."""
    return key != API_VERSIONS and body_type.is_flexible(version)
