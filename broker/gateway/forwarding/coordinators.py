"""Gets a request to the coordinator of its key, such as a group, and waits out a change of coordinator.

A caller is never told that nothing was done if any of the tries may have taken effect.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any

from skidway.broker.gateway.forwarding.leaders import is_fenced
from skidway.broker.node.node import Node
from skidway.broker.node.rpc import Method, Reply
from skidway.broker.node.waiting import start_optional
from skidway.wire.errors import Code, Fault

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.1
_RECHECK_SECONDS = 0.25


class CoordinatorRouter:
    """Its requests are messages that have a `leader_only` field."""

    def __init__(
        self,
        node: Node,
        topic: str,
        noun: str,
        find_coordinator: Callable[[str, float], Awaitable[int]],
        inconclusive: Collection[Code] = (),
    ) -> None:
        """`topic` holds the state, and `noun` is what a key names.

        A refusal with one of the `inconclusive` codes is marked as in doubt if an earlier try may have taken effect.
        """
        self._node = node
        self._topic = topic
        self._noun = noun
        self._find_coordinator = find_coordinator
        self._inconclusive = inconclusive

    async def route(
        self,
        key: str,
        method: Method[Any, Reply],
        request: Any,
        deadline: float,
        answer_here: Callable[[], Awaitable[Reply]],
        *,
        repeatable: bool = True,
    ) -> Reply:
        """Runs `answer_here` if this node coordinates the key, and otherwise forwards the request.

        A request that is not `repeatable` is never tried again once it may have taken effect.
        """
        if request.leader_only:
            return await answer_here()

        async def attempt() -> Reply:
            coordinator = await self._find_coordinator(key, deadline)
            if coordinator == self._node.node_id:
                return await answer_here()

            async def is_replaced() -> bool:
                return await self._find_coordinator(key, deadline) != coordinator

            return await self.forward(coordinator, method, request, deadline, is_replaced)

        return await self.retry(attempt, deadline, repeatable=repeatable)

    async def ask_all(
        self,
        method: Method[Any, Reply],
        request: Any,
        deadline: float,
        answer_here: Callable[[], Awaitable[Reply]],
        covered: Callable[[Reply], Iterable[int]],
    ) -> list[Reply]:
        """An answer from each coordinator. `covered` names the partitions of the state topic that one speaks for."""

        async def attempt() -> list[Reply]:
            topic = self._node.image.topics.get(self._topic)
            partitions = () if topic is None else topic.partitions
            replies = []
            for leader in sorted({p.leader for p in partitions if p.leader is not None}):
                if leader == self._node.node_id:
                    replies.append(await answer_here())
                else:
                    give_up = partial(self._is_fenced, leader)
                    replies.append(await self.forward(leader, method, request, deadline, give_up))
            if missing := {p.index for p in partitions}.difference(*map(covered, replies)):
                raise Fault(
                    Code.COORDINATOR_LOADING,
                    f"the {self._noun}s in partitions {sorted(missing)} of {self._topic} have no coordinator: "
                    "try again, and see `skidway cluster status` if this lasts",
                )
            return replies

        return await self.retry(attempt, deadline)

    async def retry(
        self, attempt: Callable[[], Awaitable[Reply]], deadline: float, *, repeatable: bool = True
    ) -> Reply:
        pause, in_doubt = _FIRST_PAUSE, False
        while True:
            try:
                return await attempt()
            except Fault as fault:
                in_doubt = in_doubt or fault.code.outcome_unknown
                if in_doubt and fault.code in self._inconclusive:
                    message = f"{fault}; an earlier try may have taken effect"
                    raise Fault(fault.code, message, outcome_unknown=True) from None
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
        lost = Fault(Code.OUTCOME_UNKNOWN, f"the {self._noun}'s coordinator, node {node_id}, gave no answer: try again")
        address = self._node.membership.peers.address_of(node_id)
        reply = start_optional(self._node.env.network.call(address, method, forwarded, deadline))
        try:
            while not (await asyncio.wait([reply], timeout=_RECHECK_SECONDS))[0]:
                try:
                    if await give_up() or self.is_out_of_reach(node_id):
                        raise lost
                except Fault:
                    raise lost from None
            return reply.result()
        except ConnectionError:
            raise lost from None
        finally:
            reply.cancel()

    async def _is_fenced(self, node_id: int) -> bool:
        return is_fenced(self._node, node_id)

    def is_out_of_reach(self, node_id: int) -> bool:
        membership = self._node.membership
        return membership.is_cut_off and membership.peers.sessions.is_silent(node_id, self._node.env.now())
