"""The commands that start and show moves. The cluster does the moving, so leaving a command stops nothing."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from skidway.client import Admin, Move
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, at_least, parsed
from skidway.client.cli.output import count, note, show_json, show_table
from skidway.client.cli.units import format_size, parse_size

_POLL_SECONDS = 0.25
_REPORT_SECONDS = 1.0 if sys.stderr.isatty() else 10.0

Wait = Annotated[bool, Parameter(help="Return when no move is left, and show the progress.", show_default=False)]
DryRun = Annotated[bool, Parameter(help="Show the moves, and start none.", show_default=False)]
Throttle = Annotated[
    str | None, Parameter(help="What each leader may copy in a second, such as 10MiB; 0 has no limit. Default: 50MiB")
]


def rebalance(
    *,
    wait: Wait = False,
    dry_run: DryRun = False,
    throttle: Throttle = None,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Even out replicas and leaders over the brokers, for each topic and overall, with few moves.

    ```
    skidway cluster rebalance --dry-run
    skidway cluster rebalance --throttle 20MiB --wait
    ```
    """
    with connection.admin() as admin:
        planned = admin.rebalance(throttle=_rate(throttle), dry_run=dry_run)
        _show(planned, json, "The cluster is even: there is nothing to move.")
        _follow(admin, planned, wait, dry_run)


def drain(
    node_id: int,
    /,
    *,
    wait: Wait = False,
    dry_run: DryRun = False,
    throttle: Throttle = None,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Move every replica off a broker, live or dead, so that it can be removed.

    ```
    skidway cluster drain 5 --wait
    ```

    Args:
        node_id: The broker to empty.
    """
    at_least("the node id", node_id, 0)
    with connection.admin() as admin:
        planned = admin.drain(node_id, throttle=_rate(throttle), dry_run=dry_run)
        _show(planned, json, "There is nothing to move.")
        _follow(admin, planned, wait, dry_run)
        if wait and not dry_run:
            broker = next((b for b in admin.describe_cluster().brokers if b.node_id == node_id), None)
            if broker is not None and broker.replicas:
                raise CommandFailed(f"broker {node_id} still holds replicas, as the drain was cancelled: run it again")
            if broker is not None and broker.voter:
                note(f"Broker {node_id} is empty. It is a voter, so keep it running.")
            else:
                note(f"Broker {node_id} is empty. Once it is stopped it leaves the cluster.")


def move(
    topic: str,
    partition: int,
    /,
    *,
    to: Annotated[str, Parameter(metavar="NODES")],
    wait: Wait = False,
    dry_run: DryRun = False,
    throttle: Throttle = None,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Move one partition's replicas to the brokers that you name.

    ```
    skidway topic move orders 0 --to 4,2,3 --wait
    ```

    Args:
        topic: The topic.
        partition: The partition's number.
        to: Node ids, joined by commas, the preferred leader first.
    """
    at_least("the partition", partition, 0)
    targets = {(topic, partition): node_ids("--to", to)}
    with connection.admin() as admin:
        planned = admin.move_replicas(targets, throttle=_rate(throttle), dry_run=dry_run)
        _show(planned, json, "There is nothing to copy.")
        _follow(admin, planned, wait, dry_run)


def node_ids(option: str, text: str) -> list[int]:
    if not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", text):
        raise UsageError(f"{option} is {text!r}: give node ids joined by commas, such as 1,2,3")
    return [int(node) for node in text.split(",")]


def moves(
    *, wait: Wait = False, cancel: Flag = False, json: Json = False, connection: Connection = DEFAULT_CONNECTION
) -> None:
    """Show the moves under way, or cancel them.

    ```
    skidway cluster moves
    skidway cluster moves --cancel
    ```

    Args:
        cancel: End every drain, and put moving partitions back on their old replicas where that is safe.
    """
    with connection.admin() as admin:
        if cancel:
            note(f"Cancelled {count(admin.cancel_moves(), 'move')}.")
        _show(admin.list_moves(), json, "No move is under way.")
        if wait:
            _wait(admin)


def _rate(text: str | None) -> int | None:
    rate = None if text is None else parsed("--throttle", parse_size, re.sub(r"\s*/\s*s(ec)?\s*$", "", text))
    if rate is not None and rate < 0:
        raise UsageError(f"--throttle is {text!r}: give a size, or 0 for no limit")
    return rate


def _show(listed: Sequence[Move], json: bool, if_none: str) -> None:
    if json:
        show_json([asdict(move) for move in listed])
    elif not listed:
        note(if_none)
    else:
        show_table(
            ("topic", "partition", "from", "to", "left to copy"),
            [
                (
                    move.topic,
                    move.partition,
                    ",".join(map(str, move.from_replicas)),
                    ",".join(map(str, move.to_replicas)),
                    None if move.remaining_bytes is None else format_size(move.remaining_bytes),
                )
                for move in listed
            ],
        )


def _follow(admin: Admin, planned: Sequence[Move], wait: bool, dry_run: bool) -> None:
    if dry_run:
        note(f"A dry run: {_summary(planned)}.")
    elif wait:
        _wait(admin)
    elif planned:
        note(f"Started: {_summary(planned)}. `skidway cluster moves` shows the progress.")


def _wait(admin: Admin) -> None:
    report_at = time.monotonic()
    while left := admin.list_moves():
        if time.monotonic() >= report_at:
            report_at = time.monotonic() + _REPORT_SECONDS
            down = {broker.node_id for broker in admin.describe_cluster().brokers if broker.state != "live"}
            awaited = sorted(down & {node for move in left for node in move.to_replicas})
            note(f"Moving: {_summary(left)}." + (f" Waiting for broker(s) {awaited}." if awaited else ""))
        time.sleep(_POLL_SECONDS)
    note("Every move is done.")


def _summary(listed: Sequence[Move]) -> str:
    return f"{count(len(listed), 'partition')}, {format_size(sum(m.remaining_bytes or 0 for m in listed))} to copy"
