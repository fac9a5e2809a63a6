"""A producer's settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from skidway.client import _checks as check
from skidway.client._credentials import Credentials, Security, credentials_for
from skidway.client._errors import InvalidArgumentError
from skidway.v1 import broker_pb2 as pb
from skidway.wire.compression import Codec

Acks = Literal[0, 1, "0", "1", "all"]
Compression = Literal["gzip", "snappy", "lz4", "zstd"] | None
Partitioner = Literal["crc32", "round_robin", "sticky"] | Callable[[str, bytes | None, bytes | None, int], int] | None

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
    transactional_id: str | None
    transaction_timeout: float

    @property
    def idempotent(self) -> bool:
        return self.acks == pb.ACKS_ALL


def checked_settings(
    bootstrap: str | None,
    acks: Acks,
    linger: float,
    batch_bytes: int,
    compression: Compression,
    partitioner: Partitioner,
    timeout: float,
    buffer_bytes: int,
    security: Security | None,
    transactional_id: str | None = None,
    transaction_timeout: float = 60.0,
) -> Settings:
    if str(acks) not in _ACKS:
        raise InvalidArgumentError(f'acks must be "all", 1 or 0, not {acks!r}.')
    if transactional_id is not None and _ACKS[str(acks)] != pb.ACKS_ALL:
        raise InvalidArgumentError(f'Transactions need acks="all", not {acks!r}.')
    codec = Codec.__members__.get(str(compression).upper())
    if codec is None:
        raise InvalidArgumentError(f'compression must be "gzip", "snappy", "lz4", "zstd" or None, not {compression!r}.')
    if not callable(partitioner) and partitioner not in (None, "crc32", "round_robin", "sticky"):
        raise InvalidArgumentError(
            'partitioner must be None, "crc32", "round_robin", "sticky" or a function of '
            f"(topic, key, value, partition_count), not {partitioner!r}."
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
        transactional_id=None if transactional_id is None else check.text("transactional_id", transactional_id),
        transaction_timeout=check.seconds("transaction_timeout", transaction_timeout, 0.1, 900),
    )
