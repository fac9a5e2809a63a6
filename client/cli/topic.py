"""`skidway topic`: create, inspect, change and delete topics."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict
from typing import Annotated

from cyclopts import App, Parameter

from skidway.client import TopicDescription, UnknownTopicError
from skidway.client.cli.elections import force_election
from skidway.client.cli.errors import UsageError
from skidway.client.cli.mirror import describe_mirror, promote
from skidway.client.cli.moves import move, node_ids
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, at_least, parse_settings
from skidway.client.cli.output import count, note, show, show_json, show_table
from skidway.client.cli.truncate import truncate
from skidway.client.cli.units import format_duration, format_size

app = App(name="topic")

Settings = Annotated[tuple[str, ...], Parameter(metavar="KEY=VALUE", show_default=False)]
Assignments = Annotated[tuple[str, ...], Parameter(metavar="NODES", show_default=False)]


@app.command
def create(
    name: str,
    /,
    *,
    partitions: int | None = None,
    replicas: int | None = None,
    assignment: Assignments = (),
    config: Settings = (),
    if_missing: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Create a topic, and wait until it can be used.

    ```
    skidway topic create orders --partitions 6 --replicas 3
    skidway topic create logs --config retention.ms=7d
    skidway topic create metrics --config retention.bytes=1GiB
    ```

    Args:
        name: 1 to 249 letters, digits, dots, underscores and hyphens.
        partitions: How many partitions. The default is the broker's `--default-partitions`, usually 1.
        replicas: How many copies of each. The default is one on each broker, up to 3.
        assignment: The brokers of one partition, such as `1,2,3`, the preferred leader first. Repeat it for each.
        config: A setting, such as `retention.ms=7d` or `cleanup.policy=compact`. May be repeated.
        if_missing: Succeed, changing nothing, if the topic exists.
    """
    at_least("--partitions", partitions, 1)
    at_least("--replicas", replicas, 1)
    settings, assignments = parse_settings(config), [node_ids("--assignment", text) for text in assignment]
    with connection.admin() as admin:
        created = admin.create_topic(
            name, partitions, replicas, settings, assignments=assignments, if_missing=if_missing
        )
        topic = admin.describe_topic(name)
    if json:
        show_json({"created": created, **asdict(topic)})
    else:
        note(f"Created topic {name}: {_shape(topic)}." if created else f"Topic {name} exists: {_shape(topic)}.")
        _point_out_without_effect(topic, settings)


@app.command(name="list")
def list_topics(*, internal: Flag = False, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """List the topics.

    ```
    skidway topic list --json | jq -r '.[].name'
    ```

    Args:
        internal: Also list the topics that Skidway keeps for itself.
    """
    with connection.admin() as admin:
        topics = admin.list_topics(include_internal=internal)
    if json:
        show_json([asdict(topic) for topic in topics])
    elif not topics:
        note("There are no topics. Make one with `skidway topic create NAME`.")
    else:
        show_table(
            ("topic", "partitions", "replicas", "under-replicated", "leaderless"),
            [
                (t.name, t.partitions, t.replicas, t.under_replicated_partitions, t.leaderless_partitions)
                for t in topics
            ],
        )


@app.command
def describe(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Show a topic's partitions, replicas, offsets and settings.

    ```
    skidway topic describe orders
    ```

    Args:
        name: The topic.
    """
    with connection.admin() as admin:
        topic = admin.describe_topic(name)
    if json:
        show_json(asdict(topic))
        return
    show(f"Topic {topic.name}: {_shape(topic)}")
    if mirrored := describe_mirror(topic):
        show(mirrored)
    show()
    show_table(
        ("partition", "leader", "replicas", "isr", "log-start", "high-watermark", "log-end", "size"),
        [
            (
                *(p.partition, p.leader, ",".join(map(str, p.replicas)), ",".join(map(str, p.isr))),
                *(p.log_start_offset, p.high_watermark, p.log_end_offset),
                None if p.size_bytes is None else format_size(p.size_bytes),
            )
            for p in topic.partitions
        ],
    )
    show()
    show_table(
        ("setting", "value", "source"),
        [(setting, _readable(setting, value), _source(topic, setting)) for setting, value in topic.config.items()],
    )
    for partition in topic.partitions:
        if partition.error:
            note(f"Partition {partition.partition}: {partition.error}")


@app.command
def alter(
    name: str,
    /,
    *,
    config: Settings = (),
    reset: Annotated[tuple[str, ...], Parameter(metavar="KEY", show_default=False)] = (),
    partitions: int | None = None,
    replicas: int | None = None,
    assignment: Assignments = (),
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Change a topic's settings, add partitions or change the number of replicas, all or nothing.

    ```
    skidway topic alter orders --config retention.ms=30d --reset retention.bytes
    skidway topic alter orders --partitions 12
    ```

    Args:
        name: The topic.
        config: A setting to change. May be repeated.
        reset: A setting to return to its default. May be repeated.
        partitions: The new number of partitions. It can only grow, and most keys then go to other partitions.
        replicas: The new number of replicas. `skidway cluster moves` shows the copying.
        assignment: Add a partition on these brokers, such as `1,2,3`. May be repeated.
    """
    if not (config or reset or assignment) and partitions is None and replicas is None:
        raise UsageError("there is nothing to change: give --config, --reset, --partitions or --replicas")
    at_least("--replicas", replicas, 1)
    at_least("--partitions", partitions, 1)
    settings, defaults = parse_settings(config), [setting.strip().lower() for setting in reset]
    assignments = [node_ids("--assignment", text) for text in assignment]
    if both := sorted(settings.keys() & defaults):
        raise UsageError(f"{both[0]} is in both --config and --reset: keep one")
    with connection.admin() as admin:
        admin.alter_topic(
            name,
            config=settings,
            reset_config=defaults,
            partitions=partitions,
            replicas=replicas,
            assignments=assignments,
        )
        topic = admin.describe_topic(name)
    if json:
        show_json(asdict(topic))
    else:
        changed = [
            f"{key}={_readable(key, value)}" for key, value in topic.config.items() if key in [*settings, *defaults]
        ]
        note(f"Altered topic {name}: {', '.join([_shape(topic), *changed])}.")
        _point_out_without_effect(topic, settings)


@app.command
def delete(
    name: str, /, *, if_exists: Flag = False, json: Json = False, connection: Connection = DEFAULT_CONNECTION
) -> None:
    """Delete a topic with its records and the commits on it. This cannot be undone.

    ```
    skidway topic delete scratch --if-exists
    ```

    Args:
        name: The topic.
        if_exists: Succeed if there is no such topic.
    """
    deleted = True
    with connection.admin() as admin:
        try:
            admin.delete_topic(name)
        except UnknownTopicError:
            if not if_exists:
                raise
            deleted = False
    if json:
        show_json({"name": name, "deleted": deleted})
    else:
        note(f"Deleted topic {name}." if deleted else f"There is no topic {name}.")


app.command(promote)
app.command(truncate)
app.command(move)
app.command(force_election)


def _shape(topic: TopicDescription) -> str:
    replicas = min((len(partition.replicas) for partition in topic.partitions), default=0)
    return f"{count(len(topic.partitions), 'partition')}, {count(replicas, 'replica')}"


def _source(topic: TopicDescription, setting: str) -> str:
    if setting in topic.without_effect:
        return "set, without effect"
    return "set" if setting in topic.overridden else "default"


def _point_out_without_effect(topic: TopicDescription, settings: Collection[str]) -> None:
    if names := [name for name in topic.without_effect if name in settings]:
        note(f"Stored, but without effect on Skidway: {', '.join(names)}.")


def _readable(setting: str, value: str) -> str:
    if value in ("-1", str(2**63 - 1)):
        return f"{value} (no limit)"
    if value.isdecimal() and int(value) >= 1000:
        if setting.endswith(".ms"):
            return f"{value} ({format_duration(int(value) / 1000)})"
        if setting.endswith(".bytes"):
            return f"{value} ({format_size(int(value))})"
    return value
