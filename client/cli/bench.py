"""`skidway bench`: how fast one Python program writes to and reads from a cluster, on a topic of its own."""

from __future__ import annotations

import itertools
import math
import random
import struct
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Annotated

from cyclopts import Parameter

from skidway.client import Consumer, Producer, SkidwayError
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import (
    DEFAULT_CONNECTION,
    Acks,
    Connection,
    Json,
    at_least,
    parse_settings,
    parsed,
)
from skidway.client.cli.output import note, show, show_json, show_table
from skidway.client.cli.signals import stop_on_signals
from skidway.client.cli.units import parse_duration, parse_size
from skidway.wire.batch import crc32c

_DUE = struct.Struct("d")
_LARGEST_RECORD = 8 * 1024 * 1024
_CHUNK_BYTES = 2_000_000
_CHUNK_RECORDS = 5000


@dataclass(frozen=True, slots=True)
class _Speed:
    records: int
    records_per_second: float
    megabytes_per_second: float


def bench(
    *,
    duration: str = "3s",
    size: str = "100",
    rate: int = 1000,
    acks: Acks = "all",
    partitions: int = 6,
    replicas: int | None = None,
    config: Annotated[tuple[str, ...], Parameter(metavar="KEY=VALUE", show_default=False)] = (),
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Measure a cluster's throughput and latency, from this machine.

    Args:
        duration: The length of each of the three writes.
        size: The size of a record's value, such as `10KiB`.
        rate: The records a second at which latency is measured.
        acks: Wait for nobody, for the leader, or for every in-sync replica.
        partitions: The partitions of the topic that it makes.
        replicas: Its replicas. Default: the cluster's.
        config: A setting of that topic, such as `flush.messages=1`. May be repeated.
    """
    for option, value in {"--rate": rate, "--partitions": partitions, "--replicas": replicas}.items():
        at_least(option, value, 1)
    seconds, record_bytes = parsed("--duration", parse_duration, duration), parsed("--size", parse_size, size)
    if not seconds:
        raise UsageError("--duration is 0, in which nothing can be measured: give a longer one")
    if not _DUE.size <= record_bytes <= _LARGEST_RECORD:
        raise UsageError(f"--size is {size}: use from {_DUE.size} bytes to 8MiB")
    settings = parse_settings(config)
    if "compact" in settings.get("cleanup.policy", "").lower():
        raise UsageError("a compacted topic may drop records, so it cannot be read back: leave out cleanup.policy")

    topic = f"bench-{uuid.uuid4().hex[:8]}"
    with stop_on_signals(patient=False), connection.admin() as admin:
        admin.create_topic(topic, partitions, replicas, settings)
        try:
            note(f"Writing to topic {topic} at full speed. It is deleted afterwards.")
            run = _Run(connection, topic, record_bytes, seconds, acks)
            speeds = {"send": run.write(in_bulk=False), "send_many": run.write(in_bulk=True)}
            with Consumer(
                connection.bootstrap, [topic], timeout=connection.seconds, security=connection.security
            ) as consumer:
                speeds["read"] = run.read(consumer)
                latency = run.latency(consumer, rate, partitions)
        finally:
            try:
                admin.delete_topic(topic)
            except SkidwayError as error:
                note(f"Could not delete topic {topic} ({error}). Use `skidway topic delete {topic}`.")

    if json:
        report = {name: asdict(speed) for name, speed in speeds.items()}
        show_json({"record_bytes": record_bytes, "acks": acks, **report, "latency_ms": latency})
        return
    rows = [(name, s.records, round(s.records_per_second), s.megabytes_per_second) for name, s in speeds.items()]
    show_table(("work", "records", "records/s", "MB/s"), rows)
    show()
    show(f"Send to receive at {rate:,} records/s: " + ", ".join(f"{name} {ms:.1f} ms" for name, ms in latency.items()))


class _Run:
    def __init__(self, connection: Connection, topic: str, record_bytes: int, seconds: float, acks: Acks) -> None:
        self._connection = connection
        self._topic = topic
        self._record_bytes = record_bytes
        self._seconds = seconds
        self._acks = acks
        count = max(1, min(_CHUNK_RECORDS, _CHUNK_BYTES // record_bytes))
        self._values = [random.randbytes(record_bytes) for _ in range(count)]
        self._keys = [b"key-%06d" % number for number in range(count)]
        self._chunks_written = 0

    def write(self, *, in_bulk: bool) -> _Speed:
        topic, chunks = self._topic, 0
        with self._producer(linger=0.005) as producer:
            began = time.monotonic()
            while not chunks or time.monotonic() - began < self._seconds:
                if in_bulk:
                    producer.send_many(topic, self._values, self._keys)
                else:
                    for key, value in zip(self._keys, self._values, strict=True):
                        producer.send(topic, value, key)
                chunks += 1
            producer.flush()
            self._chunks_written += chunks
            return self._speed(chunks * len(self._values), began)

    def read(self, consumer: Consumer) -> _Speed:
        expected = self._chunks_written * len(self._values)
        records, checksums, began = 0, 0, time.monotonic()
        while records < expected:
            values = self._next_values(consumer, expected - records)
            records += len(values)
            checksums += sum(map(crc32c, values))
        if (records, checksums) != (expected, self._chunks_written * sum(map(crc32c, self._values))):
            raise CommandFailed("what was read is not what was written: `skidway verify` shows the differences")
        return self._speed(records, began)

    def latency(self, consumer: Consumer, rate: int, partitions: int) -> dict[str, float]:
        """Timed from when each record was due, so that a stall counts against all the records that it holds up."""
        count = math.ceil(rate * self._seconds)
        delays: list[float] = []

        def receive() -> None:
            while len(delays) < count + partitions:
                values = self._next_values(consumer, count + partitions - len(delays))
                now = time.monotonic()
                delays.extend((now - _DUE.unpack_from(value)[0]) * 1000 for value in values)

        pool = ThreadPoolExecutor(1, "skidway-bench")
        try:
            with self._producer(linger=0) as producer:
                # These connect to every leader. They sort last, and are left out of the figures.
                producer.send_many(self._topic, [_DUE.pack(0)] * partitions).result()
                receiving, began = pool.submit(receive), time.monotonic()
                for number, key in zip(range(count), itertools.cycle(self._keys)):
                    due = began + number / rate
                    time.sleep(max(0.0, due - time.monotonic()))
                    producer.send(self._topic, _DUE.pack(due).ljust(self._record_bytes, b"."), key)
            receiving.result()
        finally:
            pool.shutdown(wait=False)  # After a failure, closing the consumer ends the thread.
        delays.sort()
        shares = {"p50": 0.5, "p99": 0.99, "max": 1.0}
        return {name: round(delays[math.ceil(share * count) - 1], 3) for name, share in shares.items()}

    def _producer(self, linger: float) -> Producer:
        return Producer(
            self._connection.bootstrap,
            acks=self._acks,
            linger=linger,
            timeout=self._connection.seconds,
            security=self._connection.security,
        )

    def _next_values(self, consumer: Consumer, missing: int) -> list[bytes]:
        records = consumer.poll(timeout=self._connection.seconds + 1)
        if not records:
            raise CommandFailed(f"{missing:,} records did not come back: check `skidway cluster status`")
        return [record.value or b"" for record in records]

    def _speed(self, records: int, began: float) -> _Speed:
        per_second = records / (time.monotonic() - began)
        return _Speed(records, round(per_second, 1), round(per_second * self._record_bytes / 1e6, 3))
