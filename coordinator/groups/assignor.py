"""Decides which member should have which partition.

The result is even: no member holds a partition that one with at least two fewer could take. It is sticky: an even
assignment comes back unchanged, and among members of the same topics no more partitions move than evenness needs.
Where there is a choice, each topic is spread too, since one topic is often much busier than another.

Kafka's clients call that assignor "uniform". They may ask for "range" instead, which is `assign_ranges`.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

from skidway.coordinator.groups.model import Partition, TopicShape

UNIFORM, RANGE = "uniform", "range"


class _Share:
    """One member's partitions, by topic id."""

    def __init__(self, member_id: str, topic_ids: tuple[str, ...]) -> None:
        self.member_id = member_id
        self.topic_ids = topic_ids
        self.numbers: dict[str, list[int]] = {topic_id: [] for topic_id in topic_ids}
        self.load = 0

    def add(self, topic_id: str, number: int) -> None:
        self.numbers[topic_id].append(number)
        self.load += 1

    def give(self, topic_id: str, receiver: _Share) -> None:
        receiver.add(topic_id, self.numbers[topic_id].pop())
        self.load -= 1


def assign(
    subscriptions: Mapping[str, tuple[str, ...]], topics: Mapping[str, TopicShape], current: Mapping[Partition, str]
) -> dict[Partition, str]:
    """Gives a member id for every partition of every topic that somebody reads."""
    shares: dict[str, _Share] = {}
    readers: dict[TopicShape, list[_Share]] = {}
    for member_id, names in sorted(subscriptions.items()):
        shapes = [topics[name] for name in names if name in topics]
        shares[member_id] = _Share(member_id, tuple(shape.id for shape in shapes))
        for shape in shapes:
            readers.setdefault(shape, []).append(shares[member_id])

    unowned: dict[TopicShape, list[int]] = {}
    for shape in readers:
        for number in range(shape.partitions):
            owner = shares.get(current.get(Partition(shape.id, number), ""))
            if owner is not None and shape.id in owner.numbers:
                owner.add(shape.id, number)
            else:
                unowned.setdefault(shape, []).append(number)

    # Topics with few readers go first, as those with many can then fill the gaps.
    for shape in sorted(unowned, key=lambda shape: (len(readers[shape]), shape.id)):
        _deal(shape.id, unowned[shape], readers[shape])
    while _move_one(list(shares.values())):
        pass

    return {
        Partition(topic_id, number): share.member_id
        for share in shares.values()
        for topic_id, numbers in share.numbers.items()
        for number in numbers
    }


def assign_ranges(
    subscriptions: Sequence[tuple[str, tuple[str, ...]]], topics: Mapping[str, TopicShape]
) -> dict[Partition, str]:
    """Cuts each topic into one run for each of its readers, in their order.

    So topics with the same readers and size are cut alike, and a member can join their records by key.
    """
    readers: dict[TopicShape, list[str]] = {}
    for member_id, names in subscriptions:
        for name in names:
            if name in topics:
                readers.setdefault(topics[name], []).append(member_id)
    return {
        Partition(shape.id, number): members[number * len(members) // shape.partitions]
        for shape, members in readers.items()
        for number in range(shape.partitions)
    }


def _deal(topic_id: str, numbers: list[int], readers: list[_Share]) -> None:
    heap = [(share.load, len(share.numbers[topic_id]), index) for index, share in enumerate(readers)]
    heapq.heapify(heap)
    for number in numbers:
        load, of_topic, index = heap[0]
        readers[index].add(topic_id, number)
        heapq.heapreplace(heap, (load + 1, of_topic + 1, index))


def _move_one(shares: list[_Share]) -> bool:
    """Moves a partition from a heavy member to a light one. Each move lowers the sum of squared loads, so they end."""
    shares.sort(key=lambda share: share.load)
    lightest: dict[tuple[str, ...], _Share] = {}
    for share in shares:
        lightest.setdefault(share.topic_ids, share)
    for donor in reversed(shares):
        for receiver in lightest.values():
            if donor.load - receiver.load < 2:
                break
            surpluses = [
                (len(numbers) - len(receiver.numbers[topic_id]), topic_id)
                for topic_id, numbers in donor.numbers.items()
                if numbers and topic_id in receiver.numbers
            ]
            if surpluses:
                donor.give(max(surpluses)[1], receiver)
                return True
    return False
