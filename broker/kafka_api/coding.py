"""Decodes requests and encodes replies: on the event loop if they are small, and otherwise in a thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from skidway.broker.kafka_api.apis import FETCH, PRODUCE
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.operations import Offload
from skidway.wire.kafka.frames import Request, read_header, read_request, write_response
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.reading import Malformed, TooManyItems
from skidway.wire.kafka.schema import Struct
from skidway.wire.kafka.writing import Piece

_QUICK_ITEMS = 2000
_QUICK_BYTES = 8 * 1024 * 1024


async def decode(body_type: type[Struct], frame: memoryview, compute: Offload) -> Request[Any]:
    """Raises `Hangup` if the request is malformed."""
    key, version, correlation_id = read_header(frame)
    if version > APIS[key].newest:  # Only ApiVersions gets this far, and is answered without its body.
        return Request(key, version, correlation_id, "", body_type())
    try:
        if len(frame) <= _QUICK_BYTES:
            try:
                return read_request(body_type, frame, _QUICK_ITEMS)
            except TooManyItems:
                pass
        return await compute(partial(read_request, body_type, frame))
    except Malformed as error:
        raise Hangup(f"it sent {APIS[key].name} with {error}") from None


async def encode(request: Request[Any], reply: Struct | Callable[[], Struct], compute: Offload) -> list[Piece]:
    def work() -> list[Piece]:
        body = reply if isinstance(reply, Struct) else reply()
        return write_response(request.key, request.version, request.correlation_id, body)

    return work() if _is_small(request, reply) else await compute(work)


def _is_small(request: Request[Any], reply: Any) -> bool:
    if request.key == PRODUCE:  # Its reply has as many items.
        return request.items <= _QUICK_ITEMS
    if request.key == FETCH:  # Batches are not copied, so their size does not count.
        return sum([len(topic.partitions) for topic in reply.responses]) <= _QUICK_ITEMS
    left = _QUICK_ITEMS
    pending: list[Any] = [reply]
    while pending and left >= 0:
        struct = pending.pop()
        for name in struct.__slots__:
            value = getattr(struct, name)
            if isinstance(value, list) and value and isinstance(value[0], Struct):
                left -= len(value)
                pending += value
            elif isinstance(value, bytes | str):
                left -= len(value) * _QUICK_ITEMS // _QUICK_BYTES
    return left >= 0
