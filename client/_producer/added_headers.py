"""The headers that a producer adds to the application's own: a record's delay, and the trace that it is sent in."""

from __future__ import annotations

import math
import time
from datetime import datetime

from skidway.client import _checks as check
from skidway.client import _tracing as tracing
from skidway.client._errors import InvalidArgumentError
from skidway.wire.queue_headers import DELAY_HEADER
from skidway.wire.records import Headers

_LONGEST_DELAY = 10 * 365 * 86_400.0


class AddedHeaders:
    def __init__(self, delay: float | None, not_before: datetime | None) -> None:
        self._delay = _delay_header(delay, not_before)
        self._trace = tracing.current_headers()

    def __bool__(self) -> bool:
        return bool(self._delay or self._trace)

    def after(self, own: Headers) -> Headers:
        """A record that is passed on with its own trace keeps that."""
        names = {name for name, _ in own}
        is_traced = any(name in names for name, _ in self._trace)
        return (*own, *self._delay, *(() if is_traced else self._trace))


def _delay_header(delay: float | None, not_before: datetime | None) -> Headers:
    if delay is not None and not_before is not None:
        raise InvalidArgumentError("Give delay or not_before, not both.")
    if delay is not None:
        due_ms = math.ceil((time.time() + check.seconds("delay", delay, 0, _LONGEST_DELAY)) * 1000)
    elif isinstance(not_before, datetime):
        due_ms = check.timestamp_ms(not_before)
    elif not_before is not None:
        raise InvalidArgumentError(f"not_before must be a datetime, not {not_before!r:.60}.")
    else:
        return ()
    return ((DELAY_HEADER, b"%d" % due_ms),)
