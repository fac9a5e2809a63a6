"""One connection to the direct port, which carries one stream.

Nothing but a small greeting is read before the login. A request is given memory only once the budget has room for it,
and a reply is counted until the socket has taken it. A caller that stalls on either loses its connection when others
need the memory.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence

from skidway.broker.operations import MemoryBudget, Reservation
from skidway.wire.batch import Bytes
from skidway.wire.direct.connection import ALIVE_SECONDS, FrameConnection
from skidway.wire.direct.frames import Frame, Kind, encode
from skidway.wire.errors import Fault

_COPIES = 2
"""A request is held as it came and decoded. A reply is held as it was read and, at worst, joined."""
_UNCOUNTED_BYTES = 1024
_PROGRESS_BYTES = 64 * 1024
"""Less than this is no sign that a sender is making progress."""
_SLICE_BYTES = 512 * 1024
"""Written at a time, since the transport copies what the socket does not take."""
_CLOSE_SECONDS = 1.0
_ALIVE = b"".join(encode(Kind.ALIVE))


class Connection(FrameConnection):
    def __init__(self, opened: Callable[[Connection], None], hung_up: Callable[[str, str], None]) -> None:
        super().__init__()
        self.host = ""
        self.task: asyncio.Task[None] | None = None
        """Cancelled when the connection is lost."""
        self.refills_window = False
        """Its caller follows each reply with a request, so fewer unanswered than before means that one is missing."""
        self._opened = opened
        self._hung_up = hung_up
        self._memory: MemoryBudget | None = None
        self._held: Reservation | None = None
        self._progress_at = 0
        self._unanswered = self._window = 0
        self._is_mid_frame = False
        self._writable = asyncio.Event()
        self._writable.set()

    def count_in(self, memory: MemoryBudget) -> None:
        self._memory, self._held = memory, memory.requests.reserve()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.host = (transport.get_extra_info("peername") or ("",))[0]
        self.transport.set_write_buffer_limits(_PROGRESS_BYTES)
        self._opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.task is not None:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        """What came with the end of a TLS handshake, which is at most a greeting."""
        while data:
            if self.parser.is_full:
                try:
                    self.parser.begin_frame()
                except Fault:
                    return self.abort()
                if not self.parser.missing:
                    return self.abort()
            room = self.parser.buffer()
            count = min(len(room), len(data))
            room[:count], data = data[:count], data[count:]
            self.buffer_updated(count)

    def buffer_updated(self, nbytes: int) -> None:
        super().buffer_updated(nbytes)
        if self._held is not None and 0 < self.parser.missing <= self._progress_at:
            self._expect_progress(self._held)

    def pause_writing(self) -> None:
        self._writable.clear()
        self._review_request()

    def resume_writing(self) -> None:
        self._writable.set()
        self._review_request()

    async def read(self) -> Frame:
        """The frame is counted until the next is asked for."""
        parser, held = self.parser, self._held
        if held is not None and held.size:
            held.release()
        while (size := parser.next_size()) is None:
            await self.more()
        self._unanswered += 1
        if self.refills_window:
            self._window = max(self._window, self._unanswered)
        if held is not None and size > _UNCOUNTED_BYTES:
            if not held.pool.has_room(_COPIES * size):
                await held.pool.wait_for_room(math.inf)
            held.resize(_COPIES * size)
        while (frame := parser.take()) is None:
            if held is not None and held.size:
                self._expect_progress(held)
            await self.more()
        if held is not None:
            self._review_request()
            self._progress_at = 0
        return frame

    async def reply(self, kind: Kind, message: bytes = b"", batches: Sequence[Bytes] = ()) -> None:
        """One at a time."""
        size = len(message) + sum(map(len, batches))
        pieces = encode(kind, message, [(batch,) for batch in batches])
        if size <= _UNCOUNTED_BYTES and self._writable.is_set():
            self.write(pieces)
        elif self._memory is None:
            await self._write_slowly(pieces, None)
        else:
            with self._memory.replies.reserve(_COPIES * size) as sending:
                await self._write_slowly(pieces, sending)
        self._unanswered -= 1

    def show_alive(self) -> None:
        # A request that has stopped arriving is owed nothing, so that its sender notices what the network has done.
        is_stuck = self.parser.missing > 0 and self.loop.time() - self.heard_at > ALIVE_SECONDS
        if self._unanswered - is_stuck >= max(1, self._window) and not self._is_mid_frame and self._writable.is_set():
            self.write([_ALIVE])

    async def end(self, fault: Fault | None) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None
        self._unanswered = 0
        try:
            if self.parser.missing or self._is_mid_frame:
                return
            if fault is not None:
                self.write(encode(Kind.END, fault.to_proto().SerializeToString()))
            if not self.transport.is_closing():
                self.transport.close()
                await asyncio.sleep(_CLOSE_SECONDS)  # Cut short by `connection_lost`.
        finally:
            self.abort()

    async def _write_slowly(self, pieces: Iterable[Bytes], sending: Reservation | None) -> None:
        self._is_mid_frame = True
        for piece in pieces:
            for start in range(0, len(piece), _SLICE_BYTES):
                self.write([memoryview(piece)[start : start + _SLICE_BYTES]])
                if not self._writable.is_set():
                    if sending is not None:
                        sending.reclaim_with(self._reclaim)
                    await self._writable.wait()
        self._is_mid_frame = False

    def _review_request(self) -> None:
        """One that has arrived whole can still wait for ever, behind a reply that the caller does not read."""
        if (held := self._held) is not None and held.size and not self.parser.missing:
            held.keep() if self._writable.is_set() else held.reclaim_with(self._reclaim)

    def _reclaim(self) -> None:
        self._hung_up(self.host, "it has stalled in the middle of a frame, and others need the memory")
        self.abort()

    def _expect_progress(self, held: Reservation) -> None:
        self._progress_at = self.parser.missing - _PROGRESS_BYTES
        held.reclaim_with(self._reclaim)
