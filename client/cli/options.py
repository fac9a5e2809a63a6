"""Options that several commands share, and turning what was typed into the client's arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, TypeVar

from cyclopts import Group, Parameter

from skidway.client import Admin, InvalidArgumentError, Security
from skidway.client.cli.errors import UsageError
from skidway.client.cli.units import parse_duration, parse_milliseconds, parse_size, parse_time

T = TypeVar("T")
Place = Literal["earliest", "latest"] | int | datetime
Acks = Literal["0", "1", "all"]

Flag = Annotated[bool, Parameter(show_default=False)]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON, for scripts.", show_default=False)]

_LISTS = (".policy", ".throttled.replicas")  # Such settings may be empty.
_UNLIMITED = ("-1", "forever", "unlimited", "infinite")
_EDGES: dict[str, Place] = {"earliest": "earliest", "beginning": "earliest", "latest": "latest", "end": "latest"}


@Parameter(name="*", group=Group("Connection", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Connection:
    bootstrap: Annotated[
        str, Parameter(env_var="SKIDWAY_BOOTSTRAP", help="A broker's HOST:PORT, or several joined by commas.")
    ] = "127.0.0.1:7400"
    timeout: Annotated[str, Parameter(help="How long to keep trying a request or a record.")] = "30s"
    ca_file: Annotated[
        str | None, Parameter(env_var="SKIDWAY_CA_FILE", help="Use TLS, and trust the CAs in this file.")
    ] = None
    user: Annotated[str | None, Parameter(env_var="SKIDWAY_USER", help="Log in as this user, over TLS.")] = None
    secret_file: Annotated[
        str | None, Parameter(env_var="SKIDWAY_SECRET_FILE", help="The user's secret. Or put it in SKIDWAY_SECRET.")
    ] = None
    cert_file: Annotated[
        str | None, Parameter(env_var="SKIDWAY_CERT_FILE", help="Log in with this client certificate.")
    ] = None
    key_file: Annotated[str | None, Parameter(env_var="SKIDWAY_KEY_FILE", help="The certificate's key.")] = None

    @property
    def security(self) -> Security | None:
        given = {
            name: getattr(self, name) or None for name in ("ca_file", "user", "secret_file", "cert_file", "key_file")
        }
        given["secret"] = None if self.secret_file else os.environ.get("SKIDWAY_SECRET", "").strip("\r\n") or None
        try:
            return Security(**given) if any(given.values()) else None
        except InvalidArgumentError as error:
            raise UsageError(f"{error} See the Connection options in --help.") from None

    @property
    def seconds(self) -> float:
        return parsed("--timeout", parse_duration, self.timeout)

    def admin(self) -> Admin:
        return Admin(self.bootstrap, timeout=self.seconds, security=self.security)


DEFAULT_CONNECTION = Connection()


def parsed(option: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"{option}: {error}") from None


def at_least(option: str, value: float | None, lowest: int) -> None:
    if value is not None and not value >= lowest:
        raise UsageError(f"{option} is {value}: use {lowest} or more")


def parse_place(text: str) -> Place:
    """A place in a log. A bare number is always an offset; Unix time takes an `@`."""
    word = text.strip().lower()
    if word in _EDGES:
        return _EDGES[word]
    if re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}(?:[,_][0-9]{3}){1,5}", word):
        return int(re.sub("[,_]", "", word))
    try:
        return parse_time(text, datetime.now(UTC))
    except UsageError as error:
        raise UsageError(f"{error}; or give earliest, latest or an offset") from None


def parse_settings(pairs: Iterable[str]) -> dict[str, str]:
    """Topic settings in the broker's units. The broker judges the names and the ranges."""
    settings: dict[str, str] = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not (name and equals and (text or name.lower().endswith(_LISTS))):
            raise UsageError(f"--config {pair!r} is not KEY=VALUE: write it like retention.ms=7d")
        name = name.lower()
        if name.startswith("retention.") and text.lower() in _UNLIMITED:
            text = "-1"
        elif text in ("-1", "-2") and name.startswith(("local.", "remote.")):
            pass
        elif name.endswith(".ms"):
            text = str(parsed(name, parse_milliseconds, text))
        elif name.endswith(".bytes"):
            text = str(parsed(name, parse_size, text))
        if settings.setdefault(name, text) != text:
            raise UsageError(f"--config gives {name} two values: keep one")
    return settings
