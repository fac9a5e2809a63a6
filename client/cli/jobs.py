"""What the commands share that run one long job on the I/O thread: watching it, and serving its metrics."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from skidway.client import _checks as check
from skidway.client._connection import io_thread
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.output import note

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_POLL_SECONDS = 0.1

_T = TypeVar("_T")


def watch(work: Coroutine[Any, Any, _T], notes: deque[str], look: Callable[[], None]) -> _T:
    """Prints the notes as they come, and calls `look` now and then. An exception here ends the work first."""
    job = io_thread.Job(work)
    try:
        while not job.ended.wait(_POLL_SECONDS):
            while notes:
                note(notes.popleft())
            look()
    finally:
        job.cancel()
        job.ended.wait()
        while notes:
            note(notes.popleft())
    return job.result()


def serve_metrics(address: str) -> CollectorRegistry:
    from prometheus_client import CollectorRegistry, start_http_server

    try:
        (checked,) = check.addresses(address)
    except ValueError:
        raise UsageError(f"--metrics-listen is {address!r}: write HOST:PORT, such as 127.0.0.1:9400") from None
    host, _, port = checked.rpartition(":")
    registry = CollectorRegistry()
    try:
        start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise CommandFailed(f"cannot listen on {checked}: {error.strerror}; choose another --metrics-listen") from None
    return registry
