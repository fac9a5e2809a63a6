"""Says so in the log when a disk call has stopped the event loop, which can then say nothing itself.

Appends go to the page cache on the loop, because a thread for each would cost more than the write. If the disk makes
one hang, the process is as good as frozen: its heartbeats stop, and the other brokers take over.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from skidway.broker.node.disk_monitor import HANG_SECONDS, DiskMonitor
from skidway.broker.node.health import Ailment

_LOOKS = 5

log = structlog.get_logger()


@contextmanager
def watchdog(monitor: DiskMonitor) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        before, looks = None, 0
        while not done.wait(HANG_SECONDS / _LOOKS):
            call = monitor.oldest_call()
            seen = (monitor.ticks, call)
            looks = looks + 1 if call is not None and seen == before else 1
            before = seen
            if looks == _LOOKS:
                detail = f"{call} hangs, and the broker answers nobody until its disk does: check the disk"
                log.error("this broker is unhealthy", reason=Ailment.DISK_FAILING.value, detail=detail)

    threading.Thread(target=watch, name="skidway-watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()
