"""However a consumer's program is stopped, its successor gets every record that it had not finished."""

import asyncio
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from skidway.client import AsyncConsumer, Consumer
from tests.integration.client.support import commits, program, run, take, write
from tests.waiting import wait_for


@pytest.fixture
def topic(admin, address, name):
    admin.create_topic(name)
    write(address, name, 100)
    return name


ENDINGS = {
    "close in the handler": "on_term(lambda *_: (consumer.close(), os._exit(0)))",
    "commit in the handler": "on_term(lambda number, frame: (consumer.commit(), consumer.close(), os._exit(0)))",
    "exit in the handler, close at exit": "atexit.register(consumer.close); on_term(lambda *_: sys.exit())",
    "exit in the handler, no close": "on_term(lambda *_: sys.exit())",
    "uncaught exception, close at exit": "atexit.register(consumer.close); on_term(lambda *_: 1 / 0)",
    "close in a global's __del__": "owner = Owner(consumer); on_term(lambda *_: sys.exit())",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_stopped_half_way_commits_only_what_it_finished(admin, address, topic, ending):
    source = f"""
        import atexit, functools, signal
        on_term = functools.partial(signal.signal, signal.SIGTERM)

        class Owner:
            def __init__(self, consumer):
                self.consumer = consumer
            def __del__(self):
                self.consumer.close()

        consumer = Consumer(argv[0], argv[1], group=argv[1], session_timeout=600)
        {ENDINGS[ending]}
        for record in consumer:
            if record.offset == 10:
                signal.raise_signal(signal.SIGTERM)
    """
    with program(source, address, topic) as process:
        complaints = process.communicate(timeout=60)[1]
    assert complaints == "" or complaints.endswith("ZeroDivisionError: division by zero\n")
    assert (commits(admin, topic), admin.describe_group(topic).members) == ([10], [])


@pytest.fixture
def on_signal():
    previous = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, previous)


def test_a_handler_that_closes_leaves_out_the_whole_of_the_last_poll(admin, address, topic, on_signal):
    consumer = Consumer(address, topic, group=topic, on_revoke=lambda _: consumer.commit())
    on_signal(lambda number, frame: consumer.close())
    take(consumer, 5)
    assert len(consumer.poll(30)) == 95
    signal.raise_signal(signal.SIGUSR1)
    assert commits(admin, topic) == [5]


def test_a_handler_that_only_sets_a_flag_lets_the_last_poll_count(admin, address, topic, on_signal):
    on_signal(lambda number, frame: consumer.stop())
    with Consumer(address, topic, group=topic) as consumer:
        take(consumer, 5)
        signal.raise_signal(signal.SIGUSR1)
    assert commits(admin, topic) == [5]


@pytest.mark.parametrize(("last", "expected"), [(10, 5), (99, 100)])
def test_a_loop_that_leaves_a_polled_list_early_commits_none_of_it(admin, address, topic, last, expected):
    with Consumer(address, topic, group=topic) as consumer:
        take(consumer, 5)
        records = consumer.poll(30)
        assert repr(records) == repr(records[:]) and type(pickle.loads(pickle.dumps(records))) is list
        for record in records:
            if record.offset == last:
                break
    assert commits(admin, topic) == [expected]


def test_a_commit_on_the_way_out_after_ctrl_c_leaves_out_the_record_in_hand(admin, address, topic):
    with pytest.raises(KeyboardInterrupt), Consumer(address, topic, group=topic, auto_commit=False) as consumer:
        try:
            for record in consumer:
                if record.offset == 10:
                    raise KeyboardInterrupt
        finally:
            consumer.commit()
    assert commits(admin, topic) == [10]


def test_closing_from_another_thread_leaves_out_the_record_in_hand(admin, address, topic):
    with ThreadPoolExecutor(1) as thread, Consumer(address, topic, group=topic) as consumer:
        thread.submit(lambda: [next(consumer) for _ in range(11)]).result()
    assert commits(admin, topic) == [10]


def test_a_cancelled_task_s_record_is_not_committed_by_the_task_that_closes(admin, address, topic):
    async def main():
        async def work():
            async for record in consumer:
                if record.offset == 10:
                    busy.set()
                    await asyncio.Event().wait()

        async with AsyncConsumer(address, topic, group=topic) as consumer:
            busy, worker = asyncio.Event(), asyncio.create_task(work())
            await busy.wait()
            worker.cancel()

    asyncio.run(main())
    assert commits(admin, topic) == [10]


def test_a_poll_under_wait_for_still_counts_as_its_caller_s(admin, address, topic):
    async def main():
        async with AsyncConsumer(address, topic, group=topic) as consumer:
            await asyncio.wait_for(consumer.poll(30, 7), 60)

    asyncio.run(main())
    assert commits(admin, topic) == [7]


def test_stop_ends_iteration_after_the_record_in_hand(admin, address, topic):
    with Consumer(address, topic, group=topic) as consumer:
        for record in consumer:
            if record.offset == 10:
                consumer.stop()
        assert (record.offset, consumer.poll(None), consumer.at_end, consumer.stopped) == (10, [], True, True)
    assert commits(admin, topic) == [11]


@pytest.mark.parametrize("method", ["poll", "poll_batch"])
def test_a_list_that_is_left_early_after_stop_is_not_finished_by_the_last_poll(admin, address, topic, method):
    with Consumer(address, topic, group=topic) as consumer:
        take(consumer, 5)
        while records := getattr(consumer, method)(30):
            for record in records:
                if consumer.stopped:
                    break
                if record.offset == 10:
                    consumer.stop()
    assert commits(admin, topic) == [5]


@pytest.mark.parametrize("kind", [Consumer, AsyncConsumer])
def test_stop_from_another_thread_wakes_a_waiting_consumer(admin, address, topic, kind):
    consumer = kind(address, topic, group=topic)

    async def read():
        async with consumer:
            return [record async for record in consumer]

    def read_blocking():
        with consumer:
            return list(consumer)

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read_blocking if kind is Consumer else lambda: asyncio.run(read()))
        try:
            wait_for(lambda: commits(admin, topic) == [100], "auto-commit")
        finally:
            consumer.stop()
        assert len(reading.result(30)) == 100


def test_stop_ends_a_consumer_that_is_still_connecting(skidway_broker):
    skidway_broker.pause()
    with Consumer(skidway_broker.address, "t", timeout=600) as consumer:
        threading.Timer(0.3, consumer.stop).start()
        assert list(consumer) == []
    skidway_broker.resume()


@pytest.mark.parametrize("auto_commit", [False, True])
def test_commit_of_a_record_goes_up_to_and_including_it(admin, address, topic, auto_commit):
    with pytest.raises(KeyError), Consumer(address, topic, group=topic, auto_commit=auto_commit) as consumer:
        consumer.commit(take(consumer, 100)[9])
        raise KeyError
    assert commits(admin, topic) == [10]


def test_a_handler_may_commit_wherever_it_interrupts_the_consumer(admin, address, name):
    admin.create_topic(name, partitions=4)
    write(address, name, 40_000)
    source = """
        import signal
        consumer, seen, commits = Consumer(argv[0], argv[1], group=argv[1], to_end=True), set(), 0

        def interrupt(number, frame):
            global commits
            consumer.commit()
            commits += 1
            for held in consumer._core._subscription.announced():
                assert not held.committed or (held.name.partition, held.committed - 1) in seen
            signal.setitimer(signal.ITIMER_REAL, 0.0005)

        while not seen:
            seen.update(record[1:3] for record in consumer.poll())
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        while not consumer.at_end:
            seen.update(record[1:3] for record in consumer.poll(max_records=7))
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        consumer.close()
        print(len(seen), commits > 10)
    """
    assert run(source, address, name) == ("40000 True\n", "")
    assert commits(admin, name) == [10_000] * 4
