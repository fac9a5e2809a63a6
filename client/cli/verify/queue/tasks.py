"""What each numbered task is to do. The writer, the workers and the checker all work that out from its number."""

from __future__ import annotations

from typing import Literal

Kind = Literal["plain", "flaky", "rejected", "undecodable", "delayed", "poison"]

KEYS = 499
ATTEMPTS = 5
DELAY_MS = 500
ERRORS: dict[Kind, str] = {"rejected": "rejected on purpose", "undecodable": "cannot decode", "poison": "lease"}
_KINDS: dict[int, Kind] = {7: "flaky", 107: "rejected", 207: "undecodable", 307: "delayed"}
_POISON_EVERY = 50_000


def kind_of(number: int) -> Kind:
    return "poison" if number % _POISON_EVERY == 50 else _KINDS.get(number % 1000, "plain")


def key_of(number: int) -> bytes:
    return b"%d" % (number % KEYS)


def value_of(number: int, size: int) -> bytes:
    return (b"%d %s" % (number, b"\xff" if kind_of(number) == "undecodable" else b"")).ljust(size, b".")


def number_in(value: bytes) -> int:
    return int(value.partition(b" ")[0])
