"""The replies that a connection's socket has not taken yet. They count against the memory budget until it has.

The transport gets a slice at a time and only while it has room. Given more, it would copy or encrypt it all at once,
and with TLS it would hold bytes that it does not report.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from skidway.broker.operations import Reservation
from skidway.wire.kafka.writing import Piece

_OWN_WRITE_BYTES = 32 * 1024  # From here on, a system call costs less than copying.
_SLICE_BYTES = 1024 * 1024


class Outbox:
    def __init__(self, transport: asyncio.Transport, held: Reservation, on_stall: Callable[[], None]) -> None:
        self._transport = transport
        self._held = held
        self._on_stall = on_stall
        self._pieces: deque[Piece] = deque()
        self._size = 0
        self._sent = 0  # Of the first piece.
        self._paused = False

    @property
    def is_clear(self) -> bool:
        """Whether all is with the transport, and that has room for more."""
        return not self._paused and not self._pieces

    def send(self, pieces: Iterable[Piece]) -> None:
        small: list[Piece] = []
        for piece in pieces:
            self._size += len(piece)
            if len(piece) < _OWN_WRITE_BYTES:
                small.append(piece)
                continue
            if small:
                self._pieces.append(b"".join(small))
                small.clear()
            self._pieces.append(piece)
        if small:
            self._pieces.append(b"".join(small))
        self._flush()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._flush()

    def close(self) -> None:
        self._pieces.clear()
        self._size = self._sent = 0
        self._paused = False
        self._held.release()

    def _flush(self) -> None:
        pieces, transport = self._pieces, self._transport
        while pieces and not self._paused and not transport.is_closing():
            piece, start = pieces[0], self._sent
            self._sent += _SLICE_BYTES
            if self._sent >= len(piece):
                pieces.popleft()
                self._size, self._sent = self._size - len(piece), 0
            transport.write(memoryview(piece)[start : start + _SLICE_BYTES])
        if transport.is_closing():
            self.close()
        elif self._paused:
            self._held.resize(self._size + transport.get_write_buffer_size())
            self._held.reclaim_with(self._on_stall)
        elif self._held.size:
            self._held.release()
