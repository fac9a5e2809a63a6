"""A consumer's settings, once they have been checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from skidway.client._checks import Place
from skidway.client._consumer.selection import Selection
from skidway.client._consumer.values import ValueDecoder
from skidway.client._credentials import Credentials
from skidway.client._producer.producer import AsyncProducer, Producer
from skidway.v1.broker_pb2 import Isolation


@dataclass(frozen=True, slots=True)
class Settings:
    bootstrap: tuple[str, ...]
    selection: Selection
    group: str | None
    start: Place
    isolation: Isolation.ValueType
    auto_commit: bool
    commit_after: Producer[Any] | AsyncProducer[Any] | None
    min_bytes: int
    max_wait: float
    session_timeout: float
    processing_timeout: float
    instance_id: str | None
    values: ValueDecoder | None
    skip_deleted: bool
    to_end: bool
    buffer_bytes: int
    timeout: float
    credentials: Credentials | None

    @property
    def partition_bytes(self) -> int:
        """How far ahead of the application one partition is fetched."""
        return max(self.min_bytes, min(1024 * 1024, self.buffer_bytes // 4))
