"""`skidway verify`: set up the topic, run the writer and the readers, and report."""

from __future__ import annotations

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Annotated

from cyclopts import Parameter

from skidway.client import Producer, SkidwayError, TopicDescription
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import (
    DEFAULT_CONNECTION,
    Acks,
    Connection,
    Flag,
    Json,
    at_least,
    parse_settings,
    parsed,
)
from skidway.client.cli.output import count, note, progress, show, show_json, show_table
from skidway.client.cli.signals import Stop, stop_on_signals
from skidway.client.cli.units import format_duration, parse_duration, parse_size
from skidway.client.cli.verify.checker import VIOLATIONS, Checker, Findings
from skidway.client.cli.verify.features import QUEUE, TRANSACTIONS, check_feature
from skidway.client.cli.verify.reader import Reader
from skidway.client.cli.verify.writer import Plan, Writer

_DEFAULT_SECONDS = 10.0
_DEFAULT_PARTITIONS = 6
_LARGEST_RECORD = 8 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class _Run:
    findings: Findings
    seconds: float
    send_errors: dict[str, int]
    first_send_error: str | None
    read_errors: int
    last_read_error: str | None


def verify(
    *,
    transactions: Flag = False,
    queue: Flag = False,
    duration: str | None = None,
    records: int | None = None,
    rate: int = 5000,
    size: str = "100",
    acks: Acks = "all",
    topic: str | None = None,
    partitions: int | None = None,
    replicas: int | None = None,
    config: Annotated[tuple[str, ...], Parameter(metavar="KEY=VALUE", show_default=False)] = (),
    keep: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> int:
    """Check that a cluster keeps the records it acknowledges.

    Args:
        transactions: Check transactions instead: write in them, copy that to a second topic exactly once, and compare.
        queue: Check a work queue instead, with worker processes that are killed now and then.
        duration: How long to write, such as `15m`. Without `--records`, the default is 10 seconds.
        records: How many records to write.
        rate: The most records a second.
        size: The size of a record, such as `4KiB`.
        acks: Wait for nobody, for the leader, or for every in-sync replica.
        topic: Use this topic, creating it if need be. The default is a new one, deleted after a pass.
        partitions: For a new topic. The default is 6.
        replicas: For a new topic. The default is one on each broker, up to 3.
        config: A setting for a new topic, such as `flush.messages=1`. May be repeated.
        keep: Do not delete the topic after a pass.
    """
    for option, value in {
        "--records": records,
        "--rate": rate,
        "--partitions": partitions,
        "--replicas": replicas,
    }.items():
        at_least(option, value, 1)
    seconds = None if duration is None else parsed("--duration", parse_duration, duration)
    if seconds == 0:
        raise UsageError("--duration is 0, in which nothing can be checked: give a longer one")
    record_bytes = parsed("--size", parse_size, size)
    if record_bytes > _LARGEST_RECORD:
        raise UsageError(f"--size is {size}: use 8MiB or less")
    settings = parse_settings(config)
    if "compact" in settings.get("cleanup.policy", "").lower():
        raise UsageError("a compacted topic may drop records, so it cannot be verified: leave out cleanup.policy")
    run_id = uuid.uuid4().hex[:8]
    name = topic or f"verify-{run_id}"
    seconds = seconds or (None if records else _DEFAULT_SECONDS)
    if transactions or queue:
        if acks != "all" or transactions == queue:
            raise UsageError("check one of --transactions and --queue at a time, with --acks all")
        plan = Plan(name, partitions or _DEFAULT_PARTITIONS, record_bytes, rate, records, seconds)
        return check_feature(
            QUEUE if queue else TRANSACTIONS,
            plan,
            run_id,
            replicas,
            settings,
            connection,
            keep or topic is not None,
            json,
        )

    with stop_on_signals(patient=True) as stop:
        with connection.admin() as admin:
            # Looking first lets a user who may only read and write an existing topic verify it.
            exists = topic is not None and any(listed.name == name for listed in admin.list_topics())
            created = not exists and admin.create_topic(
                name, partitions or _DEFAULT_PARTITIONS, replicas, settings, if_missing=topic is not None
            )
            description = admin.describe_topic(name)
        starts = _starting_offsets(description, created)
        if not created:
            _require_match(description, partitions, replicas, settings)
        plan = Plan(name, len(starts), record_bytes, rate, records, seconds)
        note(f"Writing to topic {name} with acks={acks}. Ctrl-C ends the writing and gives the report.")
        checker = Checker(run_id, plan.partitions, record_bytes, shared_topic=topic is not None)
        run = _exercise(plan, starts, checker, acks, connection, stop)
        if json:
            _report_json(name, acks, run)
        else:
            _report(name, acks, run)
        passed = run.findings.verdict == "passed"
        if topic is None:
            _clean_up(name, connection, keep=keep or not passed)
    return 0 if passed else 1


def _starting_offsets(topic: TopicDescription, created: bool) -> list[int]:
    if "compact" in topic.config["cleanup.policy"]:
        raise UsageError(f"topic {topic.name} is compacted, so it may drop records: use another")
    if created:
        return [0] * len(topic.partitions)
    for partition in topic.partitions:
        if partition.high_watermark is None:
            raise CommandFailed(f"partition {partition.partition} of {topic.name} cannot be read: {partition.error}")
    return [partition.high_watermark or 0 for partition in topic.partitions]


def _require_match(
    topic: TopicDescription, partitions: int | None, replicas: int | None, settings: dict[str, str]
) -> None:
    """A pass must not be taken for a test of settings that were never in force."""
    actual = {"--partitions": len(topic.partitions), "--replicas": len(topic.partitions[0].replicas), **topic.config}
    for name, wanted in {"--partitions": partitions, "--replicas": replicas, **settings}.items():
        if wanted is not None and wanted != actual.get(name):
            raise UsageError(
                f"topic {topic.name} exists with {name} {actual.get(name)}: drop that, or use another topic"
            )


def _exercise(plan: Plan, starts: list[int], checker: Checker, acks: Acks, connection: Connection, stop: Stop) -> _Run:
    live = Reader("live", connection, plan.topic, starts, checker)
    final = Reader("final", connection, plan.topic, starts, checker)
    finished = threading.Event()
    with ThreadPoolExecutor(1, "skidway-verify") as pool:
        following = pool.submit(live.follow, finished)
        try:
            with Producer(
                connection.bootstrap, acks=acks, timeout=connection.seconds, security=connection.security
            ) as producer:
                producer.send_many(plan.topic, [])  # Connecting is no stall.
                writer = Writer(producer, plan, checker)
                started = time.monotonic()
                with progress("Writing", 1) as update:
                    writer.run(lambda: stop.requested or following.done(), update)
                seconds = time.monotonic() - started
            with progress("Reading again", writer.sent) as update:
                final.read_to_end(connection.seconds, lambda read: update(read, read))
            live.wait_to_reach(final)
        finally:
            finished.set()
        following.result()
    read_errors, last_read_error = live.errors + final.errors, final.last_error or live.last_error
    return _Run(checker.findings(), seconds, dict(writer.errors), writer.first_error, read_errors, last_read_error)


def _report_json(topic: str, acks: Acks, run: _Run) -> None:
    rest = asdict(run)
    rest["seconds"] = round(run.seconds, 3)
    findings = rest.pop("findings")
    findings["longest_stall_seconds"] = round(findings.pop("longest_stall"), 3)
    show_json({"verdict": run.findings.verdict, "topic": topic, "acks": acks, **findings, **rest})


def _report(topic: str, acks: Acks, run: _Run) -> None:
    found = run.findings
    show(f"Sent {count(found.sent, 'record')} to {topic} in {format_duration(run.seconds)} with acks={acks}.")
    show(f"Acknowledged:    {found.acknowledged:,}")
    show(f"Not written:     {found.not_written:,}")
    show(f"Outcome unknown: {found.unknown:,}" + (f" ({found.unknown_found:,} found)" if found.unknown else ""))
    show(f"Read back:       {found.read_live:,} while writing, {found.read_final:,} at the end")
    where = "" if found.longest_stall_partition is None else f", in partition {found.longest_stall_partition}"
    show(f"Longest stall:   {format_duration(found.longest_stall)}{where}")
    if run.first_send_error:
        causes = ", ".join(f"{records:,} {cause}" for cause, records in sorted(run.send_errors.items()))
        show(f"Failed sends:    {causes}. The first: {run.first_send_error}")
    if run.last_read_error:
        show(f"Failed reads:    {run.read_errors:,}. The last cause: {run.last_read_error}")
    show()
    show_table(("violation", "records", "meaning"), [(k, found.violations[k], VIOLATIONS[k]) for k in VIOLATIONS])
    show()
    for example in found.examples:
        show(example)
    if found.unfinished_partitions:
        show(f"Could not read to the end of partitions: {', '.join(map(str, found.unfinished_partitions))}.")
    elif not found.read_final:
        show("No record was read back.")
    show(found.verdict.upper())


def _clean_up(topic: str, connection: Connection, *, keep: bool) -> None:
    if not keep:
        try:
            with connection.admin() as admin:
                admin.delete_topic(topic)
            return
        except SkidwayError as error:
            note(f"Could not delete the topic: {error}")
    note(f"Topic {topic} is kept. Remove it with `skidway topic delete {topic}`.")
