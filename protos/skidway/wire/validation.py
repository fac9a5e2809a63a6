"""The check that a producer's batch passes before it is stored.

A stored batch that cannot be decoded would block every consumer of its partition, so every record is walked:
whatever is accepted here, `decode_records` reads. No state is shared, so any thread may call it.
"""

from __future__ import annotations

from skidway.wire.batch import (
    CODEC_MASK,
    CONTROL,
    HEADER_BYTES,
    MAGIC,
    MAGIC_AT,
    TRANSACTIONAL,
    BatchHeader,
    assemble,
    locate_body,
    read_header,
    verify_checksum,
)
from skidway.wire.errors import Code, Fault
from skidway.wire.kernel import COMPILED
from skidway.wire.records import decode_headers
from skidway.wire.timestamps import DEFAULT_BOUNDS, LATEST_TIMESTAMP, NO_TIMESTAMP, TimestampBounds
from skidway.wire.varint import read_varint, read_zigzag

if COMPILED:
    from skidway.wire import _kernel

MAX_HEADERS_PER_RECORD = 1024
MAX_RECORDS_PER_BATCH = 1_000_000

_RECORDS_PER_STEP = 5000
_HEADERS_PER_STEP = 5000
_KERNEL_SPEEDUP = 50


def validate_batch(
    batch: bytes, *, max_bytes: int, needs_key: bool, now_ms: int, bounds: TimestampBounds = DEFAULT_BOUNDS
) -> tuple[bytes, BatchHeader]:
    """Returns the batch, with its max timestamp corrected if need be, and its header; or raises a Fault."""
    validation = Validation(batch, max_bytes, needs_key, now_ms, bounds)
    while (validated := validation.advance()) is None:
        pass
    return validated


class Validation:
    """`validate_batch` in steps of bounded work, between which the caller can do something else."""

    def __init__(
        self, batch: bytes, max_bytes: int, needs_key: bool, now_ms: int, bounds: TimestampBounds = DEFAULT_BOUNDS
    ) -> None:
        if len(batch) > max_bytes:
            raise Fault(
                Code.RECORD_TOO_LARGE,
                f"the batch is {len(batch)} bytes and the limit is {max_bytes}; "
                "send smaller records or raise the topic's max.message.bytes",
            )
        if len(batch) > MAGIC_AT and batch[MAGIC_AT] != MAGIC:
            raise _invalid(f"it has format version {batch[MAGIC_AT]}, and only record batch v2 is supported")
        header = read_header(batch)
        if header.size > len(batch):
            raise Fault(Code.CORRUPT_BATCH, f"the batch is cut short: {len(batch)} of its {header.size} bytes came")
        verify_checksum(batch, 0, header)
        _check_header(header, len(batch))
        body, start, _ = locate_body(batch, 0, header)
        self.steps = 0
        """What the last `advance` cost, as a number of records and headers checked in Python."""
        self._batch = batch
        self._header: BatchHeader = header
        self._needs_key = needs_key
        self._now_ms = now_ms
        self._bounds = bounds
        self._skips_undated = False
        self._body: bytes = body
        self._at: int = start
        self._checked = 0
        self._extremes: list[int] = []  # The lowest and the highest timestamp delta of each step.

    def advance(self) -> tuple[bytes, BatchHeader] | None:
        """What `validate_batch` returns, or None if records remain to be checked."""
        if self._skips_undated or not (COMPILED and self._step_in_kernel()):
            self._step()
        if self._checked < (count := self._header.count):
            return None
        if self._at != len(self._body):
            raise _invalid(f"it holds more data than the {count} records that it claims")
        return self._with_timestamps_checked()

    def _step_in_kernel(self) -> bool:
        allowed = _RECORDS_PER_STEP * _KERNEL_SPEEDUP
        self._at, self._checked, taken, *extremes = _kernel.validate(
            self._body, self._at, self._checked, self._header.count, self._needs_key, MAX_HEADERS_PER_RECORD, allowed
        )
        if taken:
            self.steps = taken // _KERNEL_SPEEDUP
            self._extremes += extremes
        return taken > 0

    def _step(self) -> None:
        count, first = self._header.count, self._checked
        stamps: set[int] = set()
        try:
            self._at, self._checked, headers = _walk(
                self._body, self._at, first, min(count, first + _RECORDS_PER_STEP), self._needs_key, stamps
            )
        except IndexError:
            raise _invalid(f"its data ends before the {count} records that it claims") from None
        except ValueError as error:
            raise _invalid(str(error)) from None
        self.steps = self._checked - first + headers
        if max(stamps) >> 64:
            raise _invalid("a timestamp delta does not fit in 64 bits")
        deltas = [(n >> 1) ^ -(n & 1) for n in stamps]
        if self._skips_undated:
            deltas = [delta for delta in deltas if self._header.base_timestamp + delta != NO_TIMESTAMP]
        if deltas:
            self._extremes += (min(deltas), max(deltas))

    def _with_timestamps_checked(self) -> tuple[bytes, BatchHeader] | None:
        header, now_ms = self._header, self._now_ms
        earliest, latest = header.base_timestamp + min(self._extremes), header.base_timestamp + max(self._extremes)
        behind_ms, ahead_ms = self._bounds
        if earliest < 0 or earliest < now_ms - behind_ms or latest > now_ms + ahead_ms or latest > LATEST_TIMESTAMP:
            for timestamp in (earliest, latest):
                if objection := self._bounds.objection(timestamp, now_ms):
                    raise Fault(Code.INVALID_TIMESTAMP, objection)
            if earliest < latest and behind_ms < now_ms:
                # A record without a timestamp has hidden the oldest one that has, so they are all walked again.
                self._at = 0 if header.attributes & CODEC_MASK else HEADER_BYTES
                self._checked, self._extremes, self._skips_undated = 0, [], True
                return None
        if latest == header.max_timestamp:
            return self._batch, header
        header = header._replace(max_timestamp=latest)
        return assemble(header, self._batch[HEADER_BYTES:]), header


def _invalid(reason: str) -> Fault:
    return Fault(Code.INVALID_RECORD, f"the batch was refused: {reason}")


def _check_header(header: BatchHeader, size: int) -> None:
    if header.size != size:
        raise _invalid("more data follows it; send exactly one batch per partition")
    if header.base_offset != 0:
        raise _invalid(f"its base offset is {header.base_offset}; send 0, as the broker assigns offsets")
    if header.attributes & CONTROL:
        raise _invalid("it is a control batch, and only a broker writes those")
    if header.attributes & ~(CODEC_MASK | TRANSACTIONAL):
        attributes = header.attributes & 0xFFFF
        raise _invalid(f"its attributes are {attributes:#06x}; a producer may set only the codec and 0x10")
    if header.count < 1 or header.count != header.last_offset_delta + 1:
        raise _invalid(f"it claims {header.count} records and a last offset delta of {header.last_offset_delta}")
    if header.count > MAX_RECORDS_PER_BATCH:
        raise Fault(
            Code.RECORD_TOO_LARGE,
            f"the batch has {header.count} records and the limit is {MAX_RECORDS_PER_BATCH}; send smaller batches",
        )
    if header.producer_id < -1:
        raise _invalid(f"its producer id is {header.producer_id}; send -1 for none")
    if header.producer_id >= 0 and (header.base_sequence < 0 or header.producer_epoch < 0):
        raise _invalid("it has a producer id, so its producer epoch and sequence must not be negative")


def _walk(body: bytes, at: int, first: int, stop: int, needs_key: bool, stamps: set[int]) -> tuple[int, int, int]:
    """Checks the records from `first` until `stop`, or fewer if they have many headers, and collects their timestamps.

    Returns the position and the number of the next record, and how many headers there were.
    """
    previous = -1
    all_headers = 0
    # Each `n` is a number in zigzag form: even for a length, 1 for null, and otherwise negative.
    for expected in range(2 * first, 2 * stop, 2):
        n = body[at]
        if n < 128:
            at += 1
        elif (high := body[at + 1]) < 128:
            n += (high << 7) - 128
            at += 2
        else:
            n, at = read_zigzag(body, at)
        if n & 1:
            raise ValueError(f"record {expected >> 1} has a negative length")
        end = at + (n >> 1)

        n = body[at + 1]
        if n < 128:
            at += 2
        else:
            n, at = read_zigzag(body, at + 1, 10)
        if n != previous:
            stamps.add(n)
            previous = n

        n = body[at]
        if n < 128:
            at += 1
        elif (high := body[at + 1]) < 128:
            n += (high << 7) - 128
            at += 2
        else:
            n, at = read_zigzag(body, at)
        if n != expected:
            raise ValueError(f"record {expected >> 1} has the wrong offset delta; number them from 0")

        n = body[at]
        if n == 1:
            if needs_key:
                raise ValueError(f"record {expected >> 1} has no key, and a compacted topic needs one on every record")
            at += 1
        else:
            if n < 128:
                at += 1
            else:
                n, at = read_zigzag(body, at)
            if n & 1:
                raise ValueError(f"record {expected >> 1} has a negative key length")
            at += n >> 1

        n = body[at]
        if n < 128:
            at += 1
        elif (high := body[at + 1]) < 128:
            n += (high << 7) - 128
            at += 2
        else:
            n, at = read_zigzag(body, at)
        if n & 1 and n != 1:
            raise ValueError(f"record {expected >> 1} has a negative value length")
        at += n >> 1

        if body[at]:
            headers = read_varint(body, at)[0]
            if headers > MAX_HEADERS_PER_RECORD:
                raise ValueError(f"a record has {headers} headers and the limit is {MAX_HEADERS_PER_RECORD}")
            at = decode_headers(body, at)[1]
            all_headers += headers
            if all_headers > _HEADERS_PER_STEP and at == end:
                return at, (expected >> 1) + 1, all_headers
        else:
            at += 1
        if at != end:
            raise ValueError(f"the length of record {expected >> 1} does not match its fields")
    return at, stop, all_headers
