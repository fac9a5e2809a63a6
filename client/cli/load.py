"""Sends chunks of records and keeps the score. Every record handed in is counted once, by its outcome."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from skidway.client import BulkDelivery, Delivery, DeliveryError, Producer, Receipt, SkidwayError
from skidway.client.cli.formats import Chunk


class Load:
    def __init__(self, producer: Producer, topic: str, partition: int | None, *, keep_partitions: bool) -> None:
        self.written = 0
        self.not_written = 0
        self.unknown = 0
        self.last_line = 0
        self.first_failure: tuple[int, SkidwayError] | None = None
        self._producer = producer
        self._topic = topic
        self._partition = partition
        self._keep_partitions = keep_partitions
        self._pending: deque[tuple[Sequence[int], BulkDelivery | Delivery]] = deque()

    def send(self, chunk: Chunk) -> None:
        if chunk.extras is None:
            self._send_together(chunk)
            return
        keys = chunk.keys or [None] * len(chunk.values)
        for line, key, value, extras in zip(chunk.lines, keys, chunk.values, chunk.extras, strict=True):
            self.last_line = line
            try:
                delivery = self._producer.send(
                    self._topic,
                    value,
                    key,
                    headers=extras.headers or None,
                    partition=extras.partition if self._keep_partitions else self._partition,
                    timestamp_ms=None if extras.timestamp_ms == -1 else extras.timestamp_ms,
                )
            except SkidwayError as error:
                self._failed(line, error)
                return
            except KeyboardInterrupt:
                self.unknown += 1
                raise
            self._pending.append(((line,), delivery))

    def settle(self) -> None:
        """Count the records whose outcome has come, without waiting."""
        while self._pending and self._pending[0][1].done():
            lines, delivery = self._pending[0]
            outcomes = _outcomes(delivery)
            self._pending.popleft()
            failures = [(line, o) for line, o in zip(lines, outcomes, strict=True) if isinstance(o, SkidwayError)]
            self.written += len(lines) - len(failures)
            for line, error in failures:
                self._failed(line, error)

    def finish(self, timeout: float | None = None) -> None:
        """Close the producer, which gives every record an outcome."""
        try:
            self._producer.close(timeout)
        except DeliveryError:
            pass  # The deliveries tell the same, record by record.
        finally:
            self.settle()

    def _send_together(self, chunk: Chunk) -> None:
        self.last_line = chunk.lines[-1]
        try:
            delivery = self._producer.send_many(self._topic, chunk.values, chunk.keys, partition=self._partition)
        except SkidwayError as error:
            for line in chunk.lines:
                self._failed(line, error)
        except KeyboardInterrupt:
            self.unknown += len(chunk.lines)  # The producer may have taken some of them.
            raise
        else:
            self._pending.append((chunk.lines, delivery))

    def _failed(self, line: int, error: SkidwayError) -> None:
        if error.outcome_unknown:
            self.unknown += 1
        else:
            self.not_written += 1
        if self.first_failure is None or line < self.first_failure[0]:
            self.first_failure = line, error


def _outcomes(delivery: BulkDelivery | Delivery) -> list[Receipt | SkidwayError]:
    if isinstance(delivery, BulkDelivery):
        return delivery.outcomes()
    try:
        return [delivery.result()]
    except SkidwayError as error:
        return [error]
