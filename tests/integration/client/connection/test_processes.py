"""Clients in programs that exit, fork, crash, freeze and are interrupted."""

import shutil
import signal

import pytest

from skidway.client import BufferFullError, Consumer, DeliveryError, Producer, UnavailableError
from tests.integration.client.support import commits, program, read_all, run, take, write
from tests.waiting import wait_for


def test_a_script_that_just_ends_still_delivers(admin, address, name):
    admin.create_topic(name)
    source = """
        producers = [kind(argv[0], linger=10, acks=acks) for kind, acks in [(Producer, "all"), (AsyncProducer, 0)]]
        for n in range(1000):
            producers[n % 2].send(argv[1], str(n))
    """
    assert run(source, address, name) == ("", "")
    assert sorted(int(record.value) for record in read_all(address, name)) == list(range(1000))


def test_forked_workers_send_and_the_parents_buffer_goes_once(admin, address, name):
    admin.create_topic(name)
    source = """
        import multiprocessing

        producer, consumer = Producer(argv[0], linger=10), Consumer(argv[0], argv[1], group=argv[1])
        consumer.poll(0.1)
        producer.send(argv[1], "first")
        producer.flush()
        buffered = producer.send(argv[1], "buffered")

        def work(n):
            for inherited in (buffered.result, consumer.poll):
                try:
                    inherited()
                except ForkError:
                    producer.send(argv[1], f"child {n}")

        workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(4)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        producer.close()
        print([worker.exitcode for worker in workers], next(consumer).value)
    """
    assert run(source, address, name) == ("[0, 0, 0, 0] b'first'\n", "")
    expected = ["buffered", *(f"child {n // 2}" for n in range(8)), "first"]
    assert sorted(record.value.decode() for record in read_all(address, name)) == expected


def test_a_child_works_while_its_parent_still_holds_a_closed_consumer(admin, address, name):
    admin.create_topic(name)
    source = """
        with Consumer(argv[0], argv[1], group=argv[1]) as consumer:
            consumer.poll(0.5)
        if os.fork() == 0:
            print(Producer(argv[0]).send(argv[1], "v").result().offset)
            os._exit(0)
        os.wait()
    """
    assert run(source, address, name) == ("0\n", "")


def test_a_child_of_a_program_with_its_own_grpc_is_refused_with_advice(address):
    source = """
        import asyncio, grpc

        async def main():
            async with grpc.aio.insecure_channel(argv[0], [("grpc.enable_http_proxy", 0)]):
                if os.fork() == 0:
                    try:
                        Admin(argv[0]).list_topics()
                    except ForkError as error:
                        print(error)
                    os._exit(0)
                os.wait()

        asyncio.run(main())
    """
    assert '"spawn"' in run(source, address)[0]


def test_a_blocked_handler_keeps_its_partition_and_its_record_is_delivered_again(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)
    source = """
        for record in Consumer(argv[0], argv[1], group=argv[1], session_timeout=1.5):
            if record.offset == 5:
                time.sleep(600)
    """
    with program(source, address, name) as blocked, Consumer(address, [name], group=name) as heir:
        wait_for(lambda: commits(admin, name) == [5], "auto-commit")
        assert heir.poll(2.5) == []
        blocked.kill()
        assert take(heir, 1)[0].offset == 5


def test_a_frozen_member_cannot_commit_and_joins_again(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)
    source = """
        with Consumer(argv[0], argv[1], group=argv[1], session_timeout=1, auto_commit=False) as consumer:
            print(next(consumer).offset)
            input()
            try:
                consumer.commit()
            except FencedError:
                print("refused", next(consumer).offset)
    """
    with program(source, address, name) as member:
        assert member.stdout.readline() == "0\n"
        member.send_signal(signal.SIGSTOP)
        with Consumer(address, [name], group=name) as other:
            take(other, 7)
        member.send_signal(signal.SIGCONT)
        assert member.communicate("\n", timeout=60)[0] == "refused 7\n"


def test_ctrl_c_ends_a_waiting_consumer_which_commits_and_leaves(admin, address, name):
    admin.create_topic(name)
    write(address, name, 3)
    source = """
        with Consumer(argv[0], argv[1], group=argv[1], session_timeout=600) as consumer:
            list(consumer)
    """
    with program(source, address, name) as process:
        wait_for(lambda: commits(admin, name) == [3], "auto-commit")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
    assert admin.describe_group(name).members == []


def test_a_producer_does_not_carry_its_identity_into_a_new_cluster_at_the_same_address(skidway_broker):
    producer = Producer(skidway_broker.address, timeout=3)
    wait_for(lambda: producer.send("t", b"old").result(), "the first record")
    skidway_broker.kill()
    shutil.rmtree(skidway_broker.data_dir)
    skidway_broker.start()
    producer.send("t", b"new")
    with pytest.raises(DeliveryError, match="make a new client"):
        producer.close()
    assert read_all(skidway_broker.address, "t") == []


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_with_the_broker_gone_every_call_ends_and_says_what_was_lost(skidway_broker, fault):
    address = skidway_broker.address
    source = """
        producer = Producer(argv[0], timeout=float(argv[1]))
        print(producer.send("t", b"first").result().partition)
        input()
        producer.send_many("t", [b"lost"] * 3)
        if argv[1] == "600":
            print("closing")
            producer.close()
    """
    with program(source, address, 3) as ending, program(source, address, 600) as interrupted:
        assert ending.stdout.readline() == interrupted.stdout.readline() == "0\n"
        producer = Producer(address, timeout=1.5, buffer_bytes=1000)
        producer.send("t", b"first").result()
        getattr(skidway_broker, fault)()
        for process in (ending, interrupted):
            print(file=process.stdin, flush=True)

        delivery = producer.send("t", b"x" * 900)
        with pytest.raises(BufferFullError, match=address):
            producer.send("t", b"x" * 900)
        with pytest.raises(UnavailableError, match=address) as caught:
            delivery.result()
        assert caught.value.outcome_unknown or fault == "kill"
        with pytest.raises(DeliveryError, match="1 record failed"):
            producer.flush()

        assert interrupted.stdout.readline() == "closing\n"
        interrupted.send_signal(signal.SIGINT)
        for process in (interrupted, ending):
            complaint = process.communicate(timeout=30)[1]
            assert "skidway: 3 records failed" in complaint and address in complaint

    skidway_broker.start() if fault == "kill" else skidway_broker.resume()
    receipt = wait_for(lambda: producer.send("t", b"back").result(), "the producer to recover")
    assert [record.offset for record in read_all(address, "t") if record.value == b"back"][-1] == receipt.offset


def test_a_cancelled_call_that_is_still_referred_to_does_not_keep_grpc_running():
    source = """
        import asyncio, socket
        from skidway.client._connection import link
        from skidway.v1.broker_pb2 import MetadataRequest, MetadataResponse

        async def main(port):
            call = link.Link(f"127.0.0.1:{port}", None).call(MetadataRequest(), MetadataResponse, 30)
            task = asyncio.create_task(call)
            await asyncio.sleep(0)
            (frame,) = task.get_stack()
            copied = dict(frame.f_locals)  # As a debugger does, or an older gRPC.
            print(link.grpc_is_running(), "request" in copied)
            task.cancel()
            await asyncio.wait([task])
            while link.grpc_is_running() and time.monotonic() < deadline:
                await link.release_grpc(1)
            print(link.grpc_is_running())

        deadline = time.monotonic() + 20
        with socket.create_server(("127.0.0.1", 0)) as silent:
            asyncio.run(main(silent.getsockname()[1]))
    """
    assert run(source) == ("True True\nFalse\n", "")
