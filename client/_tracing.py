"""Carries an OpenTelemetry trace in a record's headers, from `send` to a worker's handler.

Nothing is imported until the application has imported OpenTelemetry itself, since there can be no span before that.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

from skidway.wire.records import Headers, Record

INSTALLED = find_spec("opentelemetry") is not None


def is_in_use() -> bool:
    return "opentelemetry.trace" in sys.modules


def current_headers() -> Headers:
    """Those that name the caller's span. None outside a span."""
    if not is_in_use() or not sys.modules["opentelemetry.trace"].get_current_span().get_span_context().is_valid:
        return ()
    from opentelemetry import propagate

    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return tuple((name, value.encode()) for name, value in carrier.items())


def handling(queue: str, record: Record, attempt: int) -> AbstractContextManager[object]:
    """A span for one attempt, if the record was sent inside a trace."""
    from opentelemetry import propagate, trace

    carrier = {name: value.decode(errors="replace") for name, value in record.headers if value is not None}
    sender = propagate.extract(carrier)
    if not trace.get_current_span(sender).get_span_context().is_remote:
        return nullcontext()
    attributes: dict[str, str | int] = {
        "messaging.system": "skidway",
        "messaging.operation.type": "process",
        "messaging.destination.name": record.topic,
        "messaging.destination.partition.id": str(record.partition),
        "messaging.destination.subscription.name": queue,
        "messaging.skidway.offset": record.offset,
        "messaging.skidway.attempt": attempt,
    }
    tracer = trace.get_tracer("skidway")
    return tracer.start_as_current_span(f"process {queue}", sender, trace.SpanKind.CONSUMER, attributes)
