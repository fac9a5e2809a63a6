"""What coordinators and participants ask of each other, and how a node answers. Every request is safe to repeat."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from skidway.broker.node.rpc import Method, Reply, Request
from skidway.coordinator.groups import Offset, Verification
from skidway.coordinator.groups.pending import AlreadyEnded
from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.transactions import Outcome, Participant, Protocol, Transaction, Verified, records
from skidway.internal.v1 import transaction_peer_pb2 as pb
from skidway.v1.group_pb2 import CommitRequest
from skidway.wire.errors import Code, Fault

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

TRY_SECONDS = 2.0
"""A frozen node never answers, so after this long the metadata is asked again who has its role."""

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.1


def _method(name: str, request: type[Request], decode: Callable[[bytes], Reply]) -> Method[Request, Reply]:
    return Method("TransactionPeerService", name, request, decode, "skidway.internal.v1")


VERIFY = _method("Verify", pb.VerifyRequest, pb.VerifyResponse.FromString)
WRITE_MARKERS = _method("WriteMarkers", pb.WriteMarkersRequest, pb.WriteMarkersResponse.FromString)
STAGE_OFFSETS = _method("StageOffsets", pb.StageOffsetsRequest, pb.StageOffsetsResponse.FromString)
FIND_OWNERS = _method("FindOwners", pb.FindOwnersRequest, pb.FindOwnersResponse.FromString)


class TransactionPeers:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._answers: dict[Method[Any, Any], Callable[[Any, float], Awaitable[Any]]] = {
            VERIFY: self._verify,
            WRITE_MARKERS: self._write_markers,
            STAGE_OFFSETS: self._stage_offsets,
            FIND_OWNERS: self._find_owners,
        }

    # Asking.

    async def verify(
        self, transaction: Transaction, participants: frozenset[Participant], protocol: Protocol, deadline: float
    ) -> Verified:
        """Under V2 that enlists them."""
        request = pb.VerifyRequest(
            transaction=records.transaction_message(transaction),
            participants=records.participants_message(participants),
            enlist=protocol is Protocol.V2,
        )
        find = self._node.transactions.coordinator.find
        response = await self._ask_coordinator(find, transaction.transactional_id, VERIFY, request, deadline)
        return Verified(response.number, records.participants_from(response.strangers))

    async def stage_offsets(
        self, transaction: Transaction, number: int, commit: CommitRequest, deadline: float
    ) -> None:
        request = pb.StageOffsetsRequest(
            transaction=records.transaction_message(transaction), commit=commit, number=number
        )
        await self._ask_coordinator(self._node.groups.find_coordinator, commit.group, STAGE_OFFSETS, request, deadline)

    async def write_markers(
        self, node_id: int, outcome: Outcome, participants: Sequence[Participant]
    ) -> tuple[frozenset[Participant], Fault | None]:
        """One try. Returns those that have replicated the outcome, and why another has not."""
        request = pb.WriteMarkersRequest(
            outcome=records.outcome_message(outcome), participants=records.participants_message(participants)
        )
        try:
            response = await self._ask(node_id, WRITE_MARKERS, request, self._node.env.now() + TRY_SECONDS)
        except Fault as fault:
            return frozenset(), fault
        error = Fault.from_proto(response.error) if response.HasField("error") else None
        return records.participants_from(response.done), error

    async def find_owners(self, waiting: Sequence[tuple[int, Participant]], deadline: float) -> list[str]:
        """For each producer's participant, the transactional id that will end it. Empty if there is certainly none."""
        request = pb.FindOwnersRequest(
            waiting=[pb.Waiting(producer_id=producer_id, **each._asdict()) for producer_id, each in waiting]
        )

        async def attempt(deadline: float) -> list[str]:
            partitions = self._node.image.topic(TRANSACTIONS_TOPIC).partitions
            owners, missing = [""] * len(waiting), {partition.index for partition in partitions}
            for leader in sorted({p.leader for p in partitions if p.leader is not None}):
                response = await self._ask(leader, FIND_OWNERS, request, deadline)
                owners = [known or told for known, told in zip(owners, response.transactional_ids, strict=True)]
                missing.difference_update(response.transactions_partitions)
            if missing:
                raise Fault(
                    Code.COORDINATOR_LOADING,
                    f"partitions {sorted(missing)} of {TRANSACTIONS_TOPIC} have no coordinator: try again, and see "
                    "`skidway cluster status` if this lasts",
                )
            return owners

        return await self._retry(attempt, deadline)

    async def _ask_coordinator(
        self,
        find: Callable[[str, float], Awaitable[int]],
        key: str,
        method: Method[Request, Reply],
        request: Request,
        deadline: float,
    ) -> Reply:
        async def attempt(deadline: float) -> Reply:
            return await self._ask(await find(key, deadline), method, request, deadline)

        return await self._retry(attempt, deadline)

    async def _retry(self, attempt: Callable[[float], Awaitable[Reply]], deadline: float) -> Reply:
        now, pause = self._node.env.now, _FIRST_PAUSE
        while True:
            try:
                return await attempt(min(deadline, now() + TRY_SECONDS))
            except Fault as fault:
                if not fault.code.retriable or now() + 2 * pause >= deadline or self._node.membership.is_cut_off:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _ask(self, node_id: int, method: Method[Request, Reply], request: Request, deadline: float) -> Reply:
        node = self._node
        if node_id == node.node_id:
            return await self.answer(method, request, deadline)
        try:
            return await node.env.network.call(node.membership.peers.address_of(node_id), method, request, deadline)
        except ConnectionError:
            raise Fault(Code.OUTCOME_UNKNOWN, f"node {node_id} gave no answer: try again") from None

    # Answering.

    def serves(self, method: Method[Any, Any]) -> bool:
        return method in self._answers

    async def answer(self, method: Method[Request, Reply], request: Request, deadline: float) -> Reply:
        reply: Reply = await self._answers[method](request, deadline)
        return reply

    async def _verify(self, request: pb.VerifyRequest, deadline: float) -> pb.VerifyResponse:
        coordinator = self._node.transactions.coordinator
        asked = records.transaction_from(request.transaction), records.participants_from(request.participants)
        verified = await (coordinator.enlist if request.enlist else coordinator.verify)(*asked, deadline)
        return pb.VerifyResponse(number=verified.number, strangers=records.participants_message(verified.strangers))

    async def _write_markers(self, request: pb.WriteMarkersRequest, deadline: float) -> pb.WriteMarkersResponse:
        done, fault = await self._node.transactions.participants.write_markers(
            records.outcome_from(request.outcome), sorted(records.participants_from(request.participants)), deadline
        )
        error = None if fault is None else fault.to_proto()
        return pb.WriteMarkersResponse(done=records.participants_message(done), error=error)

    async def _stage_offsets(self, request: pb.StageOffsetsRequest, deadline: float) -> pb.StageOffsetsResponse:
        commit = request.commit
        transaction = Verification(request.transaction.producer_id, request.transaction.epoch, request.number)
        offsets = [Offset(o.topic, o.partition, o.offset, o.topic_id, o.metadata) for o in commit.offsets]
        try:
            await self._node.groups.stage(
                transaction, commit.group, commit.member_id, commit.member_epoch, offsets, deadline
            )
        except AlreadyEnded as ended:  # A repeat would carry the same number.
            raise Fault(Code.INVALID_TRANSACTION_STATE, ended.message) from None
        return pb.StageOffsetsResponse()

    async def _find_owners(self, request: pb.FindOwnersRequest, deadline: float) -> pb.FindOwnersResponse:
        waiting = [(w.producer_id, Participant(w.topic_id, w.partition, w.group)) for w in request.waiting]
        owners, covered = await self._node.transactions.coordinator.owners(waiting, deadline)
        names = [owners.get(place, "") for place in range(len(waiting))]
        return pb.FindOwnersResponse(transactional_ids=names, transactions_partitions=covered)
