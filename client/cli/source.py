"""The input of `produce`: a file, which can be read twice, or a pipe."""

from __future__ import annotations

import os
import select
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from skidway.client.cli.containers import PARQUET, text_blocks
from skidway.client.cli.errors import UsageError
from skidway.client.cli.formats import Chunk, Options, read_chunks
from skidway.client.cli.text import line_batches

_BLOCK_BYTES = 256 * 1024
_IDLE_SECONDS = 0.2


class Source:
    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.bytes_read = 0
        self._descriptor = descriptor
        status = os.fstat(descriptor)
        self._start = os.lseek(descriptor, 0, os.SEEK_CUR) if stat.S_ISREG(status.st_mode) else None
        self.size = None if self._start is None else status.st_size - self._start
        self.is_parquet = self._start == 0 and os.read(descriptor, len(PARQUET)) == PARQUET

    def chunks(self, options: Options, report: Callable[[str], None], idle: Callable[[], None]) -> Iterator[Chunk]:
        """From the beginning. `idle` is called now and then while a pipe or a person has nothing to say."""
        self.bytes_read = 0
        if self._start is not None:
            os.lseek(self._descriptor, self._start, os.SEEK_SET)
        try:
            for chunk in self._parquet(options) if self.is_parquet else self._text(options, report, idle):
                yield chunk if options.key is None else replace(chunk, keys=[options.key] * len(chunk.lines))
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None

    def _parquet(self, options: Options) -> Iterator[Chunk]:
        from skidway.client.cli.parquet_input import read_parquet

        def update(share: float) -> None:
            self.bytes_read = round(share * (self.size or 0))

        if options.format not in ("parquet", "records"):
            raise UsageError("it is Parquet: name the file, or give --format parquet")
        with open(self._descriptor, "rb", closefd=False) as file:
            yield from read_parquet(file, options, update)

    def _text(self, options: Options, report: Callable[[str], None], idle: Callable[[], None]) -> Iterator[Chunk]:
        blocks = text_blocks(self._blocks(idle), refuse_any_binary=options.refuse_any_binary)
        if options.format == "parquet":
            next(blocks)  # It may know better what this is.
            raise UsageError("it is not Parquet: give its --format")
        return read_chunks(line_batches(blocks, options.encoding, keep_cr=options.format == "csv"), options, report)

    def _blocks(self, idle: Callable[[], None]) -> Iterator[bytes]:
        while True:
            while sys.platform != "win32" and not select.select([self._descriptor], [], [], _IDLE_SECONDS)[0]:
                idle()
            block = os.read(self._descriptor, _BLOCK_BYTES)
            if not block:
                return
            self.bytes_read += len(block)
            yield block
