"""The headers that mean something to a work queue: a record's delay, and what a dead letter says of its record."""

from __future__ import annotations

from skidway.wire.records import Record

DELAY_HEADER = "skidway-not-before"
QUEUE_HEADER = "__dlq.errors.group"
"""In a dead letter, the queue that wrote it."""
REMOVED_HEADER = "skidway-dead-removed"
"""Marks a dead letter that stands for records which are gone."""
PLACE_HEADERS = (
    *("__dlq.errors.topic", "__dlq.errors.partition", "__dlq.errors.offset"),
    *("skidway-dead-topic-id", "skidway-dead-timestamp"),
)
FATE_HEADERS = (QUEUE_HEADER, "__dlq.errors.delivery.count", "__dlq.errors.message")


def as_first_written(letter: Record) -> Record:
    """The record that a dead letter is a copy of. Anything else in a dead-letter topic is returned as it is."""
    names = PLACE_HEADERS + FATE_HEADERS
    own, added = letter.headers[: -len(names)], letter.headers[-len(names) :]
    if tuple(name for name, _ in added) != names:
        return letter
    topic, partition, offset, _, timestamp = (value or b"" for _, value in added[: len(PLACE_HEADERS)])
    try:
        return Record(topic.decode(), int(partition), int(offset), int(timestamp), letter.key, letter.value, own)
    except ValueError:
        return letter
