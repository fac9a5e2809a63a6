from collections.abc import Sequence

from skidway.wire.batch import Bytes
from skidway.wire.columns import Strings
from skidway.wire.records import Record, Run

def murmur2(key: bytes) -> int: ...
def validate(
    body: Bytes, start: int, first: int, count: int, needs_key: bool, max_headers: int, steps: int
) -> tuple[int, int, int, int, int]:
    """Checks the records from number `first` until `count`, or until it has taken `steps` records and headers.

    Returns the position and the number of the next record, the steps taken, and the lowest and highest timestamp delta.
    """

def scan(body: bytes, start: int, stop: int, limit: int, lowest_delta: int, end_delta: int) -> tuple[int, int, int]:
    """Passes at most `limit` records whose offset deltas are in a range.

    Returns the position of the next record, how many were passed, and the last one's offset delta.
    """

def decode(
    kind: type[Record],
    body: bytes,
    start: int,
    stop: int,
    limit: int,
    topic: str,
    partition: int,
    base_offset: int,
    base_timestamp: int,
) -> tuple[list[Record], int]:
    """At most `limit` records, and the position after them."""

def keys_or_values(runs: Sequence[Run], keys: bool) -> list[bytes | None]: ...
def starts(body: bytes, start: int, limit: int) -> list[int]:
    """Where each of at most `limit` records begins, and where the last one ends."""

def keys(body: bytes, start: int, stop: int) -> list[bytes | None]: ...
def header_values(body: bytes, start: int, stop: int, wanted: bytes) -> list[bytes | None]:
    """For each record, the value of its last header of that name, which is empty if it is null. None if it has none."""

def columns(runs: Sequence[Run]) -> tuple[Strings, bytes, bytes, bytes, Strings, Strings, bytes, Strings, Strings]:
    """The fields of `Columns`."""
