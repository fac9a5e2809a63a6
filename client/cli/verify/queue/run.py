"""Writes the tasks while the workers run, waits for the queue to drain, and reads the dead letters."""

from __future__ import annotations

import time
from collections import deque
from contextlib import closing, suppress
from itertools import groupby

from skidway.client import Admin, BulkDelivery, Consumer, DeliveryError, Producer, Receipt, SkidwayError
from skidway.client.cli.options import Connection
from skidway.client.cli.signals import Stop
from skidway.client.cli.verify.queue.checker import Checker
from skidway.client.cli.verify.queue.tasks import ATTEMPTS, DELAY_MS, key_of, kind_of, value_of
from skidway.client.cli.verify.queue.workers import Workers
from skidway.client.cli.verify.report import Report
from skidway.client.cli.verify.waiting import wait_for_none
from skidway.client.cli.verify.writer import Plan

_TICK = 0.05
_LEASE = 1.0


def dead_letters_of(topic: str) -> str:
    return f"{topic}.dead"


def check_queue(plan: Plan, run_id: str, connection: Connection, stop: Stop) -> Report:
    name, checker = plan.topic, Checker(plan.topic, plan.record_bytes)
    with connection.admin() as admin, closing(Workers(name, connection, checker.attempted)) as workers:
        admin.create_queue(name, name, key_order=True, attempts=ATTEMPTS, lease=_LEASE, backoff=0.05)
        _write(plan, checker, workers, connection, stop)

        def unfinished() -> int:
            workers.tend(4 * _TICK, kills=False)
            return _unfinished(admin, name)

        checker.report.unfinished = wait_for_none(unfinished, "tasks are unfinished", connection.seconds)
    try:
        with Consumer(
            connection.bootstrap,
            dead_letters_of(name),
            to_end=True,
            timeout=connection.seconds,
            security=connection.security,
        ) as consumer:
            for letter in consumer:
                checker.dead(letter)
    except SkidwayError as error:
        checker.report.unfinished = str(error)
    report = checker.finish(is_drained=checker.report.unfinished is None)
    report.figures["worker_processes"] = workers.started
    return report


def _unfinished(admin: Admin, name: str) -> int:
    partitions = admin.describe_queue(name).partitions
    return sum(1 if p.end_offset is None else max(0, p.end_offset - p.finished_below) for p in partitions)


def _write(plan: Plan, checker: Checker, workers: Workers, connection: Connection, stop: Stop) -> None:
    pending: deque[tuple[list[int], BulkDelivery]] = deque()
    started, sent, step = time.monotonic(), 0, max(1, round(plan.rate * _TICK))
    with (
        suppress(DeliveryError),  # The checker expects nothing of a record that failed.
        Producer(connection.bootstrap, timeout=connection.seconds, security=connection.security) as producer,
    ):
        while (more := not stop.requested and plan.share_done(sent, time.monotonic() - started) < 1) or pending:
            numbers = checker.issue(min(step, plan.records - sent) if plan.records else step) if more else range(0)
            sent += len(numbers)
            for is_delayed, alike in groupby(numbers, lambda number: kind_of(number) == "delayed"):
                some = list(alike)
                values, delay = [value_of(n, plan.record_bytes) for n in some], DELAY_MS / 1000 if is_delayed else None
                with suppress(SkidwayError):
                    pending.append((some, producer.send_many(plan.topic, values, map(key_of, some), delay=delay)))
            workers.tend(step / plan.rate, kills=True)
            while pending and pending[0][1].done():
                some, delivery = pending.popleft()
                for number, outcome in zip(some, delivery.outcomes(), strict=True):
                    if isinstance(outcome, Receipt):
                        checker.written(number, outcome)
