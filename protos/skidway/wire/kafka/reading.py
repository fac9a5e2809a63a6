"""Messages from bytes that are not trusted.

Whatever the bytes are, the result is a message whose every field has its declared type, or `Malformed`. Time and memory
follow the bytes that came and the items allowed, never a length that was claimed.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any, TypeVar, cast

from skidway.wire.kafka.schema import FORMATS, Kind, Layout, Struct, layouts
from skidway.wire.kafka.source import Source

MAX_ITEMS = 65_536
"""In all the lists of one request: every partition that a cluster can have, and a topic for each."""
MAX_UNKNOWN_TAGS = 64
MAX_STRING_BYTES = 32_767

_Message = TypeVar("_Message", bound=Struct)


class Malformed(ValueError):
    """The text completes "a message with ..."."""


class TooManyItems(Malformed):
    pass


class Allowance:
    """What one message may still hold."""

    __slots__ = ("_max_items", "_unknown_tags", "items")

    def __init__(self, max_items: int = MAX_ITEMS) -> None:
        self.items = 0
        """Of lists, and tagged fields, so far."""
        self._max_items = max_items
        self._unknown_tags = 0

    def take(self, items: int) -> None:
        self.items += items
        if self.items > self._max_items:
            raise TooManyItems(f"more than {self._max_items} items in its lists")

    def take_unknown_tag(self) -> None:
        self._unknown_tags += 1
        if self._unknown_tags > MAX_UNKNOWN_TAGS:
            raise Malformed(f"more than {MAX_UNKNOWN_TAGS} tagged fields that are not known")


def read(
    message: type[_Message], version: int, data: memoryview, at: int = 0, allowance: Allowance | None = None
) -> tuple[_Message, int]:
    """The message that begins at `at`, and where it ends. Its record batches are views of `data`."""
    reader = _reader(cast(type, message), version, message.is_flexible(version))
    try:
        found: tuple[_Message, int] = reader(data, at, allowance or Allowance())
        if found[1] <= len(data):  # A slice past the end is cut short in silence, but the position tells.
            return found
    except (IndexError, struct.error):
        pass
    except UnicodeDecodeError:
        raise Malformed("a string that is not UTF-8") from None
    raise Malformed("fewer bytes than its fields need")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(5):
        byte = data[at + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80 and value < 2**31:
            return value, at + index + 1
    raise Malformed("a length that does not fit in 31 bits")


def _bad_length(length: int) -> Malformed:
    if length > 0:
        return Malformed(f"a string of {length} bytes")
    return Malformed(f"a length of {length} where a value is required")


@cache
def _reader(message: type, version: int, is_flexible: bool) -> Callable[[memoryview, int, Allowance], Any]:
    builder = _Builder(version, is_flexible)
    builder.source.line(f"return {builder.struct(message)}, at")
    reader: Callable[[memoryview, int, Allowance], Any] = builder.source.compile(f"read {message.__name__} {version}")
    return reader


class _Builder:
    """Each method adds the lines that read something at `at` and move past it, and returns an expression for it."""

    def __init__(self, version: int, is_flexible: bool) -> None:
        self._version = version
        self._is_flexible = is_flexible
        self.source = Source(
            "data, at, allowance",
            varint=_varint,
            bad_length=_bad_length,
            Malformed=Malformed,
            unpack_from=struct.unpack_from,
        )

    def struct(self, kind: type) -> str:
        fields = layouts(kind)
        values = {name: self._default(layout) for name, layout in fields.items()}
        present = {name: layout for name, layout in fields.items() if layout.is_in(self._version)}
        in_order = [name for name, layout in present.items() if layout.tag is None]
        for is_fixed, run in groupby(in_order, lambda name: fields[name].kind in FORMATS and not fields[name].is_list):
            names = list(run)
            if is_fixed:
                values.update(zip(names, self._fixed([fields[name].kind for name in names]), strict=True))
            else:
                values.update((name, self._field(fields[name])) for name in names)
        if self._is_flexible:
            values.update(self._tagged({name: layout for name, layout in present.items() if layout.tag is not None}))
        return f"{self.source.constant(kind)}({', '.join(values.values())})"

    def _default(self, layout: Layout) -> str:
        if layout.default is not dataclasses.MISSING:
            return repr(layout.default)
        return "[]" if layout.is_list else f"{self.source.constant(layout.kind)}()"

    def _fixed(self, kinds: list[Kind]) -> list[str]:
        packed = struct.Struct(">" + "".join(FORMATS[str(kind)] for kind in kinds))
        names = [self.source.variable() for _ in kinds]
        self.source.line(f"{', '.join(names)}, = {self.source.constant(packed.unpack_from)}(data, at)")
        self.source.line(f"at += {packed.size}")
        return names

    def _field(self, layout: Layout) -> str:
        return self._value(layout.kind, layout.is_list, layout.is_nullable(self._version))

    def _value(self, kind: Kind, is_list: bool = False, is_nullable: bool = False) -> str:
        source = self.source
        if not is_list and kind in FORMATS:
            return self._fixed([kind])[0]
        if not is_list and isinstance(kind, type) and not is_nullable:
            return self.struct(kind)
        value = source.variable()
        is_string = kind == "string" and not is_list
        length = self._fixed(["int8"])[0] if isinstance(kind, type) and not is_list else self._length(is_string)
        with source.block(f"if 0 <= {length} <= {MAX_STRING_BYTES}" if is_string else f"if {length} >= 0"):
            if is_list:
                self._items(value, kind, length)
            elif isinstance(kind, type):
                source.line(f"{value} = {self.struct(kind)}")
            else:
                convert = {"string": "str({}, 'utf-8')", "bytes": "bytes({})", "records": "{}"}[kind]
                source.line(f"{value} = " + convert.format(f"data[at : at + {length}]"))
                source.line(f"at += {length}")
        if is_nullable:
            source.line(f"elif {length} == -1: {value} = None")
        source.line(f"else: raise bad_length({length})")
        return value

    def _length(self, is_string: bool) -> str:
        if not self._is_flexible:
            return self._fixed(["int16" if is_string else "int32"])[0]
        length = self.source.variable()
        self.source.line(f"{length} = data[at] - 1")
        self.source.line(f"if {length} < 127: at += 1")
        self.source.line(f"else: {length}, at = varint(data, at); {length} -= 1")
        return length

    def _items(self, value: str, kind: Kind, count: str) -> None:
        source = self.source
        source.line(f"allowance.take({count})")
        if isinstance(kind, str) and kind.startswith("int"):
            source.line(f"{value} = list(unpack_from('>%d{FORMATS[kind]}' % {count}, data, at))")
            source.line(f"at += {count} * {struct.calcsize('>' + FORMATS[kind])}")
            return
        source.line(f"{value} = []")
        with source.block(f"for _ in range({count})"):
            source.line(f"{value}.append({self._value(kind)})")

    def _tagged(self, known: dict[str, Layout]) -> dict[str, str]:
        source = self.source
        values = {name: source.variable() for name in known}
        count, tag, end = source.variable(), source.variable(), source.variable()
        for name, layout in known.items():
            source.line(f"{values[name]} = {self._default(layout)}")
        source.line("if not data[at]: at += 1")
        with source.block("else"):
            source.line(f"{count}, at = varint(data, at)")
            source.line(f"allowance.take({count})")
            with source.block(f"for _ in range({count})"):
                source.line(f"{tag}, at = varint(data, at)")
                source.line(f"{end}, at = varint(data, at)")
                source.line(f"{end} += at")
                for name, layout in known.items():
                    with source.block(f"if {tag} == {layout.tag}"):
                        source.line(f"{values[name]} = {self._field(layout)}")
                        source.line(f"if at != {end}: raise Malformed('a tagged field that misstates its size')")
                        source.line("continue")
                source.line("allowance.take_unknown_tag()")
                source.line(f"at = {end}")
        return values
