"""Frames on an asyncio transport. One task reads, and the socket is read at most one small buffer ahead of it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import cast

from skidway.wire.batch import Bytes
from skidway.wire.direct.frames import FrameParser

ALIVE_SECONDS = 0.25
"""A broker that owes a reply sends something this often."""


class FrameConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.parser = FrameParser()
        self.loop = asyncio.get_running_loop()
        self.heard_at = self.loop.time()
        self._reader: asyncio.Future[None] | None = None
        self._paused = False
        self._lost = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self._wake()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.parser.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self.parser.filled(nbytes)
        self.heard_at = self.loop.time()
        if self.parser.is_full:
            self._paused = True
            self.transport.pause_reading()
        if not self.parser.missing:
            self._wake()

    @property
    def is_waiting(self) -> bool:
        """Whether the reader has taken all that has come, and wants more."""
        return self._reader is not None and not self._reader.done()

    async def more(self) -> None:
        """Waits for what the parser has just been found to lack. Raises `ConnectionError`."""
        if self._lost:
            raise ConnectionError("connection closed")
        self._reader = self.loop.create_future()
        if self._paused:
            self._paused, self.heard_at = False, self.loop.time()  # Nothing could be heard until now.
            self.transport.resume_reading()
        await self._reader

    def write(self, pieces: Iterable[Bytes]) -> None:
        """Never waits. If the connection is lost, the reader learns of it."""
        for piece in pieces:
            if not self.transport.is_closing():
                self.transport.write(memoryview(piece))

    def abort(self) -> None:
        if not self._lost:  # asyncio fails on aborting a transport that has closed after sending what it held.
            self.transport.abort()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
