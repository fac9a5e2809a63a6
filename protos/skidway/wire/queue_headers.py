"""The headers that mean something to a work queue: a record's delay, and what a dead letter says of its record."""

from __future__ import annotations

from skidway.wire.records import Record

NOT_BEFORE = "skidway-not-before"
QUEUE = "__dlq.errors.group"
PLACE = (
    *("__dlq.errors.topic", "__dlq.errors.partition", "__dlq.errors.offset"),
    *("skidway-dead-topic-id", "skidway-dead-timestamp"),
)
FATE = (QUEUE, "__dlq.errors.delivery.count", "__dlq.errors.message")


def as_first_written(letter: Record) -> Record:
    """The record that a dead letter is a copy of. Anything else in a dead-letter topic is returned as it is."""
    own, added = letter.headers[: -len(PLACE + FATE)], letter.headers[-len(PLACE + FATE) :]
    if tuple(name for name, _ in added) != PLACE + FATE:
        return letter
    topic, partition, offset, _, timestamp = (value or b"" for _, value in added[: len(PLACE)])
    try:
        return Record(topic.decode(), int(partition), int(offset), int(timestamp), letter.key, letter.value, own)
    except ValueError:
        return letter
