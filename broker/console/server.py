"""The routes of the HTTP port. Only the two probes are open to callers who have not logged in."""

from __future__ import annotations

import json
from importlib import resources

import grpc
from google.protobuf import json_format

from skidway.broker.config import Address, is_loopback
from skidway.broker.console.http import HttpServer, Request, Response
from skidway.broker.console.own_api import READ_ONLY_CALLS, OwnApi
from skidway.broker.console.watch import Watch
from skidway.broker.node.node import Node
from skidway.broker.security.guard import Guard
from skidway.broker.security.keyring import Keyring
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Code, Fault

_JSON = "application/json"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_FAULT_STATUSES = {Code.UNAUTHENTICATED: 401, Code.PERMISSION_DENIED: 403}
_CALL_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.OUT_OF_RANGE: 416,
}


class ConsoleServer:
    def __init__(self, node: Node, grpc_listen: Address, guard: Guard, keyring: Keyring) -> None:
        self._node = node
        self._guard = guard
        self._keyring = keyring
        self._api = OwnApi(node.config, grpc_listen, guard.tls)
        self._watch = Watch(node)
        self._http = HttpServer(self._answer)
        self._assets = {entry.name: entry for entry in (resources.files(__package__) / "assets").iterdir()}
        self._local_only = False

    async def start(self, listen: Address) -> None:
        self._local_only = not self._guard.required and is_loopback(listen.host)
        await self._http.start(listen, self._guard.tls.server_context() if self._guard.tls else None)
        self._node.tasks.spawn(self._watch.run())

    async def stop(self) -> None:
        await self._http.stop()
        await self._api.close()

    async def _answer(self, request: Request) -> Response:
        if request.path == "/healthz":
            return Response(200, b"alive\n")
        if request.path == "/readyz":
            reason = self._why_unready()
            return Response(503, f"not ready: {reason}\n".encode()) if reason else Response(200, b"ready\n")
        # A web page can point its own name at 127.0.0.1, and would then be allowed to read an open console.
        if self._local_only and not is_loopback(request.host.removesuffix(":" + request.host.rpartition(":")[2])):
            return _error(403, "this console listens on loopback: open it as localhost or 127.0.0.1")
        try:
            caller = await self._guard.authenticate(request.authorization)
            if request.path in ("/metrics", "/api/traffic"):
                self._guard.check(caller, Action.READ, Resource.CLUSTER)
        except Fault as fault:
            return _error(_FAULT_STATUSES.get(fault.code, 503), fault.message)
        folder, _, name = request.path.rpartition("/")
        if request.path == "/metrics":
            return await self._metrics()
        if request.path == "/api/traffic":
            return Response(
                200, json.dumps({"node": self._node.node_id, "rates": [*self._watch.rates]}).encode(), _JSON
            )
        if folder == "/api" and name in READ_ONLY_CALLS:
            return await self._call(name, request)
        name = name or "index.html"
        if not folder and name in self._assets:
            return Response(200, self._assets[name].read_bytes(), f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8")
        return _error(404, "there is no such page: try /, /metrics, /healthz or /readyz")

    def _why_unready(self) -> str:
        node = self._node
        if node.health.ailments:
            return "; ".join(node.health.ailments.values())
        if not node.is_recovered:
            return "recovering its logs"
        if not node.is_ready:
            return "not a live broker yet"
        return "" if node.is_in_sync else "catching up with the leaders"

    async def _metrics(self) -> Response:
        from skidway.broker.console.metrics import render_metrics  # Slow to import.

        member = next((f"Bearer {token}" for token in self._keyring.member_tokens), None)
        text = await render_metrics(self._node, self._watch, self._api, member)
        return Response(200, text, "text/plain; version=0.0.4; charset=utf-8")

    async def _call(self, name: str, request: Request) -> Response:
        try:
            message = json_format.Parse(request.query.get("request", "{}"), READ_ONLY_CALLS[name][1]())
        except (json_format.ParseError, TypeError) as error:
            return _error(400, f"the request is not the JSON form of {name}Request: {error}")
        try:
            reply = await self._api.call(name, message, request.authorization if self._guard.required else None)
        except grpc.aio.AioRpcError as error:
            return _error(_CALL_STATUSES.get(error.code(), 503), error.details() or error.code().name)
        text = await self._node.env.offload(
            lambda: json_format.MessageToJson(reply, indent=None, always_print_fields_with_no_presence=True)
        )
        return Response(200, text.encode(), _JSON)


def _error(status: int, message: str) -> Response:
    return Response(status, json.dumps({"error": message}).encode(), _JSON)
