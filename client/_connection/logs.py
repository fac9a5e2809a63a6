"""The client's warnings, and those that asyncio and gRPC make on the I/O thread.

A log handler is the application's code. It may block, or send through a producer and wait for it, so what is logged on
the I/O thread is handed to another. Only `report` is for lost records: it prints whatever logging is set to.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections import deque
from collections.abc import Callable

from skidway.client._connection.callback_thread import CallbackThread

logger = logging.getLogger("skidway")

_MOST_WAITING = 10_000


class Logs:
    def __init__(self) -> None:
        self.thread = CallbackThread("skidway-logs")
        self._dropped = 0
        self._unprinted: deque[str] = deque()

    def warn(self, event: str, **details: object) -> None:
        self.hand_over(functools.partial(_warn, event, details))

    def hand_over(self, log: Callable[[], object]) -> None:
        if self.thread.backlog >= _MOST_WAITING:
            self._dropped += 1
            return
        if self._dropped:
            count, self._dropped = self._dropped, 0
            self.warn("dropped log lines while a handler was blocked", count=count)
        self.thread.submit(log)

    def report_later(self, problem: object) -> None:
        self._unprinted.append(str(problem))
        self.thread.submit(self.print_reports)

    def print_reports(self) -> None:
        """The exiting thread calls this too, so that a stuck log handler cannot hide a loss."""
        with contextlib.suppress(IndexError):
            while True:
                report(self._unprinted.popleft())


def report(problem: object) -> None:
    """Prints what went wrong when there is no caller to raise to. Not for the I/O thread."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            print(f"skidway: {problem}", file=sys.stderr, flush=True)


def _warn(event: str, details: dict[str, object]) -> None:
    """Logs through structlog. Unless it is configured it prints to stdout, which is the application's to use."""
    import structlog

    if structlog.is_configured():
        structlog.get_logger().warning(event, **details)
    else:
        renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
        structlog.wrap_logger(logger, processors=[renderer]).warning(event, **details)


def filter_libraries(keep: Callable[[logging.LogRecord], bool]) -> None:
    """A logger's filters do not see its children's records, so each of gRPC's loggers needs its own."""
    for name in ["asyncio", *(name for name in list(logging.root.manager.loggerDict) if name.startswith("grpc."))]:
        logging.getLogger(name).addFilter(keep)
