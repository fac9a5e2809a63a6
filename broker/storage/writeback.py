"""Has Linux write a growing file to the disk as it grows, so that a sync finds little left to do.

Otherwise each sync sends a second's worth of every log at once, and an append, which must wait for the last page of its
file, holds up the event loop until the disk has worked through them. This makes nothing durable, and reports nothing:
a failure is kept by the kernel for the next sync.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

STEP_BYTES = 2 * 1024 * 1024  # The largest that the page cache's pages get, so the one still being filled is left out.
_START_ONLY = 2  # SYNC_FILE_RANGE_WRITE

_thread = ThreadPoolExecutor(1, "skidway-writeback")


def completed(position: int, size: int) -> tuple[int, int]:
    """The start and the length of the steps that a write fills up."""
    first, end = position // STEP_BYTES, (position + size) // STEP_BYTES
    return first * STEP_BYTES, (end - first) * STEP_BYTES


def begin(descriptor: int, start: int, length: int, then: Callable[[], None]) -> None:
    """Returns at once. The descriptor must stay open until `then` is called, on another thread."""

    def work() -> None:
        try:
            if (sync_file_range := _system_call()) is not None:
                sync_file_range(descriptor, start, length, _START_ONLY)
        finally:
            then()

    _thread.submit(work)


@cache
def _system_call() -> Callable[[int, int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    try:
        import ctypes

        call = ctypes.CDLL(None).sync_file_range
    except (ImportError, AttributeError):
        return None
    call.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return call
