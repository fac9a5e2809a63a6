"""`Producer.transaction`: what readers see, and where the consumer is left, however a block ends."""

import asyncio
import os

import pytest

from skidway.client import (
    AsyncConsumer,
    AsyncProducer,
    ClosedError,
    Consumer,
    FencedError,
    InvalidArgumentError,
    Producer,
    TransactionAbortedError,
    UnavailableError,
    UnknownTransactionError,
)
from tests.integration.client.support import commits, program, read_all, run, take, write
from tests.waiting import wait_for


@pytest.fixture
def out(admin, name):
    admin.create_topic(f"{name}-out", 2)
    return f"{name}-out"


@pytest.fixture
def producer(address, name):
    with Producer(address, transactional_id=name) as producer:
        yield producer


@pytest.fixture
def consumer(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)
    with Consumer(address, name, group=name, auto_commit=False) as consumer:
        yield consumer


def values(address, topic, **options):
    return sorted(record.value for record in read_all(address, topic, **options))


def numbers(count):
    return sorted(b"%d" % n for n in range(count))


def copy(producer, records, out):
    producer.send_many(out, [record.value for record in records])


def test_only_committed_records_are_read_unless_asked_for(address, producer, out):
    with producer.transaction():
        producer.send_many(out, ["a", "b"])
        producer.flush()
        assert values(address, out) == []
        assert values(address, out, isolation="uncommitted") == [b"a", b"b"]
    with pytest.raises(ZeroDivisionError), producer.transaction():
        producer.send_many(out, ["c", "d"]).result()
        unsent = producer.send(out, "e")
        raise ZeroDivisionError
    with producer.transaction():
        pass
    with producer.transaction():
        producer.send_many(out, ["f", "g"])
    assert values(address, out) == [b"a", b"b", b"f", b"g"]
    assert {b"c", b"d"} < set(values(address, out, isolation="uncommitted"))
    assert unsent.done()


def test_the_position_is_committed_with_the_records_or_rolled_back(admin, address, name, producer, consumer, out):
    with producer.transaction(consumer):
        copy(producer, take(consumer, 4), out)
    with pytest.raises(KeyError), producer.transaction(consumer):
        copy(producer, take(consumer, 3), out)
        raise KeyError
    assert commits(admin, name) == [4]
    records = take(consumer, 6)
    with producer.transaction(consumer):
        copy(producer, records, out)
    assert (commits(admin, name), values(address, out)) == ([10], numbers(10))


def test_a_block_inside_the_loop_covers_only_the_records_reached(admin, address, name, producer, consumer, out):
    consumer.seek(name, 0, 0)
    for record in (records := wait_for(consumer.poll, "records")):
        try:
            with producer.transaction(consumer):
                assert max(other.offset for other in records) == 9  # A second loop, which goes further.
                producer.send(out, record.value)
                if record.offset == 3:
                    raise KeyError
        except KeyError:
            pass
    assert (commits(admin, name), values(address, out), take(consumer, 1)[0].offset) == ([3], numbers(3), 3)


def test_a_look_at_the_list_does_not_count_as_a_loop_around_the_block(admin, name, producer, consumer):
    records = wait_for(consumer.poll, "records")
    assert any(record.value for record in records)
    with producer.transaction(consumer):
        pass
    assert commits(admin, name) == [10]


def test_the_consumer_goes_back_if_the_block_cannot_begin(address, consumer):
    take(consumer, 5)
    with (
        pytest.raises(InvalidArgumentError),
        Producer(address, transactional_id="\n") as producer,
        producer.transaction(consumer),
    ):
        pass
    assert take(consumer, 1)[0].offset == 0


def test_a_failed_send_aborts_even_if_the_application_has_seen_its_error(admin, address, name, producer, consumer, out):
    with pytest.raises(TransactionAbortedError, match="timestamp"), producer.transaction(consumer):
        copy(producer, take(consumer, 5), out)
        with pytest.raises(InvalidArgumentError):
            producer.send(out, "refused by the broker", timestamp_ms=1 << 60).result()
    with producer.transaction(consumer):
        copy(producer, take(consumer, 10), out)
    assert (commits(admin, name), values(address, out)) == ([10], numbers(10))


@pytest.mark.parametrize("sends_again", [False, True])
def test_a_second_producer_with_the_id_fences_the_first(address, name, producer, out, sends_again):
    with (
        Producer(address, transactional_id=name) as successor,
        pytest.raises(FencedError, match=name) as caught,
        producer.transaction(),
    ):
        producer.send(out, "zombie", partition=0).result()
        with successor.transaction():
            successor.send(out, "successor")
        if sends_again:
            producer.send_many(out, ["late", "late"])
    assert not caught.value.outcome_unknown
    with pytest.raises(FencedError), producer.transaction():
        pass
    assert values(address, out) == [b"successor"]


@pytest.mark.parametrize("sends_again", [False, True])
def test_after_a_timeout_the_producer_goes_on_with_the_next(admin, address, name, out, sends_again):
    with Producer(address, transactional_id=name, transaction_timeout=2) as producer:
        with pytest.raises(TransactionAbortedError), producer.transaction():
            producer.send(out, "slow", partition=0).result()
            wait_for(lambda: admin.describe_transaction(name).state == "aborted", "the timeout")
            if sends_again:
                producer.send_many(out, ["late", "late"])
        with producer.transaction():
            producer.send(out, "next")
    assert values(address, out) == [b"next"]


def test_an_operator_sees_an_open_transaction_and_aborts_it(admin, address, name, producer, out):
    with pytest.raises(TransactionAbortedError), producer.transaction():
        producer.send(out, "held", partition=1).result()
        assert name in [each.transactional_id for each in admin.list_transactions(unfinished=True)]
        described = admin.describe_transaction(name)
        assert (described.state, described.partitions, described.timeout_seconds) == ("open", [(out, 1)], 60)
        (waiting,) = admin.list_open_transactions(out)
        assert (waiting.transactional_id, waiting.partition, waiting.first_offset) == (name, 1, 0)
        assert admin.abort_transaction(name)
    assert not admin.abort_transaction(name)
    assert values(address, out) == []
    with pytest.raises(UnknownTransactionError):
        admin.describe_transaction("nobody")


@pytest.mark.parametrize("polls_inside", [False, True])
def test_no_input_is_copied_twice_when_its_partition_moves_before_the_commit(admin, address, name, out, polls_inside):
    admin.create_topic(name, 2)
    write(address, name, 10)
    with (
        Producer(address, transactional_id=name) as producer,
        Consumer(address, name, group=name, auto_commit=False) as first,
        Consumer(address, name, group=name, auto_commit=False) as second,
    ):
        records = take(first, 10)

        def asked_to_share():
            return not second.poll(0) and not first.poll(0.05) and len(admin.describe_group(name).members) == 2

        if polls_inside:  # The partition is kept until the commit.
            with producer.transaction(first):
                wait_for(lambda: asked_to_share() and any(s.revoking for s in first._core._subscription.all()), "news")
                copy(producer, records, out)
            wait_for(lambda: asked_to_share() and second.assignment(), "the second member to get a partition")
            assert (commits(admin, name), values(address, out)) == ([5, 5], numbers(10))
        else:
            wait_for(lambda: not first.poll(0.05) and second.poll(0.05), "the second member to get records")
            with pytest.raises(TransactionAbortedError, match="lost a partition"), producer.transaction(first):
                copy(producer, records, out)
            assert (values(address, out), len(take(first, 5))) == ([], 5)


@pytest.mark.parametrize("commit_arrives", [False, True])
def test_after_a_commit_of_unknown_outcome_the_copy_is_exact(address, producer, consumer, out, commit_arrives):
    cluster = producer._core.sender.cluster
    call = cluster.call

    async def lose_once(request, *arguments, **options):
        if "Commit" not in request.DESCRIPTOR.name:
            return await call(request, *arguments, **options)
        cluster.call = call
        if commit_arrives:
            await call(request, *arguments, **options)
        raise UnavailableError("No answer.")

    cluster.call = lose_once
    with pytest.raises(UnavailableError, match="may or may not") as caught, producer.transaction(consumer):
        copy(producer, take(consumer, 4), out)
    assert caught.value.outcome_unknown
    records = take(consumer, 6 if commit_arrives else 10)
    with producer.transaction(consumer):
        copy(producer, records, out)
    assert values(address, out) == numbers(10)


def test_a_copy_that_is_killed_again_and_again_writes_each_record_once(admin, address, name, out):
    admin.create_topic(name, 2)
    write(address, name, 300)
    source = """
        with (
            Producer(argv[0], transactional_id=argv[1]) as producer,
            Consumer(argv[0], argv[1], group=argv[1], auto_commit=False, session_timeout=1, to_end=True) as consumer,
        ):
            for step in range(1, 1000):
                records = consumer.poll(10, 20)
                with producer.transaction(consumer):
                    producer.send_many(argv[2], [record.value for record in records]).result()
                    if step == int(argv[3]):
                        os.kill(os.getpid(), 9)
                if consumer.at_end:
                    break
    """
    for fatal_step in (2, 3):
        with program(source, address, name, out, fatal_step) as copier:
            assert copier.wait(60) == -9, copier.stderr.read()
    run(source, address, name, out, 0)
    assert values(address, out) == numbers(300)
    assert len(values(address, out, isolation="uncommitted")) > 300


def test_closing_aborts_an_open_transaction(admin, address, producer, out):
    with pytest.raises(ClosedError), producer.transaction():
        producer.send(out, "abandoned").result()
        producer.close()
    assert (admin.list_open_transactions(out), values(address, out)) == ([], [])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_cannot_fence_its_parent(address, name, out):
    source = """
        with Producer(argv[0], transactional_id=argv[1]) as producer, producer.transaction():
            producer.send(argv[2], "parent").result()
            if not (child := os.fork()):
                try:
                    with producer.transaction():
                        pass
                except ForkError:
                    print("refused")
                os._exit(0)
            os.waitpid(child, 0)
    """
    assert run(source, address, name, out)[0] == "refused\n"
    assert values(address, out) == [b"parent"]


def test_asyncio_commits_and_aborts(admin, address, name, out):
    admin.create_topic(name)
    write(address, name, 10)

    async def main():
        async with (
            AsyncProducer(address, transactional_id=name) as producer,
            AsyncConsumer(address, name, group=name, auto_commit=False, to_end=True) as consumer,
        ):
            with pytest.raises(KeyError):
                async with producer.transaction(consumer):
                    copy(producer, await consumer.poll(30), out)
                    raise KeyError
            async for record in consumer:
                async with producer.transaction(consumer):
                    producer.send(out, record.value)

    asyncio.run(main())
    assert (commits(admin, name), values(address, out)) == ([10], numbers(10))


def test_misuse_is_refused_with_the_remedy(address, name, producer, consumer, out):
    def refused(named, call, *arguments, **options):
        with pytest.raises(InvalidArgumentError, match=named):
            call(*arguments, **options)

    refused("inside `with producer.transaction", producer.send, out, "early")
    with producer.transaction(consumer):
        producer.send(out, "inside")
        refused("one transaction at a time", producer.transaction().__enter__)
        refused("open transaction", consumer.commit)
        refused("open transaction", consumer.rollback)
    refused("inside `with producer.transaction", producer.send, out, "late")
    refused("inside `with producer.transaction", producer.send_many, out, ["late"])
    refused("transactional_id=", Producer(address).transaction)
    refused("acks", Producer, address, transactional_id="a", acks=1)
    refused("auto_commit=False", producer.transaction, Consumer(address, name, group="g"))
    refused("no group", producer.transaction, Consumer(address, name))
    refused("AsyncProducer", producer.transaction, AsyncConsumer(address, name, group="g", auto_commit=False))
    refused("commit_after", Consumer, address, name, group="g", commit_after=producer)
    refused("isolation", Consumer, address, name, isolation="read_committed")
    assert values(address, out) == [b"inside"]
