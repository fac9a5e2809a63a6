"""`Worker`: what becomes of each task, how much it takes, and how it stops."""

import asyncio
import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from skidway.client import AsyncWorker, InvalidArgumentError, Producer, Queue, Reject, UnknownQueueError, Worker
from tests.integration.client.support import program, read_all, run, write
from tests.waiting import wait_for


@contextlib.contextmanager
def running(worker):
    with ThreadPoolExecutor(1) as pool:
        ran = pool.submit(worker.run)
        try:
            yield ran
        finally:
            worker.stop()


def errors(address, topic):
    return {r.value: dict(r.headers)["__dlq.errors.message"].decode() for r in read_all(address, f"{topic}.dead")}


@pytest.mark.parametrize("is_async", [False, True])
def test_returning_acknowledges_raising_retries_and_reject_kills(address, topic, counts, is_async):
    worker, seen = Worker(address), []

    def handler(task):
        seen.append((task.value, task.attempt))
        if task.value == "hopeless" or (task.value == "flaky" and task.attempt == 1):
            raise KeyError("down")
        if task.value == "exits" and task.attempt == 1:
            raise SystemExit
        if task.value == "wrong":
            raise Reject("no such customer")

    async def async_handler(task):
        await asyncio.sleep(0)
        handler(task)

    options = {"queue": topic, "concurrency": 3, "decode": json.loads, "attempts": 2, "backoff": 0.01}
    worker.handle(topic, **options)(async_handler if is_async else handler)
    with Producer(address) as producer:
        producer.send_many(topic, ['"fine"', '"flaky"', '"exits"', '"hopeless"', '"wrong"', "{"])
        producer.send(topic, '"soon"', delay=0.3)
        producer.send(topic, '"tomorrow"', delay=86_400)
    worker.run(until_idle=True)
    once, twice = ["fine", "wrong", "soon"], ["flaky", "exits", "hopeless"]
    assert sorted(seen) == sorted([(value, 1) for value in once + twice] + [(value, 2) for value in twice])
    dead = errors(address, topic)
    assert dead.pop(b"{").startswith("cannot decode the value: JSONDecodeError")
    assert dead == {b'"hopeless"': "KeyError: 'down'", b'"wrong"': "no such customer"}
    assert counts() == (0, 0, 1, 3)


def test_a_failing_task_group_is_a_failure_like_any_other(address, topic):
    worker = Worker(address)

    async def child():
        raise KeyError("down")

    @worker.handle(topic, queue=topic, attempts=2, backoff=0)
    async def handle(task):
        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    write(address, topic, 1)
    worker.run(until_idle=True)
    assert errors(address, topic)[b"0"].startswith("ExceptionGroup")


def test_keys_run_side_by_side_and_each_in_order(address, topic):
    worker, done, together = Worker(address), [], threading.Barrier(4, timeout=30)

    @worker.handle(topic, queue=topic, concurrency=8, key_order=True, backoff=0, decode=int)
    def handle(task):
        if task.value < 4:
            together.wait()
        elif task.value % 7 == 0 and task.attempt == 1:
            return task.retry()
        done.append(task.value)

    write(address, topic, 100, keys=[str(n % 4) for n in range(100)])
    worker.run(until_idle=True)
    assert [[n for n in done if n % 4 == key] for key in range(4)] == [list(range(key, 100, 4)) for key in range(4)]


def test_a_running_task_keeps_its_lease_and_others_are_left_to_other_workers(admin, address, topic, counts):
    worker, finish, attempts = Worker(address), threading.Event(), []

    @worker.handle(topic, queue=topic, concurrency=2, lease=1.5, backoff=0)
    def handle(task):
        if int(task.value) >= 500:
            attempts.append(task.attempt)
            finish.wait(60)

    write(address, topic, 510)  # The quick ones make it take the slow ones ahead.
    with running(worker), Queue(address, topic) as other:
        try:
            wait_for(lambda: len(attempts) == 2 and counts() == (8, 2, 0, 0), "the unstarted tasks to be given back")
            taken = other.take(10)
            assert [task.attempt for task in taken] == [1] * 8
            again = wait_for(lambda: other.take(10, 0.1), "those leases to run out")
            assert {task.value for task in again} <= {task.value for task in taken}
            assert attempts == [1, 1]
        finally:
            finish.set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("kind", ["", "async "])
def test_a_signal_lets_the_running_task_finish_and_gives_back_the_rest(address, topic, counts, number, kind):
    source = f"""
        worker = Worker(argv[0])

        @worker.handle(argv[1], queue=argv[1])
        {kind}def handle(task):
            if task.value == b"200":
                print("started")
                while not worker._stopped.is_set:
                    time.sleep(0.01)

        worker.run()
    """
    write(address, topic, 300)
    with program(source, address, topic) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(number)
        assert (process.wait(60), process.stderr.read()) == (0, "")
    assert counts() == (99, 0, 0, 0)
    with Queue(address, topic) as queue:
        assert {task.attempt for task in queue.take(99)} == {1}


def test_cancelling_an_async_worker_finishes_what_runs(address, topic, counts):
    async def main():
        worker, started, finish = AsyncWorker(address), asyncio.Event(), asyncio.Event()

        @worker.handle(topic, queue=topic)
        async def handle(task):
            started.set()
            await finish.wait()

        ran = asyncio.create_task(worker.run())
        await started.wait()
        ran.cancel()
        while not worker._stopped.is_set:
            await asyncio.sleep(0.01)
        finish.set()
        with pytest.raises(asyncio.CancelledError):
            await ran

    write(address, topic, 3)
    asyncio.run(main())
    assert counts() == (2, 0, 0, 0)


def test_it_stops_with_the_cause_when_its_queue_is_deleted_or_is_another(admin, address, topic):
    worker = Worker(address)
    worker.handle(topic, queue=topic)(print)
    with running(worker) as ran:
        wait_for(lambda: admin.describe_queue(topic).workers, "the worker")
        admin.delete_queue(topic)
        with pytest.raises(UnknownQueueError):
            ran.result(60)
    admin.create_queue(topic, topic)
    for named, topics, options in (("key order", topic, {"key_order": True}), ("does not read", "other", {})):
        worker = Worker(address)
        worker.handle(topics, queue=topic, **options)(print)
        with pytest.raises(InvalidArgumentError, match=named):
            worker.run()


def test_a_trace_follows_a_record_to_its_handler(address, topic):
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        worker, found = Worker(argv[0]), {}

        @worker.handle(argv[1], queue=argv[1])
        def handle(task):
            span = trace.get_current_span()
            found[task.value] = span.is_recording() and span.parent.span_id

        with Producer(argv[0]) as producer:
            trace.set_tracer_provider(TracerProvider())
            producer.send(argv[1], "outside")
            with trace.get_tracer("shop").start_as_current_span("order") as span:
                producer.send(argv[1], "one")
                producer.send_many(argv[1], ["many"], headers=[{"own": "header"}])
        worker.run(until_idle=True)
        sender = span.get_span_context().span_id
        print(found == {b"outside": False, b"one": sender, b"many": sender} or found)
    """
    assert run(source, address, topic)[0] == "True\n"
