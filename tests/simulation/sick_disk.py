"""The disk as one process sees it: calls that fail, lag or hang, and the worker threads that they hold up.

A job that may be held up runs on a real thread, in lockstep with the scheduler, so a seed still decides everything.
"""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from skidway.broker.storage.disk import NotCached
from skidway.coordinator.raft.store import StoreFailedError
from tests.simulation.loop import Crashed, Violation

if TYPE_CHECKING:
    from tests.simulation.machine import Process

READS = frozenset({"read"})
WRITES = frozenset({"create", "write", "truncate", "rename", "remove", "make_dir", "remove_dir"})
SYNCS = frozenset({"sync", "sync_dir"})
RAFT = frozenset({"raft commit"})
LOGS = READS | WRITES | SYNCS | {"size", "list_dir", "space"}
_POLL_SECONDS = 0.05


class DiskFault(NamedTuple):
    calls: frozenset[str]
    error: int = 0
    seconds: float = 0.0
    hangs: bool = False
    suffix: str = ""
    """Only files whose names end so are struck."""


FAULTS = {
    "errors": DiskFault(LOGS | RAFT, errno.EIO),
    "errors in segments": DiskFault(READS | WRITES, errno.EIO, suffix=".log"),
    "failed reads": DiskFault(READS, errno.EIO),
    "failed syncs": DiskFault(SYNCS, errno.EIO),
    "failed Raft commits": DiskFault(RAFT, errno.EIO),
    "read-only": DiskFault(WRITES | RAFT, errno.EROFS),
    "vanished": DiskFault(LOGS, errno.ENOENT),
    "slow": DiskFault(LOGS | RAFT, seconds=0.4),
    "hung syncs": DiskFault(SYNCS | RAFT, hangs=True),
    "hung reads": DiskFault(READS, hangs=True),
    "hung": DiskFault(LOGS | RAFT, hangs=True),
}


class OpenDisk:
    """A dead process reaches nothing, and a live one can die at any write."""

    def __init__(self, process: Process) -> None:
        self.fuse: tuple[int, Callable[[], None]] | None = None
        self._process = process
        self._job: _Job | None = None
        self._off_the_loop = False

    def __getattr__(self, name: str):
        process = self._process
        operation, writes = getattr(process.machine.disk, name), name in WRITES | SYNCS

        def guarded(*arguments):
            if writes and self.fuse is not None and process.alive:
                count, fault = self.fuse
                self.fuse = (count - 1, fault) if count > 1 else None
                if self.fuse is None:
                    fault()
            if not process.alive or process.machine.cluster.scheduler.finished:
                raise Crashed
            if name in READS | SYNCS and not self._off_the_loop:
                process.machine.cluster.scheduler.fail(Violation("blocked loop", f"{name}{arguments} ran on the loop"))
            if process.machine.disk_fault is not None:
                self._suffer(name, arguments[0] if arguments else "")
            return operation(*arguments)

        setattr(self, name, guarded)
        return guarded

    def before_raft_commit(self) -> None:
        try:
            self._suffer("raft commit", "")
        except OSError as error:
            raise StoreFailedError(str(error)) from None

    def off_the_loop(self, work: Callable[[], None]) -> None:
        """Returns when the work is done, or is held up by the disk."""
        fault = self._process.machine.disk_fault
        if fault is not None and (fault.hangs or fault.seconds):
            self._resume(_Job(work, self._process.machine.cluster.scheduler))
            return
        self._off_the_loop = True
        try:
            work()
        finally:
            self._off_the_loop = False

    def _resume(self, job: _Job) -> None:
        self._job, self._off_the_loop = job, True
        try:
            job.run_until_held()
        finally:
            self._job, self._off_the_loop = None, False

    def _suffer(self, name: str, path: str) -> None:
        machine, loop = self._process.machine, self._process.loop
        fault = machine.disk_fault
        if fault is None or not path.endswith(fault.suffix):
            return
        if name == "read_cached" and "read" in fault.calls:
            raise NotCached
        if name not in fault.calls:
            return
        if fault.error:
            if name == "sync" and fault.error == errno.EIO:
                machine.disk.drop_dirty_pages(path)
            raise OSError(fault.error, os.strerror(fault.error), path)
        if self._job is not None:
            self._sleep(fault.seconds)
            while fault.hangs and machine.disk_fault is fault:
                self._sleep(_POLL_SECONDS)
        elif fault.hangs:
            loop.block_while(lambda: machine.disk_fault is fault)
        else:
            loop.block_for(fault.seconds)

    def _sleep(self, seconds: float) -> None:
        job = self._job
        self._process.loop.call_later(seconds, self._resume, job)
        job.hold()


class _Job:
    """Either this thread runs or the scheduler's does, never both."""

    def __init__(self, work: Callable[[], None], scheduler) -> None:
        self._go, self._held = threading.Semaphore(0), threading.Semaphore(0)
        self._scheduler = scheduler
        self._error: BaseException | None = None
        self._done = False
        scheduler.at_end.append(self._unwind)
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def run_until_held(self) -> None:
        if not self._done:
            self._go.release()
            self._held.acquire()
        if self._error is not None and not self._scheduler.finished:
            raise self._error

    def hold(self) -> None:
        self._held.release()
        self._go.acquire()
        if self._scheduler.finished:
            raise Crashed

    def _unwind(self) -> None:
        while not self._done:
            self.run_until_held()

    def _run(self, work: Callable[[], None]) -> None:
        self._go.acquire()
        try:
            work()
        except BaseException as error:
            self._error = error
        self._done = True
        self._held.release()
