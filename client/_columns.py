"""The passes that `send_many` makes over its keys and values. A wheel holds this module compiled."""

from __future__ import annotations

from collections.abc import Iterator

from skidway.wire.partitioner import partition_for_key

Column = list[bytes | None]


def total_bytes(column: Column | None) -> int:
    total = 0
    for item in column or []:
        if item is not None:
            total += len(item)
    return total


def partitions_by_key(keys: Column, count: int, turn: Iterator[int]) -> list[int]:
    return [next(turn) % count if key is None else partition_for_key(key, count) for key in keys]


def group(partitions: list[int], keys: Column | None, values: Column) -> dict[int, tuple[Column | None, Column]]:
    """The keys and values of each partition, in their order."""
    targets = sorted(set(partitions))
    if len(targets) == 1:
        return {partitions[0]: (keys, values)}
    by_value = _deal(partitions, targets, values)
    by_key = None if keys is None else _deal(partitions, targets, keys)
    return {target: (None if by_key is None else by_key[target], by_value[target]) for target in targets}


def _deal(partitions: list[int], targets: list[int], column: Column) -> dict[int, Column]:
    hands: dict[int, Column] = {target: [] for target in targets}
    for index, partition in enumerate(partitions):
        hands[partition].append(column[index])
    return hands
