"""A small HTTP/1.1 server for reading only, on h11. A client costs bounded memory and time, whatever it sends."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import Awaitable, Callable, Collection, Sequence
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl

import h11
import structlog

from skidway.broker.config import Address, NodeError
from skidway.broker.operations import MemoryBudget

MAX_CONNECTIONS = 256
_MAX_HEAD_BYTES = 32 * 1024
_MAX_BODY_BYTES = 512 * 1024
_SLICE_BYTES = 256 * 1024
_IDLE_SECONDS = 30.0
_HEADERS = (
    ("content-security-policy", "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
)

log = structlog.get_logger()


class Request(NamedTuple):
    path: str
    query: dict[str, str]
    host: str
    authorization: str | None
    client_host: str
    is_from_browser: bool
    body: bytes


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: Sequence[tuple[str, str]] = ()


class HttpServer:
    """The paths in `posted` also take POST, for a question that is too long for an address."""

    def __init__(
        self, answer: Callable[[Request], Awaitable[Response]], memory: MemoryBudget, posted: Collection[str]
    ) -> None:
        self._posted = posted
        self._replies = memory.replies
        self._answer = answer
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, listen: Address, tls: ssl.SSLContext | None) -> None:
        try:
            self._server = await asyncio.start_server(
                self._accept, *listen, ssl=tls, ssl_handshake_timeout=10 if tls else None
            )
        except OSError as error:
            raise NodeError(f"cannot listen on {listen}: {error.strerror}. Choose another --http-listen") from None

    async def stop(self) -> None:
        if self._server is not None:
            self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        parser, is_closed = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES), False
        try:
            with contextlib.suppress(h11.LocalProtocolError):
                await self._exchange(parser, reader, writer)
            writer.close()
            async with asyncio.timeout(_IDLE_SECONDS):
                await writer.wait_closed()
            is_closed = True
        except OSError:
            pass  # The client left, or was too slow.
        finally:
            if not is_closed:  # asyncio fails on aborting a transport that has closed after sending what it held.
                writer.transport.abort()

    async def _exchange(
        self, parser: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        client_host = (writer.get_extra_info("peername") or ("",))[0]
        while True:
            try:
                async with asyncio.timeout(_IDLE_SECONDS):
                    if not isinstance(event := await _next_event(parser, reader), h11.Request):
                        return
                    body = await _read_body(parser, reader) if self._is_posted(event) else b""
                if not self._is_posted(event):
                    parser.next_event()  # If a body is to come, the connection closes after the reply.
            except h11.RemoteProtocolError as error:
                await self._send(
                    parser, writer, Response(error.error_status_hint, b"this port speaks HTTP/1.1\n"), True
                )
                return
            await self._send(parser, writer, await self._respond(event, body, client_host), event.method != b"HEAD")
            if (parser.our_state, parser.their_state) != (h11.DONE, h11.DONE):
                return
            parser.start_next_cycle()

    def _is_posted(self, event: h11.Request) -> bool:
        return event.method == b"POST" and event.target.decode("latin-1").partition("?")[0] in self._posted

    async def _respond(self, event: h11.Request, body: bytes | None, client_host: str) -> Response:
        if body is None:
            return Response(413, f"the body is over {_MAX_BODY_BYTES} bytes\n".encode())
        if event.method not in (b"GET", b"HEAD") and not self._is_posted(event):
            return Response(405, b"this port only reads: use GET\n")
        path, _, query = event.target.decode("latin-1").partition("?")
        headers = {name: value.decode("latin-1") for name, value in event.headers}
        sender = headers.get(b"host", ""), headers.get(b"authorization"), client_host, b"sec-fetch-mode" in headers
        try:
            return await self._answer(Request(path, dict(parse_qsl(query)), *sender, body))
        except Exception:
            log.exception("HTTP request failed", path=path)
            return Response(500, b"the broker failed to answer: see its log\n")

    async def _send(
        self, parser: h11.Connection, writer: asyncio.StreamWriter, response: Response, with_body: bool
    ) -> None:
        headers = [*_HEADERS, ("content-type", response.content_type), ("content-length", str(len(response.body)))]
        headers += response.headers
        head = h11.Response(status_code=response.status, reason=HTTPStatus(response.status).phrase, headers=headers)
        body = response.body if with_body else b""
        writer.write(parser.send(head) or b"")
        with self._replies.reserve(len(body)) as sending:
            async with asyncio.timeout(_IDLE_SECONDS):
                # In slices, or the transport would copy or encrypt all of it at once.
                for start in range(0, len(body), _SLICE_BYTES):
                    writer.write(parser.send(h11.Data(body[start : start + _SLICE_BYTES])) or b"")
                    sending.reclaim_with(writer.transport.abort)
                    await writer.drain()
                writer.write(parser.send(h11.EndOfMessage()) or b"")
                await writer.drain()


async def _next_event(parser: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await reader.read(16_384))
    return event


async def _read_body(parser: h11.Connection, reader: asyncio.StreamReader) -> bytes | None:
    """None if it is too long."""
    body = bytearray()
    while isinstance(event := await _next_event(parser, reader), h11.Data):
        if len(body := body + event.data) > _MAX_BODY_BYTES:
            return None
    return bytes(body)
