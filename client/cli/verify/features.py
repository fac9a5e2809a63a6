"""What the checks of features share: new topics for each run, the report, and cleaning up after a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from skidway.client import Admin, SkidwayError, TopicExistsError, UnknownGroupError
from skidway.client.cli.errors import UsageError
from skidway.client.cli.options import Connection
from skidway.client.cli.output import note
from skidway.client.cli.signals import Stop, stop_on_signals
from skidway.client.cli.verify.queue.run import check_queue, dead_letters_of
from skidway.client.cli.verify.report import Report
from skidway.client.cli.verify.transactions.run import check_transactions, copy_of
from skidway.client.cli.verify.writer import Plan


class Feature(NamedTuple):
    check: Callable[[Plan, str, Connection, Stop], Report]
    second_topic: Callable[[str], str]
    clean_up: Callable[[Admin, str], None]  # What the check made besides the topics, under the first one's name.


def _delete_group(admin: Admin, name: str) -> None:
    with contextlib.suppress(UnknownGroupError):
        admin.delete_group(name)


TRANSACTIONS = Feature(check_transactions, copy_of, _delete_group)
QUEUE = Feature(check_queue, dead_letters_of, Admin.delete_queue)


def check_feature(
    feature: Feature,
    plan: Plan,
    run_id: str,
    replicas: int | None,
    settings: dict[str, str],
    connection: Connection,
    keep: bool,
    json: bool,
) -> int:
    topics = [plan.topic, feature.second_topic(plan.topic)]
    with stop_on_signals(patient=True) as stop, connection.admin() as admin:
        try:
            for topic in topics:
                admin.create_topic(topic, plan.partitions, replicas, settings)
        except TopicExistsError:
            raise UsageError(
                f"topic {topic} exists, and this check needs new topics: give --topic another name"
            ) from None
        note(f"Writing to topic {plan.topic}. Ctrl-C ends the writing and gives the report.")
        report = feature.check(plan, run_id, connection, stop)
        report.show(plan.topic, json)
        try:
            if report.verdict == "passed" and not keep:
                feature.clean_up(admin, plan.topic)
                while topics:
                    admin.delete_topic(topics[-1])
                    topics.pop()
        except SkidwayError as error:
            note(f"Could not clean up: {error}")
        if topics:
            note(f"Kept: {' and '.join(topics)}. `skidway topic delete` removes a topic.")
    return 0 if report.verdict == "passed" else 1
