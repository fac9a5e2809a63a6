"""Waits for the work that a check has caused to drain."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from skidway.client import SkidwayError

_INTERVAL = 0.2


def wait_for_none(count: Callable[[], int], what: str, timeout: float) -> str | None:
    """None once the count is 0. If it does not fall for `timeout` seconds, a sentence that says so."""
    fewest, fell_at = math.inf, time.monotonic()
    while True:
        try:
            if not (left := count()):
                return None
            trouble = f"{left:,} {what} after {timeout:g} s without progress."
            if left < fewest:
                fewest, fell_at = left, time.monotonic()
        except SkidwayError as error:
            trouble = str(error)
        if time.monotonic() - fell_at >= timeout:
            return trouble
        time.sleep(_INTERVAL)
