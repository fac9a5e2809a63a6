"""Topic names, and a topic's settings as a whole: their defaults, and how they must fit together."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice
from typing import Any

from skidway.coordinator.metadata.topic_settings import (
    KAFKA_DEFAULTS,
    LARGEST_RECORD_BYTES,
    NEVER,
    SETTINGS,
    check_setting,
)
from skidway.wire.compression import Codec
from skidway.wire.errors import Code, Fault
from skidway.wire.timestamps import ANY_TIME, DEFAULT_BOUNDS, TimestampBounds

COMMITS_TOPIC = "__skidway_commits"

_NAME = re.compile(r"[a-zA-Z0-9._-]{1,249}")
_CODECS = {"uncompressed": Codec.NONE, "gzip": Codec.GZIP, "snappy": Codec.SNAPPY, "lz4": Codec.LZ4, "zstd": Codec.ZSTD}
_PARSERS: dict[str, Callable[[str], object]] = {
    "boolean": lambda text: text == "true",
    "int": int,
    "long": int,
    "double": float,
}


@dataclass(frozen=True)
class TopicConfig:
    """The settings that have an effect, with the defaults filled in. A retention of -1 has no limit."""

    retention_ms: int = 7 * 86_400_000
    retention_bytes: int = -1
    segment_bytes: int = 256 * 1024 * 1024
    segment_ms: int = 86_400_000
    cleanup_policy: str = "delete"
    delete_retention_ms: int = 86_400_000
    min_compaction_lag_ms: int = 0
    max_compaction_lag_ms: int = NEVER
    min_cleanable_dirty_ratio: float = 0.33
    min_insync_replicas: int = 1
    unclean_leader_election_enable: bool = False
    max_message_bytes: int = 1_048_588
    max_decompressed_message_bytes: int = LARGEST_RECORD_BYTES
    compression_type: str = "producer"
    message_timestamp_type: str = "CreateTime"
    message_timestamp_before_max_ms: int = DEFAULT_BOUNDS.behind_ms
    message_timestamp_after_max_ms: int = DEFAULT_BOUNDS.ahead_ms
    flush_ms: int = 1000
    flush_messages: int = NEVER

    @cached_property
    def compacts(self) -> bool:
        return "compact" in self.cleanup_policy

    @cached_property
    def deletes(self) -> bool:
        return "delete" in self.cleanup_policy

    @cached_property
    def codec(self) -> Codec | None:
        """The one that batches are stored in, or None for the producer's."""
        return _CODECS.get(self.compression_type)

    @cached_property
    def limits_records(self) -> bool:
        return self.max_decompressed_message_bytes < LARGEST_RECORD_BYTES

    @cached_property
    def uses_append_time(self) -> bool:
        return self.message_timestamp_type == "LogAppendTime"

    @cached_property
    def timestamp_bounds(self) -> TimestampBounds:
        if self.uses_append_time:
            return ANY_TIME
        return TimestampBounds(self.message_timestamp_before_max_ms, self.message_timestamp_after_max_ms)

    def as_text(self) -> dict[str, str]:
        values = {name: getattr(self, field) for name, field in _FIELDS.items()}
        return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in values.items()}


_FIELDS = {field.name.replace("_", "."): field.name for field in fields(TopicConfig)}
_DEFAULTS = KAFKA_DEFAULTS | TopicConfig().as_text()


def default_min_isr(replicas: int) -> int:
    return 2 if replicas >= 3 else 1


def effective_config(overrides: Mapping[str, str], replicas: int) -> TopicConfig:
    """The settings in force, given overrides that `check_settings` has passed."""
    values: dict[str, Any] = {"min_insync_replicas": default_min_isr(replicas)}
    if both := overrides.get("message.timestamp.difference.max.ms"):
        values["message_timestamp_before_max_ms"] = values["message_timestamp_after_max_ms"] = int(both)
    for name, text in overrides.items():
        if name in _FIELDS:
            values[_FIELDS[name]] = _PARSERS.get(SETTINGS[name].kind.type, str)(text)
    return TopicConfig(**values)


def is_default(name: str, value: str) -> bool:
    """Whether a checked value is what a topic with one replica has anyway."""
    return _DEFAULTS.get(name) == value


def check_settings(settings: Mapping[str, str], replicas: int) -> dict[str, str]:
    """Return the settings in their normal form, or raise for the first that is not allowed."""
    names = sorted(islice(settings, len(SETTINGS) + 1))  # If there are more, one of these is unknown already.
    checked = {name: check_setting(name, settings[name]) for name in names}
    needed = int(checked.get("min.insync.replicas", 1))
    if needed > replicas:
        raise Fault(
            Code.INVALID_CONFIG,
            f"min.insync.replicas is {needed}, but the topic has {replicas} replica(s): lower it or use more replicas",
        )
    least, most = int(checked.get("min.compaction.lag.ms", 0)), int(checked.get("max.compaction.lag.ms", NEVER))
    if least > most:
        raise Fault(
            Code.INVALID_CONFIG,
            f"min.compaction.lag.ms is {least}, which is more than max.compaction.lag.ms, {most}: change one of them",
        )
    return checked


def check_topic_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name in (".", ".."):
        raise Fault(
            Code.INVALID_TOPIC,
            f"{name[:300]!r} cannot name a topic: use 1 to 249 of the characters a-z A-Z 0-9 . _ - (not '.' or '..')",
        )
    if is_internal(name):
        raise Fault(Code.INVALID_TOPIC, f"{name!r} is reserved for Skidway's own use: choose another name")


def is_internal(name: str) -> bool:
    return name.startswith("__skidway")
