"""One client's connection: requests are carried out in order, and answered in order.

A produce request is appended while those before it still wait for their replicas; any other request waits until all
before it are answered. Nothing is taken from the inbox while the client is not reading or too many replies wait, and
the socket is not read while the inbox is full, so a connection holds a bounded amount. What it holds counts against
the memory budget, and the socket is not read while that is spent either.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

import structlog

from skidway.broker.kafka_api.apis import BEFORE_LOGIN, PRODUCE, Handler, load, max_request_bytes
from skidway.broker.kafka_api.coding import decode, encode
from skidway.broker.kafka_api.framing import Hangup, Inbox
from skidway.broker.kafka_api.login import admit
from skidway.broker.kafka_api.outbox import Outbox
from skidway.broker.kafka_api.session import DelayedReply, Session
from skidway.broker.operations import SMALL_BYTES, MemoryBudget, Offload, settle
from skidway.broker.security.tls import common_name
from skidway.wire.kafka.frames import Request, read_header
from skidway.wire.kafka.reading import MAX_ITEMS
from skidway.wire.kafka.schema import Struct

MAX_WAITING_REPLIES = 64
READ_AHEAD_BYTES = 512 * 1024
REQUEST_SECONDS = 60.0
"""From a request's first byte to its last."""
IDLE_SECONDS = 600.0
LOGIN_SECONDS = 30.0

_METADATA = 3
_STALE_METADATA_SECONDS = 2.0
_REQUESTS_PER_TURN = 8
_ITEM_BYTES = 512  # About what one item of a request's lists takes, decoded and answered.

log = structlog.get_logger()


class Port(Protocol):
    """What connections share."""

    memory: MemoryBudget
    compute: Offload
    handlers: dict[int, Handler]
    """By API key, those that have been needed so far."""

    def now(self) -> float: ...
    def opened(self, connection: Connection, host: str) -> Session: ...
    def hung_up(self, host: str, reason: str) -> None: ...


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _outbox: Outbox
    _is_tls: bool
    session: Session

    def __init__(self, port: Port) -> None:
        self.inbox = Inbox(self._max_request_bytes)
        self.partial_since: float | None = None
        """When the request that is still arriving was first waited for."""
        self._port = port
        self._waiting: deque[tuple[Request[Any], DelayedReply]] = deque()
        self._waiting_items = 0
        self._progress = asyncio.Event()
        self._replies_due = asyncio.Event()
        self._held = port.memory.requests.reserve()
        self._in_progress_bytes = 0
        self._taken_since_review = True
        self._is_reclaimable = False
        self._lost = False
        self._opened_at = port.now()
        self._idle_since: float | None = port.now()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        on_stall = partial(self.abort, "it does not read its replies, and others need the memory")
        self._outbox = Outbox(self._transport, self._port.memory.replies.reserve(), on_stall)
        self.session = self._port.opened(self, (transport.get_extra_info("peername") or ("",))[0])
        tls = transport.get_extra_info("ssl_object")
        self._is_tls, self.session.certificate_name = tls is not None, common_name(tls)

    def data_received(self, data: bytes) -> None:
        inbox = self.inbox
        inbox.add(data)
        if not inbox.is_starved:
            self._progress.set()
            if inbox.size > READ_AHEAD_BYTES:
                self._transport.pause_reading()
        elif self.partial_since is None:
            self._progress.set()
        self._count()
        if self._may_read():
            return
        if self._held.pool.is_overrun and inbox.is_starved:
            self.abort(self._held.pool.refusal().message)
        else:
            self._wait_for_memory()

    def eof_received(self) -> bool:
        """What has come is still carried out: a producer with acks=0 may close as soon as it has sent."""
        self.session.leave()
        self._progress.set()
        return not self._is_tls  # With TLS, asyncio cannot keep half a connection open.

    def connection_lost(self, error: Exception | None) -> None:
        self._lost = True
        self._outbox.close()
        self.eof_received()

    def pause_writing(self) -> None:
        self._outbox.pause()

    def resume_writing(self) -> None:
        self._outbox.resume()
        self._progress.set()

    def review(self, now: float) -> None:
        is_stuck = not self._taken_since_review and (self.inbox.size or self._held.size > SMALL_BYTES)
        if is_stuck and not self._is_reclaimable:
            self._is_reclaimable = True
            reason = "its request is slow to arrive or to end, and others need the memory: send smaller ones"
            self._held.reclaim_with(partial(self.abort, reason))
        self._taken_since_review = False
        if self.partial_since is not None and now > self.partial_since + REQUEST_SECONDS:
            self.abort(f"it did not finish a request within {REQUEST_SECONDS:.0f} s")
        elif self.session.is_unauthenticated and now > self._opened_at + LOGIN_SECONDS:
            self.abort(f"it did not log in within {LOGIN_SECONDS:.0f} s")
        elif self._idle_since is not None and now > self._idle_since + IDLE_SECONDS and not self._waiting:
            self.abort()

    def abort(self, reason: str = "") -> None:
        if reason:
            self._port.hung_up(self.session.host, reason)
        self.inbox.clear()
        self._count()
        self.partial_since = None
        if not self._lost:  # Early releases of Python 3.11 fail on aborting a TLS transport that has closed.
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
            self._outbox.close()
            self.session.fetch_session.close()
            self._held.release()
            self._held.pool.cancel_call(self._read_on)

    def _count(self) -> None:
        self._held.resize(self.inbox.size + self._in_progress_bytes + self._waiting_items * _ITEM_BYTES)

    def _may_read(self) -> bool:
        """One that holds most of the pool reads on, or a request larger than the pool would wait for itself."""
        held = self._held
        return held.pool.has_room(held.size) or 2 * held.size > held.pool.used_bytes

    def _wait_for_memory(self) -> None:
        self._transport.pause_reading()
        self._held.pool.call_when_free(self._read_on)

    def _read_on(self) -> None:
        if self.session.gone or (self.inbox.size > READ_AHEAD_BYTES and not self.inbox.is_starved):
            return
        if self._may_read():
            self._transport.resume_reading()
        else:
            self._wait_for_memory()

    def _max_request_bytes(self, key: int, version: int) -> int:
        return max_request_bytes(
            key, version, auth=self.session.operations.logins.required, unauthenticated=self.session.is_unauthenticated
        )

    async def _drain(self) -> None:
        while self._waiting or not self._outbox.is_clear:
            await self._wait()
        if not self._is_tls:
            self._transport.set_write_buffer_limits(0)
        elif not self._lost:  # The limits do not cover what is already encrypted; closing sends that too.
            self._transport.close()
        while not self._outbox.is_clear or (self._is_tls and not self._lost):
            await self._wait()

    def _hang_up_if_cut_off(self) -> None:
        """A Kafka client asks the same broker for as long as it answers, and would never learn of a new leader.

        A new connection is answered, in case the other brokers are really down and this one is all that is left.
        """
        if self.session.operations.this_broker.is_cut_off:
            raise Hangup("it must ask another broker, as this one is cut off from its cluster")

    async def _serve(self) -> None:
        served, opened_at = 0, self.session.now()
        while (frame := await self._next_frame()) is not None:
            key = read_header(frame)[0]
            handler = self._port.handlers.get(key) or await self._load(key)
            request = await decode(handler.request_type, frame, self._port.compute)
            self._in_progress_bytes += request.items * _ITEM_BYTES
            self._count()
            del frame
            while self._waiting and request.key != PRODUCE:
                await self._wait()
            if self.session.operations.logins.required and request.key not in BEFORE_LOGIN:
                await admit(self.session)
            if request.key == _METADATA and self.session.now() - opened_at > _STALE_METADATA_SECONDS:
                self._hang_up_if_cut_off()
            reply = await handler.handle(self.session, request)
            if isinstance(reply, DelayedReply):
                await self._send_in_turn(request, reply)
            elif reply is not None:
                await self._send(request, reply)
            del request, reply
            self._in_progress_bytes = 0
            self._count()
            if self.session.close_reason:
                raise Hangup(self.session.close_reason)
            served += 1
            if not served % _REQUESTS_PER_TURN and not self.inbox.is_starved:
                await asyncio.sleep(0)

    async def _load(self, key: int) -> Handler:
        handler = self._port.handlers[key] = await self._port.compute(partial(load, key))
        return handler

    async def _next_frame(self) -> memoryview | None:
        self._idle_since = self._port.now()
        while not self._outbox.is_clear or self._has_too_many_waiting():
            await self._wait()
        while (frame := self.inbox.take()) is None:
            if self.session.gone:
                return None
            if self.inbox.size and self.partial_since is None:
                self.partial_since = self._port.now()
            self._read_on()
            await self._wait()
        self._idle_since = self.partial_since = None
        self._in_progress_bytes = len(frame)
        self._taken_since_review = True
        if self._is_reclaimable:
            self._is_reclaimable = False
            self._held.keep()
        self._read_on()
        return frame

    def _has_too_many_waiting(self) -> bool:
        return len(self._waiting) >= MAX_WAITING_REPLIES or self._waiting_items >= MAX_ITEMS

    async def _wait(self) -> None:
        self._progress.clear()
        await self._progress.wait()

    async def _send_in_turn(self, request: Request[Any], delayed: DelayedReply) -> None:
        if not self._waiting and all(write.done for write in delayed.writes):
            await self._send(request, delayed.reply)
        else:
            self._waiting.append((request, delayed))
            self._waiting_items += request.items
            self._replies_due.set()

    async def _send_replies(self) -> None:
        while True:
            await self._replies_due.wait()
            while self._waiting:
                request, delayed = self._waiting[0]
                await settle(delayed.writes, delayed.deadline)
                await self._send(request, delayed.reply)
                self._waiting.popleft()
                self._waiting_items -= request.items
                self._count()
                self._progress.set()
            self._replies_due.clear()

    async def _send(self, request: Request[Any], reply: Struct | Callable[[], Struct]) -> None:
        self._outbox.send(await encode(request, reply, self._port.compute))
