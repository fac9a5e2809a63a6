"""Frames: a header, the size of each batch, a protobuf message, and then the batches, which protobuf never sees.

The parser holds one small buffer until its owner asks for a larger frame, so the owner can find room for that first. A
frame's bytes are never written to again, and views of them may be kept.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from skidway.wire.batch import Bytes
from skidway.wire.errors import Code, Fault

MAX_FRAME_BYTES = 64 * 1024 * 1024
MAX_GREETING_BYTES = 32 * 1024
"""Of the first frame in each direction. A login by certificate has its chain in it."""
MAX_BATCHES = 1_000_000

_HEADER = struct.Struct(">BIII")
_SIZE_BYTES = 4
_READ_AHEAD_BYTES = 16 * 1024
_WORTH_A_WRITE_BYTES = 128 * 1024  # To copy less than this costs less than a system call.


class Kind(IntEnum):
    HELLO = 1
    WELCOME = 2
    MESSAGE = 3
    ALIVE = 4
    END = 5


_KINDS = {int(kind): kind for kind in Kind}
_Header = tuple[Kind, int, int, int]
"""The number of batches, the size of the message, and the size of all that follows the header."""


class Frame(NamedTuple):
    kind: Kind
    message: bytes
    batches: Sequence[memoryview]


def encode(kind: Kind, message: bytes = b"", batches: Sequence[Sequence[Bytes]] = ()) -> Iterator[Bytes]:
    """What to write, in order. Each batch is given in pieces. Small pieces are joined; large ones are not copied."""
    if not batches:
        yield _HEADER.pack(kind, 0, len(message), 0) + message
        return
    sizes = [sum(map(len, pieces)) for pieces in batches]
    header = _HEADER.pack(kind, len(sizes), len(message), sum(sizes))
    small: list[Bytes] = [header, struct.pack(f">{len(sizes)}I", *sizes), message]
    for pieces in batches:
        for piece in pieces:
            if len(piece) >= _WORTH_A_WRITE_BYTES:
                yield b"".join(small)
                yield piece
                small.clear()
            elif piece:
                small.append(piece)
    if small:
        yield b"".join(small)


class FrameParser:
    """Receive into `buffer()`, say how much with `filled`, and `take` frames. After a `Fault` it is of no more use."""

    def __init__(self) -> None:
        self.max_bytes = MAX_GREETING_BYTES
        self.max_batches = 0
        self._ahead = memoryview(bytearray(_READ_AHEAD_BYTES))
        self._start = self._end = 0
        self._header: _Header | None = None
        self._body: memoryview | None = None
        self.missing = 0
        """How much of the frame that is being taken has yet to come."""

    @property
    def is_full(self) -> bool:
        return not self.missing and self._end == _READ_AHEAD_BYTES

    def buffer(self) -> memoryview:
        if self.missing and self._body is not None:
            return self._body[-self.missing :]
        return self._ahead[self._end :]

    def filled(self, count: int) -> None:
        if self.missing:
            self.missing -= count
        else:
            self._end += count

    def next_size(self) -> int | None:
        """Of the next frame without its header; None until the header has come."""
        if self._header is None:
            if not self._end:
                return None
            if (have := self._end - self._start) < _HEADER.size:
                self._ahead[:have] = self._ahead[self._start : self._end]
                self._start, self._end = 0, have
                return None
            self._header = self._checked(*_HEADER.unpack_from(self._ahead, self._start))
            self._start += _HEADER.size
        return self._header[3]

    def begin_frame(self) -> None:
        """Takes memory for the next frame, if its header has come."""
        if self._body is None and (size := self.next_size()) is not None:
            have = min(size, self._end - self._start)
            self._body = memoryview(bytearray(size))
            self._body[:have] = self._ahead[self._start : self._start + have]
            self.missing = size - have
            self._start += have
            if self._start == self._end:
                self._start = self._end = 0

    def take(self) -> Frame | None:
        """Begins the next frame, and returns it once it is whole."""
        if self._header is None:
            self.next_size()
        if self._header is None:
            return None
        kind, count, message_size, size = self._header
        if self._body is None and (end := self._start + size) <= self._end:  # A small frame, which has come whole.
            data = self._ahead[self._start : end].tobytes()
            self._header = None
            self._start, self._end = (0, 0) if end == self._end else (end, self._end)
            if message_size == size:
                return Frame(kind, data, [])
            body = memoryview(data)
        else:
            self.begin_frame()
            if self.missing or self._body is None:
                return None
            body, self._header, self._body = self._body.toreadonly(), None, None
        table_size = count * _SIZE_BYTES
        ends = list(accumulate(struct.unpack_from(f">{count}I", body), initial=table_size + message_size))
        if ends[-1] != size:
            raise Fault(Code.INVALID_ARGUMENT, f"a frame of {size} bytes has parts that add up to {ends[-1]}")
        return Frame(kind, bytes(body[table_size : ends[0]]), [body[start:end] for start, end in pairwise(ends)])

    def _checked(self, kind: int, count: int, message_size: int, batches_size: int) -> _Header:
        if kind not in _KINDS:
            raise Fault(Code.INVALID_ARGUMENT, "that is not a frame of Skidway's direct port: check the port's number")
        if count > self.max_batches:
            raise Fault(Code.LIMIT_EXCEEDED, f"a frame has {count} batches: send at most {self.max_batches}")
        size = count * _SIZE_BYTES + message_size + batches_size
        if size > self.max_bytes:
            raise Fault(Code.LIMIT_EXCEEDED, f"a frame has {size} bytes: send at most {self.max_bytes}")
        return _KINDS[kind], count, message_size, size
