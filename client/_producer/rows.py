"""What is given to `send` and `send_many`, checked and turned into bytes before any record is taken."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from skidway.client import _arrow as arrow
from skidway.client import _checks as check
from skidway.client._errors import InvalidRecordError
from skidway.client._producer.loops import is_plain
from skidway.wire.kernel import COMPILED
from skidway.wire.records import Headers


class ArrowArray(Protocol):
    def __arrow_c_array__(self, requested_schema: Any = None) -> Any: ...


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Arrow = ArrowArray | ArrowStream
Data = bytes | bytearray | memoryview | str | None
HeadersGiven = Iterable[tuple[str, Data]] | Mapping[str, Data]
Column = Sequence[bytes | None]  # A list, or an `ArrowColumn`.

if TYPE_CHECKING:  # Python has defaults for type variables from 3.13 on, and only checkers need this one.
    import typing_extensions

    Sent = typing_extensions.TypeVar("Sent", contravariant=True, default=Data)
else:
    Sent = TypeVar("Sent", contravariant=True)
Encode = Callable[[Sent], bytes | bytearray | memoryview | str]

_ROW_OVERHEAD = 16


class Rows(NamedTuple):
    """The records of one `send_many`, in columns of one length."""

    keys: Column | None
    values: Column
    headers: list[Headers] | None = None
    timestamps: list[int | None] | None = None

    def cut(self, part: slice) -> Rows:
        keys, values, headers, timestamps = self
        return Rows(keys and keys[part], values[part], headers and headers[part], timestamps and timestamps[part])

    def total_bytes(self) -> int:
        headers = sum(headers_bytes(each) for each in self.headers or ())
        return _total_bytes(self.keys or ()) + _total_bytes(self.values) + headers + _ROW_OVERHEAD * len(self.values)


def checked_rows(values: object, keys: object, headers: object, timestamps_ms: object) -> Rows:
    rows = Rows(
        None if keys is None else _column("keys", keys),
        _column("values", values),
        None if headers is None else _headers_column(headers),
        None if timestamps_ms is None else _timestamps_column(timestamps_ms),
    )
    for name, column in (("keys", rows.keys), ("sets of headers", rows.headers), ("timestamps", rows.timestamps)):
        if column is not None and len(column) != len(rows.values):
            raise InvalidRecordError(f"There are {len(column)} {name} for {len(rows.values)} values. Give one each.")
    return rows


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, str | bytes | bytearray | Mapping) or not isinstance(items, Iterable):
        raise InvalidRecordError(f"{name} must be a list or another iterable of records, not {type(items).__name__}.")
    return list(items)


def _column(name: str, items: object) -> Column:
    if arrow.is_array(items):
        column = arrow.binary_column(name, items)
        return column if COMPILED else list(column)
    if is_plain(listed := _listed(name, items)):
        return listed
    label = f"Each of the {name}"
    return [as_bytes(label, item) for item in listed]


def _headers_column(items: object) -> list[Headers]:
    listed = arrow.headers(items) if arrow.is_array(items) else _listed("headers", items)
    return [() if headers is None else as_headers(headers) for headers in listed]


def _timestamps_column(items: object) -> list[int | None]:
    listed = arrow.timestamps_ms(items) if arrow.is_array(items) else _listed("timestamps_ms", items)
    if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) <= check.INT64_MAX:
        return listed
    return [None if ms is None else check.integer("Each of the timestamps", ms, 0, check.INT64_MAX) for ms in listed]


def _total_bytes(column: Column) -> int:
    return column.total_bytes if isinstance(column, arrow.ArrowColumn) else sum(map(len, filter(None, column)))


def headers_bytes(headers: Headers) -> int:
    return sum(len(name) + len(value or b"") for name, value in headers)


def as_bytes(name: str, data: object) -> bytes | None:
    if data is None:
        return None
    if isinstance(data, str):
        try:
            return data.encode()
        except UnicodeEncodeError as error:
            raise InvalidRecordError(f"{name} cannot be sent as UTF-8 ({error}). Pass bytes instead.") from None
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise InvalidRecordError(
        f"{name} must be bytes, str or None, not {type(data).__name__}. Serialize it first, say with json.dumps."
    )


def encoded(encode: Encode[Any], value: object) -> Data:
    try:
        data = encode(value)
    except Exception as error:
        raise InvalidRecordError(f"Not written: encode raised {type(error).__name__}: {error}") from error
    if not isinstance(data, (bytes, str, bytearray, memoryview)):  # None would silently become a tombstone.
        raise InvalidRecordError(f"Not written: encode must return bytes or str, not {type(data).__name__}.")
    return data


def encoded_column(encode: Encode[Any], values: object) -> list[Data]:
    listed = arrow.objects("values", values) if arrow.is_array(values) else _listed("values", values)
    return [None if value is None else encoded(encode, value) for value in listed]


def as_headers(headers: Any) -> Headers:
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    checked = []
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise InvalidRecordError(f'headers must be pairs such as [("name", b"value")], but one is {pair!r:.60}.')
        as_bytes("A header's name", pair[0])
        checked.append((pair[0], as_bytes("A header's value", pair[1])))
    return tuple(checked)
