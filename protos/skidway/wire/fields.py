"""Protobuf fields whose bytes stay in the pieces that they came in, so that one join makes a whole message.

The library copies a large field three or four times on its way into a message and out again.
"""

from __future__ import annotations

from collections.abc import Sequence

from google.protobuf.message import Message

from skidway.wire.batch import Bytes
from skidway.wire.varint import encode_unsigned

_DELIMITED = 2


def tag(number: int) -> bytes:
    return encode_unsigned(number << 3 | _DELIMITED)


def delimited(field_tag: bytes, pieces: Sequence[Bytes]) -> list[Bytes]:
    """A field of bytes, or one that holds a message, in pieces."""
    return [field_tag + encode_unsigned(sum(map(len, pieces))), *pieces]


def serialize(message: Message | bytes) -> bytes:
    """For gRPC, whose caller may have joined the message itself."""
    return message if isinstance(message, bytes) else message.SerializeToString()
