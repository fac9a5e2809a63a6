"""Stands before every gRPC handler when `--auth` is on. No request is read until its caller is known."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from skidway.broker.grpc_api.access_rules import OPEN_SERVICES, RULES, Call, Rule, members_only
from skidway.broker.grpc_api.calls import Context, abort, deadline_of
from skidway.broker.node.node import Node
from skidway.broker.security.guard import Caller, Guard, Method
from skidway.wire.errors import Fault

_Handler = Any
_Behaviour = Callable[[Any, Any], Awaitable[Any]]


class AccessInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, node: Node, guard: Guard) -> None:
        self._node = node
        self._guard = guard

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[_Handler]], details: grpc.HandlerCallDetails
    ) -> _Handler:
        handler, path = await continuation(details), details.method
        if handler is None or path.split("/")[1] in OPEN_SERVICES:
            return handler
        header = next((value for key, value in details.invocation_metadata or () if key == "authorization"), None)
        try:
            caller = await self._guard.authenticate(header if isinstance(header, str) else None)
        except Fault as fault:
            return _refusing(fault)
        if caller.method is Method.MEMBER:
            if not handler.request_streaming:
                return handler
            rule: type[Rule] = _Anything
        elif path in RULES:
            rule = RULES[path]
        else:
            return _refusing(self._guard.refused(members_only(path), user=caller.name))
        kind = "_".join("stream" if s else "unary" for s in (handler.request_streaming, handler.response_streaming))
        run = self._unary if kind == "unary_unary" else self._stream
        behaviour = partial(run, getattr(handler, kind), rule, caller)
        make = getattr(grpc, f"{kind}_rpc_method_handler")
        return make(behaviour, handler.request_deserializer, handler.response_serializer)

    async def _unary(self, inner: _Behaviour, kind: type[Rule], caller: Caller, request: Any, context: Context) -> Any:
        rule = kind(Call(self._node, self._guard, caller, partial(deadline_of, context)))
        try:
            if isinstance(request, Fault):  # It could not be decoded.
                raise request
            await rule.admit(request)
            response = await inner(request, context)
            rule.screen(response)
        except Fault as fault:
            await abort(context, fault)
        return response

    async def _stream(self, inner: _Behaviour, kind: type[Rule], caller: Caller, given: Any, context: Context) -> Any:
        guard, task = self._guard, asyncio.current_task()
        rule = kind(Call(self._node, guard, caller, partial(deadline_of, context)))
        verdicts: list[Fault] = []

        async def admitted() -> AsyncIterator[Any]:
            async for request in given:
                await guard.confirm(caller)
                await rule.admit(request)
                yield request

        def review() -> None:
            try:
                guard.check_login(caller)
                rule.review()
            except Fault as fault:
                if task is not None and not verdicts:
                    verdicts.append(fault)
                    task.cancel()

        unwatch = guard.watch(review)
        try:
            if hasattr(given, "__aiter__"):
                response = await inner(admitted(), _Screened(context, guard, caller, rule))
            else:
                await rule.admit(given)
                response = await inner(given, _Screened(context, guard, caller, rule))
            if response is not None:
                rule.screen(response)
            return response
        except Fault as fault:
            verdicts.append(fault)
        except asyncio.CancelledError:
            if not verdicts or task is None or task.uncancel():
                raise
        finally:
            unwatch()
        await abort(context, verdicts[0])


class _Anything(Rule):
    async def admit(self, request: Any) -> None:
        """A member's stream is watched only so that it ends if its secret is withdrawn."""


class _Screened:
    """A call's context, whose replies pass the rule."""

    def __init__(self, context: Context, guard: Guard, caller: Caller, rule: Rule) -> None:
        self._context = context
        self._guard = guard
        self._caller = caller
        self._rule = rule

    async def write(self, response: Any) -> None:
        await self._guard.confirm(self._caller)
        self._rule.screen(response)
        await self._context.write(response)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _refusing(fault: Fault) -> _Handler:
    """As a stream, whatever the call is, so that gRPC reads no request for it."""

    async def refuse(requests: object, context: Context) -> None:
        await abort(context, fault)

    return grpc.stream_stream_rpc_method_handler(refuse)
