"""`skidway dump`: what the user asked for, and how it is printed. It never writes to what it reads."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from skidway.broker.commands import survey
from skidway.broker.commands.directory import locked
from skidway.broker.config import NodeError
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.files import NewerFormat
from skidway.broker.storage.inspect import list_logs, read_batches
from skidway.broker.storage.layout import LogName
from skidway.broker.storage.state import Damage
from skidway.client.cli import exported
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import Flag, Json, at_least
from skidway.client.cli.output import count, note, show, show_json, show_table
from skidway.client.cli.units import format_size
from skidway.coordinator.metadata.changes import NewerMetadata
from skidway.coordinator.raft.api import RaftStoreError
from skidway.wire.batch import CONTROL, BatchHeader
from skidway.wire.errors import Fault
from skidway.wire.records import decode_records


def dump(
    path: Path,
    /,
    *,
    topic: str | None = None,
    partition: int | None = None,
    records: Flag = False,
    start: Annotated[int, Parameter(name="--from", show_default=False)] = 0,
    json: Json = False,
) -> None:
    """Inspect and check the data directory of a stopped broker.

    Args:
        path: A data directory, or one segment file.
        topic: Read this topic's logs only.
        partition: Read this partition of the topic only.
        records: Print the readable records instead of the report, as `consume --format jsonl` does.
        start: The offset at which `--records` begins.
    """
    at_least("--partition", partition, 0)
    at_least("--from", start, 0)
    if partition is not None and topic is None:
        raise UsageError("--partition needs --topic")
    if start and not records:
        raise UsageError("--from needs --records")
    try:
        if path.is_file():
            if topic is not None:
                raise UsageError(f"--topic needs a data directory, and {str(path)!r} is a file: leave it out")
            problems = _dump_segment(path, start if records else None, json)
        else:
            problems = _dump_directory(path, topic, partition, start if records else None, json)
    except (NodeError, NewerFormat, NewerMetadata, RaftStoreError) as error:
        raise CommandFailed(str(error)) from None
    if problems:
        raise CommandFailed(
            f"found {count(problems, 'problem')} in {str(path)!r}. A broker repairs what other replicas hold when it "
            "starts; for the rest, restore a backup, or rescue what is readable with --records"
        )


def _dump_directory(path: Path, topic: str | None, partition: int | None, records_from: int | None, json: bool) -> int:
    with ExitStack() as stack:
        stack.enter_context(locked(path, to_read=True))
        disk = stack.enter_context(closing(RealDisk(path, read_only=True)))
        if not survey.is_data_directory(disk):
            raise UsageError(
                f"{str(path)!r} is not a data directory: give a broker's --data-dir, with --topic to narrow it, "
                "or one segment file"
            )
        names = _choose([log.name for log in list_logs(disk)], topic, partition)
        if records_from is not None:
            return sum(_print_records(read_batches(disk, name, records_from), name, records_from) for name in names)
        report = survey.survey_directory(path, disk, names, whole=topic is None)
    if json:
        show_json({"sound": not report.problems, **asdict(report)})
    else:
        _show_directory(report)
    return len(report.problems)


def _choose(names: list[LogName], topic: str | None, partition: int | None) -> list[LogName]:
    chosen = [name for name in names if topic in (None, name.topic) and partition in (None, name.partition)]
    if topic is not None and not chosen:
        what = f"topic {topic!r}" if partition is None else f"partition {partition} of topic {topic!r}"
        raise CommandFailed(f"this directory holds no log of {what}: leave out --topic to see what it holds")
    return chosen


def _dump_segment(path: Path, records_from: int | None, json: bool) -> int:
    if records_from is not None:
        return _print_records(survey.read_segment(path), survey.log_of(path), records_from)
    report = survey.survey_segment(path)
    if json:
        show_json({"sound": not report.problems, **asdict(report)})
    else:
        show_table(
            ("offset", "next", "records", "bytes", "epoch", "compression", "producer", "sequence", "max-timestamp"),
            [tuple(asdict(batch).values()) for batch in report.batches],
        )
        _show_findings(report.problems, [], sum(batch.records for batch in report.batches))
    return len(report.problems)


def _print_records(items: Iterable[tuple[BatchHeader, bytes] | Damage], name: LogName | None, start: int) -> int:
    topic, partition = (name.topic, name.partition) if name else ("", 0)
    problems = 0
    for item in items:
        if not isinstance(item, Damage):
            header, data = item
            if header.attributes & CONTROL:  # A transaction's marker is no record.
                continue
            try:
                found = decode_records(data, topic, partition, start)
            except Fault:
                item = Damage(header.base_offset, header.next_offset)
            else:
                sys.stdout.buffer.writelines(exported.render(record) + b"\n" for record in found)
                continue
        problems += 1
        note(f"skidway: {name or 'the segment'}: {survey.describe_damage(item)}")
    return problems


def _show_directory(report: survey.DirectoryReport) -> None:
    if identity := report.identity:
        show(f"Node {identity.node_id} of cluster {identity.cluster_id}, whose voters are {_ids(identity.voters)}")
    show(f"Last stop: {'clean' if report.clean_stop else 'a crash, or not recorded'}")
    if raft := report.raft:
        snapshot = "no snapshot" if raft.snapshot_index is None else f"a snapshot at {raft.snapshot_index}"
        show(f"Raft: {raft.standing} in term {raft.term}, {snapshot}, last entry {raft.last_index}")
    if metadata := report.metadata:
        show(f"Metadata: version {metadata.version}")
        show()
        show_table(("broker", "address", "state"), [(b.node_id, b.address, b.state) for b in metadata.brokers])
        if metadata.topics:
            show()
            show_table(
                ("topic", "partitions", "replicas", "settings"),
                [
                    (
                        t.name,
                        len(t.partitions),
                        len(t.partitions[0].replicas),
                        " ".join(map("=".join, t.config.items())),
                    )
                    for t in metadata.topics
                ],
            )
    if report.logs:
        show()
        show_table(
            ("topic", "partition", "log-start", "high-watermark", "log-end", "records", "segments", "size", "state"),
            [
                (
                    *(log.topic, log.partition, log.log_start_offset, log.high_watermark, log.log_end_offset),
                    *(log.records, log.segments, format_size(log.size_bytes), "sound" if log.sound else "damaged"),
                )
                for log in report.logs
            ],
        )
    _show_findings(report.problems, report.repairs, sum(log.records for log in report.logs))


def _show_findings(problems: list[str], repairs: list[str], records: int) -> None:
    show()
    for repair in repairs:
        show(f"The next start repairs this: {repair}")
    for problem in problems:
        show(f"Damage: {problem}")
    show(f"Read {count(records, 'record')}{'.' if problems else ', and found no damage.'}")


def _ids(nodes: Iterable[int]) -> str:
    return ", ".join(map(str, nodes))
