"""The follower's side of `Replicate`: one session with one leader, for every partition followed there.

Sending a position acknowledges all before it, so a log is flushed first if its topic asks for that. A fetcher may gain
partitions, but never loses one or changes its epoch: for that it is stopped and another started, so a reply that was
asked for under an old epoch is never acted on.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

import structlog

from skidway.broker.node import rpc
from skidway.broker.node.environment import Environment, Stream
from skidway.broker.node.membership import Membership
from skidway.broker.node.waiting import Alarm, Tasks
from skidway.broker.replication.following import cut, follow
from skidway.broker.replication.positions import WINDOW
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.storage.log import CutNotCached, Log
from skidway.coordinator.metadata.image import PartitionKey
from skidway.v1 import replication_pb2 as pb
from skidway.wire.batch import Bytes
from skidway.wire.errors import Code, Fault

_MAX_WAIT_SECONDS = 0.5
_REPLY_SECONDS = 5.0
_REDIAL_SECONDS = 0.05
_HOLD_SECONDS = 1.0

logger = structlog.get_logger()


class Followed(NamedTuple):
    log: Log
    leader_epoch: int


class Fetcher:
    def __init__(
        self,
        node_id: int,
        leader: int,
        partitions: Mapping[PartitionKey, Followed],
        env: Environment,
        membership: Membership,
        tasks: Tasks,
        session_ids: Iterator[int],
        repairs: set[PartitionKey],
    ) -> None:
        self.partitions = partitions
        self._unsent: dict[PartitionKey, None] = {}
        """The partitions whose position the leader has yet to be told."""
        self._window = 1
        self._node_id = node_id
        self._leader = leader
        self._env = env
        self._membership = membership
        self._session_ids = session_ids
        self._repairs = repairs
        self._held: dict[PartitionKey, float] = {}
        """Partitions whose log has just failed, and when to try them again. They do not hold up the others."""
        self._joining = self._out_of_sync(partitions)
        """Partitions whose next position may bring this replica into the in-sync set. They are flushed first: the
        records that it has caught up on are older than flush.ms, so a power cut must no longer be able to take them."""
        self._unsaved_starts: set[PartitionKey] = set()
        """Partitions whose leader waits to hear that their start is stored."""
        self._saved_starts: dict[PartitionKey, int] = {}
        self._stopped = False
        self._task = tasks.spawn(self._run())

    def stop(self) -> None:
        self._stopped = True
        self._task.cancel()

    def extend_to(self, partitions: Mapping[PartitionKey, Followed]) -> bool:
        """Takes on empty logs, such as a new topic's, without telling the leader of all the others again.

        Returns False if the change is any other. Their positions go with the next request, which a leader of version
        0.1 would hold back, and for which a log that has changed its leader should not wait.
        """
        if not self.partitions.items() <= partitions.items():
            return False
        added = [key for key in partitions if key not in self.partitions]
        if added and (self._window == 1 or any(partitions[key].log.end_offset for key in added)):
            return False
        self.partitions = partitions
        self._joining |= self._out_of_sync(added)
        self._unsent |= dict.fromkeys(added)
        return True

    def _out_of_sync(self, keys: Iterable[PartitionKey]) -> set[PartitionKey]:
        topics = self._membership.image.topics_by_id
        return {key for key in keys if self._node_id not in topics[key[0]].partitions[key[1]].isr}

    async def _run(self) -> None:
        while not self._stopped:
            try:
                await self._session()
            except (ConnectionError, TimeoutError) as error:
                logger.debug("replication interrupted", leader=self._leader, reason=str(error))
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _session(self) -> None:
        now = self._env.now
        async with asyncio.timeout(None) as limit:
            with closing(Alarm(lambda: limit.reschedule(now()))) as alarm:
                alarm.set(now() + _REPLY_SECONDS)
                address = self._membership.peers.address_of(self._leader)
                with closing(await self._env.network.open_stream(address, rpc.REPLICATE)) as stream:
                    await self._exchange(stream, alarm)

    async def _exchange(self, stream: Stream[pb.ReplicateRequest, ReplicateReply], alarm: Alarm) -> None:
        """The alarm ends the session. It is set only for waits on the leader, not for those on the disk."""
        header = pb.ReplicateRequest(
            cluster_id=self._membership.peers.cluster_id,
            follower=self._node_id,
            leader=self._leader,
            session=next(self._session_ids),
            max_wait_ms=round(_MAX_WAIT_SECONDS * 1000),
        )
        self._unsent = unsent = dict.fromkeys(self.partitions)
        sent, self._window = 0, 1
        alarm.set(math.inf)
        for applied in itertools.count():
            requests = []
            while sent < applied + self._window:
                request = pb.ReplicateRequest(
                    broker_epoch=self._membership.epoch, sequence=sent, replies_applied=applied
                )
                request.MergeFrom(header)
                await self._add_positions(request, unsent)
                requests.append(request)
                sent += 1
            alarm.set(self._env.now() + _MAX_WAIT_SECONDS + _REPLY_SECONDS)
            try:
                for request in requests:
                    await stream.send(request)
                response, payloads = await stream.receive()
            except Fault as fault:
                raise ConnectionError(f"the leader ended the stream: {fault}") from None
            alarm.set(math.inf)
            if self._stopped or response.session_lost:
                return
            if not applied:
                self._window = max(1, min(response.window, WINDOW))
            now_ms = self._env.wall_ms()
            for update, batches in zip(response.updates, payloads, strict=True):
                key = (update.topic_id, update.partition)
                if await self._apply(key, update, batches, now_ms):
                    unsent[key] = None

    async def _add_positions(self, request: pb.ReplicateRequest, unsent: dict[PartitionKey, None]) -> None:
        if self._held:
            now = self._env.now()
            self._held = {key: until for key, until in self._held.items() if until > now}
        if self._repairs:
            for key in [key for key in unsent if key in self._repairs and key not in self._held]:
                await self._drop_damage(key)
        due = [key for key in unsent if key not in self._held]
        if unflushed := [key for key in due if key in self._joining or self.partitions[key].log.needs_flush]:
            await asyncio.gather(*map(self._flush, unflushed))
        if self._unsaved_starts:
            await asyncio.gather(*(self._save_start(key) for key in due if key in self._unsaved_starts))
        for key in due:
            log, leader_epoch = self.partitions[key]
            if key not in self._held:
                del unsent[key]
                request.positions.add(
                    topic_id=key[0],
                    partition=key[1],
                    leader_epoch=leader_epoch,
                    offset=log.end_offset,
                    last_epoch=log.last_epoch,
                    saved_start_offset=min(self._saved_starts.get(key, 0), log.start_offset),
                )

    async def _drop_damage(self, key: PartitionKey) -> None:
        log = self.partitions[key].log
        if log.damage is not None:
            # Replicas compact apart, so the start of one compacted log cannot be joined to the rest of another.
            offset = log.start_offset if log.config and log.config.compacts else log.damage.start_offset
            logger.warning("repairing from the leader", topic=log.topic, partition=key[1], from_offset=offset)
            try:
                try:
                    cut(log, offset)
                except CutNotCached:
                    await log.truncate_from_disk(offset)
            except Fault as fault:
                return self._hold(key, fault)
        self._repairs.discard(key)

    async def _flush(self, key: PartitionKey) -> None:
        try:
            await self.partitions[key].log.flush()
            self._joining.discard(key)
        except Fault as fault:
            self._hold(key, fault)

    async def _save_start(self, key: PartitionKey) -> None:
        log = self.partitions[key].log
        start_offset = log.start_offset
        try:
            await log.save()
        except OSError as error:
            self._hold(key, Fault(Code.STORAGE_FAILED, f"cannot store the start of the log: {error.strerror}"))
        else:
            self._saved_starts[key] = start_offset
            self._unsaved_starts.discard(key)

    async def _apply(self, key: PartitionKey, update: pb.ReplicaUpdate, batches: Bytes, now_ms: int) -> bool:
        """Returns whether the leader now needs the partition's position again."""
        log, leader_epoch = self.partitions[key]
        end, watermark = log.end_offset, log.high_watermark
        if (update.leader_epoch, update.offset) != (leader_epoch, end) or key in self._held:
            return True
        try:
            try:
                answered = follow(log, update, batches, now_ms)
            except CutNotCached as pending:
                await log.truncate_from_disk(pending.offset)
                answered = True
        except Fault as fault:
            self._hold(key, fault)
            return True
        if end < update.high_watermark <= log.end_offset:
            self._joining.add(key)
        if log.end_offset < end:
            report = logger.warning if log.end_offset < watermark else logger.info
            report("log cut to match the leader's", topic=log.topic, partition=key[1], was=end, now=log.end_offset)
        log.keep_tombstones_from = update.purged_below
        if update.save_start:
            self._unsaved_starts.add(key)
        return answered or update.save_start

    def _hold(self, key: PartitionKey, fault: Fault) -> None:
        self._held[key] = self._env.now() + _HOLD_SECONDS
        logger.error("cannot replicate", topic=self.partitions[key].log.topic, partition=key[1], reason=fault.message)
