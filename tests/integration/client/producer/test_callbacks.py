"""`add_done_callback`, and a producer that is called again from inside itself."""

import asyncio
import logging
import threading

import pytest

from skidway.client import AsyncProducer, DeliveryError, InvalidArgumentError, InvalidRecordError, Producer
from tests.integration.client.support import read_all, run

REFUSED = {"timestamp_ms": 1 << 60}


def test_callbacks_have_run_in_order_when_flush_returns_and_one_that_raises_is_logged(admin, address, name, caplog):
    admin.create_topic(name)
    seen, errors = [], []
    with Producer(address, linger=60, timeout=600) as producer:
        for _ in range(300):
            producer.send(name, b"v").add_done_callback(lambda delivery: seen.append(delivery.result().offset))
        producer.send(name, b"v").add_done_callback(lambda _: 1 / 0)
        producer.send_many(name, [b"v"] * 2).add_done_callback(lambda bulk: seen.append((bulk.error, bulk.result())))
        (failed := producer.send(name, b"v", **REFUSED)).add_done_callback(lambda d: errors.append(type(d.error)))
        with pytest.raises(DeliveryError):
            producer.flush()
        assert seen == [*range(300), (None, [(0, 301), (0, 302)])] and errors == [InvalidRecordError]
        failed.add_done_callback(seen.append)
        assert seen[-1] is failed
        with pytest.raises(InvalidArgumentError, match="AsyncProducer"):
            failed.add_done_callback(asyncio.sleep)
    assert [(r.levelno, r.exc_info[0]) for r in caplog.records] == [(logging.ERROR, ZeroDivisionError)]


def test_a_callback_may_block_and_use_its_producer_while_others_go_on(admin, address, name):
    admin.create_topic(name)
    entered, go_on, full = threading.Event(), threading.Event(), bytes(200)

    def callback(delivery):
        entered.set()
        assert go_on.wait(60)
        producer.send(name, b"last")
        producer.flush()

    with Producer(address, linger=60, timeout=600, batch_bytes=200) as producer:
        producer.send(name, b"first").add_done_callback(callback)
        producer.send(name, full).result()
        assert entered.wait(60)
        producer.send(name, full).result()
        go_on.set()
        producer.flush()
    assert [record.value for record in read_all(address, name)] == [b"first", full, full, b"last"]


def test_asyncio_callbacks_run_on_the_loop_and_may_be_coroutines(admin, address, name):
    admin.create_topic(name)
    seen = []

    async def note(delivery):
        seen.append(await delivery)

    async def main():
        async with AsyncProducer(address) as producer:
            producer.send(name, b"v").add_done_callback(note)
            producer.send_many(name, [b"v"]).add_done_callback(lambda bulk: seen.append(asyncio.get_running_loop()))
            producer.send("missing", b"v").add_done_callback(lambda delivery: seen.append(delivery.error.code))
            with pytest.raises(DeliveryError):
                await producer.flush()
            assert set(seen) == {(0, 0), asyncio.get_running_loop(), "UNKNOWN_TOPIC"}

    asyncio.run(main())


def test_an_asyncio_producer_s_partitioner_may_block_and_use_other_clients(admin, address, name):
    admin.create_topic(name, partitions=3)

    def last(topic, key, value, count):
        return len(admin.describe_topic(topic).partitions) - 1

    async def main():
        async with AsyncProducer(address, partitioner=last) as producer:
            return await producer.send(name, b"v")

    assert asyncio.run(main()) == (2, 0)


def test_a_cancelled_close_still_delivers(admin, address, name):
    admin.create_topic(name)

    async def main():
        producer = AsyncProducer(address, linger=60, timeout=600)
        delivery, closing = producer.send(name, b"v"), asyncio.create_task(producer.close())
        await asyncio.sleep(0)
        closing.cancel()
        return await delivery

    assert asyncio.run(main()) == (0, 0)


INTERRUPTERS = {
    "signal handler": """
        def handler(number, frame):
            send_again()
            producer.flush()
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0003)
    """,
    "__del__": """
        class Garbage:
            def __init__(self):
                self.cycle = self
            def __del__(self):
                if running and len(again) < 2000:
                    send_again()
                    if threading.current_thread() is threading.main_thread() and not len(again) % 20:
                        producer.flush()
                    Garbage()
        Garbage()
        gc.set_threshold(7, 1, 1000000)
        gc.freeze()
        Garbage()
    """,
}


@pytest.mark.parametrize("interrupter", INTERRUPTERS)
def test_sends_from_inside_a_send_neither_hang_nor_mix_up_records(admin, address, name, interrupter):
    admin.create_topic(name)
    source = f"""
        import gc, itertools, signal, threading
        producer, again, sent, numbers, running = Producer(argv[0]), [], [], itertools.count(), True
        producer.send(argv[1], b"first").result()

        def send_again():
            value = b"again %d" % next(numbers)
            again.append((value, producer.send(argv[1], value)))
        {INTERRUPTERS[interrupter]}
        while len(again) < 150:
            values = [b"%d" % next(numbers) for _ in range(40)]
            sent += [(value, producer.send(argv[1], value)) for value in values[:10]]
            sent.append((values[10:], producer.send_many(argv[1], values[10:])))
        running = False
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        gc.set_threshold(700)
        producer.close()

        expected = {{0: b"first"}}
        for values, delivery in sent + again:
            pairs = zip(delivery.result(), values) if isinstance(values, list) else [(delivery.result(), values)]
            expected |= {{receipt.offset: value for receipt, value in pairs}}
        print(expected == {{r.offset: r.value for r in Consumer(argv[0], argv[1], to_end=True)}})
    """
    assert run(source, address, name) == ("True\n", "")
