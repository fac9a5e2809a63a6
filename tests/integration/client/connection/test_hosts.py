"""Clients in worker processes, under logging handlers that use them, and with Python's clocks and threads replaced."""

import asyncio

import freezegun
import pytest
import time_machine

from skidway.client import AsyncConsumer, AsyncProducer, Consumer, Producer
from tests.integration.client.support import commits, program, read_all, run


def values(address, topic):
    return sorted(record.value.decode() for record in read_all(address, topic))


def test_workers_deliver_however_they_end(admin, address, name, tmp_path):
    admin.create_topic(name)
    (script := tmp_path / "workers.py").write_text(f"""
import multiprocessing, os, time
from skidway.client import Producer

producer = Producer({address!r}, linger=60, timeout=600)

def send(value):
    producer.send({name!r}, value)

def send_and_stay(value, sent):
    send(value)
    sent.set()
    time.sleep(600)

if __name__ == "__main__":
    send("parent")
    if os.fork() == 0:
        send("os._exit")
        os._exit(0)
    os.wait()
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1, maxtasksperchild=1) as pool:
        pool.map(send, ["recycled"] * 2, chunksize=1)
    with fork.Pool(1) as pool:
        pool.map(send, ["terminated with its pool"])
    for method in ("spawn", "forkserver"):
        (worker := multiprocessing.get_context(method).Process(target=send, args=[method])).start()
        worker.join()
    fork.Process(target=send_and_stay, args=["daemon", sent := fork.Event()], daemon=True).start()
    sent.wait()
""")
    assert run("os.execv(sys.executable, [sys.executable, argv[0]])", script) == ("", "")
    expected = [
        "daemon",
        "forkserver",
        "os._exit",
        "parent",
        "recycled",
        "recycled",
        "spawn",
        "terminated with its pool",
    ]
    assert values(address, name) == expected


def test_any_exit_handler_may_send_and_a_late_del_cannot_hang(admin, address, name):
    admin.create_topic(name)
    source = """
        import atexit, signal

        class Owner:
            def __del__(self):
                self.producer.flush()
                self.producer.close()
                self.admin.close()
                try:
                    self.producer.send("t", "too late")
                except self.error:
                    self.write(1, b"refused")

        owner = Owner()
        owner.producer, owner.admin, owner.error, owner.write = Producer(argv[0]), Admin(argv[0]), ClosedError, os.write
        owner.producer.send(argv[1], "first")
        owner.admin.list_topics()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and os._exit.__module__ == "posix"
    """
    before_import = "import atexit\natexit.register(lambda: Producer(argv[0], linger=10).send(argv[1], 'goodbye'))\n"
    assert run(source, address, name, first=before_import) == ("refused", "")
    assert values(address, name) == ["first", "goodbye"]


def test_a_root_log_handler_may_send_and_flush_whatever_the_client_logs(admin, address, name, skidway_broker):
    admin.create_topic(name)
    source = """
        import logging

        class Handler(logging.Handler):
            def emit(self, record):
                producer.send(argv[1], self.format(record))
                producer.flush()
                print(record.getMessage())

        producer = Producer(argv[0])
        logging.basicConfig(level=logging.DEBUG, handlers=[Handler()])
        logging.info("started")
        consumer = Consumer(argv[2], "t", timeout=3, start="latest")
        consumer.poll(0.1)
        logging.info("reading")
        list(consumer)
    """
    with Producer(skidway_broker.address) as producer:
        producer.send("t", b"")
    with program(source, address, name, skidway_broker.address) as process:
        assert "reading\n" in process.stdout
        skidway_broker.kill()
        assert any("still trying" in line for line in process.stdout)
    logged = " ".join(values(address, name))
    assert "INFO:root:started" in logged and "WARNING:skidway:" in logged


GREEN = {
    "gevent": "import gevent as green, gevent.monkey\ngevent.monkey.patch_all()\n",
    "eventlet": "import warnings\nwarnings.simplefilter('ignore')\nimport eventlet as green\ngreen.monkey_patch()\n",
}


@pytest.mark.parametrize("library", GREEN)
def test_a_signal_handler_that_exits_on_one_of_the_clients_greenlets_ends_the_program(admin, address, name, library):
    admin.create_topic(name)
    source = """
        import signal

        def exit_if_it_has_interrupted_the_client(number, frame):
            while frame is not None:
                if frame.f_code.co_filename.endswith("callback_thread.py"):
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    sys.exit()
                frame = frame.f_back

        producer = Producer(argv[0])
        producer.send(argv[1], "a value").result()
        signal.signal(signal.SIGALRM, exit_if_it_has_interrupted_the_client)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        while signal.getitimer(signal.ITIMER_REAL)[1]:
            time.sleep(0.01)
        time.sleep(1)
        print("still running")
    """
    assert run(source, address, name, first=GREEN[library]) == ("", "")


@pytest.mark.parametrize(("library", "patched"), [("gevent", "first"), ("gevent", "last"), ("eventlet", "first")])
def test_green_threads_share_clients_and_run_while_one_waits(admin, address, name, library, patched):
    admin.create_topic(name)
    source = """
        import atexit, signal, threading, warnings
        warnings.simplefilter("ignore")
        exec(argv[2])
        producer, called, read = Producer(argv[0]), [], []
        consumer = Consumer(argv[0], argv[1], group=argv[1])

        def reader():
            for record in consumer:
                read.append(record)
                if len(read) == 20:
                    consumer.stop()

        def writer():
            producer.send(argv[1], "green").add_done_callback(called.append)
            producer.flush()

        threads = [threading.Thread(target=target) for target in [reader] + [writer] * 20]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        consumer.close()
        print(len(read), len(called))

        if os.fork() == 0:
            producer.send(argv[1], "child")
            os._exit(0)
        os.wait()

        signal.signal(signal.SIGALRM, lambda *_: (producer.send(argv[1], "handler").result(), sys.exit()))
        consumer = Consumer(argv[0], argv[1], group=argv[1])
        atexit.register(consumer.close)
        next(consumer)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(600)
    """
    first, last = (GREEN[library], "") if patched == "first" else ("", GREEN[library])
    assert run(source, address, name, last, first=first) == ("20 20\n", "")
    assert values(address, name) == ["child", *["green"] * 20, "handler"]
    assert commits(admin, name) == [20]


@pytest.mark.parametrize(
    "frozen",
    [
        lambda: freezegun.freeze_time("2012-01-14"),
        lambda: freezegun.freeze_time("2050-01-01"),
        lambda: time_machine.travel("2012-01-14", tick=False),
    ],
)
def test_calls_end_while_time_stands_still(admin, address, name, frozen):
    async def through_asyncio():
        async with AsyncProducer(address) as producer, AsyncConsumer(address, name, start=1) as consumer:
            await producer.send(name, b"second")
            return [len(await consumer.poll(30)), len(await consumer.poll(0.05))]

    with frozen():
        admin.create_topic(name)
        with Producer(address) as producer, Consumer(address, name, group=name) as consumer:
            assert producer.send(name, b"first").result().offset == 0
            assert [len(consumer.poll(30)), len(consumer.poll(0.05))] == [1, 0]
        assert asyncio.run(through_asyncio()) == [1, 0]
    assert commits(admin, name) == [1]


def test_a_client_that_is_imported_while_time_stands_still_works_too(admin, address, name):
    admin.create_topic(name)
    first = "import freezegun\nfreezegun.freeze_time('2012-01-14').start()\n"
    source = "print(Producer(argv[0]).send(argv[1], 'v').result(), Consumer(argv[0], argv[1], start=1).poll(0.05))"
    assert run(source, address, name, first=first) == ("Receipt(partition=0, offset=0) []\n", "")
