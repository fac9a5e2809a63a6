"""What only the cluster's own nodes may do: send control messages, copy logs, and play their part in transactions.

The check is made once for a stream, which ends with its login if the cluster secret is withdrawn.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

import structlog

from skidway.broker.node.follower_sessions import OwedReply
from skidway.broker.node.node import Node
from skidway.broker.node.rpc import Method, Reply, Request
from skidway.broker.node.waiting import Signal, StreamTasks
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.peers.checks import objection
from skidway.broker.replication.positions import WINDOW
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.security.caller import Caller
from skidway.internal.v1.peer_pb2 import LinkRequest
from skidway.v1.replication_pb2 import ReplicateRequest
from skidway.wire.errors import Code, Fault

_COMPLAINT_SECONDS = 30.0

log = structlog.get_logger()


class NodeOperations:
    def __init__(self, node: Node, authorizer: Authorizer) -> None:
        self._node = node
        self._authorizer = authorizer
        self._quiet_until = float("-inf")

    async def link(self, caller: Caller, messages: AsyncIterator[LinkRequest]) -> None:
        self._authorizer.check_member(caller, "Link")
        async for message in messages:
            if (reason := objection(message)) is None:
                self._node.receive(message)
            elif self._node.env.now() >= self._quiet_until:
                self._quiet_until = self._node.env.now() + _COMPLAINT_SECONDS
                log.error(
                    "dropping a malformed message", sender=message.sender, source=caller.origin.host, reason=reason
                )

    async def for_transaction(
        self, caller: Caller, method: Method[Request, Reply], request: Request, deadline: float
    ) -> Reply:
        self._authorizer.check_member(caller, method.name)
        return await self._node.transactions.peers.answer(method, request, deadline)

    async def replicate(
        self,
        caller: Caller,
        requests: AsyncIterator[ReplicateRequest],
        write: Callable[[ReplicateReply], Awaitable[None]],
    ) -> None:
        """Writes one reply for each request, in order. A request counts at once, even while an earlier one waits."""
        self._authorizer.check_member(caller, "Replicate")
        sessions = self._node.replicas.follower_sessions
        owed: deque[OwedReply | None] = deque()
        latest: dict[int, OwedReply] = {}
        changed, has_ended = Signal(), False

        async def answer() -> None:
            while owed or not has_ended:
                if owed:
                    await write(await sessions.answer(owed.popleft()))
                else:
                    await changed.wait(math.inf)

        async with StreamTasks() as tasks:
            tasks.create_task(answer())
            async for request in requests:
                if len(owed) >= WINDOW:
                    raise Fault(Code.LIMIT_EXCEEDED, f"more than {WINDOW} requests are unanswered: wait for a reply")
                owed.append(reply := await self._node.accept_replicate(request))
                if reply is not None:
                    latest[request.follower] = reply
                changed.notify()
            for reply in latest.values():
                reply.expect_no_more_requests()
            has_ended = True
            changed.notify()
