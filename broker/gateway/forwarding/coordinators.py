"""Gets a request to its group's coordinator, and waits out a change of coordinator.

A caller is never told that nothing was done if any of the tries may have taken effect.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any

from skidway.broker.node.node import Node
from skidway.broker.node.rpc import Method, Reply
from skidway.broker.node.waiting import start_optional
from skidway.wire.errors import Code, Fault

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.1
_RECHECK_SECONDS = 0.25


class CoordinatorRouter:
    """Its requests are messages that have a `leader_only` field."""

    def __init__(self, node: Node) -> None:
        self._node = node

    async def route(
        self,
        group: str,
        method: Method[Any, Reply],
        request: Any,
        deadline: float,
        answer_here: Callable[[], Awaitable[Reply]],
        *,
        repeatable: bool = True,
    ) -> Reply:
        """Runs `answer_here` if this node coordinates the group, and otherwise forwards the request.

        A request that is not `repeatable` is never tried again once it may have taken effect.
        """
        if request.leader_only:
            return await answer_here()

        async def attempt() -> Reply:
            coordinator = await self._node.groups.find_coordinator(group, deadline)
            if coordinator == self._node.node_id:
                return await answer_here()

            async def is_replaced() -> bool:
                return await self._node.groups.find_coordinator(group, deadline) != coordinator

            return await self.forward(coordinator, method, request, deadline, is_replaced)

        return await self.retry(attempt, deadline, repeatable=repeatable)

    async def retry(
        self, attempt: Callable[[], Awaitable[Reply]], deadline: float, *, repeatable: bool = True
    ) -> Reply:
        pause, in_doubt = _FIRST_PAUSE, False
        while True:
            try:
                return await attempt()
            except Fault as fault:
                in_doubt = in_doubt or fault.code.outcome_unknown
                if not fault.code.retriable or (in_doubt and not repeatable):
                    raise
                # A node that is cut off will hear of no new coordinator, so its caller should try another node.
                if self._node.env.now() + 2 * pause >= deadline or self._node.membership.is_cut_off:
                    if in_doubt and not fault.code.outcome_unknown:
                        raise Fault(Code.TIMED_OUT, f"{fault}; an earlier try may have taken effect") from None
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def forward(
        self,
        node_id: int,
        method: Method[Any, Reply],
        request: Any,
        deadline: float,
        give_up: Callable[[], Awaitable[bool]],
    ) -> Reply:
        """One call to another broker. A frozen one never answers, so `give_up` is asked now and then."""
        forwarded = copy.copy(request)
        forwarded.leader_only = True
        lost = Fault(Code.OUTCOME_UNKNOWN, f"the group's coordinator, node {node_id}, does not answer: try again")
        address = self._node.membership.peers.address_of(node_id)
        reply = start_optional(self._node.env.network.call(address, method, forwarded, deadline))
        try:
            while not (await asyncio.wait([reply], timeout=_RECHECK_SECONDS))[0]:
                try:
                    if await give_up() or self._is_out_of_reach(node_id):
                        raise lost
                except Fault:
                    raise lost from None
            return reply.result()
        except ConnectionError:
            raise lost from None
        finally:
            reply.cancel()

    def _is_out_of_reach(self, node_id: int) -> bool:
        membership = self._node.membership
        return membership.is_cut_off and membership.peers.sessions.is_silent(node_id, self._node.env.now())
