"""Every topic setting of Kafka 4.4, and a few of Kafka 3: its type, the values that are allowed, and whether it acts.

A setting that only tunes Kafka's internals is checked as Kafka checks it and stored, so that the programs which send
it work. A value that promises something which Skidway does not do is refused, with the reason.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from skidway.wire.errors import Code, Fault

NEVER = 2**63 - 1
MAX_BATCH_BYTES = 32 * 1024 * 1024
LARGEST_RECORD_BYTES = 2**31 - 9
"""Kafka's default for max.decompressed.message.bytes, which is no limit."""

_MAX_INT = 2**31 - 1
_MAX_VALUE_LENGTH = 32_767
_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_DECIMAL = re.compile(r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_REPLICA = re.compile(r"[0-9]+:[0-9]+")
_RELEASE = re.compile(r"[0-9]{1,2}(\.[0-9]{1,2}){1,3}(-IV[0-9])?")

Type = Literal["boolean", "string", "int", "long", "double", "list"]


class Kind(NamedTuple):
    type: Type
    normalise: Callable[[str], str]
    """Raises ValueError, which says what to use instead."""


class Setting(NamedTuple):
    kind: Kind
    has_effect: bool = True
    kafka_default: str | None = None
    """Of one without effect that Kafka lists for every topic."""


def list_items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")] if text.strip() else []


def _whole(low: int, high: int = NEVER, *, zero: bool = True) -> Kind:
    def normalise(text: str) -> str:
        if not _INTEGER.fullmatch(text) or not low <= int(text) <= high or not (zero or int(text)):
            allowed = f"of at least {low}" if high == NEVER else f"from {low} to {high}"
            raise ValueError(f"use a whole number {allowed}{'' if zero else ', but not 0'}")
        return str(int(text))

    return Kind("long" if high == NEVER else "int", normalise)


def _one_of(*choices: str, type: Type = "string") -> Kind:
    def normalise(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"use {', '.join(choices[:-1])} or {choices[-1]}")

    return Kind(type, normalise)


_BOOLEAN = _one_of("true", "false", type="boolean")


def _policy(text: str) -> str:
    policies = set(list_items(text.lower()))
    if not policies <= {"compact", "delete"}:
        raise ValueError("use 'delete', 'compact', 'compact,delete', or nothing to keep every record")
    return ",".join(sorted(policies))


def _size_limit(text: str) -> str:
    """Kafka takes every negative size for no limit."""
    return "-1" if _INTEGER.fullmatch(text) and int(text) < 0 else _whole(-1).normalise(text)


def _batch_limit(text: str) -> str:
    if _INTEGER.fullmatch(text) and int(text) > MAX_BATCH_BYTES:
        raise ValueError(f"Skidway stores no batch larger than 32 MiB, so use at most {MAX_BATCH_BYTES}")
    return _whole(0, MAX_BATCH_BYTES).normalise(text)


def _ratio(text: str) -> str:
    if not _DECIMAL.fullmatch(text) or float(text) > 1:
        raise ValueError("use a number from 0 to 1")
    return str(float(text))


def _replicas(text: str) -> str:
    items = list_items(text)
    if items != ["*"] and not all(_REPLICA.fullmatch(item) for item in items):
        raise ValueError("use * or a list of PARTITION:BROKER")
    return ",".join(items)


def _release(text: str) -> str:
    if not _RELEASE.fullmatch(text):
        raise ValueError("use a release of Kafka, such as 3.0-IV1")
    return text


def _no_tiers(text: str) -> str:
    if _BOOLEAN.normalise(text) == "true":
        raise ValueError("Skidway has no tiered storage, and keeps every record on the brokers' disks: leave it out")
    return "false"


def _without_effect(kind: Kind, kafka_default: object = None) -> Setting:
    return Setting(kind, False, None if kafka_default is None else str(kafka_default))


SETTINGS = {
    "cleanup.policy": Setting(Kind("list", _policy)),
    "compression.type": Setting(_one_of("producer", "uncompressed", "gzip", "snappy", "lz4", "zstd")),
    "delete.retention.ms": Setting(_whole(0)),
    "flush.messages": Setting(_whole(1)),
    "flush.ms": Setting(_whole(0)),
    "max.compaction.lag.ms": Setting(_whole(1)),
    "max.decompressed.message.bytes": Setting(_whole(1, LARGEST_RECORD_BYTES)),
    "max.message.bytes": Setting(Kind("int", _batch_limit)),
    "message.timestamp.after.max.ms": Setting(_whole(0)),
    "message.timestamp.before.max.ms": Setting(_whole(0)),
    "message.timestamp.type": Setting(_one_of("CreateTime", "LogAppendTime")),
    "min.cleanable.dirty.ratio": Setting(Kind("double", _ratio)),
    "min.compaction.lag.ms": Setting(_whole(0)),
    "min.insync.replicas": Setting(_whole(1, 1000)),
    "retention.bytes": Setting(Kind("long", _size_limit)),
    "retention.ms": Setting(_whole(-1)),
    "segment.bytes": Setting(_whole(1024, _MAX_INT)),
    "segment.ms": Setting(_whole(1)),
    "unclean.leader.election.enable": Setting(_BOOLEAN),
    # Kafka 4 has dropped these three.
    "message.timestamp.difference.max.ms": Setting(_whole(0)),
    "message.downconversion.enable": _without_effect(_BOOLEAN),
    "message.format.version": _without_effect(Kind("string", _release)),
    # How Kafka compresses, lays out its files and copies replicas.
    "compression.gzip.level": _without_effect(_whole(-1, 9, zero=False), -1),
    "compression.lz4.level": _without_effect(_whole(1, 17), 9),
    "compression.zstd.level": _without_effect(_whole(-131_072, 22), 3),
    "file.delete.delay.ms": _without_effect(_whole(0), 60_000),
    "follower.replication.throttled.replicas": _without_effect(Kind("list", _replicas), ""),
    "index.interval.bytes": _without_effect(_whole(0, _MAX_INT), 4096),
    "internal.segment.bytes": _without_effect(_whole(-_MAX_INT - 1, _MAX_INT)),
    "leader.replication.throttled.replicas": _without_effect(Kind("list", _replicas), ""),
    "preallocate": _without_effect(_BOOLEAN, "false"),
    "segment.index.bytes": _without_effect(_whole(4, _MAX_INT), 10_485_760),
    "segment.jitter.ms": _without_effect(_whole(0), 0),
    # On Kafka too, these do nothing without share groups or tiered storage.
    "errors.deadletterqueue.group.enable": _without_effect(_BOOLEAN, "false"),
    "local.retention.bytes": _without_effect(_whole(-2), -2),
    "local.retention.ms": _without_effect(_whole(-2), -2),
    "remote.copy.lag.bytes": _without_effect(_whole(-1), -1),
    "remote.copy.lag.ms": _without_effect(_whole(-1), 0),
    "remote.log.copy.disable": _without_effect(_BOOLEAN, "false"),
    "remote.log.delete.on.disable": _without_effect(_BOOLEAN, "false"),
    "remote.storage.enable": _without_effect(Kind("boolean", _no_tiers), "false"),
}
KAFKA_DEFAULTS = {name: s.kafka_default for name, s in SETTINGS.items() if s.kafka_default is not None}


def check_setting_name(name: str) -> None:
    if name not in SETTINGS:
        close = difflib.get_close_matches(name[:100], SETTINGS, n=1)
        hint = f"did you mean {close[0]}?" if close else "use one of Kafka's, such as retention.ms"
        raise Fault(Code.INVALID_CONFIG, f"unknown topic setting {name[:100]!r}: {hint}")


def check_setting(name: str, text: str) -> str:
    """The value in its normal form."""
    check_setting_name(name)
    try:
        if len(text) > _MAX_VALUE_LENGTH:
            raise ValueError(f"use at most {_MAX_VALUE_LENGTH} characters")
        return SETTINGS[name].kind.normalise(text.strip())
    except ValueError as error:
        raise Fault(Code.INVALID_CONFIG, f"{name} is {text[:100]!r}: {error}") from None
