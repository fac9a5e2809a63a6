"""`skidway consume`: print a topic's records.

The consumer commits what it has handed out, so it is asked for no more than is wanted, and is moved back to the first
record whose line did not get out before it closes.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from cyclopts import Parameter

from skidway.client import Consumer, Record, RecordsDeletedError
from skidway.client.cli import exported
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Place, at_least, parse_place, parsed
from skidway.client.cli.output import count, note, printable, progress
from skidway.client.cli.signals import Stop, stop_on_signals
from skidway.client.cli.sink import Sink

_STDOUT = 1
_POLL_SECONDS = 0.2
_POLL_RECORDS = 10_000


def consume(
    topic: str,
    /,
    *,
    group: str | None = None,
    start: Annotated[str | None, Parameter(name="--from", allow_leading_hyphen=True, metavar="PLACE")] = None,
    to_end: Flag = False,
    limit: Annotated[int | None, Parameter(name="--max")] = None,
    format: Literal["value", "jsonl"] = "value",
    partition: Annotated[tuple[int, ...], Parameter(show_default=False)] = (),
    skip_deleted: Flag = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> int:
    """Print a topic's records.

    Args:
        topic: The topic.
        group: Read as a member of this group: resume from its commits, and commit what is printed.
        start: `earliest` (the default), `latest`, an offset, or a time such as `2h ago` or `2025-01-31 14:00`.
        to_end: Stop at the records that exist now.
        limit: Stop after this many records.
        format: `value` prints each value on a line. `jsonl` prints whole records, which `produce --format records`
            restores.
        partition: Read only this partition. May be repeated.
        skip_deleted: Go on when retention has deleted unread records.
    """
    at_least("--max", limit, 0)
    place = "earliest" if start is None else parsed("--from", parse_place, start)
    if partition and group is not None:
        raise UsageError("a group shares out the partitions itself: drop --partition or --group")
    if start is not None and group is not None:
        note("--from applies only where the group has no commit. `skidway group seek` moves commits.")

    terminal = os.isatty(_STDOUT)
    render = exported.render if format == "jsonl" else _for_terminal if terminal else _value
    ends = _chosen_ends(connection, topic, partition, place) if partition else None
    with_bar = not terminal and (to_end or limit is not None) and sys.stderr.isatty()
    total = limit
    if with_bar and total is None and place == "earliest" and group is None and not partition:
        total = _stored(connection, topic)

    with (
        stop_on_signals(patient=True) as stop,
        Consumer(
            connection.bootstrap,
            [topic],
            group=group,
            start=place,
            skip_deleted=skip_deleted,
            to_end=to_end and ends is None,
            timeout=connection.seconds,
            security=connection.security,
        ) as consumer,
        progress("Reading", total, wanted=with_bar) as update,
    ):
        if ends is not None:
            consumer.pause()
            consumer.resume([(topic, number) for number in ends])
        sink = Sink(_STDOUT, lambda: stop.requested)
        _copy(_Feed(consumer, topic, ends if to_end else None), sink, render, limit, stop, update)
    if sink.error is not None:
        sink.error.filename = "standard output"
        raise sink.error
    return 0 if stop.signal is None else 128 + stop.signal


class _Feed:
    """A consumer that, given `ends`, stops at them: its own `to_end` would wait for the partitions not chosen."""

    def __init__(self, consumer: Consumer, topic: str, ends: dict[int, int] | None) -> None:
        self._consumer = consumer
        self._topic = topic
        self._ends = ends

    def at_end(self) -> bool:
        if self._ends is None:
            return self._consumer.at_end
        return all(self._consumer.position(self._topic, number) >= end for number, end in self._ends.items())

    def take(self, most: int) -> list[Record]:
        try:
            records = self._consumer.poll(_POLL_SECONDS, most)
        except RecordsDeletedError as error:
            raise CommandFailed(
                f"{count(error.missing, 'record')} of partition {error.partition} of {error.topic}, from offset "
                f"{error.offset}, were deleted unread: add --skip-deleted to go on without them"
            ) from None
        ends = self._ends
        return records if ends is None else [record for record in records if record.offset < ends[record.partition]]

    def put_back(self, records: Sequence[Record]) -> None:
        for number, offset in {record.partition: record.offset for record in reversed(records)}.items():
            self._consumer.seek(self._topic, number, offset)


def _copy(
    feed: _Feed,
    sink: Sink,
    render: Callable[[Record], bytes],
    limit: int | None,
    stop: Stop,
    update: Callable[[float, int], None],
) -> None:
    printed = 0
    while printed != limit and not stop.requested and sink.error is None:
        records = feed.take(_POLL_RECORDS if limit is None else min(_POLL_RECORDS, limit - printed))
        written = sink.write(list(map(render, records)))
        feed.put_back(records[written:])
        printed += written
        update(printed, printed)
        if feed.at_end():
            return
        if not records:
            sink.look_for_reader()


def _chosen_ends(connection: Connection, topic: str, chosen: Sequence[int], place: Place) -> dict[int, int]:
    with connection.admin() as admin:
        partitions = admin.describe_topic(topic).partitions
    ends = {}
    for number in chosen:
        if not 0 <= number < len(partitions):
            raise UsageError(f"topic {topic} has no partition {number}: use 0 to {len(partitions) - 1}")
        end = partitions[number].high_watermark
        if end is None:
            raise CommandFailed(f"partition {number} of {topic} cannot be read: {partitions[number].error}")
        if isinstance(place, int) and place > end:
            raise CommandFailed(f"partition {number} of {topic} ends at offset {end}: use a lower --from")
        ends[number] = end
    return ends


def _stored(connection: Connection, topic: str) -> int | None:
    with connection.admin() as admin:
        if topic not in (known.name for known in admin.list_topics()):
            return None
        return sum((p.high_watermark or 0) - (p.log_start_offset or 0) for p in admin.describe_topic(topic).partitions)


def _value(record: Record) -> bytes:
    return record.value or b""


def _for_terminal(record: Record) -> bytes:
    text = _value(record).decode(errors="backslashreplace")
    return re.sub(r"[^\t\n]+", lambda match: printable(match[0]), text).encode()
