"""The refusal of a request that the codec knows and that has no handler. Some clients send one without asking first."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, cast

from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.schema import Layout, Struct, layouts


async def handle(session: Session, request: Request[Any]) -> Struct:
    api = APIS[request.key]
    reason = f"Skidway does not serve {api.name}"
    compute = session.operations.this_broker.compute  # The request may list thousands of items.
    response = await compute(partial(_failed, api.response_type(), request.version, request.body, reason))
    if response is None:
        raise Hangup(f"it sent {api.name}, which Skidway does not serve")
    session.log_refusal("refused a Kafka request", reason)
    return response


def _failed(kind: type, version: int, asked: object, reason: str) -> Struct | None:
    """A structure with the error in it or, if it has no place for one, in each item of its list.

    A response's list answers the request's list item by item, and repeats what names each item.
    """
    fields = _fields(kind, version)
    given = _fields(cast(type, type(asked)), version) if isinstance(asked, Struct) else {}
    values = {
        name: getattr(asked, name)
        for name, layout in fields.items()
        if name in given and isinstance(layout.kind, str) and layout[:2] == given[name][:2]
    }
    if isinstance(asked, str | int):
        names = [name for name, layout in fields.items() if type(layout.default) is type(asked) and "error" not in name]
        values = dict.fromkeys(names[:1], asked)
    if code := next((name for name in fields if name.endswith("error_code")), None):
        values[code] = Error.UNSUPPORTED_VERSION
        if "error_message" in fields:
            values["error_message"] = reason
        return cast(Struct, kind(**values))
    items = next((getattr(asked, name) for name, layout in given.items() if layout.is_list), None)
    for name, layout in fields.items():
        if layout.is_list and isinstance(layout.kind, type):
            results = [_failed(layout.kind, version, item, reason) for item in items or [None]]
            if all(results):
                return cast(Struct, kind(**values, **{name: results}))
    return None


@cache
def _fields(kind: type, version: int) -> dict[str, Layout]:
    return {name: layout for name, layout in layouts(kind).items() if layout.is_in(version)}
