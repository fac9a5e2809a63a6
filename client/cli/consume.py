"""`skidway consume`: print a topic's records, or write them to a file.

A group commits only what has got out. On stdout, the consumer is asked for no more than is wanted, and is moved back to
the first record whose line was not written. For a file, nothing is committed until the file is in its place.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Annotated, Literal

from cyclopts import Parameter

from skidway.client import Consumer, Record, RecordsDeletedError, UnknownTopicError
from skidway.client.cli import exported
from skidway.client.cli.destinations import Destination, Lines, as_parquet, replacing
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.new_topics import note_if_new
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, at_least, parse_place, parsed
from skidway.client.cli.output import count, note, printable, progress
from skidway.client.cli.search_reader import SearchReader
from skidway.client.cli.signals import Stop, stop_on_signals
from skidway.client.cli.sink import Sink

Format = Literal["value", "jsonl", "parquet"]

_EXTENSIONS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_STDOUT = 1
_POLL_SECONDS = 0.2
_POLL_RECORDS = 10_000


class _CutShort(Exception):
    """A signal came before the end that the file was to have."""


def consume(
    topic: str,
    /,
    *,
    group: str | None = None,
    start: Annotated[str | None, Parameter(name="--from", allow_leading_hyphen=True, metavar="PLACE")] = None,
    until: Annotated[str | None, Parameter(allow_leading_hyphen=True, metavar="PLACE")] = None,
    last: int | None = None,
    key: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    contains: Annotated[str | None, Parameter(allow_leading_hyphen=True, metavar="TEXT")] = None,
    ignore_case: Flag = False,
    header: Annotated[tuple[str, ...], Parameter(metavar="NAME[=VALUE]", show_default=False)] = (),
    to_end: Flag = False,
    limit: Annotated[int | None, Parameter(name="--max")] = None,
    format: Format | None = None,
    output: Annotated[str, Parameter(metavar="FILE", show_default=False, allow_leading_hyphen=True)] = "-",
    partition: Annotated[tuple[int, ...], Parameter(show_default=False)] = (),
    isolation: Literal["committed", "uncommitted"] = "committed",
    skip_deleted: Flag = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> int:
    """Print a topic's records.

    Args:
        topic: The topic.
        group: Read as a member of this group: resume from its commits, and commit what is printed.
        start: `earliest` (the default), `latest`, an offset, or a time such as `2h ago` or `2025-01-31 14:00`.
        until: Stop before this offset or time in each partition, or else at the records that exist now.
        last: Begin with the last so many records of each partition, of those that match.
        key: Only the records with exactly this key.
        contains: Only the records whose value contains this.
        ignore_case: Compare `--contains` without regard to case.
        header: Only the records that have this header. May be repeated.
        to_end: Stop at the records that exist now.
        limit: Stop after this many records.
        format: `value` prints each value on a line. `jsonl` and `parquet` hold whole records, which
            `produce --format records` restores. By default the extension of `--output` decides, or else `value`.
        output: Write to this file, which appears when it is complete. Parquet needs it.
        partition: Read only this partition. May be repeated.
        isolation: `uncommitted` also prints the records of transactions that are open or aborted.
        skip_deleted: Go on when retention has deleted unread records.
    """
    at_least("--max", limit, 0)
    at_least("--partition", min(partition, default=0), 0)
    place = "earliest" if start is None else parsed("--from", parse_place, start)
    at_least("--last", last, 0)
    is_search = bool(header) or any(each is not None for each in (until, last, key, contains))
    if is_search and (group is not None or isolation != "committed"):
        raise UsageError(
            "--key, --contains, --header, --last and --until search the committed records, outside any group: drop "
            "--group and --isolation"
        )
    if ignore_case and contains is None:
        raise UsageError("--ignore-case needs --contains")
    stop_at = "latest" if until is None else parsed("--until", parse_place, until)
    to_end = to_end or until is not None
    to_file, has_end = output != "-", to_end or limit is not None
    format = format or _EXTENSIONS.get(PurePath(output).suffix.lower(), "value")
    if not output or (to_file and output.startswith("-")):
        raise UsageError(f"--output is {output!r}: give a file's name")
    if format == "parquet" and not to_file:
        raise UsageError("Parquet is written to a file: add --output FILE")
    if partition and group is not None:
        raise UsageError("a group shares out the partitions itself: drop --partition or --group")
    if start is not None and group is not None:
        note("--from applies only where the group has no commit. `skidway group seek` moves commits.")

    seconds, security = connection.seconds, connection.security
    note_if_new(  # A consumer that starts at "latest" asks for its topic as soon as it is made.
        connection,
        topic,
        lambda: Consumer(connection.bootstrap, topic, start="latest", timeout=seconds, security=security).close(),
    )
    if to_file and not has_end:
        note(f"Reading until Ctrl-C, and then {output} appears. --to-end would stop at the records that exist now.")
    with_bar = sys.stderr.isatty() and (to_file or (has_end and not os.isatty(_STDOUT)))
    total = 1 if is_search else limit
    if with_bar and to_end and total is None and place == "earliest" and group is None and not partition:
        total = _stored(connection, topic)

    with ExitStack() as stack:
        stop = stack.enter_context(stop_on_signals(patient=True))
        reader: Consumer | SearchReader
        if is_search:
            named = (each.partition("=") for each in header)
            search = stack.enter_context(connection.admin())._core.search(
                topic,
                key=None if key is None else os.fsencode(key),
                contains=None if contains is None else os.fsencode(contains),
                ignore_case=ignore_case,
                headers=[(name, os.fsencode(value) if equals else None) for name, equals, value in named],
                partitions=partition or None,
                start=place,
                until=stop_at,
                last=last,
            )
            reader = SearchReader(search, follows=not to_end, skip_deleted=skip_deleted)
        else:
            consumer = Consumer(
                connection.bootstrap,
                [topic],
                group=group,
                partitions=[(topic, number) for number in partition] or None,
                start=place,
                isolation=isolation,
                auto_commit=not to_file,
                skip_deleted=skip_deleted,
                to_end=to_end,
                timeout=seconds,
                security=security,
            )
            reader = stack.enter_context(consumer)
        try:
            with _opened(output, format, stop) as destination, progress("Reading", total, wanted=with_bar) as update:
                written = _copy(reader, destination, limit, stop, update)
                if to_file and has_end and stop.requested:
                    raise _CutShort
        except _CutShort:
            note(f"skidway: interrupted. {output} was not written.")
        else:
            if to_file:
                note(f"Wrote {count(written, 'record')} to {output}.")
            if to_file and group is not None:
                consumer.commit()
    if destination.error is not None:
        destination.error.filename = "standard output"
        raise destination.error
    return 0 if stop.signal is None else 128 + stop.signal


@contextmanager
def _opened(output: str, format: Format, stop: Stop) -> Iterator[Destination]:
    render = exported.render if format == "jsonl" else _value
    if output == "-":
        escapes = format == "value" and os.isatty(_STDOUT)
        yield Lines(Sink(_STDOUT, lambda: stop.requested), _for_terminal if escapes else render)
        return
    with replacing(output) as file:
        if format == "parquet":
            with as_parquet(file) as parquet:
                yield parquet
        else:
            yield (lines := Lines(Sink(file.fileno(), lambda: False), render))
            if lines.error is not None:
                raise lines.error


def _copy(
    reader: Consumer | SearchReader,
    destination: Destination,
    limit: int | None,
    stop: Stop,
    update: Callable[[float, int], None],
) -> int:
    """Returns how many records were written."""
    total = 0
    while total != limit and not stop.requested and destination.error is None:
        records = _take(reader, _POLL_RECORDS if limit is None else min(_POLL_RECORDS, limit - total))
        written = destination.write(records)
        total += written
        if isinstance(reader, Consumer):
            for (topic, number), offset in {r[:2]: r.offset for r in reversed(records[written:])}.items():
                reader.seek(topic, number, offset)
        update(total if isinstance(reader, Consumer) else reader.share_done, total)
        if reader.at_end:
            break
    return total


def _take(reader: Consumer | SearchReader, most: int) -> list[Record]:
    try:
        return reader.poll(_POLL_SECONDS, most)
    except RecordsDeletedError as error:
        raise CommandFailed(
            f"{count(error.missing, 'record')} of partition {error.partition} of {error.topic}, from offset "
            f"{error.offset}, were deleted unread: add --skip-deleted to go on without them"
        ) from None
    except UnknownTopicError as error:
        if error.code == "UNKNOWN_PARTITION":
            raise UsageError(f"--partition: {error}") from None
        raise


def _stored(connection: Connection, topic: str) -> int:
    with connection.admin() as admin:
        return sum((p.high_watermark or 0) - (p.log_start_offset or 0) for p in admin.describe_topic(topic).partitions)


def _value(record: Record) -> bytes:
    return record.value or b""


def _for_terminal(record: Record) -> bytes:
    text = _value(record).decode(errors="backslashreplace")
    return re.sub(r"[^\t\n]+", lambda match: printable(match[0]), text).encode()
