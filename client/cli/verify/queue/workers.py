"""The worker processes. Each reports an attempt through a pipe before acting on it, so that a kill hides nothing."""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from skidway.client import Reject, SkidwayError, Task, Worker
from skidway.client.cli.options import Connection
from skidway.client.cli.verify.queue.checker import Attempt
from skidway.client.cli.verify.queue.tasks import ERRORS, kind_of, number_in
from skidway.wire.queue_headers import DELAY_HEADER

_PROCESSES = 2
_KILL_INTERVAL = (3.0, 15.0)


class Workers:
    def __init__(self, name: str, connection: Connection, on_attempt: Callable[[Attempt], None]) -> None:
        self.started = 0
        self._arguments = name, connection
        self._on_attempt = on_attempt
        self._processes: dict[Pipe, BaseProcess] = {}
        self._random = random.Random()
        self._kill_at = time.monotonic() + _KILL_INTERVAL[0]

    def tend(self, seconds: float, *, kills: bool) -> None:
        """Takes their reports for so long, and replaces those that die."""
        context, until = multiprocessing.get_context("spawn"), time.monotonic() + seconds
        while len(self._processes) < _PROCESSES:
            ours, theirs = context.Pipe(duplex=False)
            with theirs:
                self._processes[ours] = process = context.Process(target=_work, args=(*self._arguments, theirs))
                process.start()
            self.started += 1
        if kills and time.monotonic() >= self._kill_at:
            self._random.choice(list(self._processes.values())).kill()
            self._kill_at = time.monotonic() + self._random.uniform(*_KILL_INTERVAL)
        while self._processes and (left := until - time.monotonic()) > 0:
            self._receive(left)

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        while self._processes:
            self._receive(1.0)

    def _receive(self, timeout: float) -> None:
        ready = wait(list(self._processes), timeout)
        for pipe in [pipe for pipe in self._processes if pipe in ready]:
            try:
                self._on_attempt(Attempt(*pipe.recv()))
            except (EOFError, OSError):
                pipe.close()
                self._processes.pop(pipe).join()


def _work(name: str, connection: Connection, pipe: Pipe) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()  # Failures are the point.
    worker, lock = (
        Worker(connection.bootstrap, timeout=connection.seconds, security=connection.security),
        threading.Lock(),
    )

    @worker.handle(name, queue=name, concurrency=4, decode=bytes.decode)
    def handle(task: Task[str]) -> None:
        value = task.record.value or b""
        kind = kind_of(number_in(value))
        early_ms = int(dict(task.record.headers).get(DELAY_HEADER) or 0) - round(time.time() * 1000)
        fails = kind in ERRORS or (kind == "flaky" and task.attempt == 1)
        with lock:
            pipe.send((value, task.attempt, task.lease_id, early_ms, not fails))
            if kind == "poison":
                os._exit(1) if os.name == "nt" else os.kill(os.getpid(), signal.SIGKILL)
        if fails:
            raise Reject(ERRORS[kind]) if kind == "rejected" else RuntimeError("failed on purpose")

    def stop_with_parent() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            worker.stop()

    threading.Thread(target=stop_with_parent, daemon=True).start()
    with suppress(SkidwayError):  # Another process takes its place.
        worker.run()
