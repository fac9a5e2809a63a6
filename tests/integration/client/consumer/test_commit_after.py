"""With `commit_after`, no commit passes a send that is pending or has failed."""

import asyncio

import pytest

from skidway.client import AsyncConsumer, AsyncProducer, Consumer, DeliveryError, InvalidRecordError, Producer
from tests.integration.client.support import commits, program, read_all, take, write
from tests.waiting import wait_for


@pytest.fixture
def topic(admin, address, name):
    admin.create_topic(name)
    admin.create_topic(f"{name}-out")
    write(address, name, 10)
    return name


def test_a_copy_that_is_killed_while_its_output_is_away_has_committed_only_what_was_written(
    admin, address, topic, skidway_broker
):
    source = """
        import logging
        logging.basicConfig(stream=sys.stdout)
        producer = Producer(argv[1], timeout=600)
        for record in Consumer(argv[0], argv[2], group=argv[2], commit_after=producer, timeout=3):
            producer.send("out", record.value)
    """
    with program(source, address, skidway_broker.address, topic) as copier:
        wait_for(lambda: commits(admin, topic) == [10], "the first records to be copied")
        assert len(read_all(skidway_broker.address, "out")) == 10
        skidway_broker.kill()
        write(address, topic, 3, first=10)
        assert any("still has records without an outcome" in line for line in copier.stdout)
    assert commits(admin, topic) == [10]


def test_after_a_failed_send_nothing_is_committed_until_a_rollback(admin, address, topic):
    out = f"{topic}-out"
    with Producer(address) as producer, Consumer(address, topic, group=topic, commit_after=producer) as consumer:
        take(consumer, 4)
        consumer.commit()
        take(consumer, 3)
        producer.send(out, b"refused by the broker", timestamp_ms=1 << 60)
        with pytest.raises(DeliveryError):
            producer.flush()  # Being told does not undo it.
        wait_for(lambda: raised_by(consumer.poll), "auto-commit to notice")
        with pytest.raises(DeliveryError, match="rollback") as caught:
            consumer.poll()
        assert (caught.value.not_written, caught.value.unknown) == (1, 0)
        with pytest.raises(DeliveryError):
            consumer.commit()
        assert commits(admin, topic) == [4]

        consumer.rollback()
        assert take(consumer, 6)[0].offset == 4
    assert commits(admin, topic) == [10]


def raised_by(poll):
    try:
        poll(0.1)
    except DeliveryError:
        return True
    return False


def test_closing_waits_for_sends_that_linger_and_raises_if_one_fails(admin, address, topic):
    async def copy(count, **options):
        async with (
            AsyncProducer(address, linger=60, timeout=600) as producer,
            AsyncConsumer(address, topic, group=topic, commit_after=producer) as consumer,
        ):
            records = await consumer.poll(30, count)
            sent = [producer.send(f"{topic}-out", record.value, **options) for record in records]
            await consumer.close()
            assert all(delivery.done() for delivery in sent)

    asyncio.run(copy(6))
    with pytest.raises(DeliveryError, match="Not committed: 4 records"):
        asyncio.run(copy(4, timestamp_ms=1 << 60))
    assert (commits(admin, topic), len(read_all(address, f"{topic}-out"))) == ([6], 6)


def test_a_partition_is_handed_over_without_the_commit_that_a_failed_send_forbids(admin, address, name):
    admin.create_topic(name, partitions=2)
    write(address, name, 10)
    producer = Producer(address)
    first = Consumer(address, name, group=name, commit_after=producer)
    first.poll(30, 1)
    with pytest.raises(InvalidRecordError):
        producer.send(name, b"", timestamp_ms=1 << 60).result()
    with Consumer(address, name, group=name) as second:
        records = []
        wait_for(lambda: (raised_by(first.poll), records.extend(second.poll(0.1)), records)[2], "a partition to move")
        assert records[0].offset == 0
    with pytest.raises(KeyError), producer, first:
        raise KeyError
