"""Transactions, through any broker: a call is checked here, and then goes to the node that has the role.

Write on a transactional id covers nothing else: records need write on their topics, and offsets what a commit needs.
Replies leave out the ids, topics and groups that the caller may not see.
"""

from __future__ import annotations

from contextlib import ExitStack

from skidway.broker.gateway import Gateway
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.parts import check_count, keep_only
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.v1 import transaction_pb2 as pb


class TransactionOperations:
    def __init__(self, gateway: Gateway, authorizer: Authorizer, audit: AuditLog) -> None:
        self._requests = gateway.transactions
        self._authorizer = authorizer
        self._audit = audit

    async def init(
        self, caller: Caller, request: pb.InitTransactionsRequest, deadline: float
    ) -> pb.InitTransactionsResponse:
        self._authorizer.check(caller, Action.WRITE, Resource.TRANSACTIONAL_ID, request.transactional_id)
        return await self._requests.init(request, deadline)

    async def commit(
        self, caller: Caller, request: pb.CommitTransactionRequest, deadline: float
    ) -> pb.CommitTransactionResponse:
        self._authorizer.check(caller, Action.WRITE, Resource.TRANSACTIONAL_ID, request.transaction.transactional_id)
        check_count(len(request.commits), "commits")
        check_count(sum(len(commit.offsets) for commit in request.commits), "offsets")
        for commit in request.commits:
            self._authorizer.check(caller, Action.READ, Resource.GROUP, commit.group)
            await self._authorizer.check_topics(caller, Action.READ, (offset.topic for offset in commit.offsets))
        with ExitStack() as audited:
            for commit in request.commits:
                if commit.offsets and not commit.member_id:
                    audited.enter_context(self._audit.outside_commit(caller, commit.group, commit.offsets))
            return await self._requests.commit(request, deadline)

    async def abort(
        self, caller: Caller, request: pb.AbortTransactionRequest, deadline: float
    ) -> pb.AbortTransactionResponse:
        self._authorizer.check(caller, Action.WRITE, Resource.TRANSACTIONAL_ID, request.transaction.transactional_id)
        return await self._requests.abort(request, deadline)

    async def list_ids(
        self, caller: Caller, request: pb.ListTransactionsRequest, deadline: float
    ) -> pb.ListTransactionsResponse:
        """Every user may ask, and gets the ids that it may see."""
        response = await self._requests.list_ids(request, deadline)
        keep_only(response.transactions, lambda each: self._sees_id(caller, each.transaction.transactional_id))
        return response

    async def describe(
        self, caller: Caller, request: pb.DescribeTransactionRequest, deadline: float
    ) -> pb.DescribeTransactionResponse:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.TRANSACTIONAL_ID, request.transactional_id)
        response = await self._requests.describe(request, deadline)
        keep_only(response.participants, lambda participant: self._sees(caller, participant))
        return response

    async def list_open(
        self, caller: Caller, request: pb.ListOpenTransactionsRequest, deadline: float
    ) -> pb.ListOpenTransactionsResponse:
        if request.topic:
            self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, request.topic)
        response = await self._requests.list_open(request, deadline)
        keep_only(response.transactions, lambda each: self._sees(caller, each.participant))
        for each in response.transactions:
            if not self._sees_id(caller, each.transactional_id):
                each.ClearField("transactional_id")
        return response

    async def force_abort(
        self, caller: Caller, request: pb.ForceAbortRequest, deadline: float
    ) -> pb.ForceAbortResponse:
        details: dict[str, object]
        if request.HasField("hanging"):
            named = request.hanging.participant
            self._authorizer.check(caller, Action.ADMIN, *_resource_of(named))
            where = {"group": named.group} if named.group else {"topic": named.topic, "partition": named.partition}
            details = {**where, "producer_id": request.hanging.producer_id}
        else:
            name = request.transaction.transactional_id
            self._authorizer.check(caller, Action.ADMIN, Resource.TRANSACTIONAL_ID, name)
            details = {"transactional_id": name}
        with self._audit.change(caller, "abort transaction") as change:
            change.details.update(details)
            response = await self._requests.force_abort(request, deadline)
            change.is_real = response.aborted
        return response

    def _sees_id(self, caller: Caller, transactional_id: str) -> bool:
        return self._authorizer.allows(caller, Action.DESCRIBE, Resource.TRANSACTIONAL_ID, transactional_id)

    def _sees(self, caller: Caller, participant: pb.Participant) -> bool:
        return self._authorizer.allows(caller, Action.DESCRIBE, *_resource_of(participant))


def _resource_of(participant: pb.Participant) -> tuple[Resource, str]:
    return (Resource.GROUP, participant.group) if participant.group else (Resource.TOPIC, participant.topic)
