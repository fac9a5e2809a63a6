"""The input formats of `produce`: lines in, chunks of records out, in flat memory.

Every record before a faulty line is handed on before the error is raised, and the error names the line.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from skidway.client.cli import csv_input, exported
from skidway.client.cli.containers import COMPRESSED_SUFFIXES
from skidway.client.cli.errors import UsageError
from skidway.client.cli.exported import Extras
from skidway.client.cli.fields import decode_line, find_field

Format = Literal["lines", "jsonl", "csv", "parquet", "records"]
Row = tuple[int, bytes | None, bytes | None]  # Line, key, value.

_EXTENSIONS: dict[str, Format] = {
    "csv": "csv",
    "tsv": "csv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "parquet": "parquet",
}
_JQ = "write one value a line, as `jq -c '.[]'` does with an array and `jq -c .` with an indented object"


@dataclass(frozen=True, slots=True)
class Options:
    format: Format
    key_field: str | None = None
    key_separator: bytes | None = None
    skip_blank: bool = False
    delimiter: str | None = None
    header_line: int | None = None
    columns: tuple[str, ...] | None = None
    key: bytes | None = None
    encoding: str | None = None
    refuse_any_binary: bool = False


@dataclass(frozen=True, slots=True)
class Chunk:
    """Records as parallel sequences. `lines` says where each began in the input."""

    lines: Sequence[int]
    values: Sequence[bytes | None]
    keys: Sequence[bytes | None] | None = None
    extras: Sequence[Extras] | None = None


def guess_format(name: str) -> Format:
    path = PurePath(name.lower())
    return _EXTENSIONS.get((PurePath(path.stem) if path.suffix in COMPRESSED_SUFFIXES else path).suffix[1:], "lines")


def read_chunks(batches: Iterable[list[bytes]], options: Options, note: Callable[[str], None]) -> Iterator[Chunk]:
    """`note` hears of lines that are left out, other than blank ones, and of lines that may not be meant as data."""
    if options.format == "lines":
        return _plain(batches, options)
    if options.format == "records":
        return _exported(batches)
    if options.format == "jsonl":
        return _gather(_json_lines(batches, options.key_field, note))
    layout = options.delimiter, options.header_line, options.columns
    return _gather(csv_input.read_rows(batches, options.key_field, *layout, note))


def _numbered(batches: Iterable[list[bytes]]) -> Iterator[tuple[range, list[bytes]]]:
    first = 1
    for batch in batches:
        yield range(first, first + len(batch)), batch
        first += len(batch)


def _plain(batches: Iterable[list[bytes]], options: Options) -> Iterator[Chunk]:
    if options.key_separator is not None:
        yield from _gather(_keyed_lines(batches, options.key_separator))
        return
    for numbers, batch in _numbered(batches):
        if not options.skip_blank:
            yield Chunk(numbers, batch)
        elif kept := [number for number, line in zip(numbers, batch, strict=True) if line.strip()]:
            yield Chunk(kept, [batch[number - numbers.start] for number in kept])


def _keyed_lines(batches: Iterable[list[bytes]], separator: bytes) -> Iterator[Row | None]:
    for numbers, batch in _numbered(batches):
        for number, line in zip(numbers, batch, strict=True):
            key, found, value = line.partition(separator)
            if found:
                yield number, key, value
            elif line.strip():
                shown = separator.decode(errors="replace")
                raise UsageError(f"line {number} has no {shown!r} after a key: add one, or drop --key-separator")
        yield None


def _gather(rows: Iterator[Row | None]) -> Iterator[Chunk]:
    """A `None` among the rows means that reading on may block."""
    held: list[Row] = []
    try:
        for row in rows:
            if row is not None:
                held.append(row)
            elif held:
                yield _chunk(held)
                held = []
    except UsageError:
        if held:
            yield _chunk(held)
        raise
    if held:
        yield _chunk(held)


def _chunk(rows: list[Row]) -> Chunk:
    lines, keys, values = zip(*rows, strict=True)
    return Chunk(lines, values, keys if keys.count(None) < len(keys) else None)


def _exported(batches: Iterable[list[bytes]]) -> Iterator[Chunk]:
    decoder = json.JSONDecoder()
    for numbers, batch in _numbered(batches):
        records = []
        try:
            for number, raw in zip(numbers, batch, strict=True):
                if line := _trim(raw):
                    records.append((number, *exported.parse(_parse_json(decoder, line, number), number)))
        except UsageError as error:
            fault: UsageError | None = error
        else:
            fault = None
        if records:
            lines, keys, values, extras = zip(*records, strict=True)
            yield Chunk(lines, values, keys, extras)
        if fault:
            raise fault


def _json_lines(
    batches: Iterable[list[bytes]], key_field: str | None, note: Callable[[str], None]
) -> Iterator[Row | None]:
    # Numbers stay text, so that a key is spelled as it is in the file, however long.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    seen = 0
    lone_array: Row | None = None
    for numbers, batch in _numbered(batches):
        for number, raw in zip(numbers, batch, strict=True):
            line = _trim(raw)
            if not line:
                continue
            if lone_array:
                yield lone_array
                lone_array = None
            document = _parse_json(decoder, line, number)
            seen += 1
            if seen == 1 and isinstance(document, list) and document and isinstance(document[0], dict):
                if key_field is not None:
                    raise UsageError(f"line {number} is a JSON array, which has no fields: {_JQ}")
                lone_array = number, None, line
                continue
            if seen == 1 and exported.looks_exported(document):
                note("each line is written whole, as a value; to restore exported records, use --format records")
            yield number, None if key_field is None else _json_key(document, key_field, number), line
        yield None
    if lone_array:
        raise UsageError(f"line {lone_array[0]} is one JSON array: {_JQ}, or use --format lines to keep it whole")


def _trim(line: bytes) -> bytes:
    # Joining files with `cat` leaves byte-order marks in the middle.
    return line.removeprefix(b"\xef\xbb\xbf").strip()


def _parse_json(decoder: json.JSONDecoder, line: bytes, number: int) -> object:
    text = decode_line(line, number)
    try:
        document, end = decoder.raw_decode(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at').lower()} at column {error.colno}"
        remedy = _JQ if error.pos >= len(text) else "correct or remove the line"
        if text.startswith(("```", "//", "#")):
            cause = "it is a code fence" if text[0] == "`" else "it is a comment"
    except (RecursionError, ValueError):
        cause, remedy = "it is nested too deeply or has too long a number", "simplify it, or use --format lines"
    else:
        if end == len(text):
            return document
        cause, remedy = f"{text[end : end + 20]!r} follows the value at column {end + 1}", _JQ
    raise UsageError(f"line {number} is not JSON ({cause}): {remedy}")


def _json_key(document: object, field: str, number: int) -> bytes | None:
    value = _lookup(document, field, number)
    if value is None:
        return None
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if not isinstance(value, str):
        raise UsageError(f"line {number}: field {field!r} is not text or a number: name another with --key-field")
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"line {number}: field {field!r} has half of a surrogate pair: correct it") from None


def _lookup(document: object, field: str, number: int) -> object:
    """A field by its name or, failing that, by a dotted path."""
    if not isinstance(document, dict):
        raise UsageError(f"line {number} has no JSON object to take field {field!r} from: check --key-field")
    if field in document:
        return document[field]
    outer, dot, inner = field.partition(".")
    if dot and find_field(document, field, number, required=False) is None:
        return _lookup(_lookup(document, outer, number), inner, number)
    return document[find_field(document, field, number)]
