"""One client's connection: requests are carried out in order, and answered in order.

A produce request is appended while those before it still wait for their replicas; any other request waits until all
before it are answered. Nothing is taken from the inbox while the client is not reading or too many replies wait, and
the socket is not read while the inbox is full, so a connection holds a bounded amount.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable
from typing import Protocol, cast

import structlog

from skidway.broker.kafka_api.apis import APIS, BEFORE_LOGIN, PRODUCE, is_too_new, max_request_bytes
from skidway.broker.kafka_api.codec import Codec, Request, Struct
from skidway.broker.kafka_api.framing import Hangup, Inbox
from skidway.broker.kafka_api.login import admit
from skidway.broker.kafka_api.session import Later, Session
from skidway.broker.node.writes import settle
from skidway.broker.security.tls import common_name

MAX_WAITING_REPLIES = 64
READ_AHEAD_BYTES = 512 * 1024
REQUEST_SECONDS = 60.0
"""From a request's first byte to its last."""
IDLE_SECONDS = 600.0
LOGIN_SECONDS = 30.0

_REQUESTS_PER_TURN = 8
_OWN_WRITE_BYTES = 32 * 1024  # From here on, a system call costs less than copying.

log = structlog.get_logger()


class Port(Protocol):
    """What connections share."""

    def now(self) -> float: ...
    def codec(self) -> Awaitable[Codec]: ...
    def opened(self, connection: Connection, host: str) -> Session: ...
    def received(self, connection: Connection, size: int) -> None: ...
    def hung_up(self, host: str, reason: str) -> None: ...


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _codec: Codec
    session: Session

    def __init__(self, port: Port) -> None:
        self.inbox = Inbox(self._max_request_bytes)
        self.partial_since: float | None = None
        """When the request that is still arriving was first waited for."""
        self._port = port
        self._waiting: deque[tuple[Request, Later]] = deque()
        self._progress = asyncio.Event()
        self._replies_due = asyncio.Event()
        self._writable = True
        self._lost = False
        self._opened_at = port.now()
        self._idle_since: float | None = port.now()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.session = self._port.opened(self, (transport.get_extra_info("peername") or ("",))[0])
        self.session.certificate_name = common_name(transport.get_extra_info("ssl_object"))

    def data_received(self, data: bytes) -> None:
        inbox = self.inbox
        inbox.add(data)
        if not inbox.is_starved:
            self._progress.set()
            if inbox.size > READ_AHEAD_BYTES:
                self._transport.pause_reading()
        elif self.partial_since is None:
            self._progress.set()
        self._port.received(self, len(data))

    def eof_received(self) -> bool:
        """What has come is still carried out: a producer with acks=0 may close as soon as it has sent."""
        self.session.leave()
        self._progress.set()
        return self.session.guard.tls is None  # With TLS, asyncio cannot keep half a connection open.

    def connection_lost(self, error: Exception | None) -> None:
        self._writable = self._lost = True
        self.eof_received()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._progress.set()

    def review(self, now: float) -> None:
        if self.partial_since is not None and now > self.partial_since + REQUEST_SECONDS:
            self.abort(f"it did not finish a request within {REQUEST_SECONDS:.0f} s")
        elif self.session.is_stranger and now > self._opened_at + LOGIN_SECONDS:
            self.abort(f"it did not log in within {LOGIN_SECONDS:.0f} s")
        elif self._idle_since is not None and now > self._idle_since + IDLE_SECONDS and not self._waiting:
            self.abort()

    def abort(self, reason: str = "") -> None:
        if reason:
            self._port.hung_up(self.session.host, reason)
        self.inbox.clear()
        self.partial_since = None
        self._transport.abort()

    def finish(self) -> None:
        """Carry out no further request, and close once those in progress are answered."""
        self.inbox.clear()
        self._transport.pause_reading()
        self.eof_received()

    async def run(self) -> None:
        """Returns once the socket is closed."""
        try:
            async with asyncio.TaskGroup() as tasks:
                replies = tasks.create_task(self._send_replies())
                try:
                    await self._serve()
                except Hangup as hangup:
                    self._port.hung_up(self.session.host, str(hangup))
                self.finish()
                self._idle_since, self.partial_since = self._port.now(), None
                await self._drain()
                replies.cancel()
        except Exception:  # One client's request is no reason to stop the node.
            log.exception("a Kafka request failed", client=self.session.host)
        finally:
            self.abort()

    def _max_request_bytes(self, key: int, version: int) -> int:
        return max_request_bytes(key, version, auth=self.session.guard.required, stranger=self.session.is_stranger)

    async def _drain(self) -> None:
        while self._waiting:
            await self._wait()
        if self.session.guard.tls is None:
            self._transport.set_write_buffer_limits(0)
        elif not self._lost:  # The limits do not cover what is already encrypted; closing sends that too.
            self._transport.close()
        while not self._writable or not (self._lost or self.session.guard.tls is None):
            await self._wait()

    async def _serve(self) -> None:
        served = 0
        while (frame := await self._next_frame()) is not None:
            if not served:
                self._codec = await self._port.codec()
            request = self._codec.decode(frame, header_only=is_too_new(frame))
            del frame
            while self._waiting and request.key != PRODUCE:
                await self._wait()
            if self.session.guard.required and request.key not in BEFORE_LOGIN:
                await admit(self.session)
            reply = await APIS[request.key].handle(self.session, request)
            if isinstance(reply, Later):
                self._send_in_turn(request, reply)
            elif reply is not None:
                self._send(request, reply)
            del request, reply
            if self.session.farewell:
                raise Hangup(self.session.farewell)
            served += 1
            if not served % _REQUESTS_PER_TURN and not self.inbox.is_starved:
                await asyncio.sleep(0)

    async def _next_frame(self) -> memoryview | None:
        self._idle_since = self._port.now()
        while not self._writable or len(self._waiting) >= MAX_WAITING_REPLIES:
            await self._wait()
        while (frame := self.inbox.take()) is None:
            if self.session.gone:
                return None
            if self.inbox.size and self.partial_since is None:
                self.partial_since = self._port.now()
            self._transport.resume_reading()
            await self._wait()
        self._idle_since = self.partial_since = None
        if self.inbox.size <= READ_AHEAD_BYTES and not self.session.gone:
            self._transport.resume_reading()
        return frame

    async def _wait(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    def _send_in_turn(self, request: Request, later: Later) -> None:
        if not self._waiting and all(write.done for write in later.writes):
            self._send(request, later.reply())
        else:
            self._waiting.append((request, later))
            self._replies_due.set()

    async def _send_replies(self) -> None:
        while True:
            await self._replies_due.wait()
            while self._waiting:
                request, later = self._waiting[0]
                await settle(later.writes, later.deadline)
                self._waiting.popleft()
                self._send(request, later.reply())
                self._progress.set()
            self._replies_due.clear()

    def _send(self, request: Request, reply: Struct) -> None:
        small: list[bytes] = []
        for piece in self._codec.encode(request, reply):
            if len(piece) < _OWN_WRITE_BYTES:
                small.append(piece)
            else:
                self._write(b"".join(small))
                small.clear()
                self._write(piece)
        self._write(b"".join(small))

    def _write(self, data: bytes) -> None:
        if data and not self._transport.is_closing():
            self._transport.write(memoryview(data))  # As a view, what the socket does not take is copied only once.
