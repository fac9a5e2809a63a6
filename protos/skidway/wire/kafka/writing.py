"""Messages to bytes, in pieces, so that a record batch goes to the socket as the object that it came in.

A version takes the fields that it has. Where it has no null, None is written as empty.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, cast

from skidway.wire.kafka.schema import FORMATS, Kind, Layout, Struct, layouts
from skidway.wire.kafka.source import Source
from skidway.wire.varint import encode_unsigned

Piece = bytes | memoryview
_Writer = Callable[[Any, Callable[[Piece], None]], None]

_TWO_BYTES, _THREE_BYTES = struct.Struct("BB").pack, struct.Struct("BBB").pack


def write(message: Struct, version: int, pieces: list[Piece]) -> None:
    """Appends to `pieces`."""
    _writer(cast(type, type(message)), version, message.is_flexible(version))(message, pieces.append)


def to_bytes(message: Struct, version: int) -> bytes:
    pieces: list[Piece] = []
    write(message, version, pieces)
    return b"".join(pieces)


def _long_length(number: int) -> bytes:
    """`encode_unsigned` from 128 up, made quick for the sizes of batches."""
    if number < 1 << 14:
        return _TWO_BYTES(number & 0x7F | 0x80, number >> 7)
    if number < 1 << 21:
        return _THREE_BYTES(number & 0x7F | 0x80, number >> 7 & 0x7F | 0x80, number >> 14)
    return encode_unsigned(number)


def _tagged(fields: Iterable[tuple[bool, int, _Writer, object]]) -> bytes:
    """Each is: whether to send it, its tag, its writer and its value."""
    sent = []
    for is_set, tag, writer, value in fields:
        if is_set:
            pieces: list[Piece] = []
            writer(value, pieces.append)
            sent.append(b"".join([encode_unsigned(tag), encode_unsigned(sum(map(len, pieces))), *pieces]))
    return b"".join([encode_unsigned(len(sent)), *sent])


@cache
def _writer(kind: Kind, version: int, is_flexible: bool, is_list: bool = False, is_nullable: bool = False) -> _Writer:
    builder = _Builder(version, is_flexible)
    builder.value("value", kind, is_list, is_nullable)
    builder.flush()
    writer: _Writer = builder.source.compile(f"write {getattr(kind, '__name__', kind)} {version}")
    return writer


class _Builder:
    """Adds the lines that write a value. Neighbours of a fixed size wait in `_run`, to be packed in one call."""

    def __init__(self, version: int, is_flexible: bool) -> None:
        self._version = version
        self._is_flexible = is_flexible
        self._run: list[tuple[str, str]] = []
        self.source = Source("value, add", long_length=_long_length, tagged=_tagged, pack=struct.pack)

    def value(self, value: str, kind: Kind, is_list: bool = False, is_nullable: bool = False) -> None:
        source = self.source
        if isinstance(kind, str) and kind in FORMATS and not is_list:
            self._run.append((FORMATS[kind], value))
            return
        name = source.variable()
        source.line(f"{name} = {value}")
        is_struct = isinstance(kind, type) and not is_list
        if not is_nullable:
            self._present(name, kind, is_list)
            return
        before = self._run.copy()  # Each branch packs these along with its own first bytes.
        with source.block(f"if {name} is None"):
            if is_struct:
                self._run.append(("b", "-1"))
            elif self._is_flexible:
                self._run.append(("b", "0"))
            else:
                self._run.append(("h" if kind == "string" and not is_list else "i", "-1"))
            self.flush()
        with source.block("else"):
            self._run = [*before, ("b", "1")] if is_struct else before
            self._present(name, kind, is_list)
            self.flush()

    def flush(self) -> None:
        if self._run:
            formats, values = zip(*self._run, strict=True)
            pack = self.source.constant(struct.Struct(">" + "".join(formats)).pack)
            self.source.line(f"add({pack}({', '.join(values)}))")
            self._run = []

    def _present(self, name: str, kind: Kind, is_list: bool) -> None:
        source = self.source
        if is_list:
            self._length(name, "i")
            if isinstance(kind, str) and kind.startswith("int"):
                source.line(f"add(pack('>%d{FORMATS[kind]}' % len({name}), *{name}))")
                return
            item = source.variable()
            with source.block(f"for {item} in {name}"):
                self.value(item, kind)
                self.flush()
        elif isinstance(kind, type):
            self._struct(name, kind)
        else:
            if kind == "string":
                source.line(f"{name} = {name}.encode()")
            self._length(name, "h" if kind == "string" else "i")
            source.line(f"add({name})")

    def _length(self, name: str, fixed_format: str) -> None:
        if self._is_flexible:
            before = self._run.copy()
            with self.source.block(f"if (n := len({name}) + 1) < 128"):
                self._run.append(("b", "n"))
                self.flush()
            with self.source.block("else"):
                self._run = before
                self.flush()
                self.source.line("add(long_length(n))")
        else:
            self._run.append((fixed_format, f"len({name})"))
            self.flush()

    def _struct(self, name: str, kind: type) -> None:
        present = {f"{name}.{field}": layout for field, layout in layouts(kind).items() if layout.is_in(self._version)}
        for value, layout in present.items():
            if layout.tag is not None:
                continue
            is_nullable = layout.is_nullable(self._version)
            if layout.null_since is not None and not is_nullable:
                value += " or " + ("()" if layout.is_list else "''" if layout.kind == "string" else "b''")
            self.value(value, layout.kind, layout.is_list, is_nullable)
        tagged = sorted((layout.tag, value) for value, layout in present.items() if layout.tag is not None)
        if self._is_flexible and tagged:
            self._tagged({value: present[value] for _, value in tagged})
        elif self._is_flexible:
            self._run.append(("b", "0"))

    def _tagged(self, fields: dict[str, Layout]) -> None:
        """One that has its default is left out."""
        tests, entries = [], []
        for value, layout in fields.items():
            tests.append(f"{value} != {[] if layout.default is dataclasses.MISSING else layout.default!r}")
            writer = _writer(layout.kind, self._version, True, layout.is_list, layout.is_nullable(self._version))
            entries.append(f"({tests[-1]}, {layout.tag}, {self.source.constant(writer)}, {value})")
        self.flush()
        self.source.line(f"add(tagged([{', '.join(entries)}]) if {' or '.join(tests)} else b'\\0')")
