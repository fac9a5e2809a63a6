"""`Queue`, `Task`, and Admin's calls for queues."""

import asyncio
import json
import time
from datetime import datetime, timedelta

import pytest

from skidway.client import (
    Admin,
    AsyncQueue,
    ClosedError,
    FencedError,
    InvalidArgumentError,
    Producer,
    Queue,
    QueueExistsError,
    UnknownQueueError,
)
from tests.integration.client.support import read_all, write
from tests.waiting import wait_for


def take(queue, count):
    tasks = []
    wait_for(lambda: tasks.extend(queue.take(count - len(tasks), 0.2)) or len(tasks) == count, f"{count} tasks")
    return tasks


def test_each_verdict_has_its_effect(admin, address, topic, counts):
    assert admin.create_queue(topic, [topic], backoff=0)
    write(address, topic, 6)
    with Queue(address, topic) as queue:
        done, failed, rejected, released, later = take(queue, 5)
        assert counts() == (1, 5, 0, 0)
        done.ack()
        failed.retry(error=KeyError("x"))
        rejected.reject("no such customer")
        released.release()
        later.retry(delay=3600)
        queue.flush()
        again = take(queue, 3)
        assert sorted((task.value, task.attempt) for task in again) == [(b"1", 2), (b"3", 1), (b"5", 1)]
        assert min(task.lease_id for task in again) > done.lease_id
        assert queue.take(10, 0) == []
        done.ack()
        with pytest.raises(InvalidArgumentError, match="another verdict"):
            done.retry()
        for task in again:
            task.ack()
    assert counts() == (0, 0, 1, 1)
    (letter,) = wait_for(lambda: read_all(address, f"{topic}.dead"), "the dead letter")
    assert (letter.value, dict(letter.headers)["__dlq.errors.message"]) == (b"2", b"no such customer")


def test_nothing_is_leased_ahead_of_a_call(admin, address, topic, counts):
    admin.create_queue(topic, topic)
    with Queue(address, topic) as queue:
        assert queue.take(100, 0.05) == []
        write(address, topic, 10)
        assert counts() == (10, 0, 0, 0)
        assert len(queue.take(3, 0)) == 3
        assert counts() == (7, 3, 0, 0)


def test_a_lease_runs_out_unless_it_is_extended_and_a_late_verdict_is_reported(admin, address, topic):
    admin.create_queue(topic, topic, lease=1.5, backoff=0)
    with Queue(address, topic) as queue:
        write(address, topic, 1)
        (kept,) = take(queue, 1)
        write(address, topic, 1, first=1)
        (late,) = take(queue, 1)
        again = wait_for(lambda: kept.extend() or queue.take(2, 0.1), "the lease to run out")
        assert [(task.value, task.attempt) for task in again] == [(b"1", 2)]
        kept.ack()
        queue.flush()
        late.ack()
        with pytest.raises(FencedError, match="1 task"):
            queue.flush()
    with pytest.raises(ClosedError):
        again[0].ack()


def test_a_delay_holds_a_record_back_from_queues_only(admin, address, topic, counts):
    admin.create_queue(topic, topic)
    with Producer(address) as producer, Queue(address, topic) as queue:
        sent_at = time.time()
        producer.send(topic, "soon", delay=0.5)
        producer.send_many(topic, ["tomorrow"] * 2, not_before=datetime.now() + timedelta(days=1))
        producer.flush()
        assert len(read_all(address, topic)) == 3
        assert [task.value for task in take(queue, 1)] == [b"soon"]
        assert time.time() >= sent_at + 0.5
        assert counts() == (0, 1, 2, 0)
        with pytest.raises(InvalidArgumentError, match="not both"):
            producer.send(topic, "x", delay=1, not_before=datetime.now())


def test_a_redriven_task_is_the_record_as_first_written(admin, address, topic, counts):
    admin.create_queue(topic, topic)
    with Producer(address) as producer:
        producer.send(topic, "{}")
        producer.send(topic, "not JSON", key="k", headers={"h": "v"})
    with Queue(address, topic, decode=json.loads) as queue:
        (task,) = wait_for(lambda: queue.take(2), "a task")
        assert task.value == {}
        task.ack()
        wait_for(lambda: queue.take(2, 0) or read_all(address, f"{topic}.dead"), "the dead letter")
    wait_for(lambda: admin.describe_queue(topic).partitions[0].finished_below == 2, "it to be finished")
    assert admin.redrive_queue(topic) == 1
    with Queue(address, topic) as queue:
        (task,) = take(queue, 1)
        assert (task.record, task.attempt) == (read_all(address, topic)[1], 1)
        task.ack()
    assert (counts(), len(read_all(address, topic))) == ((0, 0, 0, 0), 2)


def test_an_operator_pauses_alters_and_deletes(admin, address, topic):
    admin.create_queue(topic, topic, key_order=True)
    with pytest.raises(QueueExistsError):
        admin.create_queue(topic, topic)
    assert not admin.create_queue(topic, topic, if_missing=True)
    admin.pause_queue(topic)
    admin.alter_queue(topic, attempts=9, lease=2.5)
    write(address, topic, 3, keys=["k"] * 3)
    with Queue(address, topic) as queue:
        assert queue.take(3, 0.1) == []
        admin.resume_queue(topic)
        take(queue, 1)[0].retry(3600, "down")
        queue.flush()
        (listed,) = [each for each in admin.list_queues() if each.name == topic]
        assert (listed.attempts, listed.lease, listed.paused, listed.key_order) == (9, 2.5, False, True)
        (stuck,) = admin.describe_queue(topic).stuck_keys
        assert (stuck.key, stuck.behind, stuck.oldest.state, stuck.oldest.error) == (b"k", 2, "backing_off", "down")
        admin.delete_queue(topic)
        with pytest.raises(UnknownQueueError):
            queue.take(1, 30)
    with pytest.raises(UnknownQueueError, match=topic):
        Queue(address, topic).take()


def test_a_cancelled_take_costs_no_attempt(admin, address, topic):
    admin.create_queue(topic, topic)

    async def main():
        async with AsyncQueue(address, topic) as queue:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(queue.take(5, None), 0.3)
            await asyncio.to_thread(write, address, topic, 1)
            return [task.attempt for task in await queue.take(5, 30)]

    assert asyncio.run(main()) == [1]


def test_a_lease_and_its_verdict_outlast_a_restart(skidway_broker):
    write(skidway_broker.address, "t", 2)
    with Admin(skidway_broker.address) as admin, Queue(skidway_broker.address, "q") as queue:
        admin.create_queue("q", "t")
        first, second = take(queue, 2)
        skidway_broker.kill()
        first.ack()
        skidway_broker.start()
        second.ack()
        queue.flush()
        assert admin.describe_queue("q").partitions[0].finished_below == 2
