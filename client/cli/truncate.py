"""`skidway topic truncate`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, at_least, parse_place, parsed
from skidway.client.cli.output import count, note, show_json, show_table


def truncate(
    name: str,
    /,
    *,
    before: Annotated[str, Parameter(allow_leading_hyphen=True, metavar="PLACE")],
    partition: Annotated[tuple[int, ...], Parameter(show_default=False)] = (),
    dry_run: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Delete a topic's oldest records. The others keep their offsets. This cannot be undone.

    ```
    skidway topic truncate orders --before "30d ago" --dry-run
    skidway topic truncate orders --before 1500 --partition 3
    skidway topic truncate scratch --before latest
    ```

    Args:
        name: The topic.
        before: The first record to keep: an offset, or a time such as `2h ago` or `2025-01-31 14:00`. `latest` deletes
            every record.
        partition: Truncate only this partition. May be repeated.
        dry_run: Show what would be deleted, and delete nothing.
    """
    place = parsed("--before", parse_place, before)
    at_least("--partition", min(partition, default=0), 0)
    with connection.admin() as admin:
        results = admin.truncate_topic(name, place, partitions=partition or None, dry_run=dry_run)
    if json:
        show_json({"topic": name, "dry_run": dry_run, "partitions": [asdict(result) for result in results]})
        return
    rows = [(each.partition, each.old_start, each.new_start, each.new_start - each.old_start) for each in results]
    show_table(("partition", "old-start", "new-start", "deleted"), rows)
    offsets = count(sum(row[-1] for row in rows), "offset")
    note("Dry run: nothing was deleted." if dry_run else f"Deleted {offsets} from the start of topic {name}.")
