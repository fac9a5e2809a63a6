"""A consumer's settings, once they have been checked."""

from __future__ import annotations

from dataclasses import dataclass

from skidway.client._checks import Place
from skidway.client._credentials import Credentials
from skidway.client._producer.producer import AsyncProducer, Producer


@dataclass(frozen=True, slots=True)
class Settings:
    bootstrap: tuple[str, ...]
    topics: tuple[str, ...]
    group: str | None
    start: Place
    auto_commit: bool
    commit_after: Producer | AsyncProducer | None
    min_bytes: int
    max_wait: float
    session_timeout: float
    processing_timeout: float
    instance_id: str | None
    skip_deleted: bool
    to_end: bool
    buffer_bytes: int
    timeout: float
    credentials: Credentials | None

    @property
    def partition_bytes(self) -> int:
        """How far ahead of the application one partition is fetched."""
        return max(self.min_bytes, min(1024 * 1024, self.buffer_bytes // 4))
