"""The passes that `send_many` makes over its keys and values. A wheel holds this module compiled."""

from __future__ import annotations

from collections.abc import Iterator

from skidway.wire.partitioner import partition_for_key

Column = list[bytes | None]


def is_plain(items: list[object]) -> bool:
    """Whether they are all bytes or None already."""
    for item in items:  # noqa: SIM110  # A plain loop compiles to less.
        if type(item) is not bytes and item is not None:
            return False
    return True


def total_bytes(column: Column | None) -> int:
    total = 0
    for item in column or []:
        if item is not None:
            total += len(item)
    return total


def partitions_by_key(keys: Column, count: int, turn: Iterator[int]) -> list[int]:
    return [next(turn) % count if key is None else partition_for_key(key, count) for key in keys]
