"""`skidway worker`: runs a Worker in some processes, and replaces one that dies.

Only the supervisor reacts to Ctrl-C, and it stops its processes with SIGTERM. They also stop if it is killed.
"""

from __future__ import annotations

import asyncio
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Annotated

from cyclopts import Parameter

from skidway.client import AsyncWorker, SkidwayError, UnavailableError, Worker
from skidway.client.cli.errors import UsageError
from skidway.client.cli.options import at_least
from skidway.client.cli.output import note
from skidway.client.cli.signals import Stop, stop_on_signals

_MOST_PROCESSES = 256
_CANNOT_WORK = 78  # A process's exit code when another would fail in the same way.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_HEALTHY_AFTER = 10.0


@dataclass(slots=True)
class _Slot:
    process: BaseProcess | None = None
    started_at: float = 0.0
    start_at: float = 0.0
    pause: float = 0.0


def worker(
    target: Annotated[str, Parameter(name="MODULE:NAME")],
    /,
    *,
    processes: int = 1,
    bootstrap: Annotated[str | None, Parameter(env_var="SKIDWAY_BOOTSTRAP")] = None,
) -> int:
    """Run a Python worker.

    Args:
        target: A module in this directory or on Python's path, and the name of a Worker in it.
        processes: How many processes run it.
        bootstrap: The brokers, for a Worker that was made without an address.
    """
    at_least("--processes", processes, 1)
    if processes > _MOST_PROCESSES:
        raise UsageError(f"--processes is {processes}: use {_MOST_PROCESSES} or fewer")
    module, _, name = target.rpartition(":")
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise UsageError(f"{target!r} is not MODULE:NAME: write jobs:worker for `worker = Worker()` in jobs.py")
    if bootstrap:
        os.environ["SKIDWAY_BOOTSTRAP"] = bootstrap
    slots = [_Slot() for _ in range(processes)]
    note(
        f"Running {target} in {processes} process{'es' * (processes > 1)}. Ctrl-C finishes the running tasks and stops."
    )
    try:
        with stop_on_signals(patient=True) as stop:
            worked = _supervise(slots, module, name, stop)
            running = [slot.process for slot in slots if slot.process is not None]
            for process in running:
                process.terminate()
            for process in running:
                process.join()
        return 0 if worked and all(process.exitcode in (0, -signal.SIGTERM) for process in running) else 1
    finally:
        for slot in slots:
            if slot.process is not None:
                slot.process.kill()


def _supervise(slots: list[_Slot], module: str, name: str, stop: Stop) -> bool:
    """Returns False if the worker cannot work."""
    context = multiprocessing.get_context("spawn")
    while not stop.requested:
        now = time.monotonic()
        for slot in slots:
            if slot.process is None and now >= slot.start_at:
                process = context.Process(target=_work, args=(module, name), name="skidway-worker")
                process.start()
                slot.process, slot.started_at = process, now
        wait([slot.process.sentinel for slot in slots if slot.process is not None], _FIRST_PAUSE)
        for slot in slots:
            if slot.process is None or (code := slot.process.exitcode) is None or stop.requested:
                continue
            if code == _CANNOT_WORK:
                return False
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            note(f"Worker process {slot.process.pid} {how}. Starting another.")
            healthy = now - slot.started_at >= _HEALTHY_AFTER
            slot.pause = _FIRST_PAUSE if healthy else min(max(2 * slot.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            slot.process, slot.start_at = None, now + slot.pause
    return True


def _work(module: str, name: str) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)
    found = _load(module, name)
    signal.signal(signal.SIGTERM, lambda *_: found.stop())
    threading.Thread(target=_stop_with_supervisor, args=(found,), daemon=True).start()
    try:
        asyncio.run(found.run()) if isinstance(found, AsyncWorker) else found.run()
    except SkidwayError as error:
        note(f"skidway: {error}")
        sys.exit(1 if isinstance(error, UnavailableError) else _CANNOT_WORK)


def _load(module: str, name: str) -> Worker | AsyncWorker:
    sys.path.insert(0, os.getcwd())
    try:
        found = getattr(importlib.import_module(module), name, None)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            note(f"skidway: there is no module {module} in this directory or on Python's path")
        else:
            traceback.print_exc()
        sys.exit(_CANNOT_WORK)
    if not isinstance(found, Worker | AsyncWorker):
        note(f"skidway: module {module} has no Worker called {name}")
        sys.exit(_CANNOT_WORK)
    return found


def _stop_with_supervisor(found: Worker | AsyncWorker) -> None:
    if (supervisor := multiprocessing.parent_process()) is not None:
        supervisor.join()
        found.stop()
