"""Bounds on the numbers in a request."""

from __future__ import annotations

from skidway.wire.errors import Code, Fault

MAX_WAIT = 60.0
"""The seconds that a fetch may wait for records."""


def check_not_negative(request: object, *fields: str) -> None:
    for field in fields:
        if getattr(request, field) < 0:
            raise Fault(Code.INVALID_ARGUMENT, f"{field} is {getattr(request, field)}: it cannot be negative")
