"""Keeps the shard of one partition in service for one leader epoch: load, serve, and after a failure load again.

Nothing is answered from a partial load. A load ends by writing a probe. Once the probe is replicated, so is everything
that any earlier leader or shard wrote, and the log is read up to it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Generic

import structlog

from skidway.broker.node.runtime.active_shard import WRITE_TIMEOUT, ActiveShard
from skidway.broker.node.runtime.definition import Machine, MachineDefinition
from skidway.broker.node.runtime.state_log import StateLog
from skidway.coordinator.state_machine import StateRecord
from skidway.wire.errors import Code, Fault

_REPLAYS_AT_ONCE = 1000
_RETRY_AFTER = 0.1
_RETRY_UNREADABLE_AFTER = 10.0


class ShardLoader(Generic[Machine]):
    def __init__(self, definition: MachineDefinition[Machine], log: StateLog, now: Callable[[], float]) -> None:
        self.log = log
        self._definition = definition
        self._now = now
        self._active: ActiveShard[Machine] | None = None
        self._obstacle: Fault | None = None
        self._logger = structlog.get_logger(topic=log.topic, partition=log.partition)

    def active(self) -> ActiveShard[Machine]:
        if self._active is not None and self._active.failure is None:
            return self._active
        what = f"the {self._definition.noun}s in {self.log.name}"
        if self._obstacle is None:
            raise Fault(Code.COORDINATOR_LOADING, f"{what} are being loaded: try again")
        code = Code.COORDINATOR_LOADING if self._obstacle.code.retriable else self._obstacle.code
        raise Fault(code, f"{what} cannot be served at present: {self._obstacle}")

    def apply(self, event: Callable[[Machine], object]) -> None:
        if self._active is not None:
            self._active.apply(event)

    async def run(self) -> None:
        while True:
            try:
                self._active = await self._load()
                self._obstacle = None
                await self._active.serve()
                self._logger.info("reloading a coordinator's state", cause=str(self._active.failure))
            except Fault as fault:
                self._report(fault)
            except Exception as error:  # One shard is no reason to stop the node.
                self._logger.exception("a coordinator failed")
                self._obstacle = Fault(Code.INTERNAL, f"their coordinator failed with {error!r}; see its log")
            passing = self._obstacle is None or self._obstacle.code.retriable
            await asyncio.sleep(_RETRY_AFTER if passing else _RETRY_UNREADABLE_AFTER)

    async def _load(self) -> ActiveShard[Machine]:
        shard = self._definition.create()
        purged_below = self.log.replica().log.purged_below
        # Reading comes before the probe too, so that a log of a newer format is refused before anything is written.
        offset = await self._replay(shard, 0)
        await self._probe()
        offset = await self._replay(shard, offset)
        # A record may have been read, and the tombstone that deleted it missed.
        if purged_below != self.log.replica().log.purged_below:
            raise Fault(Code.OFFSET_NOT_AVAILABLE, "its log was compacted while it was being read")
        if offset != self.log.replica().log.end_offset:
            raise Fault(Code.OFFSET_NOT_AVAILABLE, f"its log could be read only up to offset {offset}")
        self._definition.start(shard, offset)
        active = ActiveShard(shard, self._definition, self.log, self._now)
        active.apply(lambda shard: None)  # Stores what starting changed.
        return active

    async def _replay(self, shard: Machine, offset: int) -> int:
        latest: dict[bytes, StateRecord] = {}  # Most uncompacted records are overwritten, and need no decoding.
        while True:
            records, next_offset = await self.log.read(offset)
            if next_offset <= offset:
                break
            latest.update((record.key, record) for record in records)
            offset = next_offset
            await asyncio.sleep(0)
        for count, record in enumerate(latest.values(), 1):
            shard.replay(record)
            if count % _REPLAYS_AT_ONCE == 0:
                await asyncio.sleep(0)
        return offset

    async def _probe(self) -> None:
        while True:
            try:
                for batch in self.log.batches([self._definition.probe]):
                    await self.log.append(batch).wait(self._now() + WRITE_TIMEOUT)
                return
            except Fault as fault:
                if not fault.code.retriable:
                    raise
                self._report(fault)
            await asyncio.sleep(_RETRY_AFTER)

    def _report(self, fault: Fault) -> None:
        if self._obstacle is None or self._obstacle.code is not fault.code:
            report = self._logger.info if fault.code.retriable else self._logger.error
            report("cannot load a coordinator's state", cause=str(fault))
        self._obstacle = fault
