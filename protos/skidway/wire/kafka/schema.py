"""What the generated messages are declared with."""

from __future__ import annotations

import dataclasses
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

NO_ID = bytes(16)
"""The UUID that stands for none."""
FORMATS = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "int64": "q",
    "float64": "d",
    "uuid": "16s",
}
"""For `struct`, of the types that have one size."""


class Struct:
    """A message, or a structure within one."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    FLEXIBLE_SINCE: ClassVar[int | None]
    """The first version with compact lengths and tagged fields."""

    @classmethod
    def is_flexible(cls, version: int) -> bool:
        return cls.FLEXIBLE_SINCE is not None and version >= cls.FLEXIBLE_SINCE


Kind = str | type
"""The name of one of Kafka's types, or a structure."""


class Layout(NamedTuple):
    """How a field is sent."""

    kind: Kind
    is_list: bool
    default: object
    """`dataclasses.MISSING` if it is a new list or structure."""
    since: int
    until: int | None
    null_since: int | None
    tag: int | None

    def is_in(self, version: int) -> bool:
        return self.since <= version and (self.until is None or version <= self.until)

    def is_nullable(self, version: int) -> bool:
        return self.null_since is not None and version >= self.null_since


def wire(
    kind: Kind | list[Kind],
    default: object = dataclasses.MISSING,
    *,
    since: int = 0,
    until: int | None = None,
    null_since: int | None = None,
    tag: int | None = None,
) -> Any:
    """A field of a dataclass. `[kind]` is a list of them."""
    item = kind[0] if isinstance(kind, list) else kind
    metadata = {Layout: Layout(item, isinstance(kind, list), default, since, until, null_since, tag)}
    if default is not dataclasses.MISSING:
        return dataclasses.field(default=default, metadata=metadata)
    return dataclasses.field(default_factory=kind if isinstance(kind, type) else list, metadata=metadata)


def layouts(struct: type) -> dict[str, Layout]:
    """By field name, in the order of the wire."""
    return {field.name: field.metadata[Layout] for field in dataclasses.fields(struct)}


class Api(NamedTuple):
    """A request and its response, in the versions from 0 to `newest`."""

    key: int
    name: str
    module: str
    newest: int

    def request_type(self) -> type[Struct]:
        return self._message("Request")

    def response_type(self) -> type[Struct]:
        return self._message("Response")

    def _message(self, side: str) -> type[Struct]:
        message: type[Struct] = getattr(import_module(f"skidway.wire.kafka.messages.{self.module}"), self.name + side)
        return message
