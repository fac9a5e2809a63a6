"""Sets glibc's allocator for a process that makes and frees buffers of megabytes all the time.

By default it hands such buffers back to the kernel at once, and then takes a page fault for every 4 KiB of the next.
"""

from __future__ import annotations

import os
import sys

_SETTINGS = {
    -3: 16 * 1024 * 1024,  # M_MMAP_THRESHOLD: only larger buffers get a mapping of their own.
    -1: 32 * 1024 * 1024,  # M_TRIM_THRESHOLD: the free memory that a heap may keep.
    -8: 1,  # M_ARENA_MAX: threads mostly free what other threads made, and each further heap keeps its own spare.
}


def tune_allocator() -> None:
    """Does nothing with another C library, or if the operator has tuned it."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(n.startswith("MALLOC_") for n in os.environ)
    if tuned or sys.platform != "linux":
        return
    try:
        import ctypes
    except ImportError:  # Python can be built without it.
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "gnu_get_libc_version"):
        for parameter, value in _SETTINGS.items():
            libc.mallopt(parameter, value)
