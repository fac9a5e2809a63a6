"""All the logs of one data directory: opening them, flushing them on time, and the background work that they need.

Trouble with one log, or with the disk, never stops the work on the others. It is logged once and tried again.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

import structlog

from skidway.broker.storage import compaction, recovery
from skidway.broker.storage.checkpoint import Progress, read_checkpoint, write_checkpoint
from skidway.broker.storage.cold_reads import ColdReads
from skidway.broker.storage.compaction import Compaction
from skidway.broker.storage.deletion import empty_directories, remove_directories
from skidway.broker.storage.disk import Disk, Offload
from skidway.broker.storage.durability import Durability
from skidway.broker.storage.files import DamagedFile, parent_of
from skidway.broker.storage.layout import CHECKPOINT, LogName, find_logs, parse_directory
from skidway.broker.storage.log import DEFAULT_CONFIG, Log, Shared
from skidway.broker.storage.producers import EXPIRY_MS as PRODUCER_EXPIRY_MS
from skidway.broker.storage.reserve import DISK_FULL, Reserve
from skidway.broker.storage.retention import apply_retention
from skidway.broker.storage.scrub import Scrubber
from skidway.broker.storage.state import LogState
from skidway.broker.storage.sync_groups import LOGS_PER_ROUND, SyncGroups
from skidway.broker.storage.work import Worker, for_each
from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.wire.errors import Code, Fault

logger = structlog.get_logger()

FLUSH_INTERVAL_MS = 100  # How often `flush_due` is called. It acts that much early, to keep within flush.ms.
_MAX_REPLAY_BYTES = 32 * 1024 * 1024
_DELETIONS_PER_CALL = 200
_COMPACTIONS_AT_ONCE = 3
_COMPACTION_WORK_PER_CALL = 200_000
_COMPACTION_RETRY_MS = 5000


class LogStore:
    def __init__(self, disk: Disk, offload: Offload) -> None:
        """Use `open`."""
        self.intact = True  # False if data recorded as flushed was found missing at start-up.
        self.on_damage: Callable[[Log], None] = lambda log: None
        self._disk = disk
        self._offload = offload
        self._worker = Worker(offload)
        self._sync_groups = SyncGroups(offload)
        self.cold_reads = ColdReads(offload)
        self._shared = Shared(disk, Reserve(disk), self.cold_reads, self._report_damage)
        self._logs: dict[tuple[str, int], Log] = {}
        self._next_generation = 0
        self._checkpointed: dict[LogName, Progress] | None = None
        self._deleting: dict[LogName, Log | None] = {}
        self._emptied: list[LogName] = []
        self._found_damaged: list[Log] = []
        self._damaged: dict[Log, None] = {}
        self._compactions: list[Compaction] = []
        self._compacted_ms: dict[LogName, int] = {}
        self._compaction_failed_ms: dict[LogName, int] = {}
        self._expiry_ms = 0
        self._keep_producers_until_ms = 0
        self._replayed_from: dict[tuple[str, int], int] = {}
        self._scrubber = Scrubber(disk, self._worker)
        self._troubles: dict[tuple[str, str], str] = {}
        self._maintaining = asyncio.Lock()
        self._closed = False

    @classmethod
    async def open(cls, disk: Disk, offload: Offload, now_ms: int) -> LogStore:
        """Raises NewerFormat with nothing changed, or STORAGE_FAILED if the directory cannot be read."""
        store = cls(disk, offload)
        try:
            await store._recover(now_ms)
        except OSError as error:
            raise Fault(
                Code.STORAGE_FAILED, f"cannot read the data directory: {error}; check its disk and permissions"
            ) from error
        await store._checkpoint()
        return store

    @property
    def logs(self) -> Mapping[tuple[str, int], Log]:
        """By topic id and partition."""
        return self._logs

    def damaged(self) -> list[Log]:
        self._damaged = {log: None for log in self._damaged if log.damage and not log.durability.retired}
        return list(self._damaged)

    def has_logs_to_restore(self) -> bool:
        return any(log.needs_restoring for log in self._logs.values())

    def check_epochs(self, log: Log, newest_epoch: int) -> None:
        """A batch's checksum leaves out its epoch, so in a tail replayed after a crash only the metadata checks it."""
        if log.state.disown_epochs_after(newest_epoch):
            self._report_damage(log)

    def create(self, topic: str, topic_id: str, partition: int, config: TopicConfig | None) -> Log:
        """Touches no file. The log gets its directory when it is first written to."""
        name = LogName(topic, topic_id, partition, self._next_generation)
        if parse_directory(name.directory) != name:
            raise ValueError(f"{topic!r}, {topic_id!r} and {partition} cannot name a log")
        if name.key in self._logs:
            raise ValueError(f"{name} already has a log")
        self._next_generation += 1
        state = LogState.empty(name)
        log = self._logs[name.key] = Log(self._shared, state, Durability(self._disk, self._offload, state), config)
        return log

    def delete(self, key: tuple[str, int]) -> None:
        """The files go in `maintain`. If the broker dies first, the log is back whole at the next start."""
        if log := self._logs.pop(key, None):
            log.durability.retired = True
            self._shared.unflushed_since_ms.pop(log, None)
            self._compacted_ms.pop(log.state.name, None)
            self._compaction_failed_ms.pop(log.state.name, None)
            self._deleting[log.state.name] = log

    async def flush_due(self, now_ms: int) -> None:
        waiting = self._shared.unflushed_since_ms

        def is_due(log: Log, since_ms: int) -> bool:
            patience_ms = (log.config or DEFAULT_CONFIG).flush_ms - FLUSH_INTERVAL_MS
            return not 0 <= now_ms - since_ms < patience_ms or log.needs_flush

        async def flush(log: Log) -> None:
            since_ms = waiting.pop(log, now_ms)
            try:
                await log.durability.flush(self._sync_groups)
                self._recovered("flush", log.state.name.directory)
            except OSError as error:
                self._trouble("flush", log.state.name.directory, error)
                if not log.failed and not log.durability.retired:
                    waiting[log] = since_ms

        due = [log for log, since_ms in waiting.items() if is_due(log, since_ms)]
        for first in range(0, len(due), LOGS_PER_ROUND):
            await asyncio.gather(*map(flush, due[first : first + LOGS_PER_ROUND]))

    def redate_replayed(self, now_ms: int) -> None:
        """For a clock that turns out to have been behind at `open`, when it dated the batches that recovery read."""
        for key, offset in self._replayed_from.items():
            if key in self._logs:
                self._logs[key].state.redate_from(offset, now_ms)
            self._keep_producers_until_ms = now_ms + PRODUCER_EXPIRY_MS
        self._replayed_from.clear()

    async def maintain(self, now_ms: int, expiry_ms: int | None = None) -> bool:
        """Does a bounded share of the background work. Returns whether there was any.

        Whatever is deleted for its age is judged at `expiry_ms`, by default now. At 0, nothing is old.
        """
        async with self._maintaining:
            if self._closed:
                return False
            expiry_ms = self._expiry_ms = now_ms if expiry_ms is None else expiry_ms
            checkpointed = self._checkpointed
            self._shared.reserve.look_again()
            while self._found_damaged:
                log = self._found_damaged.pop(0)
                if log.damage and not log.durability.retired:
                    self.on_damage(log)
            for job in [job for job in self._compactions if job.log.durability.retired]:
                await self._advance_compaction(job, now_ms)
            await self._empty_deleted(_DELETIONS_PER_CALL)
            for log in self._logs.values():
                if log.config is not None:
                    apply_retention(log, log.config, now_ms, expiry_ms)
                    if expiry_ms > self._keep_producers_until_ms:
                        log.state.expire_producers(expiry_ms)
            await for_each([log for log in self._logs.values() if _needs_saving(log)], self._save)
            await self._checkpoint()
            await self._compact(now_ms)
            await self._scrubber.advance(self._logs.values(), now_ms)
            unfinished = self._deleting or self._compactions or self._troubles or self._scrubber.is_busy
            return bool(unfinished) or self._checkpointed is not checkpointed

    async def restore(self) -> None:
        """For when a disk that has failed seems to work again. Raises OSError if it does not."""

        async def restore(log: Log) -> None:
            failed = log.needs_restoring
            await log.restore()
            if failed:
                await log.durability.flush()

        await self._offload(self._disk.close)  # What is open may be files that have been removed or unmounted.
        await for_each(self._logs.values(), restore)

    async def close(self) -> bool:
        """Returns whether everything is durable. The logs cannot be used afterwards."""
        self._closed = True
        async with self._maintaining:
            for job in self._compactions:
                with suppress(OSError):
                    await job.abandon()
            self._compactions.clear()
            await self._empty_deleted(None)
            logs = list(self._logs.values())
            await for_each(logs, self._save)
            for log in logs:
                log.durability.retired = True
            await self._checkpoint()
            self._disk.close()
        return all(log.flushed_offset == log.end_offset and not log.durability.blocks_writes for log in logs)

    async def _recover(self, now_ms: int) -> None:
        disk = self._disk
        try:
            self._checkpointed = await self._offload(partial(read_checkpoint, disk))
        except DamagedFile as error:
            logger.error("the checkpoint is damaged, so lost records could go unnoticed", error=str(error))
            self.intact = False
        present, deleted = await self._offload(partial(find_logs, disk))
        recorded = self._checkpointed or {}
        if self._checkpointed is None and present:
            self.intact = False
        names = sorted({*present, *deleted, *recorded}, key=lambda name: (name.generation, name))
        self._next_generation = names[-1].generation + 1 if names else 0
        newest = {name.key: name for name in names}
        has_directory, is_deleted = set(present), set(deleted)

        # Everything is examined before anything is repaired, so that a newer format is refused untouched.
        findings: list[recovery.Findings] = []
        for name in names:
            progress = None if self._checkpointed is None else recorded.get(name, Progress())
            if name in is_deleted or newest[name.key] != name:
                self._deleting[name] = None
            elif name in has_directory:
                findings.append(await self._offload(partial(recovery.examine, disk, name, progress, now_ms)))
            elif progress and progress.flushed_offset > progress.start_offset:
                logger.error("a log's directory is missing", log=name.directory, flushed_offset=progress.flushed_offset)
                self.intact = False
            elif progress and progress.start_offset:  # It had no records, but its offsets must not start again.
                state = LogState.empty(name, progress.start_offset, progress.cuts + 1)
                findings.append(recovery.Findings(state, state.end_offset, needs_settling=True))
            else:
                findings.append(recovery.Findings(LogState.empty(name)))
        for found in findings:
            self._adopt(found, now_ms)

        async def repair(found: recovery.Findings) -> None:
            log = self._logs[found.state.name.key]
            await self._offload(partial(recovery.repair, disk, found))
            try:
                if log.failed:
                    await log.restore()
                if log.durability.unsettled:
                    await log.durability.flush()
            except OSError as error:  # On a full disk, say.
                logger.error("cannot finish repairing a log yet", log=found.state.name.directory, error=str(error))

        await for_each(findings, repair)

    def _adopt(self, found: recovery.Findings, now_ms: int) -> None:
        state = found.state
        log = self._logs[state.name.key] = Log(self._shared, state, Durability(self._disk, self._offload, state), None)
        log.durability.resume(found.flushed_offset, found.saved_offset, found.needs_settling, found.sync_failed)
        self.intact &= not found.losses
        if state.unsaved_bytes:
            self._replayed_from[state.name.key] = found.saved_offset or 0
        if found.flushed_offset < state.end_offset or found.needs_settling:
            self._shared.unflushed_since_ms[log] = now_ms - DEFAULT_CONFIG.flush_ms
        if log.damage:
            _log_damage(log)
            self._found_damaged.append(log)
            self._damaged[log] = None

    def _report_damage(self, log: Log) -> None:
        _log_damage(log)
        self._damaged[log] = None
        # Not at once: the callback may truncate or delete the log under the read that found the damage.
        asyncio.get_running_loop().call_soon(self._deliver_damage, log)

    def _deliver_damage(self, log: Log) -> None:
        if log.damage and not log.durability.retired:
            self.on_damage(log)

    async def _save(self, log: Log) -> None:
        durability = log.durability
        try:
            try:
                await durability.save()
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                with suppress(OSError):
                    await durability.flush()
                await durability.remove_expired_files()
                await durability.save()
            self._recovered("save", log.state.name.directory)
        except OSError as error:
            self._trouble("save", log.state.name.directory, error)

    async def _checkpoint(self) -> None:
        before = self._checkpointed or {}
        # A cut that is not durable yet may be undone by a crash, so the entry from before it stays.
        entries = {
            log.state.name: before.get(log.state.name, Progress())._replace(sync_failed=log.failed)
            if log.durability.unsettled
            else log.durability.progress()
            for log in self._logs.values()
        }
        # Until its directory is marked, a deleted log can come back after a crash, and must then come back whole.
        entries.update({name: before[name] for name in self._deleting if name in before})
        if entries != self._checkpointed:
            try:
                await self._worker.run(partial(write_checkpoint, self._disk, entries))
            except OSError as error:
                self._trouble("write", CHECKPOINT, error)
                return
            self._recovered("write", CHECKPOINT)
            self._checkpointed = entries
        await self._remove_deleted()

    async def _empty_deleted(self, limit: int | None) -> None:
        chosen = dict(islice(self._deleting.items(), limit))
        if not chosen:
            return
        for log in chosen.values():
            if log is not None:
                await log.durability.wait_until_idle()
        failures = await self._worker.run(partial(empty_directories, self._disk, list(chosen)))
        for name in chosen:
            log = self._deleting.pop(name)
            if name in failures:
                self._trouble("delete", name.directory, failures[name])
                self._deleting[name] = log  # At the back, so that it holds up no other.
            else:
                self._recovered("delete", name.directory)
                self._emptied.append(name)

    async def _remove_deleted(self) -> None:
        """Runs once the checkpoint has forgotten them."""
        names, self._emptied = self._emptied, []
        if not names:
            return
        await self._worker.run(partial(remove_directories, self._disk, names))
        for topic_directory in sorted({parent_of(name.directory) for name in names}):
            with suppress(OSError):  # On the loop, where logs make theirs. It stays if it is not empty.
                self._disk.remove_dir(topic_directory)

    async def _compact(self, now_ms: int) -> None:
        busy = {job.log for job in self._compactions}
        due = [
            log
            for log in self._logs.values()
            if log.config is not None and log.config.compacts and log not in busy and self._may_compact(log, now_ms)
        ]
        due.sort(key=lambda log: self._compacted_ms.get(log.state.name, -1), reverse=True)
        budget = _COMPACTION_WORK_PER_CALL
        while budget > 0 and not self._closed and (due or self._compactions):
            if due and len(self._compactions) < _COMPACTIONS_AT_ONCE:
                log = due.pop()
                if log.config is not None and not log.durability.retired and self._may_compact(log, now_ms):
                    job = Compaction(self._disk, self._worker, log, log.config, now_ms, self._expiry_ms)
                    self._compactions.append(job)
                continue
            # They take turns, so that a large log does not hold up the small ones.
            job = self._compactions.pop(0)
            self._compactions.append(job)
            budget -= await self._advance_compaction(job, now_ms)

    def _may_compact(self, log: Log, now_ms: int) -> bool:
        name = log.state.name
        failed_ms = self._compaction_failed_ms.get(name)
        if log.failed or log.durability.unsettled or (failed_ms and 0 <= now_ms - failed_ms < _COMPACTION_RETRY_MS):
            return False
        return compaction.is_due(
            log, log.config or DEFAULT_CONFIG, now_ms, self._expiry_ms, self._compacted_ms.get(name)
        )

    async def _advance_compaction(self, job: Compaction, now_ms: int) -> int:
        name, work = job.log.state.name, 0
        try:
            work = await job.step()
        except (OSError, Fault, ValueError, IndexError) as error:  # The last three: records that cannot be parsed.
            self._trouble("compact", name.directory, error)
            self._compaction_failed_ms[name] = now_ms
            with suppress(OSError):
                await job.abandon()
        except asyncio.CancelledError:
            job.interrupted = True
            raise
        else:
            if job.finished and not job.log.durability.retired:
                self._recovered("compact", name.directory)
                self._compacted_ms[name] = now_ms
        if job.finished:
            self._compactions.remove(job)
        return work

    def _trouble(self, action: str, path: str, error: Exception) -> None:
        kind = str(getattr(error, "errno", None) or type(error).__name__)
        if self._troubles.get((action, path)) != kind:
            self._troubles[action, path] = kind
            logger.error("storage work failed and will be tried again", action=action, path=path, error=str(error))

    def _recovered(self, action: str, path: str) -> None:
        if self._troubles.pop((action, path), None):
            logger.info("storage work succeeded again", action=action, path=path)


def _needs_saving(log: Log) -> bool:
    state, durability = log.state, log.durability
    return state.reshaped or durability.unsettled or durability.has_leftovers or state.unsaved_bytes > _MAX_REPLAY_BYTES


def _log_damage(log: Log) -> None:
    logger.error("log is damaged", log=log.state.name.directory, offsets=[tuple(pair) for pair in log.state.damage])
