import asyncio
import contextlib
from datetime import UTC, datetime

import pytest

from skidway.client import (
    AsyncConsumer,
    Consumer,
    FencedError,
    GroupInUseError,
    InvalidArgumentError,
    OffsetOutOfRangeError,
    Producer,
    RecordsDeletedError,
    UnknownTopicError,
)
from skidway.client._consumer import decoding, subscription
from tests.integration.client.support import commits, read_all, take, write
from tests.waiting import wait_for


@pytest.fixture
def topic(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)
    return name


def offsets(records):
    return [record.offset for record in records]


def test_a_group_resumes_after_exactly_what_was_returned(admin, address, topic):
    with Consumer(address, [topic], group=topic) as consumer:
        take(consumer, 3)
    with Consumer(address, [topic], group=topic) as consumer:
        assert [next(consumer).offset for _ in range(2)] == [3, 4]
    assert offsets(read_all(address, topic, group=topic)) == [5, 6, 7, 8, 9]
    assert commits(admin, topic) == [10]


def test_an_exception_leaves_the_unfinished_record_uncommitted(admin, address, topic):
    consumer = Consumer(address, [topic], group=topic, on_revoke=lambda _: consumer.commit())
    with pytest.raises(ZeroDivisionError), consumer:
        for record in consumer:
            1 / (5 - record.offset)
    assert commits(admin, topic) == [5]

    consumer = Consumer(address, [topic], group=topic)
    with pytest.raises(ZeroDivisionError):
        try:
            1 / (take(consumer, 1)[0].offset - 5)
        finally:
            consumer.close()
    assert commits(admin, topic) == [5]


def test_manual_commits_and_rollback(admin, address, topic):
    with Consumer(address, [topic], group=topic, auto_commit=False) as consumer:
        take(consumer, 4)
        consumer.rollback()
        assert offsets(take(consumer, 6)) == [0, 1, 2, 3, 4, 5]
        consumer.commit({(topic, 0): 2})
        consumer.rollback()
        assert offsets(take(consumer, 3)) == [2, 3, 4]
        consumer.commit()
        take(consumer, 2)
    assert commits(admin, topic) == [5]


def test_seeking_by_offset_time_and_edge(admin, address, name):
    admin.create_topic(name, config={"retention.ms": -1})  # Its records are from 1970.
    with Producer(address) as producer:
        for second in range(10):
            producer.send(name, b"", timestamp_ms=second * 1000)
    moment = datetime.fromtimestamp(6.5, UTC)
    assert offsets(read_all(address, name, start=moment)) == [7, 8, 9]
    assert offsets(read_all(address, name, start=8)) == [8, 9]
    with Consumer(address, name, group=name) as consumer:
        for place, expected in [(4, 4), (moment, 7), ("earliest", 0)]:
            assert consumer.seek(name, 0, place) == consumer.position(name, 0) == next(consumer).offset == expected
        assert consumer.seek(name, 0, "latest") == 10
        with pytest.raises(InvalidArgumentError, match="does not hold partition 1"):
            consumer.seek(name, 1, 0)


def test_reading_to_the_end_ignores_what_comes_later(admin, address, name):
    admin.create_topic(name, 3)
    write(address, name, 5, partition=1)
    with Consumer(address, [name], to_end=True) as consumer:
        take(consumer, 1)
        write(address, name, 9)
        assert not consumer.at_end
        assert offsets(consumer) == [1, 2, 3, 4]
        assert consumer.at_end


def test_latest_skips_nothing_after_the_first_member_has_begun(admin, address, topic):
    with Consumer(address, [topic], group=topic, start="latest", auto_commit=False) as first:
        write(address, topic, 2)
        assert offsets(take(first, 2)) == [10, 11]
    assert offsets(read_all(address, topic, group=topic, start="latest")) == [10, 11]


def test_paused_partitions_wait_while_others_flow(admin, address, name):
    admin.create_topic(name, 2)
    write(address, name, 20)
    with Consumer(address, [name]) as consumer:
        (first,) = take(consumer, 1)
        consumer.pause([(name, first.partition)])
        assert {record.partition for record in take(consumer, 10)} == {1 - first.partition}
        assert consumer.poll(0.1) == []
        consumer.resume()
        assert offsets(take(consumer, 9)) == list(range(1, 10))


def test_falling_behind_retention_names_the_missing_records(admin, address, name):
    admin.create_topic(name)
    write(address, name, 500)
    admin.seek_group(name, name, 10)
    admin.alter_topic(name, config={"retention.ms": 1})
    wait_for(lambda: admin.describe_topic(name).partitions[0].log_start_offset == 500, "retention")
    admin.alter_topic(name, reset_config=["retention.ms"])
    write(address, name, 1)
    with Consumer(address, [name], group=name) as consumer:
        for _ in range(2):
            with pytest.raises(RecordsDeletedError, match="490 records") as caught:
                consumer.poll(30)
            assert (caught.value.offset, caught.value.missing) == (10, 490)
    assert offsets(read_all(address, name, group=name, skip_deleted=True)) == [500]
    assert offsets(read_all(address, name)) == [500]


@pytest.mark.parametrize("to_end", [False, True])
def test_a_position_beyond_the_log_is_reported(address, topic, to_end):
    with Consumer(address, [topic], start=11, skip_deleted=True, to_end=to_end) as consumer:
        with pytest.raises(OffsetOutOfRangeError, match=r"Offset 11 is beyond the end .* 10"):
            consumer.poll(30)
        consumer.seek(topic, 0, 9)
        assert next(consumer).offset == 9


@pytest.mark.parametrize("grouped", [False, True])
def test_added_partitions_and_a_replaced_topic_are_noticed(admin, address, topic, grouped):
    with Consumer(address, [topic], group=topic if grouped else None, start="latest") as consumer:
        admin.alter_topic(topic, partitions=2)
        write(address, topic, 1, partition=1)
        assert take(consumer, 1)[0][1:3] == (1, 0)
        admin.delete_topic(topic)
        admin.create_topic(topic)
        write(address, topic, 12, first=100)
        records = []
        with pytest.raises(UnknownTopicError, match="was deleted"):
            while True:
                records += consumer.poll(30) or pytest.fail("the deletion was not reported")
        assert [int(r.value) for r in records + take(consumer, 12 - len(records))] == list(range(100, 112))


def test_an_unknown_topic_is_named(address):
    with Consumer(address, ["missing"], group="g") as consumer, pytest.raises(UnknownTopicError, match="missing"):
        consumer.poll(30)


def test_a_partition_is_revoked_and_committed_before_it_is_assigned_again(admin, address, name):
    admin.create_topic(name, 2)
    write(address, name, 10)
    events = []

    def member(who):
        on_assign, on_revoke = (lambda ps, sign=sign: events.append((who, sign, len(ps))) for sign in "+-")
        return Consumer(address, [name], group=name, on_assign=on_assign, on_revoke=on_revoke)

    with member("a") as a, member("b") as b:
        take(a, 10)
        wait_for(lambda: (events.extend(a.poll(0.02) + b.poll(0.02)), b.assignment())[1], "a partition to move")
        assert sorted(a.assignment() + b.assignment()) == [(name, 0), (name, 1)]
        assert b.position(*b.assignment()[0]) == 5
        assert events == [("a", "+", 2), ("a", "-", 1), ("b", "+", 1)]


def test_a_busy_member_keeps_its_partitions_while_the_group_grows_round_it(admin, address, name):
    admin.create_topic(name, 12)
    records = []

    def shares(members):
        for member in members:
            records.extend(member.poll(0))
        return [len(member.assignment()) for member in members]

    with contextlib.ExitStack() as stack:
        members = [stack.enter_context(Consumer(address, [name], group=name)) for _ in range(12)]
        wait_for(lambda: shares(members[:2]) == [6, 6], "two members to share")
        busy, others = members[0], members[1:]
        kept = busy.assignment()
        wait_for(lambda: max(now := shares(others)) == 1 and sum(now) == 6, "the other half to be shared out")
        write(address, name, 12)
        wait_for(lambda: shares(others) and len(records) == 6, "the other half to flow")
        assert {record[:2] for record in records}.isdisjoint(kept)
        wait_for(lambda: shares(members) == [1] * 12 and len(records) >= 12, "the group to settle")
    assert sorted(int(record.value) for record in records) == list(range(12))


def test_records_taken_by_an_interrupted_poll_are_not_committed(admin, address, name, monkeypatch):
    admin.create_topic(name)
    with Producer(address, compression="lz4", batch_bytes=1) as producer:
        producer.send_many(name, [b"first", b"second"])
    decode = decoding.Decoder

    def interrupted(batches, topic, partition, offset):
        if offset:
            raise KeyboardInterrupt
        return decode(batches, topic, partition, offset)

    monkeypatch.setattr(decoding, "Decoder", interrupted)
    with Consumer(address, [name], group=name) as consumer:
        with pytest.raises(KeyboardInterrupt):
            consumer.poll(30)
        assert consumer.position(name, 0) == 0


def test_a_member_over_its_processing_limit_leaves_is_told_and_rejoins(admin, address, topic):
    with Consumer(address, [topic], group=topic, processing_timeout=1) as consumer:
        take(consumer, 3)
        wait_for(lambda: admin.seek_group(topic, topic, 0), "the member to leave")
        with pytest.raises(FencedError, match="Not committed"):
            consumer.commit()
        with pytest.raises(FencedError, match="processing_timeout"):
            consumer.poll()
        assert offsets(take(consumer, 3)) == [0, 1, 2]


def test_a_static_member_gets_its_partition_back_and_has_no_twin(admin, address, topic):
    with Consumer(address, [topic], group=topic, instance_id="one", session_timeout=60) as first:
        take(first, 3)
        twin = Consumer(address, [topic], group=topic, instance_id="one", session_timeout=0.5)
        with twin, pytest.raises(GroupInUseError, match="one"):
            twin.poll(30)
    assert [member.away for member in admin.describe_group(topic).members] == [True]
    assert offsets(read_all(address, topic, group=topic, instance_id="one")) == list(range(3, 10))


def test_an_asyncio_consumer_loses_nothing_to_cancelled_polls(admin, address, topic):
    assigned = []

    async def on_assign(partitions):
        assigned.extend(partitions)

    async def main():
        records = []
        async with AsyncConsumer(address, [topic], group=topic, on_assign=on_assign, to_end=True) as consumer:
            while len(records) < 5:
                poll = asyncio.ensure_future(consumer.poll(None, 1))
                await asyncio.wait([poll], timeout=0.0005)
                records += [] if poll.cancel() else poll.result()
                await asyncio.wait([poll])
            return records + [record async for record in consumer]

    assert offsets(asyncio.run(main())) == list(range(10))
    assert (assigned, commits(admin, topic)) == ([(topic, 0)], [10])


def test_only_one_partition_holds_a_half_decoded_batch(admin, address, name):
    admin.create_topic(name, partitions=4)
    with Producer(address, linger=5) as producer:
        producer.send_many(name, [b"%d" % n for n in range(4 * 1700)])
    with Consumer(address, [name]) as consumer:
        records = take(consumer, 1)
        states = consumer._core._subscription.all()
        wait_for(lambda: all(state.buffer.next_offset == 1700 for state in states), "every partition to be fetched")
        while len(records) < 4 * 1700:
            records += consumer.poll(30, max_records=300) or pytest.fail("records are missing")
            assert sum(bool(state.buffer.chunks and state.buffer.chunks[0].begun) for state in states) <= 1
    assert sorted(record[1:3] for record in records) == [(p, offset) for p in range(4) for offset in range(1700)]


def test_polling_again_after_an_interrupt_skips_nothing(admin, address, name, monkeypatch):
    admin.create_topic(name)
    write(address, name, 1200)
    take_chunk = subscription.Subscription.take_chunk

    def interrupted(*arguments):
        take_chunk(*arguments)
        raise KeyboardInterrupt

    with Consumer(address, [name]) as consumer:
        records = take(consumer, 1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(subscription.Subscription, "take_chunk", interrupted)
            for _ in range(1200):
                records += consumer.poll(30, max_records=1)
        write(address, name, 1, first=1200)
        records += take(consumer, 1201 - len(records))
    assert [int(record.value) for record in records] == list(range(1201))


def test_a_poll_batch_that_raises_keeps_the_seek_of_its_on_assign(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)
    with Consumer(address, name, start=0, on_assign=lambda _: consumer.seek(name, 0, 50)) as consumer:
        with pytest.raises(OffsetOutOfRangeError):
            consumer.poll_batch(30)
        assert consumer.position(name, 0) == 50


def test_a_poll_batch_that_is_cancelled_keeps_the_seek_of_its_on_assign(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)

    async def main():
        async def skip_all(_):
            await consumer.seek(name, 0, 10)
            moved.set()

        async with AsyncConsumer(address, name, start=0, on_assign=skip_all) as consumer:
            moved, polling = asyncio.Event(), asyncio.create_task(consumer.poll_batch(30))
            await asyncio.wait_for(moved.wait(), 30)
            polling.cancel()
            await asyncio.wait([polling])
            return await consumer.position(name, 0)

    assert asyncio.run(main()) == 10
