"""The refusal of a request that the codec knows and that has no handler. Some clients send one without asking first."""

from __future__ import annotations

from typing import Any, cast

from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.schema import Struct, layouts


async def handle(session: Session, request: Request[Any]) -> Struct:
    api = APIS[request.key]
    reason = f"Skidway does not serve {api.name}"
    response = _failed(api.response_type(), request.version, request.body, reason)
    if response is None:
        raise Hangup(f"it sent {api.name}, which Skidway does not serve")
    session.log_refusal("refused a Kafka request", reason)
    return response


def _failed(kind: type, version: int, asked: Struct, reason: str) -> Struct | None:
    """A structure with the error in it or, if it has no place for one, in each item of its list.

    A response's list answers the request's list item by item, and repeats the fields that name each item.
    """
    fields = {name: layout for name, layout in layouts(kind).items() if layout.is_in(version)}
    given = {name: layout for name, layout in layouts(type(asked)).items() if layout.is_in(version)}
    values: dict[str, object] = {
        name: getattr(asked, name)
        for name, layout in fields.items()
        if name in given and isinstance(layout.kind, str) and layout[:2] == given[name][:2]
    }
    if "error_code" in fields:
        values |= {"error_code": Error.UNSUPPORTED_VERSION} | (
            {"error_message": reason} if "error_message" in fields else {}
        )
        return cast(Struct, kind(**values))
    items = next((getattr(asked, name) for name, layout in given.items() if layout.is_list), None)
    for name, layout in fields.items():
        if layout.is_list and isinstance(layout.kind, type):
            parts = [item if isinstance(item, Struct) else asked for item in items or [asked]]
            results = [_failed(layout.kind, version, part, reason) for part in parts]
            if all(results):
                return cast(Struct, kind(**values, **{name: results}))
    return None
