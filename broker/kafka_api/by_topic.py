"""Kafka's replies list partitions under their topics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from skidway.broker.operations import TopicPartition, paced

_Value = TypeVar("_Value")
_Item = TypeVar("_Item")


async def by_topic(
    values: Mapping[TopicPartition, _Value], item: Callable[[int, _Value], _Item]
) -> list[tuple[str, list[_Item]]]:
    """Each topic, with `item` of the number and the value of each of its partitions."""
    topics: dict[str, list[_Item]] = {}
    async for (topic, partition), value in paced(values.items()):
        topics.setdefault(topic, []).append(item(partition, value))
    return list(topics.items())
