"""Each request about transactions: answered here if this node has the role, and otherwise forwarded."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from skidway.broker.gateway.forwarding.coordinators import CoordinatorRouter
from skidway.broker.gateway.forwarding.leaders import is_fenced
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced, paced_map
from skidway.broker.node.rpc import Method, Reply, Request
from skidway.broker.node.transactions.participants import Unfinished
from skidway.broker.node.transactions.peers import TRY_SECONDS
from skidway.coordinator.groups import check_group_name
from skidway.coordinator.groups.limits import check_name
from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.coordinator.transactions import (
    DEFAULT_TIMEOUT_MS,
    Participant,
    Protocol,
    TransactionView,
    check_transaction,
)
from skidway.coordinator.transactions.records import transaction_from, transaction_message
from skidway.v1 import transaction_pb2 as pb
from skidway.wire.errors import Code, Fault


def _method(name: str, request: type[Request], decode: Callable[[bytes], Reply]) -> Method[Request, Reply]:
    return Method("TransactionService", name, request, decode)


INIT = _method("InitTransactions", pb.InitTransactionsRequest, pb.InitTransactionsResponse.FromString)
COMMIT = _method("CommitTransaction", pb.CommitTransactionRequest, pb.CommitTransactionResponse.FromString)
ABORT = _method("AbortTransaction", pb.AbortTransactionRequest, pb.AbortTransactionResponse.FromString)
LIST = _method("ListTransactions", pb.ListTransactionsRequest, pb.ListTransactionsResponse.FromString)
DESCRIBE = _method("DescribeTransaction", pb.DescribeTransactionRequest, pb.DescribeTransactionResponse.FromString)
LIST_OPEN = _method("ListOpenTransactions", pb.ListOpenTransactionsRequest, pb.ListOpenTransactionsResponse.FromString)
FORCE_ABORT = _method("ForceAbort", pb.ForceAbortRequest, pb.ForceAbortResponse.FromString)

_INCONCLUSIVE = (Code.PRODUCER_FENCED, Code.UNKNOWN_TRANSACTIONAL_ID)
"""These say nothing of what an earlier try did."""


class TransactionRequests:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._coordinator = node.transactions.coordinator
        self._participants = node.transactions.participants
        self._router = CoordinatorRouter(
            node, TRANSACTIONS_TOPIC, "transactional id", self._coordinator.find, _INCONCLUSIVE
        )
        self._groups = CoordinatorRouter(node, COMMITS_TOPIC, "group", node.groups.find_coordinator)

    async def init(self, request: pb.InitTransactionsRequest, deadline: float) -> pb.InitTransactionsResponse:
        name, timeout_ms = request.transactional_id, request.transaction_timeout_ms or DEFAULT_TIMEOUT_MS
        check_name("request id", request.request_id, required=False)
        if not request.request_id:  # So that this node's own tries cannot fence each other.
            request.request_id = self._node.env.random_id()

        async def here() -> pb.InitTransactionsResponse:
            first = await self._coordinator.init(name, timeout_ms, deadline, request_id=request.request_id)
            return pb.InitTransactionsResponse(transaction=transaction_message(first), coordinator=self._node.node_id)

        return await self._router.route(name, INIT, request, deadline, here)

    async def commit(self, request: pb.CommitTransactionRequest, deadline: float) -> pb.CommitTransactionResponse:
        check_transaction(request.transaction)
        async for commit in paced(request.commits):
            check_group_name(commit.group)

        async def here() -> pb.CommitTransactionResponse:
            after = await self._coordinator.commit(transaction_from(request.transaction), request.commits, deadline)
            return pb.CommitTransactionResponse(next=transaction_message(after), coordinator=self._node.node_id)

        return await self._router.route(request.transaction.transactional_id, COMMIT, request, deadline, here)

    async def abort(self, request: pb.AbortTransactionRequest, deadline: float) -> pb.AbortTransactionResponse:
        check_transaction(request.transaction)

        async def here() -> pb.AbortTransactionResponse:
            after = await self._coordinator.end(transaction_from(request.transaction), False, Protocol.V2, deadline)
            return pb.AbortTransactionResponse(next=transaction_message(after), coordinator=self._node.node_id)

        return await self._router.route(request.transaction.transactional_id, ABORT, request, deadline, here)

    async def list_ids(self, request: pb.ListTransactionsRequest, deadline: float) -> pb.ListTransactionsResponse:
        await self._node.admin.joined(deadline)

        async def here() -> pb.ListTransactionsResponse:
            shards = await self._coordinator.views(deadline, unfinished=request.unfinished)
            summaries = await paced_map(self._summary, chain.from_iterable(shards.values()))
            return pb.ListTransactionsResponse(transactions=summaries, transactions_partitions=list(shards))

        if request.leader_only:
            return await here()
        replies = await self._router.ask_all(LIST, request, deadline, here, lambda r: r.transactions_partitions)
        found = {each.transaction.transactional_id: each for r in replies async for each in paced(r.transactions)}
        return pb.ListTransactionsResponse(transactions=[found[name] for name in sorted(found)])

    async def describe(self, request: pb.DescribeTransactionRequest, deadline: float) -> pb.DescribeTransactionResponse:
        async def here() -> pb.DescribeTransactionResponse:
            view = await self._coordinator.describe(request.transactional_id, deadline)
            named = filter(None, await paced_map(self._participant, view.participants))
            participants = sorted(named, key=lambda each: (each.group, each.topic, each.partition))
            return pb.DescribeTransactionResponse(summary=self._summary(view), participants=participants)

        return await self._router.route(request.transactional_id, DESCRIBE, request, deadline, here)

    async def list_open(
        self, request: pb.ListOpenTransactionsRequest, deadline: float
    ) -> pb.ListOpenTransactionsResponse:
        node = self._node
        await node.admin.joined(deadline)
        topic_id = (await node.admin.find_topic(request.topic, deadline)).id if request.topic else ""
        if TRANSACTIONS_TOPIC not in node.image.topics:  # Brokers of the first release would not know the call.
            return pb.ListOpenTransactionsResponse()
        here = partial(self._open_here, topic_id, deadline)
        if request.leader_only:
            return await here()

        async def ask_all() -> list[pb.ListOpenTransactionsResponse]:
            live = sorted(node.image.live_epochs)
            return [await self._ask_node(each, LIST_OPEN, request, deadline, here) for each in live]

        found = chain.from_iterable(reply.transactions for reply in await self._router.retry(ask_all, deadline))
        return pb.ListOpenTransactionsResponse(transactions=sorted(found, key=lambda each: -each.age_ms))

    async def force_abort(self, request: pb.ForceAbortRequest, deadline: float) -> pb.ForceAbortResponse:
        if request.HasField("hanging"):
            return await self._abort_hanging(request, deadline)
        if not request.HasField("transaction"):
            raise Fault(Code.INVALID_ARGUMENT, "the request names nothing to abort: set `transaction` or `hanging`")
        check_transaction(request.transaction)
        transaction = transaction_from(request.transaction)

        async def here() -> pb.ForceAbortResponse:
            aborted = await self._coordinator.force_abort(transaction, "an operator asked", deadline)
            return pb.ForceAbortResponse(aborted=aborted)

        return await self._router.route(transaction.transactional_id, FORCE_ABORT, request, deadline, here)

    async def _abort_hanging(self, request: pb.ForceAbortRequest, deadline: float) -> pb.ForceAbortResponse:
        node, named = self._node, request.hanging.participant
        if bool(named.group) == bool(named.topic):
            raise Fault(Code.INVALID_ARGUMENT, "say where the transaction hangs: set either `topic` or `group`")
        participant = Participant(group=named.group)
        if named.topic:
            topic = await node.admin.find_topic(named.topic, deadline)
            participant = Participant(topic.id, topic.partition(named.partition).index)
        if TRANSACTIONS_TOPIC not in node.image.topics:
            return pb.ForceAbortResponse()

        async def here() -> pb.ForceAbortResponse:
            aborted = await self._participants.abort_hanging(participant, request.hanging.producer_id, deadline)
            return pb.ForceAbortResponse(aborted=aborted)

        async def ask_leader() -> pb.ForceAbortResponse:
            leader = node.partitions.locate(named.topic, named.partition, participant.topic_id)[1].leader
            return await self._ask_node(
                node.node_id if leader is None else leader, FORCE_ABORT, request, deadline, here
            )

        if named.group:
            return await self._groups.route(named.group, FORCE_ABORT, request, deadline, here)
        return await (here() if request.leader_only else self._router.retry(ask_leader, deadline))

    async def _ask_node(
        self,
        node_id: int,
        method: Method[Any, Reply],
        request: Any,
        deadline: float,
        here: Callable[[], Awaitable[Reply]],
    ) -> Reply:
        async def is_gone() -> bool:
            return is_fenced(self._node, node_id)

        if node_id == self._node.node_id:
            return await here()
        return await self._router.forward(node_id, method, request, deadline, is_gone)

    async def _open_here(self, topic_id: str, deadline: float) -> pb.ListOpenTransactionsResponse:
        found = [each for each in self._participants.unfinished() if topic_id in ("", each.participant.topic_id)]
        owners: Mapping[Unfinished, str | None]
        try:
            owners = await self._participants.with_owners(found, min(deadline, self._node.env.now() + TRY_SECONDS))
        except Fault:  # An operator needs the list most when a coordinator is down.
            owners = dict.fromkeys(found)
        response, now_ms = pb.ListOpenTransactionsResponse(), self._node.env.wall_ms()
        async for each, owner in paced(owners.items()):
            if (participant := self._participant(each.participant)) is not None:
                response.transactions.add(
                    participant=participant,
                    producer_id=each.producer_id,
                    epoch=each.epoch,
                    first_offset=each.first_offset,
                    age_ms=max(0, now_ms - each.opened_ms),
                    transactional_id=owner,
                    hanging=owner == "",
                )
        return response

    def _summary(self, view: TransactionView) -> pb.TransactionSummary:
        return pb.TransactionSummary(
            transaction=transaction_message(view.transaction),
            state=pb.TransactionState.ValueType(view.state),
            transaction_timeout_ms=view.timeout_ms,
            age_ms=view.age_ms,
            coordinator=self._node.node_id,
        )

    def _participant(self, participant: Participant) -> pb.Participant | None:
        """None if its topic has been deleted."""
        if participant.group:
            return pb.Participant(group=participant.group)
        topic = self._node.image.topics_by_id.get(participant.topic_id)
        return None if topic is None else pb.Participant(topic=topic.name, partition=participant.partition)
