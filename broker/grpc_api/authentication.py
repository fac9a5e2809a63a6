"""Finds out who is calling, when `--auth` is on. No request is read until that is known.

Permissions are the business of the operations. A handler that this did not reach has an anonymous caller, who may do
nothing.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from skidway.broker.grpc_api.calls import Context, abort, origin_of
from skidway.broker.operations import Caller, Logins
from skidway.wire.errors import Fault

_OPEN_SERVICES = ("grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection")
"""Anyone may call these. Reflection gives out only the proto definitions, which are no secret."""

_Handler = Any
_Behaviour = Callable[[Any, Any], Awaitable[Any]]


class AuthenticationInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, logins: Logins) -> None:
        self._logins = logins

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[_Handler]], details: grpc.HandlerCallDetails
    ) -> _Handler:
        handler = await continuation(details)
        if handler is None or details.method.split("/")[1] in _OPEN_SERVICES:
            return handler
        header = next((value for key, value in details.invocation_metadata or () if key == "authorization"), None)
        verified = await self._logins.verify_header(header if isinstance(header, str) else None)
        if isinstance(verified, Fault):  # As a stream, whatever the call is, so that gRPC reads no request for it.
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, verified))
        kind = "_".join("stream" if s else "unary" for s in (handler.request_streaming, handler.response_streaming))
        run = self._unary if kind == "unary_unary" else self._stream
        return handler._replace(**{kind: partial(run, getattr(handler, kind), verified)})

    async def _refuse(self, failure: Fault, requests: object, context: Context) -> None:
        try:
            self._logins.admit(failure, origin_of(context))
        except Fault as fault:
            await abort(context, fault)

    async def _unary(self, inner: _Behaviour, verified: Caller, request: Any, context: Context) -> Any:
        return await inner(request, _LoggedInContext(context, self._logins, verified))

    async def _stream(self, inner: _Behaviour, verified: Caller, given: Any, context: Context) -> Any:
        logged_in = _LoggedInContext(context, self._logins, verified)

        try:
            with self._logins.while_logged_in(logged_in.caller):
                return await inner(given, logged_in)
        except Fault as fault:
            await abort(context, fault)


class _LoggedInContext:
    """A call's context with its caller, which gives a request or writes a reply only while the login holds."""

    def __init__(self, context: Context, logins: Logins, verified: Caller) -> None:
        self.caller = logins.admit(verified, origin_of(context))
        self._context = context
        self._logins = logins

    async def read(self) -> Any:
        request = await self._context.read()
        if isinstance(request, bytes):
            await self._logins.confirm(self.caller)
        return request

    async def write(self, response: Any) -> None:
        await self._logins.confirm(self.caller)
        await self._context.write(response)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
