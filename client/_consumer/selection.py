"""What a consumer was asked to read: named topics, some partitions of them, or the topics that match a pattern."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from skidway.client import _checks as check
from skidway.client._errors import InvalidArgumentError
from skidway.client._types import TopicPartition


@dataclass(frozen=True, slots=True)
class Selection:
    names: tuple[str, ...] = ()
    pattern: re.Pattern[str] | None = None  # In place of names.
    partitions: frozenset[TopicPartition] | None = None  # None stands for all.

    def has_topic(self, name: str) -> bool:
        return name in self.names if self.pattern is None else self.pattern.fullmatch(name) is not None

    def has_partition(self, topic: str, partition: int) -> bool:
        return self.partitions is None or (topic, partition) in self.partitions

    def __str__(self) -> str:
        return str(list(self.names)) if self.pattern is None else f"the topics that match {self.pattern.pattern!r}"


def checked_pair(pair: Any) -> TopicPartition:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidArgumentError(f'A partition is named by a pair such as ("orders", 0), not by {pair!r}.')
    return TopicPartition(check.text("A topic's name", pair[0]), check.integer("partition", pair[1]))


def checked_selection(topics: object, partitions: object) -> Selection:
    if isinstance(topics, re.Pattern):
        if not isinstance(topics.pattern, str):
            raise InvalidArgumentError(f"A pattern for topics must be compiled from a str, not {topics.pattern!r}.")
        if partitions is not None:
            raise InvalidArgumentError("partitions names its own topics, so it cannot go with a pattern.")
        return Selection(pattern=topics)
    if isinstance(topics, list | tuple) and any(isinstance(topic, re.Pattern) for topic in topics):
        raise InvalidArgumentError('Pass one pattern by itself, not in a list: re.compile("orders-.*|refunds").')
    names = () if topics is None else check.texts("A topic's name", topics)
    if partitions is not None:
        return _with_partitions(names, partitions)
    if not names:
        raise InvalidArgumentError('topics is empty. Name at least one, as in Consumer(topics=["orders"]).')
    return Selection(names)


def _with_partitions(names: tuple[str, ...], partitions: object) -> Selection:
    pairs = [checked_pair(pair) for pair in (partitions if isinstance(partitions, Iterable) else [partitions])]
    if not pairs:
        raise InvalidArgumentError("partitions is empty. Name at least one, or leave it out to read them all.")
    paired = tuple(dict.fromkeys(pair.topic for pair in pairs))
    if names and set(names) != set(paired):
        raise InvalidArgumentError(
            f"topics names {list(names)}, but partitions names {list(paired)}. Make them agree, or leave topics out."
        )
    return Selection(paired, partitions=frozenset(pairs))
