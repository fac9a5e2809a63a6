"""The operations on transactional ids. Each is answered here only if this node coordinates the id.

An answer that a producer acts on for good rests on a write that began after its question, so a coordinator that was
replaced without knowing it never gives one. A participant's verification needs no such proof: if the transaction has
ended meanwhile, its marker voids the answer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from skidway.broker.node.runtime import ActiveShard, CoordinatorRuntime, MachineDefinition
from skidway.broker.node.transactions.markers import MarkerSender
from skidway.broker.node.transactions.peers import TransactionPeers
from skidway.broker.node.waiting import StreamTasks
from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.transactions import (
    PROBE,
    Busy,
    NeedsProducerId,
    Participant,
    Producer,
    Protocol,
    Shard,
    Transaction,
    TransactionView,
    Verified,
    check_participants,
    check_transactional_id,
)
from skidway.v1.group_pb2 import CommitRequest
from skidway.wire.errors import Code, Fault

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

MARKER_WAIT_SECONDS = 1.0
"""How long the answer to a commit or an abort waits for the participants, so that its records can be read by then."""

_REPLY_SECONDS = 0.05
_T = TypeVar("_T")


class TransactionCoordinator:
    """A call that meets an ending transaction waits for it. None waits for a load: see COORDINATOR_LOADING."""

    def __init__(self, node: Node, peers: TransactionPeers) -> None:
        self.decisions: Counter[str] = Counter()
        self._node = node
        self._now = node.env.now
        self._peers = peers
        definition = MachineDefinition(
            topic=TRANSACTIONS_TOPIC,
            noun="transactional id",
            probe=PROBE,
            create=lambda: Shard(self.decisions),
            start=lambda shard, _: shard.start(node.env.now(), node.env.wall_ms()),
            background=lambda active: MarkerSender(node, peers, active).run(),
        )
        self._runtime = CoordinatorRuntime(node, definition)

    async def run(self) -> None:
        await self._runtime.run()

    async def find(self, transactional_id: str, deadline: float) -> int:
        """The coordinator's node id. Creates the transactions topic on first use."""
        check_transactional_id(transactional_id)
        topic = await self._node.admin.ensure_internal_topic(TRANSACTIONS_TOPIC, deadline)
        return self._runtime.coordinator_of(transactional_id, topic)

    async def init(
        self,
        name: str,
        timeout_ms: int,
        deadline: float,
        *,
        claimed: Producer | None = None,
        request_id: str = "",
        connection: int = 0,
    ) -> Transaction:
        def init(shard: Shard, fresh_id: int | None) -> Transaction:
            return shard.init(
                name,
                timeout_ms,
                self._now(),
                claimed=claimed,
                request_id=request_id,
                fresh_id=fresh_id,
                connection=connection,
            )

        return await self._ask(self._shard_of(name), name, init, deadline)

    async def enlist(
        self, transaction: Transaction, participants: frozenset[Participant], deadline: float, *, connection: int = 0
    ) -> Verified:
        name, known = transaction.transactional_id, self._node.image.topics_by_id
        active = self._shard_of(name)
        # Markers are not sent to a topic that the metadata lacks, so that must always mean that it was deleted.
        if any(each.topic_id and each.topic_id not in known for each in participants):
            raise Fault(Code.TRANSACTION_BUSY, f"the coordinator of {name!r} has yet to hear of the topic: try again")

        def enlist(shard: Shard, _: int | None) -> Verified:
            return shard.enlist(transaction, participants, self._now(), connection=connection)

        return await self._ask(active, name, enlist, deadline, may_be_stale=lambda _: not connection)

    async def verify(self, transaction: Transaction, participants: frozenset[Participant], deadline: float) -> Verified:
        name = transaction.transactional_id
        return await self._ask(
            self._shard_of(name),
            name,
            lambda shard, _: shard.verify(transaction, participants),
            deadline,
            may_be_stale=lambda verified: not verified.strangers,
        )

    async def end(
        self, transaction: Transaction, commit: bool, protocol: Protocol, deadline: float, *, connection: int = 0
    ) -> Transaction:
        """Returns the producer's next transaction."""
        name = transaction.transactional_id
        active = self._shard_of(name)

        def end(shard: Shard, fresh_id: int | None) -> Transaction:
            return shard.end(transaction, commit, protocol, self._now(), fresh_id=fresh_id, connection=connection)

        following = await self._ask(active, name, end, deadline)
        await self._await_markers(active, name, min(deadline, self._now() + MARKER_WAIT_SECONDS))
        return following

    async def commit(self, transaction: Transaction, commits: Sequence[CommitRequest], deadline: float) -> Transaction:
        """Under V2, and with the groups' offsets. If any is refused, the transaction is aborted."""
        if commits := [commit for commit in commits if commit.offsets]:
            groups = frozenset(Participant(group=commit.group) for commit in commits)
            check_participants(groups)
            try:
                number = (await self.enlist(transaction, groups, deadline)).number
                async with StreamTasks() as tasks:
                    for commit in commits:
                        tasks.create_task(self._peers.stage_offsets(transaction, number, commit, deadline))
            except Fault as fault:
                if fault.code.retriable:
                    raise
                # Another try may have committed it. Then this does nothing, and `end` repeats that try's answer.
                await self.force_abort(transaction, f"its offsets were refused ({fault.message[:500]})", deadline)
        return await self.end(transaction, True, Protocol.V2, deadline)

    async def force_abort(self, transaction: Transaction, reason: str, deadline: float) -> bool:
        name = transaction.transactional_id
        active = self._shard_of(name)
        if aborted := await self._ask(
            active, name, lambda shard, _: shard.force_abort(transaction, reason, self._now()), deadline
        ):
            await self._await_markers(active, name, min(deadline, self._now() + MARKER_WAIT_SECONDS))
        return aborted

    async def describe(self, name: str, deadline: float) -> TransactionView:
        return await self._shard_of(name).ask(lambda shard: shard.describe(name, self._now()), deadline)

    async def views(self, deadline: float, *, unfinished: bool = False) -> dict[int, list[TransactionView]]:
        """The ids that this node coordinates, by partition of the transactions topic."""
        found: dict[int, list[TransactionView]] = {}
        for index, active in self._runtime.shards().items():
            names = await active.decide(lambda shard: sorted(shard.names(unfinished=unfinished)), deadline)
            found[index] = []
            for view in await active.ask_in_slices(lambda shard, some: shard.views(some, self._now()), names, deadline):
                if isinstance(view, Fault):
                    raise view
                found[index].append(view)
        return found

    async def owners(
        self, waiting: Sequence[tuple[int, Participant]], deadline: float
    ) -> tuple[dict[int, str], list[int]]:
        """As `Shard.owners`, with the partitions of the transactions topic that the answer covers."""
        shards, owners = self._runtime.shards(), dict[int, str]()
        for active in shards.values():
            owners |= await active.decide(lambda shard: shard.owners(waiting), deadline, newest=True)
        for active in shards.values():
            await active.await_replication(deadline)
        return owners, list(shards)

    def count_ids(self) -> int:
        """Of those that are loaded here."""
        counts: list[int] = []
        self._runtime.broadcast(lambda shard: counts.append(len(shard.names())))
        return sum(counts)

    def _shard_of(self, name: str) -> ActiveShard[Shard]:
        check_transactional_id(name)
        return self._runtime.shard_of(name)

    async def _ask(
        self,
        active: ActiveShard[Shard],
        name: str,
        event: Callable[[Shard, int | None], _T],
        deadline: float,
        may_be_stale: Callable[[_T], bool] = lambda _: False,
    ) -> _T:
        """The event is given a new producer id once it has asked for one."""
        fresh_id: int | None = None

        def attempt(shard: Shard) -> tuple[_T | Fault | NeedsProducerId, bool]:
            try:
                return event(shard, fresh_id), shard.has_records
            except (Fault, NeedsProducerId) as obstacle:
                return obstacle, shard.has_records

        while True:
            answer, is_stored = await active.decide(attempt, deadline)
            if isinstance(answer, NeedsProducerId):
                fresh_id = await self._node.admin.new_producer_id(deadline)
            elif not isinstance(answer, Busy):
                break
            elif not await self._await_markers(active, name, deadline):
                raise answer
        if is_stored or (not isinstance(answer, Fault) and may_be_stale(answer)):
            await active.await_replication(deadline)
        else:
            await active.ask(lambda _: None, deadline, newest=True)
        if isinstance(answer, Fault):
            raise answer
        return answer

    async def _await_markers(self, active: ActiveShard[Shard], name: str, deadline: float) -> bool:
        """Until the id's ending transaction, if any, has reached all its participants. False if it has not."""
        ending = active.peek(lambda shard: shard.ending_of(name))
        while ending is not None and active.peek(lambda shard: shard.ending_of(name)) == ending:
            seconds = deadline - _REPLY_SECONDS - self._now()
            if seconds < _REPLY_SECONDS or active.failure is not None:
                return False
            await active.await_change(name, seconds)
        return True
