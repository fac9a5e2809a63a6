"""Tells each of a shard's decisions to its participants: once it is replicated, and for as long as that takes."""

from __future__ import annotations

import asyncio
import math
from typing import TYPE_CHECKING

import structlog

from skidway.broker.node.runtime import ActiveShard
from skidway.broker.node.transactions.peers import TRY_SECONDS, TransactionPeers
from skidway.coordinator.transactions import ENDINGS, Ending, Participant, Shard
from skidway.wire.errors import Fault

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25
_COMPLAIN_AFTER_SECONDS = 30.0

log = structlog.get_logger()


class MarkerSender:
    def __init__(self, node: Node, peers: TransactionPeers, active: ActiveShard[Shard]) -> None:
        self._node = node
        self._peers = peers
        self._active = active

    async def run(self) -> None:
        """Returns once the shard has failed. The next one finds the same endings in the log."""
        active, running = self._active, dict[asyncio.Task[None], None]()
        async with asyncio.TaskGroup() as tasks:
            while active.failure is None:
                for ending in active.peek(Shard.take_endings):
                    running[task := tasks.create_task(self._finish(ending))] = None
                    task.add_done_callback(running.pop)
                await active.await_change(ENDINGS)
            for task in list(running):
                task.cancel()

    async def _finish(self, ending: Ending) -> None:
        try:
            await self._active.await_replication(math.inf)
        except Fault:
            return
        now, left = self._node.env.now, set(ending.participants)
        pause, complain_at = _FIRST_PAUSE, now() + _COMPLAIN_AFTER_SECONDS
        while True:
            parts = await self._by_node(ending, left)
            faults = await asyncio.gather(*(self._tell(node_id, ending, some, left) for node_id, some in parts.items()))
            if not left:
                return
            if now() >= complain_at:
                complain_at = math.inf
                reason = next(map(str, filter(None, faults)), "a participant has no leader")
                log.warning("a transaction cannot end", transactional_id=ending.transactional_id, reason=reason)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _by_node(self, ending: Ending, left: set[Participant]) -> dict[int, list[Participant]]:
        """Those of a deleted topic count as told. Those without a leader are left out."""
        node, parts, deleted = self._node, dict[int, list[Participant]](), []
        for participant in sorted(left):
            leader = None
            if participant.group:
                try:
                    leader = await node.groups.find_coordinator(participant.group, node.env.now() + TRY_SECONDS)
                except Fault:
                    continue
            elif (topic := node.image.topics_by_id.get(participant.topic_id)) is None:
                deleted.append(participant)
            elif participant.partition < len(topic.partitions):
                leader = topic.partitions[participant.partition].leader
            if leader is not None:
                parts.setdefault(leader, []).append(participant)
        self._note_told(ending, frozenset(deleted), left)
        return parts

    async def _tell(
        self, node_id: int, ending: Ending, participants: list[Participant], left: set[Participant]
    ) -> Fault | None:
        told, fault = await self._peers.write_markers(node_id, ending.outcome, participants)
        self._note_told(ending, told, left)
        return fault

    def _note_told(self, ending: Ending, told: frozenset[Participant], left: set[Participant]) -> None:
        if told:
            left -= told
            self._active.apply(lambda shard: shard.note_told(ending, told, self._node.env.now()))
