"""`skidway backup` and `skidway restore`."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, NoReturn

from cyclopts import Parameter

from skidway.client import InvalidArgumentError, UnavailableError
from skidway.client import _checks as check
from skidway.client._backup import check as checking
from skidway.client._backup.archive import Archive, DamagedBackupError
from skidway.client._backup.backup import Backup, Progress
from skidway.client._backup.places import PlaceError, open_place
from skidway.client._backup.restore import Restore, Wishes
from skidway.client._connection import io_thread
from skidway.client._credentials import credentials_for
from skidway.client._mirror.mirror import Plan
from skidway.client._mirror.skidway_source import SkidwaySource
from skidway.client._mirror.writer import MirrorWriter
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.jobs import serve_metrics, watch
from skidway.client.cli.mirror import Patterns
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, at_least, parsed
from skidway.client.cli.output import count, note, progress, show_json
from skidway.client.cli.signals import stop_on_signals
from skidway.client.cli.units import format_size, parse_duration, parse_time


def backup(
    place: str,
    /,
    *,
    topic: Patterns = (),
    exclude: Patterns = (),
    users: Flag = False,
    follow: Flag = False,
    interval: str = "1m",
    check_only: Annotated[Flag, Parameter(name="--check")] = False,
    metrics_listen: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> int:
    """Back up a running cluster.

    Args:
        place: A folder, or `s3://BUCKET/PREFIX`.
        topic: Back up the topics that match, such as `'orders-*'`. May be repeated. The default is all of them.
        exclude: Leave out the topics that match. May be repeated.
        users: Also back up the users, with their permissions and the hashes of their secrets.
        follow: Keep running, and back up again after each interval.
        interval: With `--follow`: the time from the start of one run to the start of the next.
        check_only: Back up nothing, but read the whole backup and name what is missing or damaged.
        metrics_listen: With `--follow`: serve Prometheus metrics at this address.
    """
    seconds, timeout = parsed("--interval", parse_duration, interval), connection.seconds
    if check_only and (topic or exclude or users or follow):
        raise UsageError("--check reads the whole backup, and takes no --topic, --exclude, --users or --follow")
    if follow and json:
        raise UsageError("--follow never ends, so it has no report for --json: use --metrics-listen")
    if metrics_listen is not None and not follow:
        raise UsageError("--metrics-listen needs --follow")
    archive = _open(place, timeout)
    if check_only:
        return _check(archive, json)
    source = SkidwaySource(check.addresses(connection.bootstrap), credentials_for(connection.security), timeout)
    plan, notes = Plan(topics=topic, excluded=exclude, to_end=not follow, timeout=timeout), deque[str]()
    running = Backup(source, archive, plan, _without_repeats(notes), users=users)
    try:
        with stop_on_signals(patient=False) as stop:
            if follow:
                _follow(running, notes, seconds, metrics_listen)
            with progress("Backing up", 1.0) as update:
                done = watch(
                    running.run(), notes, lambda: update(running.progress.share_done, running.progress.records)
                )
    except KeyboardInterrupt:
        if not follow:
            note("skidway: interrupted. The last backup is whole, and the next run goes on from it.")
        return 0 if follow else 128 + (stop.signal or 0)
    finally:
        io_thread.run_blocking(source.close())
    if json:
        show_json({name: value for name, value in asdict(done).items() if name != "share_done"})
    else:
        note(_summary(done))
    return 0


def _open(place: str, timeout: float) -> Archive:
    try:
        return Archive(open_place(place, timeout))
    except InvalidArgumentError as error:
        raise UsageError(str(error)) from None


def _without_repeats(notes: deque[str]) -> Callable[[str], None]:
    """Each run would say the same of a queue that is left out."""
    return lru_cache(maxsize=1000)(notes.append)


def _follow(running: Backup, notes: deque[str], interval: float, metrics_listen: str | None) -> NoReturn:
    """The first run must work, since a wrong address is likelier than an outage. Later ones outlast outages."""
    from prometheus_client import Counter, Gauge

    registry = None if metrics_listen is None else serve_metrics(metrics_listen)
    covered = Gauge("skidway_backup_covered_time_seconds", "When the last complete run began", registry=registry)
    records = Counter("skidway_backup_records", "Records that complete runs have stored", registry=registry)
    size = Counter("skidway_backup_bytes", "The bytes of those records", registry=registry)
    failures = Counter("skidway_backup_failures", "Runs that failed", registry=registry)
    has_worked = False
    while True:
        began, began_at = time.monotonic(), time.time()
        try:
            done = watch(running.run(), notes, lambda: None)
        except (UnavailableError, PlaceError) as error:
            if not has_worked:
                raise
            failures.inc()
            note(f"This run failed, and the next will make up for it. {error}")
        else:
            if done.records or not has_worked:
                note(_summary(done))
            has_worked = True
            covered.set(began_at)
            records.inc(done.records)
            size.inc(done.size_bytes)
        time.sleep(max(0.0, began + interval - time.monotonic()))


def _summary(done: Progress) -> str:
    records = f"{count(done.records, 'new record')} ({format_size(done.size_bytes)})"
    return f"Backed up {records} of {_contents(done.topics, done.groups, done.queues, done.users)}."


def _contents(topics: int, groups: int, queues: int, users: int) -> str:
    kinds = (groups, "group"), (queues, "queue"), (users, "user")
    rest = ", ".join(count(number, noun) for number, noun in kinds if number)
    return count(topics, "topic") + (rest and f", with {rest}")


def _check(archive: Archive, json: bool) -> int:
    with progress("Checking", 1.0) as update:
        found = checking.check(archive, update)
    if json:
        damage = [{"object": each.name, "problem": each.problem} for each in found.damage]
        counts = {"records": found.records, "size_bytes": found.size_bytes}
        show_json(
            {
                "taken_ms": found.taken_ms,
                "topics": found.topics,
                "incomplete": found.incomplete,
                **counts,
                "damage": damage,
            }
        )
    for name in found.incomplete:
        note(f"Topic {name} is not backed up to its end: its last run was interrupted, or met an open transaction.")
    for each in found.damage:
        note(str(each))
    if found.damage:
        raise CommandFailed(f"{count(len(found.damage), 'object')} of the backup cannot be read")
    if not json:
        held = f"{count(found.records, 'record')} ({format_size(found.size_bytes)})"
        note(
            f"Every object is sound: {held} of {count(len(found.topics), 'topic')}, as of {_time(found.taken_ms or 0)}."
        )
    return 0


def restore(
    place: str,
    /,
    *,
    topic: Patterns = (),
    exclude: Patterns = (),
    until: Annotated[str | None, Parameter(metavar="TIME", allow_leading_hyphen=True)] = None,
    rename: Annotated[tuple[str, ...], Parameter(metavar="OLD=NEW", show_default=False)] = (),
    all_records: Flag = False,
    replicas: int | None = None,
    users: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Restore a backup into a running cluster.

    Args:
        place: A folder, or `s3://BUCKET/PREFIX`.
        topic: Restore the topics that match, such as `'orders-*'`. May be repeated. The default is all of them.
        exclude: Leave out the topics that match. May be repeated.
        until: Restore the topics as they were at this time, such as `2h ago` or `2025-01-31 14:00`.
        rename: Give a topic another name. May be repeated.
        all_records: Also restore the records that the cluster had deleted since they were backed up.
        replicas: For every topic. The default is as many as it had, if there are brokers enough.
        users: Also restore the users that the cluster lacks.
    """
    at_least("--replicas", replicas, 1)
    timeout, notes = connection.seconds, deque[str]()
    moment = None if until is None else parsed("--until", lambda text: parse_time(text, datetime.now(UTC)), until)
    until_ms = None if moment is None else check.timestamp_ms(moment)
    wishes = Wishes(names=_new_names(rename), until_ms=until_ms, all_records=all_records, users=users)
    plan = Plan(topics=topic, excluded=exclude, replicas=replicas, timeout=timeout)
    writer = MirrorWriter(check.addresses(connection.bootstrap), credentials_for(connection.security), timeout)
    running = Restore(_open(place, timeout), writer, plan, wishes, notes.append)
    replay = running.replay
    try:
        with stop_on_signals(patient=False), progress("Restoring", 1.0) as update:
            done = watch(running.run(), notes, lambda: update(replay.share_done, replay.records))
    except DamagedBackupError as error:
        raise CommandFailed(
            f"{error} The restore has stopped, and the topics that it made take no writes. Put the object back and run "
            "it again, or keep what has arrived with `skidway topic promote`."
        ) from None
    if json:
        show_json({**asdict(done), "records": replay.records, "size_bytes": replay.size_bytes})
        return
    contents = _contents(len(done.topics), len(done.groups), len(done.queues), len(done.users))
    records = f"{count(replay.records, 'record')} ({format_size(replay.size_bytes)})"
    as_of = _time(min(done.taken_ms, done.taken_ms if until_ms is None else until_ms))
    note(f"Restored {records} of {contents}, as of {as_of}.")


def _new_names(pairs: tuple[str, ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new:
            raise UsageError(f"--rename {pair!r} is not OLD=NEW: write it like orders=orders-restored")
        if names.setdefault(old, new) != new:
            raise UsageError(f"--rename gives {old} two names: keep one")
    return names


def _time(timestamp_ms: int) -> str:
    return datetime.fromtimestamp(timestamp_ms / 1000, UTC).astimezone().isoformat(" ", "seconds")
