"""The writer and the copiers. They abort some transactions on purpose, and carry on through any fault."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections import Counter
from collections.abc import Callable

from skidway.client import Consumer, FencedError, Producer, Record, SkidwayError, UnavailableError
from skidway.client.cli.options import Connection
from skidway.client.cli.verify.transactions.checker import Checker
from skidway.client.cli.verify.writer import Plan

_INTERVAL = 0.05
_TRANSACTION_TIMEOUT = 10.0
_ABORT_EVERY = 7
_REPLACE_EVERY = 40


class _OnPurpose(Exception):
    pass


def _producer(connection: Connection, name: str) -> Producer:
    return Producer(
        connection.bootstrap,
        timeout=connection.seconds,
        security=connection.security,
        transactional_id=name,
        transaction_timeout=_TRANSACTION_TIMEOUT,
    )


def write(plan: Plan, checker: Checker, connection: Connection, stopped: Callable[[], bool]) -> None:
    started, sent, number = time.monotonic(), 0, 0
    records = max(1, round(plan.rate * _INTERVAL))
    with _producer(connection, f"{plan.topic}-writer") as producer:
        while not stopped() and plan.share_done(sent, (began := time.monotonic()) - started) < 1:
            values: list[bytes] = []
            number += 1
            try:
                with producer.transaction():
                    values = checker.issue(min(records, plan.records - sent) if plan.records else records)
                    sent += len(values)
                    producer.send_many(plan.topic, values)
                    if not number % _ABORT_EVERY:
                        producer.flush()
                        raise _OnPurpose
                checker.ended("committed")
            except _OnPurpose:
                checker.ended("aborted")
            except SkidwayError as error:
                if values and not error.outcome_unknown:
                    checker.ended("aborted")
                if isinstance(error, FencedError) or not (values or isinstance(error, UnavailableError)):
                    raise
            time.sleep(max(0.0, began + records / plan.rate - time.monotonic()))


class Copier:
    """One member of the group that copies the input. Now and then another producer takes its id in mid-transaction."""

    def __init__(self, number: int, source: str, target: str, connection: Connection) -> None:
        self.events: Counter[str] = Counter()
        self.last_error: str | None = None
        self._name, self._source, self._target = f"{source}-copier-{number}", source, target
        self._connection = connection
        self._random = random.Random(number)
        self._producer = _producer(connection, self._name)

    def run(self, finished: threading.Event) -> None:
        connection = self._connection
        while not finished.is_set():
            with Consumer(
                connection.bootstrap,
                self._source,
                group=self._source,
                auto_commit=False,
                timeout=connection.seconds,
                security=connection.security,
            ) as consumer:
                # Leaving after a while makes the group rebalance.
                for _ in range(self._random.randrange(100, 400)):
                    if not finished.wait(_INTERVAL):
                        self._step(consumer)
        self._producer.close()

    def _step(self, consumer: Consumer) -> None:
        records: list[Record] = []
        producer = self._producer
        try:
            records = consumer.poll(_INTERVAL, None)
            with producer.transaction(consumer):
                producer.send_many(self._target, [record.value for record in records])
                if records and not self._random.randrange(_ABORT_EVERY):
                    producer.flush()
                    raise _OnPurpose
                if records and not self._random.randrange(_REPLACE_EVERY):
                    self._replace_producer()
            self.events["commits"] += bool(records)
            self.events["zombies"] += producer is not self._producer
        except _OnPurpose:
            self.events["aborts"] += 1
        except SkidwayError as error:
            self.events["aborts" if not error.outcome_unknown else "unknown"] += 1
            if producer is self._producer:
                self.last_error = str(error)
                if isinstance(error, FencedError):
                    self._producer = _producer(self._connection, self._name)
        if producer is not self._producer:
            with contextlib.suppress(SkidwayError):
                producer.close()

    def _replace_producer(self) -> None:
        successor = _producer(self._connection, self._name)
        try:
            with successor.transaction():
                self._producer = successor
        except SkidwayError:
            successor.close()
            raise
        self.events["replacements"] += 1
