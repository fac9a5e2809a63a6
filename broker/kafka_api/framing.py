"""Cuts a connection's bytes into requests. Memory follows the bytes that came, never the length that was claimed."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable

_HEAD = struct.Struct(">ihh")
_SIZE_BYTES = 4
_MIN_REQUEST_BYTES = 10
_SMALL_CHUNK_BYTES = 4096
_JOIN_BYTES = 8 * 1024 * 1024  # A longer request is put together as it comes: one join would hold the event loop.
_STRANGERS = {
    (b"\x16\x03",): "it speaks TLS, and this port is plaintext: set security.protocol=PLAINTEXT",
    (b"PRI * HT",): "it speaks HTTP/2 or gRPC, and this is the Kafka port: use the address of --listen",
    (b"GET ", b"HEAD ", b"POST ", b"PUT ", b"OPTIONS "): "it speaks HTTP, and this is the Kafka port",
}


class Hangup(Exception):
    """The protocol has no way to answer, so the connection ends. The message is for the broker's log."""


class Inbox:
    def __init__(self, max_bytes: Callable[[int, int], int]) -> None:
        """`max_bytes` gives the limit for an API key and version, or raises `Hangup`."""
        self.size = 0
        self._max_bytes = max_bytes
        self._chunks: deque[memoryview] = deque()
        self._growing = bytearray()
        self._wanted = 0  # The length of the next frame, once its head has been checked.

    @property
    def is_starved(self) -> bool:
        """Whether `take` is sure to need more bytes."""
        return self.size < (self._wanted or _HEAD.size)

    def add(self, data: bytes) -> None:
        is_growing = self._wanted > _JOIN_BYTES and self.size < self._wanted
        self.size += len(data)
        if is_growing:
            self._grow(data)
            return
        # A view costs some 200 bytes, so a sender of single bytes must not get one for each.
        if self._chunks and len(self._chunks[-1]) + len(data) <= _SMALL_CHUNK_BYTES:
            data = b"".join((self._chunks.pop(), data))
        self._chunks.append(memoryview(data))

    def take(self) -> memoryview | None:
        """The next request without its length, if all of it has come."""
        if not self._wanted:
            if self.size < _HEAD.size:
                return None
            self._wanted = _SIZE_BYTES + self._check(self._front(_HEAD.size))
        wanted = self._wanted
        if self.size < wanted:
            return None
        front = self._front(wanted)
        if len(front) == wanted:
            self._chunks.popleft()
        else:
            self._chunks[0] = front[wanted:]
        self.size -= wanted
        self._wanted = 0
        return front[_SIZE_BYTES:wanted]

    def clear(self) -> None:
        self._chunks.clear()
        self._growing = bytearray()
        self.size = self._wanted = 0

    def _grow(self, data: bytes) -> None:
        while self._chunks:
            self._growing += self._chunks.popleft()
        self._growing += data
        if self.size >= self._wanted:
            self._chunks.append(memoryview(self._growing))
            self._growing = bytearray()

    def _front(self, length: int) -> memoryview:
        """The first chunk, made at least this long."""
        chunks = self._chunks
        if len(chunks[0]) < length:
            parts = []
            while length:
                chunk = chunks.popleft()
                if len(chunk) > length:
                    chunks.appendleft(chunk[length:])
                parts.append(chunk[:length])
                length -= len(parts[-1])
            chunks.appendleft(memoryview(b"".join(parts)))
        return chunks[0]

    def _check(self, front: memoryview) -> int:
        size, key, version = _HEAD.unpack_from(front)
        if size >> 28:  # Far beyond any limit.
            for openings, reason in _STRANGERS.items():
                if bytes(front[: _HEAD.size]).startswith(openings):
                    raise Hangup(reason)
        if size < _MIN_REQUEST_BYTES:
            raise Hangup(f"it sent a request that claims {size} bytes: is it a Kafka client?")
        if size > (limit := self._max_bytes(key, version)):
            raise Hangup(f"it sent a request of {size} bytes, and the limit is {limit}: send smaller requests")
        return int(size)
