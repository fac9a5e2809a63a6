"""What `skidway dump` finds in a data directory or a segment. The field names are those of its JSON.

A problem is stored data that is lost or unreadable. What a start puts right with no loss and no help is a repair.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from skidway.broker.commands.directory import RAFT_DIRECTORY, read_raft, replay
from skidway.broker.node.identity import CLEAN_STOP_FILE, IDENTITY_FILE, Identity, read_identity
from skidway.broker.storage.disk import Disk, RealDisk
from skidway.broker.storage.files import DamagedFile, read_checked
from skidway.broker.storage.inspect import check_log
from skidway.broker.storage.layout import CHECKPOINT, LOGS, SEGMENT_NAME, LogName, parse_directory
from skidway.broker.storage.scan import Batch, Scanner
from skidway.broker.storage.segment import NO_TIMESTAMP, Mark, Segment
from skidway.broker.storage.state import Damage
from skidway.client.cli.errors import UsageError
from skidway.coordinator.metadata.image import Image, Partition
from skidway.coordinator.raft.store import ORIGIN_INDEX, StoreDamagedError
from skidway.wire.batch import CODEC_MASK, HEADER_BYTES, BatchHeader, read_header
from skidway.wire.errors import Fault
from skidway.wire.records import decode_records

_CODECS = dict(enumerate(("none", "gzip", "snappy", "lz4", "zstd")))
_END_OF_FILE = -1


@dataclass(frozen=True)
class RaftSummary:
    standing: str
    term: int
    voted_for: int | None
    snapshot_index: int | None
    last_index: int


@dataclass(frozen=True)
class BrokerSummary:
    node_id: int
    address: str
    state: str


@dataclass(frozen=True)
class TopicSummary:
    name: str
    topic_id: str
    config: dict[str, str]
    partitions: tuple[Partition, ...]


@dataclass(frozen=True)
class MetadataSummary:
    cluster_id: str
    version: int
    brokers: list[BrokerSummary]
    topics: list[TopicSummary]


@dataclass(frozen=True)
class LogSummary:
    topic: str
    partition: int
    directory: str
    sound: bool
    log_start_offset: int
    high_watermark: int
    log_end_offset: int
    records: int
    segments: int
    size_bytes: int
    epochs: list[dict[str, int]]
    damage: list[dict[str, int]]


@dataclass
class DirectoryReport:
    problems: list[str] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    identity: Identity | None = None
    clean_stop: bool = False
    raft: RaftSummary | None = None
    metadata: MetadataSummary | None = None
    logs: list[LogSummary] = field(default_factory=list)


@dataclass(frozen=True)
class BatchSummary:
    offset: int
    next_offset: int
    records: int
    size_bytes: int
    leader_epoch: int
    compression: str
    producer_id: int | None
    sequence: int | None
    max_timestamp_ms: int


@dataclass
class SegmentReport:
    problems: list[str] = field(default_factory=list)
    batches: list[BatchSummary] = field(default_factory=list)


def is_data_directory(disk: Disk) -> bool:
    names = disk.list_dir("")
    return IDENTITY_FILE in names or CHECKPOINT in names or (LOGS in names and RAFT_DIRECTORY in names)


def survey_directory(path: Path, disk: Disk, names: Sequence[LogName], *, whole: bool) -> DirectoryReport:
    """Reads every batch of these logs. Unless `whole`, the metadata is narrowed to their topics."""
    report = DirectoryReport()
    try:
        report.identity = read_identity(disk)
        if report.identity is None and names:
            report.problems.append(f"the {IDENTITY_FILE} file is missing")
    except DamagedFile as error:
        report.problems.append(str(error))
    try:
        report.clean_stop = read_checked(disk, CLEAN_STOP_FILE) is not None
    except DamagedFile as error:
        report.repairs.append(str(error))
    if (image := _survey_raft(path, report)) is not None:
        report.metadata = _summarise(image, None if whole else {name.topic for name in names})
    for name in names:
        _survey_log(disk, name, report)
    return report


def _survey_raft(path: Path, report: DirectoryReport) -> Image | None:
    identity = report.identity
    try:
        contents = read_raft(path)
    except StoreDamagedError as error:
        report.problems.append(str(error))
        return None
    if contents is None:
        if identity is not None and identity.node_id in identity.voters:
            report.problems.append(f"node {identity.node_id} is a voter, but its Raft store is missing or empty")
        return None
    state, snapshot_index = contents.state, contents.snapshot.index if contents.snapshot else None
    last_index = (snapshot_index or ORIGIN_INDEX) + len(contents.entries)
    report.raft = RaftSummary(state.standing.value, state.term, state.voted_for, snapshot_index, last_index)
    image = replay(contents)
    if identity is not None and (
        state.node_id != identity.node_id or image.cluster_id not in ("", identity.cluster_id)
    ):
        report.problems.append(f"the Raft store is that of node {state.node_id} of cluster {image.cluster_id}")
    return image


def _summarise(image: Image, topics: set[str] | None) -> MetadataSummary:
    return MetadataSummary(
        image.cluster_id,
        image.version,
        [BrokerSummary(b.node_id, b.address, b.state.name.lower()) for b in image.brokers.values()],
        [
            TopicSummary(name, topic.id, dict(topic.overrides), topic.partitions)
            for name, topic in sorted(image.topics.items())
            if topics is None or name in topics
        ],
    )


def _survey_log(disk: Disk, name: LogName, report: DirectoryReport) -> None:
    log = check_log(disk, name)
    report.problems += [f"{name}: {what}" for what in (*map(describe_damage, log.damage), *log.losses)]
    report.repairs += [f"{name}: {what}" for what in log.repairs]
    report.logs.append(
        LogSummary(
            topic=name.topic,
            partition=name.partition,
            directory=name.directory,
            sound=log.sound,
            log_start_offset=log.start_offset,
            high_watermark=log.high_watermark,
            log_end_offset=log.end_offset,
            records=log.records or 0,
            segments=log.segments,
            size_bytes=log.size_bytes,
            epochs=[{"leader_epoch": epoch, "start_offset": offset} for epoch, offset in log.epochs],
            damage=[damage._asdict() for damage in log.damage],
        )
    )


def describe_damage(damage: Damage) -> str:
    if damage.end_offset == _END_OF_FILE:
        return f"nothing from offset {damage.start_offset} to the end of the file can be read"
    return f"offsets {damage.start_offset} to {damage.end_offset - 1} cannot be read"


def log_of(segment: Path) -> LogName | None:
    """The log that a segment belongs to, if it is still in its directory."""
    return parse_directory("/".join(segment.resolve().parts[-4:-1]))


def read_segment(path: Path) -> Iterator[tuple[BatchHeader, bytes] | Damage]:
    """Reads the file alone. Without its log's state, epochs go unchecked, and a torn tail looks like damage."""
    with closing(RealDisk(path.parent, read_only=True)) as disk:
        if named := SEGMENT_NAME.fullmatch(path.name):
            base_offset = int(named[1])
        else:
            try:
                base_offset = read_header(disk.read(path.name, 0, HEADER_BYTES)).base_offset
            except Fault:
                raise UsageError(f"{str(path)!r} is not a segment: give a *.log file, or a data directory") from None
        segment = Segment("", base_offset, base_offset)
        segment.path = path.name
        scanner = Scanner(disk, segment, disk.size(path.name), lambda offset, epoch: True)
        for item in scanner.walk(Mark(base_offset, 0, NO_TIMESTAMP)):
            if isinstance(item, Batch):
                yield item.header, item.data
            else:
                yield Damage(item.offset, _END_OF_FILE if item.end_offset is None else item.end_offset)


def survey_segment(path: Path) -> SegmentReport:
    report = SegmentReport()
    for item in read_segment(path):
        if isinstance(item, Damage):
            report.problems.append(describe_damage(item))
            continue
        header, data = item
        try:
            decode_records(data)
        except Fault:
            report.problems.append(describe_damage(Damage(header.base_offset, header.next_offset)))
            continue
        idempotent = header.producer_id >= 0
        report.batches.append(
            BatchSummary(
                offset=header.base_offset,
                next_offset=header.next_offset,
                records=header.count,
                size_bytes=header.size,
                leader_epoch=header.leader_epoch,
                compression=_CODECS.get(header.attributes & CODEC_MASK, "unknown"),
                producer_id=header.producer_id if idempotent else None,
                sequence=header.base_sequence if idempotent else None,
                max_timestamp_ms=header.max_timestamp,
            )
        )
    return report
