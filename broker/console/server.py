"""The routes of the HTTP port. All of them only read.

The probes and the console's own files, which hold nothing of the cluster, are open to callers who have not logged in.
`/api/NAME` runs the same operation as the RPC of that name, with its messages as JSON, or is one of the `Reports`.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import resources
from typing import Any, TypeVar

from google.protobuf.message import Message

from skidway.broker.config import Address
from skidway.broker.console.http import HttpServer, Request, Response
from skidway.broker.console.reports import Report, Reports, as_fields, as_json, decoded_bytes, parse_request, time_in
from skidway.broker.console.sessions import Sessions
from skidway.broker.operations import Caller, Operations, Origin
from skidway.v1 import admin_pb2, broker_pb2, queue_pb2, transaction_pb2
from skidway.wire.errors import Code, Fault
from skidway.wire.hosts import is_loopback

_CALL_SECONDS = 5.0
_GRACE_SECONDS = 0.1
_SESSION = "Session "
_JSON = "application/json"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml", "txt": "text/plain"}
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.INVALID_TOPIC: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.UNKNOWN_TOPIC: 404,
    Code.UNKNOWN_PARTITION: 404,
    Code.UNKNOWN_GROUP: 404,
    Code.UNKNOWN_QUEUE: 404,
    Code.OFFSET_OUT_OF_RANGE: 416,
    Code.LOG_TRUNCATED: 416,
}

_Operation = Callable[[Caller, Any, float], Awaitable[Message]]
_T = TypeVar("_T")


class ConsoleServer:
    def __init__(self, operations: Operations) -> None:
        self.calls: dict[str, tuple[type[Message], _Operation]] = {
            "DescribeCluster": (admin_pb2.DescribeClusterRequest, operations.cluster.describe),
            "ListMoves": (admin_pb2.ListMovesRequest, operations.cluster.list_moves),
            "ListTopics": (admin_pb2.ListTopicsRequest, operations.topics.list_topics),
            "DescribeTopic": (admin_pb2.DescribeTopicRequest, operations.topics.describe),
            "ListGroups": (admin_pb2.ListGroupsRequest, operations.groups.list_groups),
            "DescribeGroup": (admin_pb2.DescribeGroupRequest, operations.groups.describe),
            "ListQueues": (queue_pb2.ListQueuesRequest, operations.queues.list_queues),
            "DescribeQueue": (queue_pb2.DescribeQueueRequest, operations.queues.describe),
            "ListTransactions": (transaction_pb2.ListTransactionsRequest, operations.transactions.list_ids),
            "ListOpenTransactions": (transaction_pb2.ListOpenTransactionsRequest, operations.transactions.list_open),
            "Fetch": (broker_pb2.FetchRequest, operations.records.fetch_records),
            "ListOffsets": (broker_pb2.ListOffsetsRequest, operations.records.list_offsets),
        }
        reports = Reports(operations)
        self.reports: dict[str, Callable[[Caller, Request, float], Awaitable[Report]]] = {
            "traffic": reports.traffic,
            "topics": reports.topics,
            "mirrors": reports.mirrors,
            "search": reports.search,
        }
        self._operations = operations
        self._broker = operations.this_broker
        self._sessions = Sessions(self._broker.now)
        self._http = HttpServer(self._answer, self._broker.memory, posted={"/api/search"})
        self._assets = {f"/{entry.name}": entry for entry in (resources.files(__package__) / "assets").iterdir()}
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
        if request.path in self._assets or (request.path == "/" and request.is_from_browser):
            return self._asset(request.path)
        began = time.process_time()
        try:
            response = await self._route(await self._caller(request), request)
        except Fault as fault:
            response = _error(_STATUSES.get(fault.code, 503), fault.message, fault.code.name)
        # A page asks less often for what costs more. The figure is too high on a busy broker, which suits that.
        headers = [("server-timing", f"cpu;dur={1000 * (time.process_time() - began):.1f}")]
        if response.status == 401:  # For Basic, a browser would open a dialog of its own over the login page.
            scheme = _SESSION if request.is_from_browser else "Basic "
            headers.append(("www-authenticate", f'{scheme}realm="Skidway", charset="UTF-8"'))
        return response._replace(headers=headers)

    async def _caller(self, request: Request) -> Caller:
        logins, origin = self._operations.logins, Origin("http", request.client_host)
        if not (logins.required and (token := _token(request))):
            return logins.admit(await logins.verify_header(request.authorization), origin)
        caller = logins.admit(self._sessions.caller_of(token), origin)
        await logins.confirm(caller)
        return caller

    async def _route(self, caller: Caller, request: Request) -> Response:
        folder, _, name = request.path.rpartition("/")
        if request.path == "/":
            return self._asset(request.path)
        if request.path == "/metrics":
            text = await self._operations.monitoring.metrics(caller)
            return Response(200, text, "text/plain; version=0.0.4; charset=utf-8")
        if folder == "/api" and name in self.calls:
            request_type, operation = self.calls[name]
            reply = await self._timed(name, partial(operation, caller, parse_request(request, request_type())))
            with self._broker.memory.replies.reserve(decoded_bytes(reply)):
                return Response(200, await self._broker.compute(lambda: as_json(as_fields(reply))), _JSON)
        if folder == "/api" and name in self.reports:
            report = await self._timed(name, partial(self.reports[name], caller, request))
            return Response(200, await self._broker.compute(partial(as_json, report)), _JSON)
        if folder == "/api" and (small := self._about_the_visit(name, caller, request)) is not None:
            return Response(200, as_json(small), _JSON)
        return _error(404, "there is no such page: try /, /metrics, /healthz or /readyz")

    def _about_the_visit(self, name: str, caller: Caller, request: Request) -> Report | None:
        if name == "session":
            return {"user": caller.name, "node": self._broker.config.node_id, "cutOff": self._broker.is_cut_off}
        if name == "sign-in" and not _token(request):  # Or a session could be renewed for ever.
            return {"token": self._sessions.begin(caller)}
        if name == "sign-out":
            self._sessions.end(_token(request))
            return {}
        return time_in(request) if name == "time" else None

    def _asset(self, path: str) -> Response:
        path = "/index.html" if path == "/" else path
        return Response(200, self._assets[path].read_bytes(), f"{_TYPES[path.rpartition('.')[2]]}; charset=utf-8")

    async def _timed(self, name: str, work: Callable[[float], Awaitable[_T]]) -> _T:
        began, failure = self._broker.now(), None
        try:
            async with asyncio.timeout(_CALL_SECONDS + _GRACE_SECONDS):
                return await work(began + _CALL_SECONDS)
        except TimeoutError:
            failure = Fault(Code.TIMED_OUT, f"{name} took over {_CALL_SECONDS:.0f} s: see `skidway cluster status`")
            raise failure from None
        except Fault as fault:
            failure = fault
            raise
        finally:
            self._broker.count_request(name, self._broker.now() - began, failure)


def _token(request: Request) -> str:
    header = request.authorization or ""
    return header.removeprefix(_SESSION) if header.startswith(_SESSION) else ""


def _error(status: int, message: str, code: str = "") -> Response:
    return Response(status, as_json({"error": message, "code": code}), _JSON)
