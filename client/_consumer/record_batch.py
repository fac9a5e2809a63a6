"""What `poll_batch` returns. With the compiled build its records stay encoded until a column is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Generic

from skidway.client._arrow import as_record_batch
from skidway.client._errors import InvalidArgumentError
from skidway.wire.columns import columns_of_records, columns_of_runs, keys_or_values
from skidway.wire.records import Record, Run, Value

Part = Run | list[Record[Any]]


class RecordBatch(Generic[Value]):
    """Records from one or more partitions, in order within each.

    It speaks Arrow's PyCapsule interface, so `pyarrow.record_batch(batch)` and `polars.DataFrame(batch)` take it, with
    the fields of `Record` as columns. That needs the extra `arrow`. Iterating gives a `Record` for each.
    """

    def __init__(self, parts: Sequence[Part] = (), *, decoded: bool = False) -> None:
        self._has_decoded_values = decoded
        self._runs = [part for part in parts if isinstance(part, Run)]
        self._records: list[Record[Any]] = []  # Instead of the runs, if some records were decoded already.
        if len(self._runs) < len(parts):
            self._runs, self._records = [], [record for part in parts for record in _decoded(part)]
        self._length = len(self._records) + sum(run.length for run in self._runs)
        self._in_loop = False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Record[Value]]:
        self._in_loop = True
        yield from self._records
        for run in self._runs:
            yield from _decoded(run)
        self._in_loop = False

    def _left_early(self) -> bool:
        return self._in_loop

    def __repr__(self) -> str:
        return f"<RecordBatch of {self._length} records>"

    @cached_property
    def keys(self) -> list[bytes | None]:
        return keys_or_values(self._runs, keys=True) if self._runs else [record.key for record in self._records]

    @cached_property
    def values(self) -> list[Value | None]:
        values: list[Any] = keys_or_values(self._runs, keys=False) if self._runs else [r.value for r in self._records]
        return values

    @cached_property
    def _arrow(self) -> Any:
        if self._has_decoded_values:
            raise InvalidArgumentError("Arrow's columns hold values as bytes. Use a consumer without decode=.")
        columns = columns_of_runs(self._runs) if self._runs else columns_of_records(self._records)
        return as_record_batch(columns, self._length)

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        schema, array = self._arrow.__arrow_c_array__(requested_schema)
        return schema, array

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._arrow.__arrow_c_stream__(requested_schema)


def _decoded(part: Part) -> list[Record[Any]]:
    return part.records() if isinstance(part, Run) else part
