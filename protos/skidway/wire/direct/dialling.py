"""The calling end of a stream on the direct port, for clients and followers alike.

A stream is open only once the very process that named the port over gRPC has welcomed it. Each request has one reply.
A port that falls silent while gRPC still answers is given up; a broker that is silent on both is left to the caller.
"""

from __future__ import annotations

import asyncio
import functools
import ssl
from collections.abc import Awaitable, Callable, Sequence

from google.protobuf.message import DecodeError, Message

from skidway.v1 import broker_pb2 as pb
from skidway.v1 import errors_pb2
from skidway.wire.batch import Bytes
from skidway.wire.direct.connection import ALIVE_SECONDS, FrameConnection
from skidway.wire.direct.frames import MAX_BATCHES, MAX_FRAME_BYTES, Frame, Kind, encode
from skidway.wire.errors import Fault

_DIAL_SECONDS = 5.0
_SILENCE_SECONDS = ALIVE_SECONDS + 0.2
_GRACE_SECONDS = 0.05
_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 60.0
_REMEMBERED_PORTS = 1000

Probe = Callable[[], Awaitable[bool]]
"""Whether the broker answers over gRPC."""
Resolve = Callable[[str], Awaitable[Sequence[str]]]


class DirectStream(FrameConnection):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.unanswered = 0
        self._probe = probe
        self._watchdog: asyncio.Task[None] | None = None

    def send(self, request: Message, batches: Sequence[Sequence[Bytes]] = ()) -> None:
        """The caller bounds what is queued, by limiting how many requests are unanswered."""
        if not self.unanswered:
            self.heard_at = self.loop.time()
        self.unanswered += 1
        self.write(encode(Kind.MESSAGE, request.SerializeToString(), batches))
        if self._watchdog is None and not self.transport.is_closing():
            self._watchdog = self.loop.create_task(self._watch())

    async def receive(self) -> Frame:
        """Raises the `Fault` with which the broker ended the stream, or `ConnectionError`."""
        self.heard_at = self.loop.time()  # The broker may have been waiting for us until now.
        frame = await self._next(Kind.MESSAGE)
        self.unanswered -= 1
        return frame

    def close(self) -> None:
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._watchdog is not None:
            self._watchdog.cancel()

    async def greet(self, hello: pb.DirectHello) -> None:
        self.write(encode(Kind.HELLO, hello.SerializeToString()))
        await self._next(Kind.WELCOME)
        # The limit on a reply's records leaves out its message, and its first batch may be of any size.
        self.parser.max_bytes, self.parser.max_batches = 2 * MAX_FRAME_BYTES, MAX_BATCHES

    async def _next(self, expected: Kind) -> Frame:
        while True:
            try:
                while (frame := self.parser.take()) is None:
                    await self.more()
                error = errors_pb2.Error.FromString(frame.message) if frame.kind is Kind.END else None
            except (Fault, DecodeError) as malformed:
                raise ConnectionError(f"its reply is malformed: {malformed}") from None
            if frame.kind is expected:
                return frame
            if error is not None:
                raise Fault.from_proto(error)
            if frame.kind is not Kind.ALIVE:
                raise ConnectionError(f"it sent {frame.kind.name} out of turn")

    async def _watch(self) -> None:
        while self.unanswered:
            heard_at = self.heard_at
            await asyncio.sleep(heard_at + _SILENCE_SECONDS - self.loop.time())
            if not self.is_waiting:  # What has come may be the reply, and the socket may not be being read.
                self.heard_at = self.loop.time()
            elif self.unanswered and self.heard_at == heard_at:
                answered = await self._probe()
                await asyncio.sleep(_GRACE_SECONDS)  # A broker that has just woken may serve gRPC first.
                if answered and self.unanswered and self.heard_at == heard_at:
                    return self.close()
        self._watchdog = None


async def dial(
    port: pb.DirectPort,
    grpc_address: str,
    hello: pb.DirectHello,
    tls: ssl.SSLContext | None,
    probe: Probe,
    resolve: Resolve | None = None,
) -> DirectStream:
    """Raises `ConnectionError`, whatever went wrong. Credentials are sent only after TLS has verified the other end."""
    host = port.host or grpc_address.rpartition(":")[0].strip("[]")
    loop, failure = asyncio.get_running_loop(), "its host has no address"
    try:
        async with asyncio.timeout(_DIAL_SECONDS):
            for target in await resolve(host) if resolve else [host]:
                try:
                    _, stream = await loop.create_connection(
                        lambda: DirectStream(probe), target, port.port, ssl=tls, server_hostname=host if tls else None
                    )
                except OSError as error:
                    failure = str(error)
                    continue
                try:
                    await stream.greet(hello)
                except BaseException:
                    stream.close()
                    raise
                return stream
    except (OSError, ValueError, OverflowError, Fault) as error:
        failure = str(error) or "no answer"
    raise ConnectionError(f"{host}:{port.port}: {failure}")


@functools.lru_cache(maxsize=8)
def tls_context(ca: bytes | None) -> ssl.SSLContext:
    """Without a CA, the public ones are trusted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca is None:
        context.load_default_certs()
    else:
        context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
    return context


class Failures:
    """The ports that have failed, each with a pause that doubles before it is tried again."""

    def __init__(self) -> None:
        self._pauses: dict[str, tuple[float, float]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._pauses

    def is_due(self, name: str, now: float) -> bool:
        return name not in self._pauses or now >= self._pauses[name][0]

    def add(self, name: str, now: float) -> None:
        if not self.is_due(name, now):
            return  # Several streams have met the same failure.
        until, pause = self._pauses.pop(name, (now, 0.0))
        has_worked_since = now - until > _LONGEST_PAUSE_SECONDS
        pause = _FIRST_PAUSE_SECONDS if has_worked_since or not pause else min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self._pauses[name] = (now + pause, pause)
        if len(self._pauses) > _REMEMBERED_PORTS:
            del self._pauses[next(iter(self._pauses))]
