"""Writes lines to a descriptor with no buffer in between, so that it knows exactly which of them got out."""

from __future__ import annotations

import errno
import os
import select
import stat
import sys
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

_LOOK_SECONDS = 0.1
# Once told to stop, how long to wait for the reader to take the rest of a line that is half out.
_LAST_LINE_SECONDS = 1.0


class Sink:
    def __init__(self, descriptor: int, stopped: Callable[[], bool]) -> None:
        self.error: OSError | None = None
        self._descriptor = descriptor
        self._stopped = stopped
        # Unlike `os.write`, this shows UTF-8 properly on a Windows console.
        self._file = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        # Windows cannot ask whether a pipe is ready.
        self._may_block = sys.platform != "win32" and not stat.S_ISREG(os.fstat(descriptor).st_mode)

    def write(self, lines: Sequence[bytes]) -> int:
        """Returns how many lines were written whole: all of them, unless it was stopped or `error` is set."""
        data = memoryview(b"\n".join([*lines, b""]))
        written = self._write(data, 0, len(data), self._stopped)
        if written == len(data):
            return len(lines)
        ends = [0, *accumulate(len(line) + 1 for line in lines)]
        if self.error is None:
            deadline = time.monotonic() + _LAST_LINE_SECONDS
            written = self._write(data, written, ends[bisect_left(ends, written)], lambda: time.monotonic() > deadline)
        return bisect_right(ends, written) - 1

    def look_for_reader(self) -> None:
        """Sets `error` if the pipe has been closed, which otherwise shows only at the next write."""
        if sys.platform != "win32" and self._may_block:
            poller = select.poll()
            poller.register(self._descriptor, 0)
            if any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0)):
                self.error = BrokenPipeError()

    def _write(self, data: memoryview, position: int, end: int, give_up: Callable[[], bool]) -> int:
        # A pipe that is ready takes PIPE_BUF bytes without blocking, so a request to stop is always seen.
        step = select.PIPE_BUF if sys.platform != "win32" and self._may_block else end
        while position < end and not give_up():
            if self._may_block and not select.select([], [self._descriptor], [], _LOOK_SECONDS)[1]:
                continue
            try:
                position += self._file.write(data[position : min(position + step, end)]) or 0
            except OSError as error:
                closed_pipe = sys.platform == "win32" and error.errno == errno.EINVAL
                self.error = BrokenPipeError() if closed_pipe else error
                break
        return position
