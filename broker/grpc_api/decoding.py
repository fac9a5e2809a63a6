"""Refuses a request that is malformed or, before it is decoded, one that has too many fields.

Two bytes on the wire can become eighty in memory. So a request within the limit on size could take gigabytes, and hold
the event loop until the node is fenced, before any handler had the chance to count its records.

A stream raises the refusal as it is read. A unary handler is given the `Fault` in place of its request, because gRPC
would answer an exception there with UNKNOWN and log a traceback.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from skidway.wire.errors import Code, Fault
from skidway.wire.fields import serialize

MAX_FIELDS = 1_000_000
"""In one request, at every depth. A record with a key and a value has three, and each header three more."""

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


class CountingServer:
    """Stands in for a server while a service is added to it, and gives the service decoders that count first."""

    def __init__(self, server: grpc.aio.Server) -> None:
        self._server: Any = server

    def add_generic_rpc_handlers(self, services: Iterable[Any]) -> None:
        for service in services:
            name, counting = service.service_name(), {}
            for method in descriptor_pool.Default().FindServiceByName(name).methods:
                handler = service.service(SimpleNamespace(method=f"/{name}/{method.name}"))
                counting[method.name] = handler._replace(
                    request_deserializer=_counting(handler, method.input_type), response_serializer=serialize
                )
            self._server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(name, counting),))


def _counting(handler: Any, descriptor: Descriptor) -> Callable[[bytes], object]:
    decode, is_stream = handler.request_deserializer, handler.request_streaming

    def counted(data: bytes) -> object:
        if len(data) > 2 * MAX_FIELDS and not _fits(data, descriptor):  # No field takes less than two bytes.
            fault = Fault(Code.LIMIT_EXCEEDED, f"the request has more than {MAX_FIELDS} fields: split it")
        else:
            try:
                return decode(data)
            except DecodeError:
                fault = Fault(Code.INVALID_ARGUMENT, f"the request is not a {descriptor.full_name}: check the stubs")
        if is_stream:
            raise fault
        return fault

    return counted


def _fits(data: bytes, descriptor: Descriptor) -> bool:
    """What is malformed is the decoder's to refuse, which it does no later than this stops counting."""
    try:
        return _spend(data, 0, len(data), descriptor, MAX_FIELDS) >= 0
    except (IndexError, ValueError):
        return True


def _spend(data: bytes, at: int, end: int, descriptor: Descriptor, budget: int) -> int:
    fields = descriptor.fields_by_number
    while at < end and budget >= 0:
        budget -= 1
        tag, at = _varint(data, at)
        kind = tag & 7
        if kind == _DELIMITED:
            size, at = _varint(data, at)
            field = fields.get(tag >> 3) if size else None
            if field is not None and field.message_type is not None:
                budget = _spend(data, at, at + size, field.message_type, budget)
            at += size
        elif kind == _VARINT:
            at = _varint(data, at)[1]
        else:
            at += 8 if kind == _FIXED_64 else 4 if kind == _FIXED_32 else 0
    return budget


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if (value := data[at]) < 128:
        return value, at + 1
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("a number is too long")
