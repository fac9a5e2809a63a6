"""Work queues beside Celery and JetStream: the rows, and the jobs that their worker processes run.

Each worker gets a backlog and a handler that only keeps the value. The clock runs from the first task to the last.
"""

import asyncio
import os
import threading
import time
from functools import partial

_WRITING = {"linger": 0.02, "batch_bytes": 262_144, "bulk": True}
_PATIENCE = 120


class _Handled:
    def __init__(self):
        self.values, self.began = [], 0.0

    def result(self, expected):
        from tests.bench.jobs import tally

        elapsed = time.monotonic() - self.began
        if expected and tally((), self.values)[:2] != expected[:2]:
            raise RuntimeError(f"what was handled is not what was written: {len(self.values)} of {expected[0]} tasks")
        return {"per_s": len(self.values) / elapsed}


def work_skidway(address, topic, count, expected, key_order=False):
    """The clock stops once the last verdict is replicated."""
    from skidway.client import Worker

    worker, handled = Worker(address), _Handled()

    @worker.handle(topic, queue=topic, key_order=key_order)
    def handle(task):
        handled.began = handled.began or time.monotonic()
        handled.values.append(task.value)
        if len(handled.values) == count:
            worker.stop()

    worker.run()
    return handled.result(expected)


def work_nats(address, topic, count, expected, batch):
    """Each message is acknowledged without waiting for the server to confirm that."""
    import nats
    from nats.js.api import ConsumerConfig

    async def work():
        connection, handled = await nats.connect([f"nats://{one}" for one in address.split(",")]), _Handled()
        config = ConsumerConfig(max_ack_pending=20_000)
        pull = await connection.jetstream().pull_subscribe(f"{topic}.*", "worker", topic, config)
        while left := count - len(handled.values):
            for message in await pull.fetch(min(batch, left), timeout=30):
                handled.began = handled.began or time.monotonic()
                handled.values.append(message.data)
                await message.ack()
        await connection.flush()
        result = handled.result(expected)
        await connection.close()
        return result

    return asyncio.run(work())


def work_celery(address, topic, count, prefetch):
    """The solo pool is Celery's quickest for a handler that does nothing. Tasks are acknowledged after they run."""
    import json

    from celery import Celery

    from tests.bench.jobs import tally

    app, handled = Celery(topic, broker=f"redis://{address}/0"), _Handled()
    app.conf.update(task_default_queue=topic, task_ignore_result=True, task_acks_late=True)
    values = [f"{number:100}" for number in range(count)]
    expected = tally((), [value.encode() for value in values])

    @app.task(name="handle")
    def handle(value):
        handled.began = handled.began or time.monotonic()
        handled.values.append(value.encode())
        if len(handled.values) == count:
            os.write(1, json.dumps(handled.result(expected)).encode() + b"\n")
            os._exit(0)

    with app.producer_or_acquire() as producer:
        for value in values:
            handle.apply_async((value,), producer=producer)
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    app.worker_main(["--quiet", "worker", "--pool=solo", f"--prefetch-multiplier={prefetch}", *quiet])


def write_delayed(address, topic, records):
    from skidway.client import Producer

    with Producer(address) as producer:
        for _ in range(0, records, 10_000):
            producer.send_many(topic, [b"." * 100] * min(records, 10_000), delay=86_400)
    return {}


def await_tasks(address, topic, count, skip, as_queue):
    """As the job `listen`, in a handler or in a plain consumer's loop."""
    from skidway.client import Consumer, Worker
    from tests.bench.jobs import DUE, percentile, tally

    worker, greetings, values, delays = Worker(address), [], [], []

    def handle(task):
        if task.value != b"hello":
            delays.append((time.monotonic() - DUE.unpack_from(task.value)[0]) * 1000)
            values.append(task.value)
            if len(values) == count:
                reader.stop()
        elif greetings.append(task.value) or len(greetings) == 100:
            print('"ready"', flush=True)

    worker.handle(topic, queue=topic)(handle)
    reader = worker if as_queue else Consumer(address, topic, group=topic)
    (timer := threading.Timer(_PATIENCE, reader.stop)).start()
    worker.run() if as_queue else [handle(record) for record in reader]
    timer.cancel()
    return {"tally": tally((), values), "p50_ms": percentile(delays[skip:], 0.5)}


JOBS = (work_skidway, work_nats, work_celery, write_delayed, await_tasks)


def rows(session):
    from tests.bench.processes import resident_mib
    from tests.bench.session import Job, run_job, usage

    scale = session.scale
    tasks = round(scale.seconds * 200_000)

    def fill(system, topic, records, settings=_WRITING):
        where = {"client": system.client, "address": system.address(), "topic": topic}
        return run_job("write", **where, size=100, settings=settings, records=records)["tally"]

    def skidway(key_order=False, backlog=0, delayed=0):
        if backlog or delayed:  # Brokers keep memory that they have freed, which would hide what the queue adds.
            session.close(lambda system: system.name == "skidway")
        system, run = session.system("skidway", 3), {}
        with system.topic() as topic:
            where = {"address": system.address(), "topic": topic}
            if delayed:
                run_job("write_delayed", **where, records=delayed)
            sent = fill(system, topic, backlog or tasks)
            session.settle()
            before = [resident_mib(pid) for pid in system.pids()]
            with usage(system, run):
                count, expected = (tasks, None) if backlog else (sent[0], sent)
                run |= run_job("work_skidway", **where, count=count, expected=expected, key_order=key_order)
            run["added_mib"] = max(peak - was for peak, was in zip(system.peaks_mib(), before, strict=True))
            with system.admin() as admin:
                admin.delete_queue(topic)
        return run

    def nats():
        system = session.system("nats", 3)

        def once(settings, records):
            with system.topic() as topic:
                sent = fill(system, topic, records, {})
                session.settle()
                return run_job(
                    "work_nats", address=system.address(), topic=topic, count=sent[0], expected=sent, **settings
                )

        best = session.best("queue/3/nats", [{"batch": 256}, {"batch": 4000}], lambda s: once(s, tasks // 40)["per_s"])
        return once(best, tasks // 10)

    def celery():
        system = session.system("celery", 3)

        def once(settings, count):
            with system.topic() as topic:
                return run_job("work_celery", address=system.address(), topic=topic, count=count, **settings)

        candidates = [{"prefetch": 4}, {"prefetch": 1000}]
        return once(session.best("queue/3/celery", candidates, lambda s: once(s, tasks // 400)["per_s"]), tasks // 100)

    def idle(as_queue):
        system, rate = session.system("skidway", 3), 50
        count = 10 + round(scale.latency_seconds * rate)
        with system.topic() as topic:
            where = {"address": system.address(), "topic": topic}
            session.settle()
            with (
                Job("await_tasks", **where, count=count, skip=10, as_queue=as_queue) as listener,
                Job("pace", client="skidway", **where, settings={"linger": 0}, rate=rate, count=count) as pacer,
            ):
                listener.await_ready()
                sent, heard = pacer.result(), listener.result()
            if as_queue:
                with system.admin() as admin:
                    admin.delete_queue(topic)
        if sent["tally"] != heard["tally"]:
            raise RuntimeError("what was handled is not what was written")
        return heard

    session.alternate(
        {
            "queue/3/skidway": skidway,
            "queue/3/nats": nats,
            "queue/3/celery": celery,
            "queue-ordered/3/skidway": partial(skidway, key_order=True),
            "queue-delayed/3/skidway": partial(skidway, delayed=5 * scale.stored_records),
            "queue-backlog/3/skidway": partial(skidway, backlog=50 * scale.stored_records),
            "queue-idle/3/skidway": partial(idle, True),
            "consumer-idle/3/skidway": partial(idle, False),
        }
    )
    session.close(lambda system: system.name == "celery")
