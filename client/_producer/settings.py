"""A producer's settings, and the checks of what is given to `send`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from skidway.client import _checks as check
from skidway.client._credentials import Credentials, Security, credentials_for
from skidway.client._errors import InvalidArgumentError, InvalidRecordError
from skidway.client._producer.columns import is_plain
from skidway.v1 import broker_pb2 as pb
from skidway.wire.compression import Codec
from skidway.wire.records import Headers

Data = bytes | bytearray | memoryview | str | None
HeadersGiven = Iterable[tuple[str, Data]] | Mapping[str, Data]
Acks = Literal[0, 1, "0", "1", "all"]
Compression = Literal["gzip", "snappy", "lz4", "zstd"] | None
Partitioner = Literal["round_robin", "sticky"] | Callable[[str, bytes | None, bytes | None, int], int] | None

_ACKS = {"all": pb.ACKS_ALL, "-1": pb.ACKS_ALL, "1": pb.ACKS_LEADER, "0": pb.ACKS_NONE}


@dataclass(frozen=True, slots=True)
class Settings:
    bootstrap: tuple[str, ...]
    acks: pb.Acks.ValueType
    linger: float
    batch_bytes: int
    codec: Codec
    partitioner: Partitioner
    timeout: float
    buffer_bytes: int
    credentials: Credentials | None

    @property
    def idempotent(self) -> bool:
        return self.acks == pb.ACKS_ALL


def checked_settings(
    bootstrap: str,
    acks: Acks,
    linger: float,
    batch_bytes: int,
    compression: Compression,
    partitioner: Partitioner,
    timeout: float,
    buffer_bytes: int,
    security: Security | None,
) -> Settings:
    if str(acks) not in _ACKS:
        raise InvalidArgumentError(f'acks must be "all", 1 or 0, not {acks!r}.')
    codec = Codec.__members__.get(str(compression).upper())
    if codec is None:
        raise InvalidArgumentError(f'compression must be "gzip", "snappy", "lz4", "zstd" or None, not {compression!r}.')
    if not callable(partitioner) and partitioner not in (None, "round_robin", "sticky"):
        raise InvalidArgumentError(
            'partitioner must be None, "round_robin", "sticky" or a function of (topic, key, value, partition_count), '
            f"not {partitioner!r}."
        )
    timeout = check.seconds("timeout", timeout, 0.001)
    return Settings(
        bootstrap=check.addresses(bootstrap),
        acks=_ACKS[str(acks)],
        linger=min(check.seconds("linger", linger), timeout / 2),  # Leaves time to send.
        batch_bytes=check.integer("batch_bytes", batch_bytes, 1),
        codec=codec,
        partitioner=partitioner,
        timeout=timeout,
        buffer_bytes=check.integer("buffer_bytes", buffer_bytes, 1, check.INT64_MAX),
        credentials=credentials_for(security),
    )


def as_bytes(name: str, data: object) -> bytes | None:
    if data is None:
        return None
    if isinstance(data, str):
        try:
            return data.encode()
        except UnicodeEncodeError as error:
            raise InvalidRecordError(f"{name} cannot be sent as UTF-8 ({error}). Pass bytes instead.") from None
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise InvalidRecordError(
        f"{name} must be bytes, str or None, not {type(data).__name__}. Serialize it first, say with json.dumps."
    )


def all_as_bytes(name: str, items: Any) -> list[bytes | None]:
    if isinstance(items, str | bytes | bytearray | Mapping) or not isinstance(items, Iterable):
        raise InvalidRecordError(f"{name} must be a list or another iterable of records, not {type(items).__name__}.")
    listed = list(items)
    if is_plain(listed):
        return listed
    label = f"Each of the {name}"
    return [as_bytes(label, item) for item in listed]


def as_headers(headers: Any) -> Headers:
    pairs = headers.items() if isinstance(headers, Mapping) else headers
    checked = []
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise InvalidRecordError(f'headers must be pairs such as [("name", b"value")], but one is {pair!r:.60}.')
        as_bytes("A header's name", pair[0])
        checked.append((pair[0], as_bytes("A header's value", pair[1])))
    return tuple(checked)
