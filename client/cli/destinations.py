"""Where `consume` puts records: as lines or as Parquet, on stdout or in a file that is never seen half written."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from skidway.client import Record, RecordBatch
from skidway.client.cli.errors import CommandFailed
from skidway.client.cli.sink import Sink

_ROW_GROUP_BYTES = 32 * 1024 * 1024


class Destination(Protocol):
    def write(self, records: list[Record]) -> int:
        """Returns how many were written. With none, it is only a chance to look around."""

    @property
    def error(self) -> OSError | None:
        """Why no more can be written."""


class Lines:
    def __init__(self, sink: Sink, render: Callable[[Record], bytes]) -> None:
        self._sink = sink
        self._render = render

    def write(self, records: list[Record]) -> int:
        if not records:
            self._sink.look_for_reader()
        return self._sink.write(list(map(self._render, records)))

    @property
    def error(self) -> OSError | None:
        return self._sink.error


def pyarrow_with_parquet() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise CommandFailed("Parquet needs pyarrow: install Skidway with its extra, as in skidway[arrow]") from None
    return pyarrow


class _Parquet:
    error = None  # A failure to write raises.

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._arrow = pyarrow_with_parquet()
        self._held: list[Any] = []
        self._held_bytes = 0

    def write(self, records: list[Record]) -> int:
        if records:
            self._held.append(batch := self._arrow.record_batch(RecordBatch([records])))
            self._held_bytes += batch.nbytes + 4096  # Batches of one record each would otherwise fill the memory.
            if self._held_bytes >= _ROW_GROUP_BYTES:
                self.end_row_group()
        return len(records)

    def end_row_group(self) -> None:
        if self._held:
            self._writer.write_table(self._arrow.Table.from_batches(self._held))
        self._held, self._held_bytes = [], 0


@contextmanager
def as_parquet(file: BinaryIO) -> Iterator[Destination]:
    """The columns are those of `RecordBatch`."""
    arrow = pyarrow_with_parquet()
    with arrow.parquet.ParquetWriter(file, arrow.record_batch(RecordBatch()).schema, compression="zstd") as writer:
        yield (parquet := _Parquet(writer))
        parquet.end_row_group()


@contextmanager
def replacing(name: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `name`, whole and on disk, if the block ends without an exception."""
    if os.path.exists(name) and not os.path.isfile(name):  # A device or a pipe must stay what it is.
        with open(name, "wb") as stream:
            yield stream
        return
    path = Path(name).resolve()
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        error.filename = name
        raise
    finally:
        with suppress(OSError):
            partial.unlink()
    # A group commits next, so the new name must outlast a crash. Windows cannot open a directory.
    with suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
