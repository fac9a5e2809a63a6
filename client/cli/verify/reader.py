"""Reads the topic for the checker, through whatever errors the faults cause.

The live reader runs on a thread of its own. It shares no state in the checker with the writer but the count of records
issued, which only grows, and rises before a record is sent.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from skidway.client import Admin, Consumer, LogTruncatedError, PartitionDescription, SkidwayError
from skidway.client.cli.options import Connection
from skidway.client.cli.verify.checker import Checker
from skidway.client.cli.verify.checker import Reader as Role

_POLL = 0.1
_LOOK_INTERVAL = 0.25
# How long a log that seems to end too early is given to show that it does not.
_GRACE = 5.0


class Reader:
    def __init__(self, role: Role, connection: Connection, topic: str, starts: Sequence[int], checker: Checker) -> None:
        self.positions = list(starts)
        self.records = 0
        self.errors = 0
        self.last_error: str | None = None
        self._role = role
        self._bootstrap, self._security = connection.bootstrap, connection.security
        self._topic = topic
        self._checker = checker
        self._consumer: Consumer | None = None
        self._progress_at = time.monotonic()

    def follow(self, stop: threading.Event) -> None:
        try:
            while not stop.is_set():
                self._step()
        finally:
            self._close()

    def wait_to_reach(self, other: Reader) -> None:
        """From another thread: wait for as long as this reader is behind and still moving."""
        asked = time.monotonic()
        while any(ours < theirs for ours, theirs in zip(self.positions, other.positions, strict=True)):
            if time.monotonic() - max(asked, self._progress_at) > _GRACE:
                return
            time.sleep(0.01)

    def read_to_end(self, timeout: float, on_progress: Callable[[int], None]) -> None:
        """Gives up on the partitions that are left once nothing has come for `timeout` seconds."""
        unfinished = set(range(len(self.positions)))
        promised = [self._checker.promised_end(partition) for partition in sorted(unfinished)]
        ends: dict[int, int] = {}
        looked_at, moved_at = 0.0, time.monotonic()
        try:
            with Admin(self._bootstrap, timeout=min(timeout, _GRACE), security=self._security) as admin:
                while unfinished:
                    before = list(self.positions)
                    self._step()
                    on_progress(self.records)
                    now = time.monotonic()
                    if any(self.positions[partition] > before[partition] for partition in unfinished):
                        moved_at = now
                    if now - looked_at < _LOOK_INTERVAL:
                        continue
                    idle = now - moved_at
                    for state in self._describe(admin):
                        partition = state.partition
                        if partition in unfinished and state.error is None and state.log_end_offset is not None:
                            # Other writers must not push the end away for ever, but a failover may pull it in.
                            ends[partition] = min(ends.get(partition, state.log_end_offset), state.log_end_offset)
                            position = self.positions[partition]
                            whole, kept = position >= ends[partition], position >= promised[partition]
                            visible = kept and position >= (state.high_watermark or 0)
                            if (whole and kept) or (idle >= min(timeout, _GRACE) and (whole or visible)):
                                unfinished.remove(partition)
                                self._checker.finished(partition)
                    looked_at = time.monotonic()
                    if idle >= timeout:
                        return
        finally:
            self._close()

    def _describe(self, admin: Admin) -> list[PartitionDescription]:
        try:
            partitions = admin.describe_topic(self._topic).partitions
        except SkidwayError as error:
            self._note(error)
            return []
        self.last_error = next((state.error for state in partitions if state.error), self.last_error)
        return partitions

    def _step(self) -> None:
        try:
            records = (self._consumer or self._open()).poll(_POLL, None)
        except SkidwayError as error:
            self._note(error)
            if isinstance(error, LogTruncatedError):  # A new consumer reads on, and the checker names what was lost.
                self._close()
                self._consumer = None
            time.sleep(_POLL)
            return
        read, role, positions = self._checker.read, self._role, self.positions
        for record in records:
            if record.partition < len(positions):  # The topic may have grown.
                read(role, record.partition, record.offset, record.value)
                positions[record.partition] = record.offset + 1
        if records:
            self.records += len(records)
            self._progress_at = time.monotonic()

    def _open(self) -> Consumer:
        consumer = Consumer(self._bootstrap, [self._topic], timeout=_GRACE, security=self._security)
        try:
            for partition, offset in enumerate(self.positions):
                consumer.seek(self._topic, partition, offset)
        except BaseException:
            consumer.close()
            raise
        self._consumer = consumer
        return consumer

    def _note(self, error: SkidwayError) -> None:
        self.errors += 1
        self.last_error = str(error)

    def _close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
