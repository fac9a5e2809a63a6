"""Stored batches, cut at the edges of pages into chunks, from which leased records are cut in turn.

This is the only place where a queue reads records one by one. Finding where each begins is all that most need. Keys are
read only for key order, and headers only where the bytes of the delay header's name occur.
"""

from __future__ import annotations

import hashlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skidway.coordinator.queues.bitmaps import BIT, masks_of, offsets_of, ranges_of, span
from skidway.wire.batch import CODEC_MASK, CONTROL, BatchHeader, assemble, iter_batches, locate_body, verify_checksum
from skidway.wire.errors import Code, Fault
from skidway.wire.kernel import COMPILED
from skidway.wire.queue_headers import DELAY_HEADER, PLACE_HEADERS, QUEUE_HEADER, REMOVED_HEADER
from skidway.wire.records import decode_headers
from skidway.wire.varint import read_varint, read_zigzag

if COMPILED:
    from skidway.wire import _kernel

MALFORMED = -1
PLAIN_KEY_BYTES = 32
"""A longer key is kept as its beginning and a digest."""

_DELAY_BYTES = DELAY_HEADER.encode()
_LATEST_MS = 2**46  # In the year 4199. A time in microseconds is later.
_CHUNK_BYTES = 256 * 1024
_OVERHEAD_BYTES = 700


class Reading(NamedTuple):
    """What to find out about the records."""

    delays: bool = False
    keys: bool = False
    letters_of: str = ""
    """Set in a dead-letter topic: all records but this queue's dead letters count as absent."""
    letters_from: frozenset[bytes] = frozenset()
    """So do those of any other topics than these, which the queue's workers may not be allowed to read."""


@dataclass(slots=True, eq=False)
class Chunk:
    """It speaks for the offsets from `start` to `end`. Its records are of one batch, and all in the page at `base`."""

    start: int
    end: int
    base: int
    header: BatchHeader
    mask: int = 0
    offsets: Sequence[int] = ()
    body: bytes = b""
    positions: Sequence[int] = (0,)
    """Where each record begins in the body, and where the last one ends."""
    stored: bytes | None = None
    """The batch, if this is all of it."""
    keys: list[bytes | None] | None = None
    delays: dict[int, int] | None = None
    """By offset, for the records that have the header. None if nobody looked."""

    @property
    def memory(self) -> int:
        extra = 0 if self.stored is None or self.stored is self.body else len(self.stored)
        return _OVERHEAD_BYTES + len(self.body) + extra + (4 if type(self.offsets) is range else 12) * len(self.offsets)

    def fitting(self, mask: int, room: int) -> int:
        """The first records of the mask that take no more than so many bytes."""
        fits = 0
        for offset in offsets_of(mask, self.base):
            index = bisect_left(self.offsets, offset)
            room -= self.positions[index + 1] - self.positions[index]
            if room < 0:
                break
            fits |= BIT[offset - self.base]
        return fits

    def cut(self, mask: int) -> tuple[bytes, int]:
        """A batch of these records alone, with their offsets, and their size."""
        count = mask.bit_count()
        if self.stored is not None and count == len(self.offsets):
            return self.stored, self.positions[-1] - self.positions[0]
        body = b"".join(self._pieces(mask))
        last = self.base + mask.bit_length() - 1
        header = self.header._replace(
            attributes=self.header.attributes & ~CODEC_MASK,
            last_offset_delta=last - self.header.base_offset,
            count=count,
        )
        return assemble(header, body), len(body)

    def only(self, mask: int) -> Chunk:
        """A copy that lets go of the other records' bytes."""
        offsets = array("q", offsets_of(mask, self.base))
        indexes = [bisect_left(self.offsets, offset) for offset in offsets]
        records = [self.body[self.positions[index] : self.positions[index + 1]] for index in indexes]
        positions = array("i", [0])
        for record in records:
            positions.append(positions[-1] + len(record))
        return Chunk(offsets[0], offsets[-1] + 1, self.base, self.header, mask, offsets, b"".join(records), positions)

    def _pieces(self, mask: int) -> list[bytes]:
        body, offsets, positions = self.body, self.offsets, self.positions
        if type(offsets) is not range:
            stretches = ((bisect_left(offsets, first), end - first) for first, end in ranges_of(mask, self.base))
            return [body[positions[index] : positions[index + count]] for index, count in stretches]
        origin = self.base - offsets.start
        if (mask & mask >> 1).bit_count() < mask.bit_count() * 3 // 4:  # Few are neighbours.
            return [body[positions[index] : positions[index + 1]] for index in offsets_of(mask, origin)]
        return [body[positions[first] : positions[end]] for first, end in ranges_of(mask, origin)]


def split_batches(batches: bytes, start: int, end: int, page_offsets: int, reading: Reading) -> Iterator[Chunk]:
    """Chunks that follow one another from `start` on, as far as the batches reach, and no further than `end`."""
    for position, header in iter_batches(batches):
        stop = min(header.next_offset, end)
        if header.count and start < stop and not header.attributes & CONTROL:
            verify_checksum(batches, position, header)
            try:
                for chunk in _split_batch(batches, position, header, start, stop, page_offsets, reading):
                    start = chunk.end
                    yield chunk
            except (IndexError, OverflowError, ValueError) as error:
                message = f"the batch at offset {header.base_offset} holds malformed records ({error})"
                raise Fault(Code.CORRUPT_BATCH, message) from None
        if start < stop:
            yield Chunk(start, stop, stop - 1 - (stop - 1) % page_offsets, header)
            start = stop
        if start >= end:
            return


def _split_batch(
    batches: bytes, position: int, header: BatchHeader, start: int, stop: int, page_offsets: int, reading: Reading
) -> Iterator[Chunk]:
    body, at, _ = locate_body(batches, position, header)
    index = 0
    offsets: Sequence[int] = range(header.base_offset, header.next_offset)
    if header.count != len(offsets):  # Compaction has left gaps.
        offsets = _read_offsets(body, _walk(body, at, header.count), header.base_offset)
    first, last = bisect_left(offsets, start), bisect_left(offsets, stop)
    while index < first:
        passed = min(first - index, 4096)
        at, index = _walk(body, at, passed)[-1], index + passed
    while index < last:
        base = offsets[index] - offsets[index] % page_offsets
        positions = _walk(body, at, min(last, bisect_left(offsets, base + page_offsets, index)) - index)
        count = max(1, bisect_right(positions, at + _CHUNK_BYTES) - 1)
        del positions[count + 1 :]
        held = offsets[index : index + count]
        is_dense = held[-1] - held[0] < count
        mask = span(held[0] - base, held[-1] + 1 - base) if is_dense else masks_of(held, page_offsets)[base]
        chunk = Chunk(start, held[-1] + 1, base, header, mask, held)
        if count == header.count:
            chunk.stored = batches[position : position + header.size]
        if chunk.stored is not None and body is batches:
            chunk.body, origin = chunk.stored, position
        else:
            chunk.body, origin = body[at : positions[-1]], at
        chunk.positions = array("i", [each - origin for each in positions] if origin else positions)
        _examine(chunk, reading)
        yield chunk
        start, at, index = chunk.end, positions[-1], index + count


def _walk(body: bytes, at: int, count: int) -> list[int]:
    """Where so many records begin, and where the last ends. Each `n` is twice a length."""
    positions = _kernel.starts(body, at, count) if COMPILED and at <= len(body) else [at]
    at = positions[-1]
    for _ in range(count + 1 - len(positions)):
        n = body[at]
        if n < 128:
            at += 1 + (n >> 1)
        elif (high := body[at + 1]) < 128:
            at += (n >> 1) + (high << 6) - 62
        else:
            n, at = read_zigzag(body, at)
            at += n >> 1
        positions.append(at)
    return positions


def _read_offsets(body: bytes, positions: list[int], base_offset: int) -> Sequence[int]:
    offsets = array("q")
    for at in positions[:-1]:
        at = read_zigzag(body, read_zigzag(body, at)[1] + 1, 10)[1]
        offsets.append(base_offset + read_varint(body, at)[0])
    return offsets


def _examine(chunk: Chunk, reading: Reading) -> None:
    if reading.delays:
        chunk.delays = {}
    needs_headers = reading.letters_of or (reading.delays and _DELAY_BYTES in chunk.body)
    if not (needs_headers or reading.keys) or (COMPILED and _examine_in_kernel(chunk, reading, bool(needs_headers))):
        return
    keys, after_keys = _read_keys(chunk.body, chunk.positions)
    if reading.keys:
        chunk.keys = keys
    if needs_headers:
        for offset, at in zip(chunk.offsets, after_keys, strict=True):
            _read_headers(chunk, offset, at, reading)


def _examine_in_kernel(chunk: Chunk, reading: Reading, needs_headers: bool) -> bool:
    """Returns False, with nothing changed, for dead letters and for a chunk with a record that the kernel leaves."""
    body, start, stop = chunk.body, chunk.positions[0], chunk.positions[-1]
    if reading.letters_of or stop > len(body):
        return False
    keys = _kernel.keys(body, start, stop) if reading.keys else None
    delays = _kernel.header_values(body, start, stop, _DELAY_BYTES) if needs_headers else None
    if any(found is not None and len(found) != len(chunk.offsets) for found in (keys, delays)):
        return False
    if keys is not None:
        chunk.keys = [key if key is None or len(key) <= PLAIN_KEY_BYTES else _shortened(key) for key in keys]
    if delays is not None:
        times = {text: _due_ms(text) for text in set(delays) if text is not None}
        chunk.delays = {o: times[text] for o, text in zip(chunk.offsets, delays, strict=True) if text is not None}
    return True


def _shortened(key: bytes) -> bytes:
    return key[:PLAIN_KEY_BYTES] + hashlib.blake2b(key, digest_size=16).digest()


def _due_ms(text: bytes) -> int:
    return due_ms if text.isdigit() and len(text) < 20 and (due_ms := int(text)) < _LATEST_MS else MALFORMED


def _read_keys(body: bytes, positions: Sequence[int]) -> tuple[list[bytes | None], list[int]]:
    """Also where each record's value begins."""
    keys: list[bytes | None] = []
    after_keys = []
    for at in positions[:-1]:
        while body[at] > 127:  # The length, and then the attributes.
            at += 1
        at += 2
        while body[at] > 127:  # The timestamp.
            at += 1
        at += 1
        while body[at] > 127:  # The offset.
            at += 1
        n = body[at + 1]
        if n < 128:
            at += 2
        else:
            n, at = read_zigzag(body, at + 1)
        if n & 1:
            keys.append(None)
        else:
            key = body[at : (at := at + (n >> 1))]
            keys.append(_shortened(key) if n > 2 * PLAIN_KEY_BYTES else key)
        after_keys.append(at)
    return keys, after_keys


def _read_headers(chunk: Chunk, offset: int, value_at: int, reading: Reading) -> None:
    n, at = read_zigzag(chunk.body, value_at)
    at += 0 if n & 1 else n >> 1
    headers = dict(decode_headers(chunk.body, at)[0]) if chunk.body[at] else {}  # The last of a name counts.
    if reading.letters_of and (
        headers.get(QUEUE_HEADER) != reading.letters_of.encode()
        or headers.get(PLACE_HEADERS[0]) not in reading.letters_from
        or REMOVED_HEADER in headers
    ):
        chunk.mask ^= BIT[offset - chunk.base]
    elif chunk.delays is not None and DELAY_HEADER in headers:
        due_ms = _due_ms(headers[DELAY_HEADER] or b"")
        if due_ms != MALFORMED or not reading.letters_of:  # Or a redrive would only kill it again.
            chunk.delays[offset] = due_ms
