"""Parquet for `produce`. A row becomes a JSON object, or the record that it was if `consume` wrote the file."""

from __future__ import annotations

import base64
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO

from skidway.client import RecordBatch
from skidway.client.cli.destinations import pyarrow_with_parquet
from skidway.client.cli.errors import UsageError
from skidway.client.cli.exported import Extras
from skidway.client.cli.fields import find_field
from skidway.client.cli.formats import Chunk, Options

_BATCH_BYTES = 4 * 1024 * 1024
_BATCH_ROWS = 4096


def read_parquet(file: BinaryIO, options: Options, update: Callable[[float], None]) -> Iterator[Chunk]:
    """Rows are numbered as lines are. `update` gets the share that has been read."""
    arrow = pyarrow_with_parquet()
    try:
        parquet = arrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, page_checksum_verification=True)
        names, metadata = parquet.schema_arrow.names, parquet.metadata
        is_export = names == arrow.record_batch(RecordBatch()).schema.names
        if options.format == "records" and not is_export:
            raise UsageError("its columns are not those that `skidway consume` writes: leave out --format records")
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise UsageError(f"it has two columns named {repeated[0][:40]!r}: rename one")
        key_name = None if options.key_field is None else find_field(names, options.key_field, 1)
        size = sum(metadata.row_group(number).total_byte_size for number in range(metadata.num_row_groups))
        first, rows_at_once = 1, max(1, min(_BATCH_ROWS, metadata.num_rows * _BATCH_BYTES // max(1, size)))
        for batch in parquet.iter_batches(rows_at_once):
            lines, first = range(first, first + len(batch)), first + len(batch)
            if lines:
                yield _records(batch, lines) if is_export and key_name is None else _rows(arrow, batch, lines, key_name)
                update((first - 1) / metadata.num_rows)
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"it cannot be read as Parquet ({str(error).splitlines()[0].rstrip('.')})") from None


def _records(batch: Any, lines: range) -> Chunk:
    columns = batch.select(["key", "value", "headers", "timestamp_ms", "partition"]).to_pydict()
    extras = [
        Extras([tuple(header.values()) for header in headers or ()], timestamp_ms, partition)
        for headers, timestamp_ms, partition in zip(*list(columns.values())[2:], strict=True)
    ]
    return Chunk(lines, columns["value"], columns["key"], extras)


def _rows(arrow: Any, batch: Any, lines: range, key_name: str | None) -> Chunk:
    columns = {name: _values(arrow, batch[name]) for name in batch.schema.names}
    values = [_to_json(dict(zip(columns, row, strict=True))).encode() for row in zip(*columns.values(), strict=True)]
    if key_name is None:
        return Chunk(lines, values)
    if arrow.types.is_nested(batch[key_name].type):
        raise UsageError(f"column {key_name!r} is not text or a number: name another with --key-field")
    return Chunk(lines, values, [_key(cell) for cell in columns[key_name]])


def _values(arrow: Any, column: Any) -> list[Any]:
    """Through Arrow's own text where Python's types would lose nanoseconds, or add digits."""
    types = arrow.types
    if types.is_timestamp(column.type):
        return [text and text.replace(" ", "T") for text in column.cast(arrow.string()).to_pylist()]
    if types.is_time(column.type):
        column = column.cast(arrow.string())
    elif types.is_float32(column.type):
        column = column.cast(arrow.string()).cast(arrow.float64())
    return list(column.to_pylist())


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return format(value, "f")
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=_as_text).encode


def _to_json(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_with_finite_numbers(value))


def _with_finite_numbers(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become text."""
    if isinstance(value, dict):
        return {name: _with_finite_numbers(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(each) for each in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _key(cell: Any) -> bytes | None:
    if cell is None or isinstance(cell, bytes):
        return cell
    return (json.dumps(cell) if isinstance(cell, int | float) else _as_text(cell)).encode()
