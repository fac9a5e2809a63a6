"""Exactly-once copying, and transactions of one record: the rows, and the jobs that their client processes run."""

import time
from functools import partial

from tests.bench.drivers import ConfluentReader

_COMMIT_INTERVAL = 0.1
_PATIENCE = 60
_BATCHING = [{"linger": 0.005, "batch_bytes": 262_144}, {"linger": 0.05, "batch_bytes": 1_000_000}]


class _Skidway:
    def __init__(self, address, source, target, **settings):
        from skidway.client import Consumer, Producer

        self._target = target
        self._producer = Producer(address, transactional_id=target, **settings)
        self._consumer = source and Consumer(address, source, group=target, auto_commit=False)

    def transact(self, work):
        with self._producer.transaction(self._consumer):
            return work()

    def send(self, key, value):
        self._producer.send(self._target, value, key)

    def copy(self):
        records, send, target = self._consumer.poll(0.02), self._producer.send, self._target
        for record in records:
            send(target, record.value, record.key)
        return len(records)

    def copy_in_bulk(self):
        batch = self._consumer.poll_batch(0.02)
        self._producer.send_many(self._target, batch.values, batch.keys)
        return len(batch)


class _Confluent:
    def __init__(self, address, source, target, linger=0, batch_bytes=1_000_000):
        from confluent_kafka import Producer

        self._target = target
        self._consumer = source and ConfluentReader(address, source, live=False, auto_commit=False)._consumer
        self._producer = Producer(
            {
                "bootstrap.servers": address,
                "transactional.id": target,
                "partitioner": "murmur2_random",
                "linger.ms": linger * 1000,
                "batch.size": batch_bytes,
                "socket.nagle.disable": True,
                "delivery.report.only.error": True,
                "retry.backoff.ms": 1,  # Kafka turns the next transaction away while it is ending the last.
                "log_level": 0,
            }
        )
        self._producer.init_transactions(_PATIENCE)

    def transact(self, work):
        self._producer.begin_transaction()
        result = work()
        if self._consumer and result:
            positions = self._consumer.position(self._consumer.assignment())
            self._producer.send_offsets_to_transaction(positions, self._consumer.consumer_group_metadata(), _PATIENCE)
        self._producer.commit_transaction(_PATIENCE)
        return result

    def send(self, key, value):
        self._producer.produce(self._target, value, key)

    def copy(self):
        messages, produce, target = self._consumer.consume(500, 0.02), self._producer.produce, self._target
        while len(self._producer) > 90_000:
            self._producer.poll(0.002)
        for message in messages:
            produce(target, message.value(), message.key())
        return len(messages)


_CLIENTS = {"skidway": _Skidway, "confluent": _Confluent}


def copy_once(client, address, source, target, records, settings, bulk):
    """The clock starts after the first transaction that has records, so joining the group is left out."""
    copier = _CLIENTS[client](address, source, target, **settings)
    step, left, first, began = copier.copy_in_bulk if bulk else copier.copy, records, 0, time.monotonic()

    def work():
        count, until = step(), time.monotonic() + _COMMIT_INTERVAL
        while first and count < left and time.monotonic() < until:
            count += step()
        return count

    while left > 0 and time.monotonic() - began < 2 * _PATIENCE:
        left -= (count := copier.transact(work))
        if count and not first:
            first, began = count, time.monotonic()
    return {"per_s": (records - left - first) / (time.monotonic() - began)}


def one_by_one(client, address, target, seconds):
    from tests.bench.jobs import tally

    writer, keys, values = _CLIENTS[client](address, None, target, linger=0), [], []

    def commit_one():
        keys.append(b"key-%06d" % len(keys))
        values.append(keys[-1].ljust(100, b"."))
        writer.transact(lambda: writer.send(keys[-1], values[-1]))

    for _ in range(20):
        commit_one()
    first, began = len(keys), time.monotonic()
    while time.monotonic() - began < seconds:
        commit_one()
    return {"tally": tally(keys, values), "per_s": (len(keys) - first) / (time.monotonic() - began)}


def rows(session):
    from tests.bench.session import run_job

    scale, warmed = session.scale, set()

    def copied(system, settings, bulk, records):
        with system.topic() as source, system.topic() as target:
            where = {"client": system.client, "address": system.address()}
            sent = run_job("write", **where, topic=source, size=100, settings=_BATCHING[-1], records=records)["tally"]
            session.settle()
            run = run_job(
                "copy_once", **where, source=source, target=target, records=sent[0], settings=settings, bulk=bulk
            )
            run_job("read", **where, topic=target, expected=sent, with_keys=True)
        return run

    def copy(name, bulk=False):
        system, records = session.system(name, 3), round(scale.seconds * 500_000)
        key = f"{'copy-bulk' if bulk else 'copy'}/3/{name}"
        settings = session.best(key, _BATCHING, lambda settings: copied(system, settings, bulk, records // 3)["per_s"])
        return copied(system, settings, bulk, records)

    def singly(name):
        system = session.system(name, 3)
        # Kafka's warm-up has no transactions, so its first run is long and is not counted.
        for seconds in [scale.warm_seconds / 8] * (name == "kafka" and name not in warmed) + [scale.seconds]:
            with system.topic() as topic:
                where = {"client": system.client, "address": system.address()}
                session.settle()
                run = run_job("one_by_one", **where, target=topic, seconds=seconds)
                run_job("read", **where, topic=topic, expected=run["tally"], with_keys=True)
        warmed.add(name)
        return run

    names = ("skidway", "grpc", "kafka")
    session.alternate({f"transactions/3/{name}": partial(singly, name) for name in names})
    measurements = {f"copy/3/{name}": partial(copy, name) for name in names}
    session.alternate(measurements | {f"copy-bulk/3/{name}": partial(copy, name, bulk=True) for name in names[:2]})
