"""Checks of users' arguments, so that a mistake is reported where it was made and not by protobuf or a broker."""

from __future__ import annotations

import inspect
import math
import operator
import os
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from skidway.client._errors import InvalidArgumentError

Place = Literal["earliest", "latest"] | int | datetime

DEFAULT_BOOTSTRAP = "127.0.0.1:7400"
INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1
_LONGEST_SECONDS = 86_400.0
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_][A-Za-z0-9_.-]*):([0-9]{1,5})")


def addresses(bootstrap: object) -> tuple[str, ...]:
    """The distinct HOST:PORT addresses in a bootstrap string, or in a list of such strings.

    None stands for the variable SKIDWAY_BOOTSTRAP, or else the address of `skidway dev`.
    """
    if bootstrap is None:
        try:
            return addresses(os.environ.get("SKIDWAY_BOOTSTRAP") or DEFAULT_BOOTSTRAP)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"SKIDWAY_BOOTSTRAP: {error}") from None
    if isinstance(bootstrap, list | tuple) and all(isinstance(part, str) for part in bootstrap):
        bootstrap = ",".join(bootstrap)
    advice = "Write HOST:PORT, such as 127.0.0.1:7400 or [::1]:7400, and join several with commas."
    parts = [part.strip() for part in bootstrap.split(",") if part.strip()] if isinstance(bootstrap, str) else []
    if not parts:
        raise InvalidArgumentError(f"{bootstrap!r} names no broker. {advice}")
    for part in parts:
        match = _ADDRESS.fullmatch(part)
        if match is None or not 0 < int(match[2]) < 65536:
            raise InvalidArgumentError(f"{part!r} is not a broker's address. {advice}")
    return tuple(dict.fromkeys(parts))


def seconds(name: str, value: object, low: float = 0.0, high: float = _LONGEST_SECONDS) -> float:
    if (type(value) is float or type(value) is int) and low <= value <= high:  # Every poll comes this way.
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value) or not low <= value <= high:
        raise InvalidArgumentError(f"{name} must be a number of seconds from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= operator.index(value) <= high:
        raise InvalidArgumentError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return operator.index(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InvalidArgumentError(f"{name} must be a string that is not empty, not {value!r}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{name} must be valid Unicode, which {value!r} is not.") from None
    return value


def texts(name: str, values: object) -> tuple[str, ...]:
    """Distinct names. A lone string is one name, not a sequence of letters."""
    several = values if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    return tuple(dict.fromkeys(text(name, value) for value in several))


def converter(name: str, value: object) -> None:
    """For `encode` and `decode`."""
    if value is not None and (not callable(value) or inspect.iscoroutinefunction(value)):
        raise InvalidArgumentError(f"{name} must be a plain function of one value, not {value!r:.60}.")


def place(name: str, value: Any) -> Place:
    if isinstance(value, datetime) or (isinstance(value, str) and value in ("earliest", "latest")):
        return value  # type: ignore[return-value]
    if not hasattr(value, "__index__"):
        raise InvalidArgumentError(f'{name} must be "earliest", "latest", an offset or a datetime, not {value!r}.')
    return integer(name, value, 0, INT64_MAX)


def timestamp_ms(moment: datetime) -> int:
    """Milliseconds since 1970. As everywhere in Python, a datetime without a zone is local time."""
    try:
        return max(0, round(moment.timestamp() * 1000))
    except (OverflowError, ValueError, OSError):  # The ends of the calendar have no local time.
        return 0 if moment.year < 1970 else INT64_MAX
