"""How much of a node its gRPC clients may take: calls, connections, and memory for requests that wait.

Only the clients' services are counted. The nodes' own streams and health checks pass whatever the clients do, and the
port takes more connections than clients may use, so that a node which restarts still gets in.
"""

from __future__ import annotations

import functools
import resource
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.message import Message

from skidway.broker.grpc_api.calls import Context, abort
from skidway.wire.errors import Code, Fault

MAX_CALLS = 20_000
MAX_CONNECTIONS = 10_000
"""Those with a call in progress."""
MAX_HELD_BYTES = 256 * 1024 * 1024
"""Of unary requests not yet answered. A stream needs no such count, as it is simply not read."""
IDLE_SECONDS = 120
HANDSHAKE_SECONDS = 10

_Method = Callable[[Any, Context], Awaitable[Any]]


class Capacity:
    def __init__(self, node_id: int) -> None:
        self._node_id = node_id
        # The Kafka port may take half of the process's files, and the logs a quarter.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = MAX_CONNECTIONS if files < 0 else min(MAX_CONNECTIONS, files // 6)
        self._calls_by_connection: Counter[str] = Counter()
        self._calls = 0
        self._held_bytes = 0

    @property
    def server_options(self) -> tuple[tuple[str, int], ...]:
        # No limit on one connection's streams: gRPC's clients queue in silence at that one, and forwarded calls would
        # hold up replication, whose connection they share.
        return (
            ("grpc.max_allowed_incoming_connections", self._max_connections + max(16, self._max_connections // 5)),
            ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
            ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
            # gRPC's own queue of new calls cancels at random from 1,000 on, those of other nodes too.
            ("grpc.server.max_pending_requests", 2 * MAX_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_CALLS),
        )

    def limit(self, servicer: object) -> object:
        """The servicer, with each of its calls counted."""
        return _Wrapped(servicer, self._counted)

    def _counted(self, method: _Method) -> _Method:
        @functools.wraps(method)
        async def counted(request: Any, context: Context) -> Any:
            if isinstance(request, Fault):  # It could not be decoded.
                await abort(context, request)
            connection = context.peer()
            size = request.ByteSize() if isinstance(request, Message) else 0
            if excess := self._excess(connection, size):
                await abort(context, Fault(Code.LIMIT_EXCEEDED, f"node {self._node_id} is at its limit of {excess}"))
            self._calls += 1
            self._held_bytes += size
            self._calls_by_connection[connection] += 1
            try:
                return await method(request, context)
            finally:
                self._calls -= 1
                self._held_bytes -= size
                self._calls_by_connection[connection] -= 1
                if not self._calls_by_connection[connection]:
                    del self._calls_by_connection[connection]

        return counted

    def _excess(self, connection: str, size: int) -> str:
        if self._calls >= MAX_CALLS:
            return f"{MAX_CALLS} calls in progress: make fewer at once, or add brokers"
        if connection not in self._calls_by_connection and len(self._calls_by_connection) >= self._max_connections:
            remedy = "add brokers" if self._max_connections == MAX_CONNECTIONS else "raise its `ulimit -Hn`"
            return f"{self._max_connections} busy connections: share clients, or {remedy}"
        # Small requests pass, so that large writes which are stuck do not take heartbeats and commits with them.
        if self._held_bytes + size > MAX_HELD_BYTES and size > MAX_HELD_BYTES // MAX_CALLS:
            return f"{MAX_HELD_BYTES >> 20} MiB of requests in progress: wait for answers before sending more"
        return ""


class _Wrapped:
    def __init__(self, servicer: object, wrap: Callable[[_Method], _Method]) -> None:
        self._servicer = servicer
        self._wrap = wrap

    def __getattr__(self, name: str) -> _Method:
        return self._wrap(getattr(self._servicer, name))
