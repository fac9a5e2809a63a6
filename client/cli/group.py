"""`skidway group`: inspect consumer groups, and move or delete their commits."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from cyclopts import App, Parameter

from skidway.client import Admin
from skidway.client.cli.errors import UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, parse_place, parsed
from skidway.client.cli.output import count, note, show, show_json, show_table

app = App(name="group")


@app.command(name="list")
def list_groups(*, lag: Flag = False, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """List the groups that have members or commits.

    ```
    skidway group list --lag
    ```

    Args:
        lag: Also show how far behind each is.
    """
    with connection.admin() as admin:
        groups = admin.list_groups(with_lag=lag)
    if json:
        show_json([asdict(group) for group in groups])
    elif not groups:
        note("There are no groups. `skidway consume TOPIC --group NAME` starts one.")
    elif lag:
        rows = [(g.name, g.state, g.members, g.lag, g.lag_seconds, ",".join(g.topics)) for g in groups]
        show_table(("group", "state", "members", "lag", "lag-seconds", "topics"), rows)
    else:
        show_table(
            ("group", "state", "members", "coordinator", "topics"),
            [(g.name, g.state, g.members, g.coordinator, ",".join(g.topics)) for g in groups],
        )


@app.command
def describe(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Show a group's members and, for each partition, its owner, offsets and lag.

    ```
    skidway group describe billing
    skidway group describe billing --json | jq '[.partitions[].lag] | add'
    ```

    Args:
        name: The group.
    """
    with connection.admin() as admin:
        group = admin.describe_group(name)
    if json:
        show_json(asdict(group))
        return
    lags = [p.lag for p in group.partitions if p.lag is not None]
    bound = "" if len(lags) == len(group.partitions) else "at least "
    members = count(sum(not member.away for member in group.members), "member")
    show(f"Group {group.name}: {group.state}, {members}, lag {bound}{sum(lags):,}, coordinator {group.coordinator}")
    show()
    show_table(
        ("topic", "partition", "member", "current", "commit", "high-watermark", "log-end", "lag", "lag-seconds"),
        [
            (
                *(p.topic, p.partition, p.member_id, p.current_offset, p.committed_offset),
                *(p.high_watermark, p.log_end_offset, p.lag, p.lag_seconds),
            )
            for p in group.partitions
        ],
    )
    if group.members:
        show()
        show_table(
            ("member", "client", "instance", "state", "topics"),
            [
                (m.member_id, m.client_name, m.instance_id, "away" if m.away else "live", ",".join(m.topics))
                for m in group.members
            ],
        )
    for p in group.partitions:
        if p.error:
            note(f"Partition {p.partition} of {p.topic}: {p.error}")


@app.command
def seek(
    name: str,
    /,
    topic: str | None = None,
    *,
    to: Annotated[str, Parameter(allow_leading_hyphen=True, metavar="PLACE")],
    partition: Annotated[tuple[int, ...], Parameter(show_default=False)] = (),
    dry_run: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Move a group's commits on a topic. Its members must have stopped.

    ```
    skidway group seek billing orders --to "2h ago" --dry-run
    skidway group seek billing orders --to 1500 --partition 3
    ```

    Args:
        name: The group. It need not exist yet.
        topic: The topic. May be left out if the group reads only one.
        to: `earliest`, `latest`, an offset, or a time such as `2h ago` or `2025-01-31 14:00`.
        partition: Move only this partition. May be repeated.
        dry_run: Show what would change, and change nothing.
    """
    place = parsed("--to", parse_place, to)
    with connection.admin() as admin:
        topic = _only_topic(admin, name) if topic is None else topic
        moves = admin.seek_group(name, topic, place, partitions=sorted(set(partition)) or None, dry_run=dry_run)
    if json:
        show_json({"group": name, "topic": topic, "dry_run": dry_run, "partitions": [asdict(move) for move in moves]})
        return
    show_table(
        ("topic", "partition", "old-commit", "new-commit", "change"),
        [
            (
                topic,
                m.partition,
                m.old_offset,
                m.new_offset,
                None if m.old_offset is None else m.new_offset - m.old_offset,
            )
            for m in moves
        ],
    )
    note("Dry run: nothing was changed." if dry_run else f"Moved {count(len(moves), 'commit')} of group {name}.")


@app.command
def delete(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Delete a group's commits. Its members must have stopped. No record is deleted.

    ```
    skidway group delete billing
    ```

    Args:
        name: The group.
    """
    with connection.admin() as admin:
        admin.delete_group(name)
    if json:
        show_json({"name": name, "deleted": True})
    else:
        note(f"Deleted group {name}.")


def _only_topic(admin: Admin, group: str) -> str:
    topics = admin.describe_group(group).topics
    if len(topics) != 1:
        raise UsageError(f"group {group!r} reads {', '.join(topics) or 'no topic'}: name the topic to seek in")
    return topics[0]
