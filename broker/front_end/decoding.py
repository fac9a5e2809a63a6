"""Decodes a request without holding the event loop, and refuses one that is malformed or has too many fields.

Two bytes on the wire can become eighty in memory. So a large request is counted before it is decoded, and is decoded a
piece at a time: to protobuf, merging the pieces of a message is the same as parsing the whole.
"""

from __future__ import annotations

import asyncio
import itertools
from functools import partial

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from skidway.broker.operations import Offload
from skidway.wire.errors import Code, Fault

MAX_FIELDS = 1_000_000
"""In one request, at every depth. A record with a key and a value has three, and each header three more."""
UNCOUNTED_BYTES = 2 * MAX_FIELDS
"""No field takes less than two bytes, so a request up to this size is within the limit."""

_FIELDS_ON_THE_LOOP = 5000
_PIECE_FIELDS = 200_000
_PIECE_BYTES = 8 * 1024 * 1024
_VARINT, _FIXED_64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED_32 = range(6)


class RequestDecoder:
    def __init__(self, descriptor: Descriptor, compute: Offload) -> None:
        self._descriptor = descriptor
        self._type = message_factory.GetMessageClass(descriptor)
        self._compute = compute

    async def decode(self, data: bytes) -> Message:
        try:
            if len(data) <= UNCOUNTED_BYTES:
                return self._type.FromString(data)
            cut = partial(_cut, data, self._descriptor)
            cuts = cut(_FIELDS_ON_THE_LOOP) or await self._compute(partial(cut, MAX_FIELDS))
            if cuts is None:
                raise Fault(Code.LIMIT_EXCEEDED, f"the request has more than {MAX_FIELDS} fields: split it")
            request = self._type()
            for start, end in itertools.pairwise(cuts):
                if start:
                    await asyncio.sleep(0)
                request.MergeFromString(data[start:end])
            return request
        except DecodeError:
            name = self._descriptor.full_name
            raise Fault(Code.INVALID_ARGUMENT, f"the request is not a {name}: check the stubs") from None


def _cut(data: bytes, descriptor: Descriptor, allowed: int) -> list[int] | None:
    """Where the pieces begin and end; or None if there are more fields than allowed."""
    cuts, at, allowed_at_cut, open_groups = [0], 0, allowed, 0
    try:
        while at < len(data):
            open_groups += {_GROUP_START: 1, _GROUP_END: -1}.get(data[at] & 7, 0)
            at, allowed = _over_field(data, at, descriptor, allowed)
            if allowed < 0:
                return None
            if not open_groups and (at - cuts[-1] >= _PIECE_BYTES or allowed_at_cut - allowed >= _PIECE_FIELDS):
                cuts.append(at)
                allowed_at_cut = allowed
    except (IndexError, ValueError):
        pass  # What is malformed is the decoder's to refuse, which it does no later than here.
    return cuts if cuts[-1] >= len(data) else [*cuts, len(data)]


def _over_field(data: bytes, at: int, descriptor: Descriptor, allowed: int) -> tuple[int, int]:
    """The position after the field, and how many are still allowed after it and those inside it."""
    allowed -= 1
    tag, at = _varint(data, at)
    kind = tag & 7
    if kind == _VARINT:
        return _varint(data, at)[1], allowed
    if kind != _DELIMITED:
        return at + (8 if kind == _FIXED_64 else 4 if kind == _FIXED_32 else 0), allowed
    size, at = _varint(data, at)
    end = at + size
    field = descriptor.fields_by_number.get(tag >> 3) if size else None
    if field is not None and field.message_type is not None:
        while at < end and allowed >= 0:
            at, allowed = _over_field(data, at, field.message_type, allowed)
    elif field is not None and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
        allowed -= size // 2  # A packed list of numbers.
    return end, allowed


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
