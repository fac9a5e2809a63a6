"""The routes of the HTTP port. Only the two probes are open to callers who have not logged in.

`/api/NAME` runs the same operation as the RPC of that name, with its messages as JSON. All of them only read.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import resources
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from skidway.broker.config import Address
from skidway.broker.console.http import HttpServer, Request, Response
from skidway.broker.operations import Caller, Operations, Origin
from skidway.v1 import admin_pb2, broker_pb2
from skidway.wire.errors import Code, Fault
from skidway.wire.hosts import is_loopback

_CALL_SECONDS = 5.0
_GRACE_SECONDS = 0.1
_DECODED_EXPANSION = 8  # A message of small records takes about this many times its encoded size.
_JSON = "application/json"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.INVALID_TOPIC: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.UNKNOWN_TOPIC: 404,
    Code.UNKNOWN_PARTITION: 404,
    Code.UNKNOWN_GROUP: 404,
    Code.OFFSET_OUT_OF_RANGE: 416,
    Code.LOG_TRUNCATED: 416,
}

_Operation = Callable[[Caller, Any, float], Awaitable[Message]]


class ConsoleServer:
    def __init__(self, operations: Operations) -> None:
        self.calls: dict[str, tuple[type[Message], _Operation]] = {
            "DescribeCluster": (admin_pb2.DescribeClusterRequest, operations.cluster.describe),
            "ListMoves": (admin_pb2.ListMovesRequest, operations.cluster.list_moves),
            "ListTopics": (admin_pb2.ListTopicsRequest, operations.topics.list_topics),
            "DescribeTopic": (admin_pb2.DescribeTopicRequest, operations.topics.describe),
            "ListGroups": (admin_pb2.ListGroupsRequest, operations.groups.list_groups),
            "DescribeGroup": (admin_pb2.DescribeGroupRequest, operations.groups.describe),
            "Fetch": (broker_pb2.FetchRequest, operations.records.fetch_records),
            "ListOffsets": (broker_pb2.ListOffsetsRequest, operations.records.list_offsets),
        }
        self.reports: dict[str, Callable[[Caller], Awaitable[Response]]] = {
            "/metrics": self._metrics,
            "/api/traffic": self._traffic,
        }
        self._operations = operations
        self._broker = operations.this_broker
        self._http = HttpServer(self._answer, self._broker.memory)
        self._assets = {entry.name: entry for entry in (resources.files(__package__) / "assets").iterdir()}
        self._local_only = False

    async def start(self, listen: Address) -> None:
        self._local_only = not self._operations.logins.required and is_loopback(listen.host)
        await self._http.start(listen, self._broker.tls.server_context() if self._broker.tls else None)
        self._operations.monitoring.start()

    async def stop(self) -> None:
        await self._http.stop()

    async def _answer(self, request: Request) -> Response:
        if request.path == "/healthz":
            return Response(200, b"alive\n")
        if request.path == "/readyz":
            reason = self._broker.why_not_in_sync()
            return Response(503, f"not ready: {reason}\n".encode()) if reason else Response(200, b"ready\n")
        # A web page can point its own name at 127.0.0.1, and would then be allowed to read an open console.
        if self._local_only and not is_loopback(request.host.removesuffix(":" + request.host.rpartition(":")[2])):
            return _error(403, "this console listens on loopback: open it as localhost or 127.0.0.1")
        logins = self._operations.logins
        try:
            caller = logins.admit(
                await logins.verify_header(request.authorization), Origin("http", request.client_host)
            )
            return await self._route(caller, request)
        except Fault as fault:
            return _error(_STATUSES.get(fault.code, 503), fault.message)

    async def _route(self, caller: Caller, request: Request) -> Response:
        if request.path in self.reports:
            return await self.reports[request.path](caller)
        folder, _, name = request.path.rpartition("/")
        if folder == "/api" and name in self.calls:
            return await self._call(caller, name, request.query.get("request", "{}"))
        name = name or "index.html"
        if not folder and name in self._assets:
            return Response(200, self._assets[name].read_bytes(), f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8")
        return _error(404, "there is no such page: try /, /metrics, /healthz or /readyz")

    async def _metrics(self, caller: Caller) -> Response:
        text = await self._operations.monitoring.metrics(caller)
        return Response(200, text, "text/plain; version=0.0.4; charset=utf-8")

    async def _traffic(self, caller: Caller) -> Response:
        rates = self._operations.monitoring.throughput(caller)
        return Response(200, json.dumps({"node": self._broker.config.node_id, "rates": rates}).encode(), _JSON)

    async def _call(self, caller: Caller, name: str, text: str) -> Response:
        request_type, operation = self.calls[name]
        try:
            request = json_format.Parse(text, request_type())
        except (json_format.ParseError, TypeError) as error:
            return _error(400, f"the request is not the JSON form of {name}Request: {error}")
        began, failure = self._broker.now(), None
        try:
            async with asyncio.timeout(_CALL_SECONDS + _GRACE_SECONDS):
                reply = await operation(caller, request, began + _CALL_SECONDS)
        except TimeoutError:
            failure = Fault(Code.TIMED_OUT, f"{name} took over {_CALL_SECONDS:.0f} s: see `skidway cluster status`")
            raise failure from None
        except Fault as fault:
            failure = fault
            raise
        finally:
            self._broker.count_request(name, self._broker.now() - began, failure)
        with self._broker.memory.replies.reserve(_DECODED_EXPANSION * reply.ByteSize()):
            return Response(200, await self._broker.compute(partial(_as_json, reply)), _JSON)


def _as_json(reply: Message) -> bytes:
    """Not with `json.dumps`, whose encoder in C keeps the interpreter's lock until it has done the whole reply."""
    fields = json_format.MessageToDict(reply, always_print_fields_with_no_presence=True)
    return "".join(json.JSONEncoder().iterencode(fields)).encode()


def _error(status: int, message: str) -> Response:
    return Response(status, json.dumps({"error": message}).encode(), _JSON)
