"""Topic names and settings: what is allowed, and the defaults. Settings keep Kafka's names and units."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

from skidway.wire.errors import Code, Fault

COMMITS_TOPIC = "__skidway_commits"
NEVER = 2**63 - 1
MAX_BATCH_BYTES = 32 * 1024 * 1024

_MAX_POLICY_PARTS = 1000
_NAME = re.compile(r"[a-zA-Z0-9._-]{1,249}")
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_POLICIES = ("delete", "compact", "compact,delete")
_RANGES = {
    "retention.ms": (-1, NEVER),
    "retention.bytes": (-1, NEVER),
    "segment.bytes": (1024, 2**31 - 1 - MAX_BATCH_BYTES),
    "segment.ms": (1, NEVER),
    "delete.retention.ms": (0, NEVER),
    "min.insync.replicas": (1, 1000),
    "max.message.bytes": (128, MAX_BATCH_BYTES),
    "flush.ms": (0, NEVER),
    "flush.messages": (1, NEVER),
}
SETTINGS = tuple(sorted([*_RANGES, "cleanup.policy"]))


@dataclass(frozen=True, slots=True)
class TopicConfig:
    """A topic's settings with the defaults filled in. A retention of -1 has no limit."""

    retention_ms: int = 7 * 86_400_000
    retention_bytes: int = -1
    segment_bytes: int = 256 * 1024 * 1024
    segment_ms: int = 86_400_000
    cleanup_policy: str = "delete"
    delete_retention_ms: int = 86_400_000
    min_insync_replicas: int = 1
    max_message_bytes: int = 1_048_588
    flush_ms: int = 1000
    flush_messages: int = NEVER

    @property
    def compacts(self) -> bool:
        return "compact" in self.cleanup_policy

    @property
    def deletes(self) -> bool:
        return "delete" in self.cleanup_policy

    def as_text(self) -> dict[str, str]:
        return {name: str(getattr(self, name.replace(".", "_"))) for name in SETTINGS}


def default_min_isr(replicas: int) -> int:
    return 2 if replicas >= 3 else 1


def effective_config(overrides: Mapping[str, str], replicas: int) -> TopicConfig:
    """The settings in force, given overrides that `check_settings` has passed."""
    numbers = {name.replace(".", "_"): int(text) for name, text in overrides.items() if name in _RANGES}
    numbers.setdefault("min_insync_replicas", default_min_isr(replicas))
    return replace(TopicConfig(), cleanup_policy=overrides.get("cleanup.policy", "delete"), **numbers)


def check_settings(settings: Mapping[str, str], replicas: int) -> dict[str, str]:
    """Return the settings in their normal form, or raise for the first that is not allowed."""
    names = sorted(islice(settings, len(SETTINGS) + 1))  # If there are more, one of these is unknown already.
    checked = {name: _check_setting(name, settings[name]) for name in names}
    needed = int(checked.get("min.insync.replicas", 1))
    if needed > replicas:
        raise Fault(
            Code.INVALID_CONFIG,
            f"min.insync.replicas is {needed}, but the topic has {replicas} replica(s): lower it or use more replicas",
        )
    return checked


def check_setting_name(name: str) -> None:
    if name not in SETTINGS:
        close = difflib.get_close_matches(name[:100], SETTINGS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(SETTINGS)}"
        raise Fault(Code.INVALID_CONFIG, f"unknown topic setting {name[:100]!r}: {hint}")


def _check_setting(name: str, text: str) -> str:
    check_setting_name(name)
    if name == "cleanup.policy":
        policy = ",".join(sorted({part.strip() for part in text.lower().split(",", _MAX_POLICY_PARTS)}))
        if policy not in _POLICIES:
            raise Fault(
                Code.INVALID_CONFIG, f"cleanup.policy is {text[:100]!r}: use 'delete', 'compact' or 'compact,delete'"
            )
        return policy
    low, high = _RANGES[name]
    if not _INTEGER.fullmatch(text.strip()) or not low <= int(text) <= high:
        allowed = f"of at least {low}" if high == NEVER else f"from {low} to {high}"
        raise Fault(Code.INVALID_CONFIG, f"{name} is {text[:100]!r}: use a whole number {allowed}")
    return str(int(text))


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
