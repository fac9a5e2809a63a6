"""Runs the writer and the copiers, waits for every transaction to end, and reads both topics."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from skidway.client import Admin, Consumer, SkidwayError
from skidway.client.cli.options import Connection
from skidway.client.cli.signals import Stop
from skidway.client.cli.verify.report import Report
from skidway.client.cli.verify.transactions.checker import Checker, Topic
from skidway.client.cli.verify.transactions.clients import Copier, write
from skidway.client.cli.verify.waiting import wait_for_none
from skidway.client.cli.verify.writer import Plan

_COPIERS = 2


def copy_of(topic: str) -> str:
    return f"{topic}-copy"


def check_transactions(plan: Plan, run_id: str, connection: Connection, stop: Stop) -> Report:
    checker, finished = Checker(run_id, plan.record_bytes), threading.Event()
    topics: dict[Topic, str] = {"input": plan.topic, "copy": copy_of(plan.topic)}
    copiers = [Copier(number, plan.topic, topics["copy"], connection) for number in range(_COPIERS)]
    with connection.admin() as admin:

        def settled(count: Callable[[], int], what: str) -> bool:
            trouble = wait_for_none(count, what, connection.seconds)
            checker.report.unfinished = checker.report.unfinished or trouble
            return trouble is None

        with ThreadPoolExecutor(_COPIERS, "skidway-verify") as pool:
            copying = [pool.submit(copier.run, finished) for copier in copiers]
            try:
                write(plan, checker, connection, lambda: stop.requested or any(each.done() for each in copying))
                is_copied = settled(lambda: _uncopied(admin, plan.topic), "offsets were not copied")
            finally:
                finished.set()
            for each in copying:
                each.result()
        is_read = settled(lambda: _open(admin, list(topics.values())), "partitions still wait for a transaction")
    try:
        for role, topic in topics.items():
            with Consumer(
                connection.bootstrap, topic, to_end=True, timeout=connection.seconds, security=connection.security
            ) as consumer:
                for record in consumer:
                    checker.read(role, record.value)
    except SkidwayError as error:
        is_read, checker.report.unfinished = False, str(error)
    events = sum((copier.events for copier in copiers), Counter[str]())
    checker.report.add("zombie", "a copier", events["zombies"])
    report = checker.finish(is_read=is_read, is_copied=is_copied)
    report.figures |= {f"copier_{name}": events[name] for name in ("commits", "aborts", "unknown", "replacements")}
    if not is_copied and (errors := [copier.last_error for copier in copiers if copier.last_error]):
        report.unfinished = f"{report.unfinished} A copier's last error: {errors[0]}"
    return report


def _uncopied(admin: Admin, topic: str) -> int:
    commits = {each.partition: each.committed_offset for each in admin.describe_group(topic).partitions}
    ends = {each.partition: each.log_end_offset for each in admin.describe_topic(topic).partitions}
    return sum(1 if end is None else max(0, end - (commits.get(number) or 0)) for number, end in ends.items())


def _open(admin: Admin, topics: list[str]) -> int:
    return sum(len(admin.list_open_transactions(topic)) for topic in topics)
