"""Gets a call to its group's coordinator, in one hop, and waits out a change of coordinator."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import grpc

from skidway.broker.grpc_api.calls import fault_in
from skidway.broker.grpc_api.router import Router
from skidway.broker.node.node import Node
from skidway.wire.errors import Code, Fault

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.1
_RECHECK_SECONDS = 0.25


class Forwardable(Protocol):
    leader_only: bool


_Response = TypeVar("_Response")
_Method = Callable[[grpc.aio.Channel], Any]


class Forwarder:
    def __init__(self, node: Node, router: Router) -> None:
        self._node = node
        self._router = router

    async def call(
        self,
        group: str,
        request: Forwardable,
        deadline: float,
        here: Callable[[], Awaitable[_Response]],
        there: _Method,
        *,
        repeatable: bool = True,
    ) -> _Response:
        """Runs `here` if this node coordinates the group, and otherwise sends `request` to the stub method `there`.

        A call that is not `repeatable` is never tried again once it may have taken effect.
        """
        if request.leader_only:
            return await here()

        async def attempt() -> _Response:
            coordinator = await self._node.groups.find_coordinator(group, deadline)
            if coordinator == self._node.node_id:
                return await here()

            async def replaced() -> bool:
                return await self._node.groups.find_coordinator(group, deadline) != coordinator

            response: _Response = await self.send(coordinator, request, deadline, there, replaced)
            return response

        return await self.retry(attempt, deadline, repeatable=repeatable)

    async def retry(
        self, attempt: Callable[[], Awaitable[_Response]], deadline: float, *, repeatable: bool = True
    ) -> _Response:
        pause, doubt = _FIRST_PAUSE, False
        while True:
            try:
                return await attempt()
            except Fault as fault:
                doubt = doubt or fault.code.outcome_unknown
                if not fault.code.retriable or (doubt and not repeatable):
                    raise
                if self._node.env.now() + 2 * pause >= deadline:
                    if doubt and not fault.code.outcome_unknown:
                        raise Fault(Code.TIMED_OUT, f"{fault}; an earlier try may have taken effect") from None
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def send(
        self,
        node_id: int,
        request: Forwardable,
        deadline: float,
        there: _Method,
        give_up: Callable[[], Awaitable[bool]],
    ) -> Any:
        """One call to another broker. A frozen one never answers, so `give_up` is asked now and then."""
        forwarded = copy.copy(request)
        forwarded.leader_only = True
        lost = Fault(Code.OUTCOME_UNKNOWN, f"the group's coordinator, node {node_id}, does not answer: try again")
        try:
            call = there(self._router.channel(node_id))(forwarded, timeout=deadline - self._node.env.now())
        except grpc.aio.UsageError:
            raise lost from None
        reply = asyncio.ensure_future(call)
        reply.add_done_callback(retrieve)
        try:
            while not (await asyncio.wait([reply], timeout=_RECHECK_SECONDS))[0]:
                try:
                    if await give_up():
                        raise lost
                except Fault:
                    raise lost from None
            if reply.cancelled():  # Its channel was closed.
                raise lost
            return reply.result()
        except grpc.aio.AioRpcError as error:
            raise fault_in(error) or lost from None
        finally:
            call.cancel()
            reply.cancel()


def retrieve(done: asyncio.Future[Any]) -> None:
    """Keeps asyncio from logging the failure of work whose result is no longer wanted."""
    if not done.cancelled():
        done.exception()
