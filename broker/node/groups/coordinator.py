"""Coordinates one partition of the commits topic for one leader epoch: load, serve, and after a failure load again.

Nothing is answered from a partial load. A load ends by writing a probe: once that is replicated, so is everything that
any earlier coordinator or tenure wrote, and the log is read up to it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping

import structlog

from skidway.broker.node.groups.state_log import StateLog
from skidway.broker.node.groups.tenure import WRITE_TIMEOUT, Tenure
from skidway.coordinator.groups import PROBE, Shard, StateRecord, TopicShape
from skidway.wire.errors import Code, Fault

_REPLAYS_AT_ONCE = 1000
_RETRY_AFTER = 0.1
_RETRY_UNREADABLE_AFTER = 10.0

_log = structlog.get_logger()


class Coordinator:
    def __init__(
        self, log: StateLog, topics: Mapping[str, TopicShape], now: Callable[[], float], commit_retention: float | None
    ) -> None:
        self.log = log
        self._topics = topics
        self._now = now
        self._commit_retention = commit_retention
        self._tenure: Tenure | None = None
        self._obstacle: Fault | None = None

    def tenure(self) -> Tenure:
        if self._tenure is not None and self._tenure.failure is None:
            return self._tenure
        what = f"the groups in partition {self.log.partition} of the commits topic"
        if self._obstacle is None:
            raise Fault(Code.COORDINATOR_LOADING, f"{what} are being loaded: try again")
        code = Code.COORDINATOR_LOADING if self._obstacle.code.retriable else self._obstacle.code
        raise Fault(code, f"{what} cannot be served at present: {self._obstacle}")

    def set_topics(self, topics: Mapping[str, TopicShape]) -> None:
        self._topics = topics
        if self._tenure is not None:
            self._tenure.apply(lambda shard: shard.set_topics(topics, self._now()))

    async def run(self) -> None:
        while True:
            try:
                self._tenure = await self._load()
                self._obstacle = None
                await self._tenure.serve()
                _log.info("reloading groups", partition=self.log.partition, cause=str(self._tenure.failure))
            except Fault as fault:
                self._report(fault)
            except Exception as error:  # The groups of one partition are no reason to stop the node.
                _log.exception("group coordinator failed", partition=self.log.partition)
                self._obstacle = Fault(Code.INTERNAL, f"their coordinator failed with {error!r}; see its log")
            passing = self._obstacle is None or self._obstacle.code.retriable
            await asyncio.sleep(_RETRY_AFTER if passing else _RETRY_UNREADABLE_AFTER)

    async def _load(self) -> Tenure:
        shard = Shard(self._commit_retention)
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
        shard.start(self._topics, offset, self._now())
        tenure = Tenure(shard, self.log, self._now)
        tenure.apply(lambda shard: None)  # Stores what starting changed.
        return tenure

    async def _replay(self, shard: Shard, offset: int) -> int:
        latest: dict[bytes, StateRecord] = {}  # Most uncompacted records are overwritten, and need no decoding.
        while True:
            records, next_offset = self.log.read(offset)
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
                for batch in self.log.batches([PROBE]):
                    await self.log.append(batch).wait(self._now() + WRITE_TIMEOUT)
                return
            except Fault as fault:
                if not fault.code.retriable:
                    raise
                self._report(fault)
            await asyncio.sleep(_RETRY_AFTER)

    def _report(self, fault: Fault) -> None:
        if self._obstacle is None or self._obstacle.code is not fault.code:
            report = _log.info if fault.code.retriable else _log.error
            report("cannot load groups", partition=self.log.partition, cause=str(fault))
        self._obstacle = fault
