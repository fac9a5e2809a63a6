"""`skidway transaction`: see which transactions are open, and abort one."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from cyclopts import App, Parameter

from skidway.client import Admin
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json
from skidway.client.cli.output import count, note, show, show_json, show_table
from skidway.client.cli.units import format_duration

app = App(name="transaction")


@app.command(name="list")
def list_transactions(
    *,
    only_open: Annotated[bool, Parameter(name="--open", show_default=False)] = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """List the transactional ids, the oldest open transaction first.

    ```
    skidway transaction list
    skidway transaction list --open --json
    ```

    Args:
        only_open: Only those whose transaction is open or ending.
    """
    with connection.admin() as admin:
        found = admin.list_transactions(unfinished=only_open)
    found.sort(key=lambda each: 1 if each.age_seconds is None else -each.age_seconds)
    if json:
        show_json([asdict(each) for each in found])
    elif not found:
        note("No transaction is open." if only_open else "There are no transactional ids.")
    else:
        show_table(
            ("id", "state", "age-seconds", "timeout-seconds", "producer", "coordinator"),
            [
                (t.transactional_id, t.state, t.age_seconds, t.timeout_seconds, t.producer_id, t.coordinator)
                for t in found
            ],
        )


@app.command
def describe(name: str, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Show an id's latest transaction, with the partitions and groups that wait for it.

    ```
    skidway transaction describe billing-1
    ```

    Args:
        name: The transactional id.
    """
    with connection.admin() as admin:
        found = admin.describe_transaction(name)
    if json:
        show_json(asdict(found) | {"partitions": [partition._asdict() for partition in found.partitions]})
        return
    age = "" if found.age_seconds is None else f", begun {format_duration(found.age_seconds)} ago"
    show(f"Transactional id {name}: {found.state}{age}, timeout {format_duration(found.timeout_seconds)}")
    show(f"Producer {found.producer_id}, epoch {found.epoch}, coordinator {found.coordinator}")
    if found.groups:
        show(f"Groups: {', '.join(found.groups)}")
    if found.partitions:
        show()
        show_table(("topic", "partition"), found.partitions)


@app.command
def blocking(topic: str | None = None, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Show which transactions hold up the readers of each partition, the oldest first.

    ```
    skidway transaction blocking invoices
    ```

    Args:
        topic: The topic. The default is every topic, and the groups' commits.
    """
    with connection.admin() as admin:
        found = admin.list_open_transactions(topic)
    if json:
        show_json([asdict(each) for each in found])
    elif not found:
        note("No transaction is open there.")
    else:
        show_table(
            ("topic", "partition", "group", "first-offset", "age-seconds", "id", "producer", "state"),
            [
                (
                    *(t.topic, t.partition, t.group, t.first_offset, t.age_seconds),
                    *(t.transactional_id, t.producer_id, "hanging" if t.hanging else "open"),
                )
                for t in found
            ],
        )


@app.command
def abort(
    name: str | None = None,
    /,
    *,
    hanging: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Abort an open transaction. Its producer is told, and can go on with the next.

    ```
    skidway transaction abort billing-1
    skidway transaction abort --hanging
    ```

    Args:
        name: The transactional id.
        hanging: Abort instead every transaction that no coordinator will end, as after a forced election.
    """
    if hanging == (name is not None):
        raise UsageError("name a transactional id, or pass --hanging, but not both")
    with connection.admin() as admin:
        aborted = _abort_hanging(admin) if name is None else int(admin.abort_transaction(name))
    if name is not None and not aborted:
        raise CommandFailed(f"{name!r} has no open transaction: see `skidway transaction list --open`")
    if json:
        show_json({"aborted": aborted})
    elif name is None:
        note(f"Aborted {count(aborted, 'hanging transaction')}.")
    else:
        note(f"Aborted the open transaction of {name}.")


def _abort_hanging(admin: Admin) -> int:
    return sum(admin.abort_transaction(each) for each in admin.list_open_transactions() if each.hanging)
