"""`skidway produce`: write a file or a stream to a topic.

A file is checked to its end before anything is written, since a log cannot take back half a load. However the command
ends after that, it says how many records were written.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from skidway.client import Producer, TopicDescription
from skidway.client.cli.containers import is_parquet
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.formats import Chunk, Format, Options, guess_format
from skidway.client.cli.load import Load
from skidway.client.cli.new_topics import note_if_new
from skidway.client.cli.options import DEFAULT_CONNECTION, Acks, Connection, Flag, Json, at_least
from skidway.client.cli.output import count, note, progress, show_json
from skidway.client.cli.signals import stop_on_signals
from skidway.client.cli.source import Source
from skidway.client.cli.units import format_duration

_INTERRUPTED_SECONDS = 2.0
_MAX_NOTES = 10
_INPUT = Parameter(group=Group("Reading the input", sort_key=0))
_NAMED_CHARACTERS = {"tab": "\t", "\\t": "\t"}


class _Failing(Exception):
    """A record has failed, so no more are read."""


def _no_option(kind: object, file: str) -> None:
    """Admitting `-` as a file would otherwise admit every mistyped option as one."""
    if file.startswith("-") and file != "-":
        raise UsageError(f"unknown option {file}: see `skidway produce --help`, or write a file's name as ./{file}")


def produce(
    topic: str,
    file: Annotated[str, Parameter(show_default=False, allow_leading_hyphen=True, validator=_no_option)] = "-",
    /,
    *,
    format: Format | None = None,
    key_field: str | None = None,
    key_separator: str | None = None,
    key: str | None = None,
    partition: int | None = None,
    keep_partitions: Flag = False,
    acks: Acks = "all",
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "none",
    json: Json = False,
    encoding: Annotated[str | None, _INPUT] = None,
    delimiter: Annotated[str | None, _INPUT] = None,
    header_line: Annotated[int | None, _INPUT] = None,
    columns: Annotated[str | None, _INPUT] = None,
    skip_blank: Annotated[Flag, _INPUT] = False,
    no_check: Annotated[Flag, _INPUT] = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> int:
    """Write lines, JSON Lines, CSV or Parquet to a topic.

    Args:
        topic: The topic.
        file: The file to read, which may be compressed. The default, also written `-`, is standard input.
        format: By default the file's extension decides, or else `lines`. `records` restores what
            `consume` wrote as `jsonl` or `parquet`.
        key_field: For `csv`, `jsonl` and `parquet`: the column or field that gives each record's key.
        key_separator: For `lines`: the text between each line's key and its value, such as `:` or `tab`.
        key: One key for every record.
        partition: Write to this partition. By default the key decides, and records without one take turns.
        keep_partitions: For `records`: write each to the partition that it was exported from.
        acks: Wait for nobody, for the leader, or for every in-sync replica.
        compression: How batches are compressed.
        encoding: Such as `cp1252` or `shift_jis`. UTF-8 and UTF-16 are recognised.
        delimiter: For `csv`: the character between cells, or `tab`. By default it is detected.
        header_line: For `csv`: the number of the line that names the columns. By default it is detected.
        columns: For `csv` without a header: the columns' names, joined by commas.
        skip_blank: For `lines`: leave out blank lines.
        no_check: Do not check a file to its end before writing.
    """
    at_least("--partition", partition, 0)
    at_least("--header-line", header_line, 1)
    separator = None if key_separator is None else os.fsencode(_NAMED_CHARACTERS.get(key_separator, key_separator))
    options = Options(
        format or guess_format(file),
        key_field,
        separator,
        skip_blank,
        None if delimiter is None else _NAMED_CHARACTERS.get(delimiter, delimiter),
        header_line,
        None if columns is None else tuple(columns.split(",")),
        None if key is None else os.fsencode(key),
        encoding,
        refuse_any_binary=file != "-" and format is encoding is None and guess_format(file) == "lines",
    )
    if format is None and os.path.isfile(file) and is_parquet(file):
        options = replace(options, format="parquet")
    _check_options(options, partition, keep_partitions)

    with ExitStack() as stack:
        stop = stack.enter_context(stop_on_signals(patient=False))
        if file == "-":
            source = Source(0, "standard input")
        else:
            source = Source(stack.enter_context(open(file, "rb")).fileno(), file)
        codec = None if compression == "none" else compression
        producer = Producer(
            connection.bootstrap, acks=acks, compression=codec, timeout=connection.seconds, security=connection.security
        )
        stack.enter_context(producer)
        note_if_new(connection, topic, lambda: producer.send_many(topic, []))
        producer.send_many(topic, [], partition=partition)  # A wrong address or topic fails before any input is read.
        if source.size is not None and not no_check:
            with connection.admin() as admin:
                _check_file(source, options, admin.describe_topic(topic), keep_partitions)
        typed = file == "-" and os.isatty(0)
        if typed:
            note(f"Each line that you type goes to {topic}. Ctrl-D ends.")

        load = Load(producer, topic, partition, keep_partitions=keep_partitions)
        started = time.monotonic()
        bad_input: UsageError | OSError | None = None
        try:
            try:
                _send_all(source, options, load, show_progress=not typed)
            except (UsageError, OSError) as error:
                bad_input = error
            load.finish()
        except KeyboardInterrupt:
            load.finish(_INTERRUPTED_SECONDS)
        elapsed = time.monotonic() - started

    if json:
        counts = {"written": load.written, "not_written": load.not_written, "unknown": load.unknown}
        show_json({"topic": topic, **counts, "last_line": load.last_line, "seconds": round(elapsed, 3)})
        sys.stdout.flush()
    return _conclude(load, topic, acks, elapsed, bad_input, stop.signal)


def _check_options(options: Options, partition: int | None, keep_partitions: bool) -> None:
    for name, given, formats in (
        ("--key-field", options.key_field is not None, ("csv", "jsonl", "parquet")),
        ("--key-separator", options.key_separator is not None, ("lines",)),
        ("--skip-blank", options.skip_blank, ("lines",)),
        ("--delimiter", options.delimiter is not None, ("csv",)),
        ("--header-line", options.header_line is not None, ("csv",)),
        ("--columns", options.columns is not None, ("csv",)),
        ("--keep-partitions", keep_partitions, ("records",)),
    ):
        if given and options.format not in formats:
            raise UsageError(f"{name} does not apply to {options.format}: give --format {' or '.join(formats)}")
    for clash, names in (
        (options.key is not None and options.key_field is not None, "--key and --key-field"),
        (options.key is not None and options.key_separator is not None, "--key and --key-separator"),
        (options.columns is not None and options.header_line is not None, "--columns and --header-line"),
        (partition is not None and keep_partitions, "--partition and --keep-partitions"),
    ):
        if clash:
            raise UsageError(f"{names} exclude each other: keep one")
    if options.key_separator == b"":
        raise UsageError("--key-separator is empty: give the text between key and value, such as ':'")
    if options.delimiter is not None and (len(options.delimiter) != 1 or options.delimiter in '"\r\n'):
        raise UsageError(f"--delimiter is {options.delimiter!r}: give one character, such as ';', or the word tab")


def _check_file(source: Source, options: Options, topic: TopicDescription, keep_partitions: bool) -> None:
    try:
        with progress("Checking", source.size) as update:
            records = 0
            for chunk in source.chunks(options, lambda message: None, lambda: None):
                if misfit := _misfit(chunk, topic, keep_partitions):
                    raise UsageError(f"{source.name}: {misfit}")
                records += len(chunk.lines)
                update(source.bytes_read, records)
    except UsageError as error:
        raise UsageError(f"{error}. Nothing was written.") from None


def _misfit(chunk: Chunk, topic: TopicDescription, keep_partitions: bool) -> str | None:
    """Why the topic is sure to refuse a record of this chunk."""
    limit = int(topic.config["max.message.bytes"])
    if max(map(len, filter(None, chunk.values)), default=0) > limit:
        sizes = (len(value or b"") for value in chunk.values)
        line, size = next(pair for pair in zip(chunk.lines, sizes, strict=True) if pair[1] > limit)
        return (
            f"line {line} has {size:,} bytes, too large for the max.message.bytes of topic {topic.name} ({limit:,}): "
            "shorten it, or raise the setting with `skidway topic alter`"
        )
    if "compact" in topic.config["cleanup.policy"] and (chunk.keys is None or None in chunk.keys):
        line = chunk.lines[chunk.keys.index(None) if chunk.keys else 0]
        return f"line {line} has no key, which compacted topic {topic.name} needs: see --key-field and --key-separator"
    if keep_partitions:
        for line, extras in zip(chunk.lines, chunk.extras or (), strict=True):
            if (extras.partition or 0) >= len(topic.partitions):
                return (
                    f"line {line} is from partition {extras.partition}, which topic {topic.name} lacks: "
                    "add partitions, or drop --keep-partitions"
                )
    return None


def _send_all(source: Source, options: Options, load: Load, *, show_progress: bool) -> None:
    notes = 0

    def report(message: str) -> None:
        nonlocal notes
        notes += 1
        if notes <= _MAX_NOTES:
            note(f"{source.name}: {message}" + (" (further notes are left out)" if notes == _MAX_NOTES else ""))

    with progress("Writing", source.size, wanted=show_progress) as update:

        def settle() -> None:
            load.settle()
            update(source.bytes_read, load.written)
            if load.first_failure is not None:
                raise _Failing

        with suppress(_Failing):
            for chunk in source.chunks(options, report, settle):
                load.send(chunk)
                settle()


def _conclude(
    load: Load, topic: str, acks: Acks, elapsed: float, bad_input: Exception | None, signal: int | None
) -> int:
    score = f"{'Sent' if acks == '0' else 'Wrote'} {count(load.written, 'record')} to {topic}"
    if load.not_written or load.unknown:
        score += f"; {load.not_written:,} not written, {load.unknown:,} with unknown outcome"
    rest = f"Nothing after line {load.last_line:,} was sent." if load.last_line else "Nothing was sent."
    if signal is not None:
        note(f"skidway: interrupted. {score}. {rest}")
        return 128 + signal
    if load.first_failure is not None:
        line, error = load.first_failure
        raise CommandFailed(f"line {line} failed: {str(error).rstrip('.')}. {score}. {rest}")
    if bad_input is not None:
        raise (UsageError if isinstance(bad_input, UsageError) else CommandFailed)(f"{bad_input}. {score}. {rest}")
    note(f"{score} in {format_duration(elapsed)}" + (", unconfirmed because of --acks 0." if acks == "0" else "."))
    return 0
