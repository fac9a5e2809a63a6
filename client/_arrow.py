"""Apache Arrow, in and out. This is the only module that uses pyarrow, and it imports that only when it is needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any, overload

from skidway.client._errors import InvalidRecordError
from skidway.wire.columns import Columns, Strings


def _pyarrow() -> Any:
    try:
        import pyarrow
    except ImportError as error:
        raise ImportError("Arrow needs pyarrow: install Skidway with its extra, as in skidway[arrow].") from error
    return pyarrow


def as_record_batch(columns: Columns, length: int) -> Any:
    """Over the same memory."""
    pa = _pyarrow()

    def numbers(kind: Any, data: bytes) -> Any:
        return pa.Array.from_buffers(kind, length, [None, pa.py_buffer(data)])

    def strings(kind: Any, buffers: Strings) -> Any:
        return pa.Array.from_buffers(kind, len(buffers[1]) // 4 - 1, [pa.py_buffer(each) for each in buffers])

    header_fields = [strings(pa.string(), columns.header_name), strings(pa.binary(), columns.header_value)]
    headers = pa.StructArray.from_arrays(header_fields, ["key", "value"])
    header_buffers = [None, pa.py_buffer(columns.header_offsets)]
    return pa.RecordBatch.from_pydict(
        {
            "topic": strings(pa.string(), columns.topic),
            "partition": numbers(pa.int32(), columns.partition),
            "offset": numbers(pa.int64(), columns.offset),
            "timestamp_ms": numbers(pa.int64(), columns.timestamp_ms),
            "key": strings(pa.binary(), columns.key),
            "value": strings(pa.binary(), columns.value),
            "headers": pa.Array.from_buffers(pa.list_(headers.type), length, header_buffers, children=[headers]),
        }
    )


class ArrowColumn(Sequence[bytes | None]):
    """Keys or values that the kernel reads from Arrow's own buffers, with no object for each."""

    def __init__(self, array: Any) -> None:
        self._array = array  # Of type large_binary.

    def __len__(self) -> int:
        return len(self._array)

    @overload
    def __getitem__(self, index: int) -> bytes | None: ...
    @overload
    def __getitem__(self, index: slice) -> ArrowColumn: ...
    def __getitem__(self, index: int | slice) -> Any:
        return ArrowColumn(self._array[index]) if isinstance(index, slice) else self._array[index].as_py()

    def __iter__(self) -> Iterator[bytes | None]:
        yield from self._array.to_pylist()

    @property
    def total_bytes(self) -> int:
        return int(self._array.nbytes)

    def buffers(self) -> tuple[Any, ...]:
        """The place of the first item, then the validity bits, the offsets and the data."""
        return self._array.offset, *(b"" if buffer is None else buffer for buffer in self._array.buffers())


def is_array(items: object) -> bool:
    """Two kinds of series offer Arrow too, but are read as any other iterable is.

    One of pandas may mix bytes and text. One of polars with the type Object gives Arrow the objects' addresses.
    """
    offers = hasattr(items, "__arrow_c_array__") or hasattr(items, "__arrow_c_stream__")
    if not offers or hasattr(items, "iloc") or str(getattr(items, "dtype", "")) == "Object":
        return False
    return find_spec("pyarrow") is not None


def _array(name: str, items: object) -> Any:
    pa = _pyarrow()
    try:
        array = pa.chunked_array(items if hasattr(items, "__arrow_c_stream__") else [pa.array(items)])
        if not pa.types.is_dictionary(array.type):
            return array
        if str(array.type.value_type) in ("string_view", "binary_view"):  # pyarrow cannot look values up in these.
            array = array.cast(pa.dictionary(array.type.index_type, pa.large_binary()))
        return array.cast(array.type.value_type)
    except pa.ArrowException as error:
        raise InvalidRecordError(f"{name} cannot be read as an Arrow array: {error}") from None


def binary_column(name: str, items: object) -> ArrowColumn:
    pa, array = _pyarrow(), _array(name, items)
    if not any(kind in str(array.type).partition("<")[0] for kind in ("binary", "string", "null")):
        raise InvalidRecordError(f"{name} must be an Arrow array of binary or strings, not of {array.type}.")
    array = array.cast(pa.large_binary())
    return ArrowColumn(array.chunk(0) if array.num_chunks == 1 else array.combine_chunks())


def objects(name: str, items: object) -> list[Any]:
    return list(_array(name, items).to_pylist())


def timestamps_ms(items: object) -> list[Any]:
    pa, array = _pyarrow(), _array("timestamps_ms", items)
    if pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp("ms", array.type.tz), safe=False).cast(pa.int64())
    return list(array.to_pylist())


def headers(items: object) -> list[Any]:
    """From a list of structs of a name and a value, or from a map."""
    rows = objects("headers", items)
    return [
        [tuple(pair.values()) if isinstance(pair, dict) else pair for pair in row] if isinstance(row, list) else row
        for row in rows
    ]
