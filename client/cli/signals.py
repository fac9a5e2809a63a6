"""Lets a command end at a place of its choosing when it is told to stop."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(slots=True)
class Stop:
    """The first SIGINT or SIGTERM is only recorded, if `patient`. Any other raises KeyboardInterrupt."""

    patient: bool
    signal: int | None = None

    @property
    def requested(self) -> bool:
        return self.signal is not None

    def handle(self, number: int, frame: object) -> None:
        repeated, self.signal = self.requested, number
        if repeated or not self.patient:
            raise KeyboardInterrupt


@contextmanager
def stop_on_signals(*, patient: bool) -> Iterator[Stop]:
    stop = Stop(patient)
    previous = {number: signal.signal(number, stop.handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
