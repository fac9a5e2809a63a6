"""`skidway queue`: create work queues, see what holds them up, and deal with their dead letters."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import App, Parameter

from skidway.client import QueueDescription, UnfinishedRecord
from skidway.client.cli.errors import UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, parse_place, parsed
from skidway.client.cli.output import count, note, show, show_json, show_table
from skidway.client.cli.units import format_duration, parse_duration

app = App(name="queue")

Topics = Annotated[tuple[str, ...], Parameter(show_default=False)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings:
    """A queue's settings that can be changed.

    Args:
        attempts: How often a record is tried before it becomes a dead letter. A new queue has 5.
        lease: How long a worker has for a task, unless it extends the lease. A new queue has `30s`.
        backoff: The wait after the first attempt, which doubles with each further one. A new queue has `1s`.
        max_backoff: The longest such wait. A new queue has `5m`.
        max_lease: How long extensions can keep one lease alive. A new queue has `12h`.
    """

    attempts: int | None = None
    lease: str | None = None
    backoff: str | None = None
    max_backoff: str | None = None
    max_lease: str | None = None

    def given(self) -> dict[str, Any]:
        return {
            name: value if name == "attempts" else parsed(f"--{name.replace('_', '-')}", parse_duration, value)
            for name, value in asdict(self).items()
            if value is not None
        }


_NO_SETTINGS = Settings()


@app.command
def create(
    name: str,
    /,
    *topics: str,
    key_order: Flag = False,
    settings: Settings = _NO_SETTINGS,
    dead_letters: str | None = None,
    start: Annotated[str, Parameter(name="--from", allow_leading_hyphen=True, metavar="PLACE")] = "earliest",
    if_missing: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Create a queue over topics that exist.

    ```
    skidway queue create emails orders
    skidway queue create payments orders refunds --key-order --attempts 10 --lease 2m
    ```

    Args:
        name: The queue.
        topics: The topics whose records become its tasks.
        key_order: Hand out a record only when the earlier ones of its key are finished.
        dead_letters: The topic for records that failed for good. The default is NAME.dead.
        start: `earliest`, `latest`, or a time such as `2h ago`.
        if_missing: Succeed, and change nothing, if the queue exists.
    """
    if not topics:
        raise UsageError(f"name the topics that the queue reads, as in `skidway queue create {name} orders`")
    if isinstance(place := parsed("--from", parse_place, start), int):
        raise UsageError("--from is an offset, and partitions have their own: give earliest, latest or a time")
    given = settings.given()
    with connection.admin() as admin:
        created = admin.create_queue(
            name, topics, key_order=key_order, dead_letters=dead_letters, start=place, if_missing=if_missing, **given
        )
    _report(json, {"name": name, "created": created}, f"Created queue {name}." if created else f"Queue {name} exists.")


@app.command(name="list")
def list_queues(*, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """List the queues, with their counts of records and the age of the oldest.

    ```
    skidway queue list
    ```
    """
    with connection.admin() as admin:
        queues = admin.list_queues()
    if json:
        show_json([asdict(queue) for queue in queues])
    elif not queues:
        note("There are no queues. `skidway queue create NAME TOPIC` makes one.")
    else:
        show_table(
            ("queue", "state", "workers", "ready", "leased", "waiting", "dead", "oldest-seconds", "topics"),
            [
                (
                    *(q.name, "paused" if q.paused else "running", q.workers, q.ready, q.leased, q.waiting, q.dead),
                    *(q.oldest_age_seconds, ",".join(q.topics)),
                )
                for q in queues
            ],
        )
        for queue in queues:
            if queue.error:
                note(f"Queue {queue.name}: {queue.error}")


@app.command
def describe(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Show a queue's settings and counts, and what its oldest records and stuck keys are waiting for.

    ```
    skidway queue describe emails
    ```

    Args:
        name: The queue.
    """
    with connection.admin() as admin:
        queue = admin.describe_queue(name)
    if json:
        show_json(asdict(queue) | {"stuck_keys": [asdict(k) | {"key": _text(k.key)} for k in queue.stuck_keys]})
        return
    _show_summary(queue)
    show()
    show_table(
        ("topic", "partition", "finished-below", "end", "ready", "leased", "waiting", "oldest-record"),
        [
            (p.topic, p.partition, p.finished_below, p.end_offset, p.ready, p.leased, p.waiting, _plight(p.oldest))
            for p in queue.partitions
        ],
    )
    if queue.stuck_keys:
        show()
        show_table(
            ("stuck-key", "topic", "partition", "behind", "oldest-record"),
            [(_text(k.key), k.topic, k.partition, k.behind, _plight(k.oldest)) for k in queue.stuck_keys],
        )
    if queue.error:
        note(queue.error)
    for partition in queue.partitions:
        if partition.error and partition.error != queue.error:
            note(f"Partition {partition.partition} of {partition.topic}: {partition.error}")


def _show_summary(queue: QueueDescription) -> None:
    state = "paused" if queue.paused else "running"
    show(f"Queue {queue.name}: {state}, {count(queue.workers, 'worker')}, dispatcher {queue.dispatcher}")
    age = "unknown" if queue.oldest_age_seconds is None else format_duration(queue.oldest_age_seconds)
    show(
        f"Ready {queue.ready:,}, leased {queue.leased:,}, waiting {queue.waiting:,}, dead {queue.dead:,}; oldest {age}"
    )
    show(
        f"{count(queue.attempts, 'attempt')}, lease {format_duration(queue.lease)}, backoff "
        f"{format_duration(queue.backoff)} to {format_duration(queue.max_backoff)}, "
        f"{'key order' if queue.key_order else 'no key order'}, dead letters in {queue.dead_letters}"
    )
    if queue.removed:
        show(f"Retention deleted {count(queue.removed, 'record')} unfinished.")


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _plight(record: UnfinishedRecord | None) -> str | None:
    if record is None:
        return None
    words = f"offset {record.offset}: {record.state.replace('_', ' ')}"
    if record.worker:
        words += f" to {record.worker}"
    if record.until_ms is not None:
        words += f" for {format_duration(record.until_ms / 1000 - time.time())} more"
    if record.attempts:
        words += f", attempt {record.attempts}"
    return f"{words}: {record.error}" if record.error else words


@app.command
def alter(
    name: str,
    /,
    *,
    settings: Settings = _NO_SETTINGS,
    add_topic: Topics = (),
    remove_topic: Topics = (),
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Change a queue's settings or topics.

    ```
    skidway queue alter emails --attempts 10 --max-backoff 1h
    ```

    Args:
        name: The queue.
        add_topic: Also read this topic, from its start. May be repeated.
        remove_topic: Stop reading this topic, and forget the progress in it. May be repeated.
    """
    given = settings.given()
    if not (given or add_topic or remove_topic):
        raise UsageError("nothing to change: see `skidway queue alter --help`")
    with connection.admin() as admin:
        admin.alter_queue(name, add_topics=add_topic, remove_topics=remove_topic, **given)
    _report(json, {"name": name, "altered": True}, f"Changed queue {name}.")


@app.command
def pause(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Stop handing out a queue's tasks. Those that are running can still be finished.

    Args:
        name: The queue.
    """
    with connection.admin() as admin:
        admin.pause_queue(name)
    _report(json, {"name": name, "paused": True}, f"Paused queue {name}.")


@app.command
def resume(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Hand out a paused queue's tasks again.

    Args:
        name: The queue.
    """
    with connection.admin() as admin:
        admin.resume_queue(name)
    _report(json, {"name": name, "paused": False}, f"Resumed queue {name}.")


@app.command
def redrive(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Give a queue's dead letters to its workers again. The other readers of its topics do not see them.

    ```
    skidway queue redrive emails
    ```

    Args:
        name: The queue.
    """
    with connection.admin() as admin:
        records = admin.redrive_queue(name)
    _report(json, {"name": name, "records": records}, f"Gave {count(records, 'dead letter')} back to queue {name}.")


@app.command
def delete(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Delete a queue and its progress. Its topics and its dead letters stay.

    Args:
        name: The queue.
    """
    with connection.admin() as admin:
        admin.delete_queue(name)
    _report(json, {"name": name, "deleted": True}, f"Deleted queue {name}.")


def _report(json: bool, document: dict[str, object], message: str) -> None:
    show_json(document) if json else note(message)
