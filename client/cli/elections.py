"""`skidway topic force-election`: giving up on the replicas that a partition waits for."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from skidway.client import Election, UnknownTopicError
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json
from skidway.client.cli.output import count, note, show_json, show_table


def force_election(
    name: str | None = None,
    partition: int | None = None,
    /,
    *,
    all_topics: Annotated[Flag, Parameter(name="--all")] = False,
    dry_run: Flag = False,
    accept_data_loss: Flag = False,
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Give leaderless partitions the live replica with the most records. Acknowledged records can be lost.

    A partition has no leader while every replica known to hold all its records is down. Starting one of those
    brokers loses nothing, so try that first.

    ```
    skidway topic force-election --all --dry-run
    skidway topic force-election orders --accept-data-loss
    skidway topic force-election orders 3 --accept-data-loss
    ```

    Args:
        name: The topic.
        partition: One partition's number. The default is each of the topic's partitions that has no leader.
        all_topics: Every partition without a leader, in every topic.
        dry_run: List the partitions and the brokers that they wait for, and change nothing.
        accept_data_loss: Confirm that records held only by the missing brokers may be lost for good.
    """
    if all_topics == (name is not None):
        raise UsageError("name a topic, or give --all for every topic, but not both")
    if not (accept_data_loss or dry_run):
        raise UsageError(
            "a forced election can lose acknowledged records: start the missing brokers instead, which --dry-run "
            "lists, or add --accept-data-loss"
        )
    with connection.admin() as admin:
        if name is None or partition is None:
            elections = admin.force_elections(name, all_topics=all_topics, dry_run=dry_run)
        elif dry_run:
            if not 0 <= partition < (partitions := len(admin.describe_topic(name).partitions)):
                raise UnknownTopicError(f"Topic {name!r} has no partition {partition}: use 0 to {partitions - 1}.")
            elections = [each for each in admin.force_elections(name, dry_run=True) if each.partition == partition]
        else:
            _report_one(name, partition, admin.force_election(name, partition), json=json)
            return
    _report(elections, dry_run=dry_run, json=json)


def _report_one(name: str, partition: int, leader: int, *, json: bool) -> None:
    if json:
        show_json({"topic": name, "partition": partition, "leader": leader})
    else:
        note(f"Broker {leader} now leads partition {partition} of {name}.")


def _report(elections: list[Election], *, dry_run: bool, json: bool) -> None:
    if json:
        show_json({"dry_run": dry_run, "elections": [asdict(election) for election in elections]})
    elif elections:
        show_table(
            ("topic", "partition", "waited for", "candidates", "leader"),
            [(e.topic, e.partition, _nodes(e.waited_for), _nodes(e.candidates), e.leader) for e in elections],
        )
    if not elections:
        note("There is nothing to force: none of these partitions is without a leader.")
    elif dry_run:
        possible = count(sum(bool(election.candidates) for election in elections), "partition")
        note(f"Nothing was changed. With --accept-data-loss in place of --dry-run, {possible} would get a leader.")
    elif left := sum(election.leader is None for election in elections):
        raise CommandFailed(
            f"no leader was elected for {left:,} of {count(len(elections), 'partition')}. Where there are candidates, "
            "run this again. Where there are none, start a broker that it waited for, empty if its data is lost"
        )


def _nodes(nodes: list[int]) -> str | None:
    return ",".join(map(str, nodes)) or None
