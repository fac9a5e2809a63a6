"""What the client processes do. Each job runs in a fresh interpreter, so that none inherits another's heap.

`python -m tests.bench.jobs NAME ARGUMENTS` takes JSON and prints lines of JSON, of which the last is the result.
Writers return a tally of what they sent, and `read` fails unless it gets the same.
"""

import asyncio
import itertools
import json
import math
import os
import random
import signal
import statistics
import struct
import sys
import threading
import time
from queue import SimpleQueue

from fastcrc.crc32 import iscsi as crc

from tests.bench import queues
from tests.bench.drivers import READERS, WRITERS
from tests.bench.transactions import copy_once, one_by_one

DUE = struct.Struct("d")
_PATIENCE = 60


def percentile(samples, share):
    return sorted(samples)[math.ceil(share * len(samples)) - 1]


def tally(keys, values):
    """The count, and sums of checksums, which do not depend on how partitions interleave."""
    return [len(values), sum(map(crc, values)), sum(map(crc, keys))]


def _plus(one, other):
    return [a + b for a, b in zip(one, other, strict=True)]


def _chunks(size, records):
    """The same incompressible records for every system."""
    rng = random.Random(size)
    keys = (b"key-%06d" % number for number in itertools.count())
    chunks = [([next(keys) for _ in range(records)], [rng.randbytes(size) for _ in range(records)]) for _ in range(8)]
    return [(*chunk, tally(*chunk)) for chunk in chunks]


def write(client, address, topic, size, settings, seconds=math.inf, records=math.inf):
    """As fast as it can. The clock stops at the last acknowledgement."""
    chunks = _chunks(size, min(5000, 2_000_000 // size))
    writer = WRITERS[client](address, topic, **settings)
    writer.write(*chunks[0][:2])  # Connects to every leader.
    writer.flush()
    sent = first = chunks[0][2]
    began, cpu = time.monotonic(), time.process_time()
    for keys, values, counted in itertools.cycle(chunks):
        writer.write(keys, values)
        sent = _plus(sent, counted)
        if time.monotonic() - began >= seconds or sent[0] >= records:
            break
    writer.flush()
    elapsed, cpu, count = time.monotonic() - began, time.process_time() - cpu, sent[0] - first[0]
    writer.close()
    return {"tally": sent, "per_s": count / elapsed, "mb_per_s": count * size / elapsed / 1e6, "client_cpu_s": cpu}


def read(client, address, topic, expected, with_keys):
    """In a new group, touching each value with a checksum. The clock starts when the first records have come."""
    reader = READERS[client](address, topic, live=False)
    seen, first, began, cpu, heard = [0, 0, 0], 0, 0.0, time.process_time(), time.monotonic()
    while seen[0] < expected[0] and time.monotonic() - heard < _PATIENCE:
        if records := reader.poll():
            seen = _plus(seen, tally(reader.keys(records) if with_keys else (), reader.values(records)))
            heard = time.monotonic()
            if not first:
                first, began = len(records), heard
    cpu = time.process_time() - cpu
    reader.close()
    if seen[: 2 + with_keys] != expected[: 2 + with_keys]:
        raise RuntimeError(f"what was read is not what was written: tally {seen}, expected {expected}")
    return {"per_s": (seen[0] - first) / max(heard - began, 1e-9), "client_cpu_s": cpu}


def _schedule(rate, count, idle):
    """Yields the time at which each record is due, and never skips one to catch up."""
    began = time.monotonic()
    for number in range(count):
        due = began + number / rate
        if (early := due - time.monotonic()) > 0:
            idle(early)
        yield due, b"key-%06d" % number, DUE.pack(due).ljust(100, b".")


def pace(client, address, topic, settings, rate, count):
    """Greets the `listen` job, and when stdin closes sends records that hold the time at which they were due."""
    writer = WRITERS[client](address, topic, **settings)
    keys, values = [b"key-%06d" % number for number in range(100)], [b"hello"] * 100
    writer.write(keys, values)
    writer.flush()
    sys.stdin.read()
    sent = []
    for _, key, value in _schedule(rate, count, writer.idle):
        writer.write([key], [value])
        sent.append(value)
    writer.flush()
    writer.close()
    return {"tally": tally((), sent), "client_cpu_s": time.process_time()}


def listen(client, address, topic, count, skip):
    reader = READERS[client](address, topic, live=True)
    greetings, values, delays, heard = 0, [], [], time.monotonic()
    while len(values) < count:
        if records := reader.poll():
            heard = time.monotonic()
        elif time.monotonic() - heard > _PATIENCE:
            raise RuntimeError(f"only {len(values)} of {count} records came")
        for value in reader.values(records):
            if value != b"hello":
                values.append(value)
                delays.append((heard - DUE.unpack_from(value)[0]) * 1000)
            elif (greetings := greetings + 1) == 100:
                print('"ready"', flush=True)
    reader.close()
    return {
        "tally": tally((), values),
        "p50_ms": percentile(delays[skip:], 0.5),
        "p99_ms": percentile(delays[skip:], 0.99),
    }


def stall(client, address, topic, partitions, victim_pid):
    """Keeps a write open on each of these partitions, kills a broker, and finds the longest wait for an answer."""
    writer = WRITERS[client](address, topic)
    keys, values = [], []

    def probe(partition):
        keys.append(b"key-%06d" % len(keys))
        values.append(keys[-1].ljust(100, b"."))
        return time.monotonic(), writer.probe(partition, keys[-1], values[-1])

    waiting = {partition: probe(partition) for partition in partitions}
    rounds = dict.fromkeys(partitions, 0)
    killed, longest, deadline = None, 0.0, time.monotonic() + 2 * _PATIENCE
    while waiting:
        time.sleep(0.002)
        if time.monotonic() > deadline:
            raise RuntimeError(f"partitions {sorted(waiting)} take no writes")
        for partition, (sent, acknowledged) in list(waiting.items()):
            if acknowledged():
                longest = max(longest, time.monotonic() - sent) if killed else 0.0
                rounds[partition] += 1
                if killed and rounds[partition] >= 20:
                    del waiting[partition]
                else:
                    waiting[partition] = probe(partition)
        if killed is None and min(rounds.values()) >= 20:
            os.kill(victim_pid, signal.SIGKILL)
            killed, rounds = True, dict.fromkeys(partitions, 0)
    writer.close()
    return {"tally": tally(keys, values), "stall_s": longest}


# The rest are for Skidway alone.


def lone(address, topic, count):
    """Each record is sent once the last is acknowledged. The first tenth is not counted."""
    from skidway.client import Producer

    values, durations = [b"%100d" % number for number in range(count)], []
    with Producer(address, acks="all", linger=0) as producer:
        for value in values:
            began = time.monotonic()
            producer.send(topic, value).result()
            durations.append((time.monotonic() - began) * 1000)
    return {"tally": tally((), values), "p50_ms": statistics.median(durations[count // 10 :])}


def acknowledge(address, topic, rate, count):
    """The time from when a record is due to its acknowledgement."""
    from skidway.client import Producer

    sent, delays = SimpleQueue(), []

    def collect():
        for due, delivery in iter(sent.get, None):
            delivery.result()
            delays.append((time.monotonic() - due) * 1000)

    with Producer(address) as producer:
        producer.send_many(topic, [b"hello"] * 100).result()
        collector = threading.Thread(target=collect)
        collector.start()
        for due, key, value in _schedule(rate, count, time.sleep):
            sent.put((due, producer.send(topic, value, key)))
        sent.put(None)
        collector.join()
    return {"p99_ms": percentile(delays, 0.99)}


def catch_up(address, topic, records):
    """Reads a topic from its start again and again, until stdin closes."""
    from skidway.client import Consumer

    stop = threading.Thread(target=sys.stdin.read)
    stop.start()
    total, began = 0, time.monotonic()
    while stop.is_alive():
        with Consumer(address, [topic]) as consumer:
            goal = total + records
            while total < goal and stop.is_alive():
                before, total = total, total + len(consumer.poll(timeout=0.2))
                if total and not before:
                    print('"ready"', flush=True)
    return {"reader_per_s": total / (time.monotonic() - began)}


def seek(address, topic, records, times):
    from skidway.client import Consumer

    rng, durations = random.Random(0), []
    with Consumer(address, [topic]) as consumer:
        consumer.poll(timeout=30)
        for _ in range(times):
            offset, began = rng.randrange(records // 2), time.monotonic()
            consumer.seek(topic, 0, offset)
            if (found := consumer.poll(timeout=30)[0].offset) != offset:
                raise RuntimeError(f"a seek to {offset} gave offset {found}")
            durations.append((time.monotonic() - began) * 1000)
    return {"seek_ms": statistics.median(durations)}


def fan_out(address, topic, consumers, count, broker_pids):
    """Each consumer has its own group and connections, and must get every record of a slow stream."""
    from skidway.client import AsyncConsumer, AsyncProducer
    from tests.bench.processes import cpu_seconds

    sent = [b"%100d" % number for number in range(count)]

    async def receive(consumer, expected):
        values = []
        while len(values) < len(expected):
            values += [record.value for record in await consumer.poll(timeout=5)]
        if sorted(values) != sorted(expected):
            raise RuntimeError("what a consumer read is not what was written")

    async def send(producer):
        for value in sent:
            await asyncio.gather(producer.send(topic, value).result(), asyncio.sleep(0.2))

    async def cost(*work):
        before = sum(map(cpu_seconds, broker_pids))
        await asyncio.gather(*work)
        return sum(map(cpu_seconds, broker_pids)) - before

    async def run():
        # Joining all at once can keep two cores busy for longer than a usual session, and records would then repeat.
        readers = [AsyncConsumer(address, topic, group=f"{topic}-{n}", session_timeout=60) for n in range(consumers)]
        async with asyncio.timeout(2 * _PATIENCE), AsyncProducer(address) as producer:
            await producer.send_many(topic, [b"hello"] * 6)
            unread = await cost(send(producer))  # Left in, this fixed cost would flatter the larger number.
            await asyncio.gather(*(receive(reader, [b"hello"] * 6 + sent) for reader in readers))
            cpu = await cost(send(producer), *(receive(reader, sent) for reader in readers)) - unread
            await asyncio.gather(*(reader.close() for reader in readers))
        return {"broker_cpu_s": cpu, "cpu_ms_per_delivery": cpu * 1000 / (consumers * count)}

    return asyncio.run(run())


def load_ceiling(load, **arguments):
    from tests.bench import ceiling

    return ceiling.LOADS[load](**arguments)


_ALL = (write, read, pace, listen, stall, lone, acknowledge, catch_up, seek, fan_out, load_ceiling)
JOBS = {job.__name__: job for job in (*_ALL, copy_once, one_by_one, *queues.JOBS)}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]](**json.loads(sys.argv[2]))), flush=True)
