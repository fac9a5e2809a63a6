"""The JSON form of a whole record, which `consume --format jsonl` writes and `produce --format records` reads.

Reading what was written gives the same key, value, headers and timestamp. Bytes that are not UTF-8 go in a field
whose name ends in `_base64`.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from skidway.client.cli.errors import UsageError

_FIELDS = frozenset(
    ("topic", "partition", "offset", "timestamp_ms", "key", "key_base64", "value", "value_base64", "headers")
)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_to_ascii_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Readable(Protocol):
    @property
    def topic(self) -> str: ...
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def timestamp_ms(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Sequence[tuple[str, bytes | None]]: ...


class Extras(NamedTuple):
    headers: list[tuple[str, bytes | None]]
    timestamp_ms: int | None
    partition: int | None


def render(record: Readable) -> bytes:
    """One line, without its end."""
    headers = ",".join(f'{{"name":{_text(name)},{_member("value", value)}}}' for name, value in record.headers)
    return (
        f'{{"topic":{_text(record.topic)},"partition":{record.partition},"offset":{record.offset},'
        f'"timestamp_ms":{record.timestamp_ms},{_member("key", record.key)},{_member("value", record.value)},'
        f'"headers":[{headers}]}}'
    ).encode()


def looks_exported(document: object) -> bool:
    return isinstance(document, dict) and {"offset", "timestamp_ms", "headers"} <= document.keys() <= _FIELDS


def parse(document: object, line: int) -> tuple[bytes | None, bytes | None, Extras]:
    """The key, the value and the rest."""
    try:
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        if unknown := document.keys() - _FIELDS:
            raise ValueError(f"{min(unknown)[:40]!r} is not a field of a record")
        if "value" not in document and "value_base64" not in document:
            raise ValueError("it has no value")
        headers = _headers(document.get("headers"))
        extras = Extras(headers, _integer(document, "timestamp_ms", -1, 63), _integer(document, "partition", 0, 31))
        return _bytes(document, "key"), _bytes(document, "value"), extras
    except ValueError as error:
        raise UsageError(
            f"line {line} is not an exported record ({error}): correct it, or use --format jsonl for other JSON"
        ) from None


def _text(text: str) -> str:
    # JSON lets C1 controls and Unicode's line separators stand bare; terminals and line splitters act on them.
    return _to_json(text) if text.isprintable() else _to_ascii_json(text)


def _member(name: str, data: bytes | None) -> str:
    if data is None:
        return f'"{name}":null'
    try:
        return f'"{name}":{_text(data.decode())}'
    except UnicodeDecodeError:
        return f'"{name}_base64":"{base64.b64encode(data).decode()}"'


def _bytes(document: dict[str, object], name: str) -> bytes | None:
    text, encoded = document.get(name), document.get(f"{name}_base64")
    if encoded is None:
        if text is not None and not isinstance(text, str):
            raise ValueError(f"{name} is neither text nor null")
        return None if text is None else text.encode()
    if text is not None:
        raise ValueError(f"it has both {name} and {name}_base64")
    try:
        return base64.b64decode(encoded if isinstance(encoded, str) else "?", validate=True)
    except ValueError:
        raise ValueError(f"{name}_base64 is not Base64") from None


def _headers(headers: object) -> list[tuple[str, bytes | None]]:
    parsed = []
    for header in headers if isinstance(headers, list) else [] if headers is None else [None]:
        name = header.get("name") if isinstance(header, dict) else None
        if not isinstance(name, str) or not header or header.keys() - {"name", "value", "value_base64"}:
            raise ValueError('headers is not a list of {"name": ..., "value": ...}')
        name.encode()  # Refuses half of a surrogate pair.
        parsed.append((name, _bytes(header, "value")))
    return parsed


def _integer(document: dict[str, object], name: str, lowest: int, bits: int) -> int | None:
    value = document.get(name)
    if value is None or (type(value) is int and lowest <= value < 2**bits):
        return value
    raise ValueError(f"{name} is not a whole number in range")
