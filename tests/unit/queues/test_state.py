"""What is stored, and what happens when the log changes beneath a queue."""

import pytest

from skidway.coordinator.queues import Budgets, QueueShard, TopicInfo, Usage, progress
from skidway.coordinator.state_machine import StateRecord
from skidway.v1 import queue_pb2 as pb
from skidway.wire.batch import assemble, read_header
from skidway.wire.errors import Fault
from skidway.wire.records import encode_record
from tests.unit.queues.harness import REJECT, RETRY, Harness, Log, batch, offsets

SMALL = Budgets(page_offsets=4)


def test_every_prefix_of_the_state_log_loses_no_record():
    h = Harness(SMALL, backoff_ms=0)
    created, acknowledged = len(h.stored), {}
    for _ in range(3):
        h.log.append(batch([None] * 7))
        for grant in h.take(5):
            h.settle(grant, only=grant.offsets[:1])
            acknowledged[grant.offsets[0]] = len(h.stored)
    h.run()
    whole = h.stored
    for keep in range(created, len(whole) + 1):
        h.stored = whole
        h.fail_over(keep)
        h.wait(30)
        assert set(range(21)) - set(h.drain()) <= {offset for offset, at in acknowledged.items() if at < keep}
        assert len(h.state()) == 4


def test_a_deleted_queue_leaves_nothing_behind_wherever_the_deletion_is_cut_short():
    h = Harness(SMALL)
    h.log.append(batch([None] * 10))
    h.take(5)
    before = len(h.stored)
    h.shard.delete("q")
    h.run()
    assert (h.usage.pages.used, h.usage.tried.used, h.usage.queues) == (0, 0, 0)
    whole = h.stored
    for keep in range(before + 1, len(whole) + 1):
        h.stored = whole
        h.fail_over(keep)
        h.run()
        assert (h.shard.queues, len(h.state())) == ({}, 1)


def test_a_record_of_a_later_format_is_refused():
    with pytest.raises(Fault, match="upgrade this broker"):
        QueueShard(Usage(Budgets())).replay(StateRecord(b"\x02key", b"\x02value"))


def test_retention_wins_and_says_what_it_took_while_a_lease_runs_on():
    h = Harness(Budgets(page_offsets=4, read_ahead=2, pages=1))
    h.log.append(batch([None] * 4), times=4)
    (held,) = h.take(1)
    h.log.start = 12
    h.wait(0)
    h.queue.readers["t", 0].check_log()
    h.run()
    assert h.settle(held) == ([], [])
    assert (h.drain(), h.view().summary.removed) == ([12, 13, 14, 15], 11)
    spans = [(letter["offset"], letter["skidway-dead-last-offset"]) for letter in h.letters()]
    assert sorted(spans) == [("1", "3"), ("4", "11")]


def test_records_that_compaction_removed_are_finished():
    h = Harness()
    h.log.append(batch([b"a", b"b", b"a"]))
    h.run()
    h.log.batches[0] = assemble(read_header(h.log.batches[0])._replace(count=1), encode_record(1, 0, b"b", b"v"))
    h.fail_over()
    assert (h.drain(), h.letters(), h.usage.pages.used) == ([1], [], 0)


def test_the_cursor_goes_back_if_the_log_was_cut_beneath_it():
    h = Harness()
    h.log.append(batch([None] * 5))
    assert h.drain() == [0, 1, 2, 3, 4]
    h.log = Log()
    h.log.append(batch([None] * 2))
    h.run()
    h.log.append(batch([None] * 2))
    assert h.drain() == [2, 3]


def test_a_topic_that_is_made_again_is_read_from_its_start_and_old_leases_are_void():
    h = Harness()
    h.log.append(batch([None] * 2))
    (old,) = h.take()
    h.log, h.topics = Log(), h.topics | {"t": TopicInfo("another id", 1)}
    h.log.append(batch([None] * 2))
    h.shard.set_topics(h.topics)
    (new,) = h.take()
    assert (h.settle(old), h.settle(new)) == (([], [0, 1]), ([], []))


def test_a_redrive_gives_this_queues_letters_alone_and_they_keep_their_first_place():
    h = Harness()
    h.dead.append(batch([b"of another queue"]))
    h.log.append(batch([None] * 3))
    (grant,) = h.take()
    h.settle(grant, REJECT, [2], error="first")
    h.settle(grant, only=[0, 1])
    h.run()
    assert h.queue.redrive("id-dead", [h.dead.end], 1) == 1
    (again,) = h.take()
    assert (again.partition.topic, offsets([again]), again.attempt) == ("q.dead", [1], 1)
    h.settle(again, REJECT, error="second")
    assert h.drain() == []
    places = [(letter["topic"], letter["offset"], letter["message"]) for letter in h.letters()[1:]]
    assert places == [("t", "2", "first"), ("t", "2", "second")]


def test_a_queue_that_is_made_from_an_export_has_the_same_work_left():
    h = Harness(SMALL)
    h.log.append(batch([None] * 6))
    h.log.append(batch([None], not_before=5))
    first, second = h.take()
    h.settle(first, only=[0, 2])
    h.settle(first, RETRY, [1])
    h.settle(second)
    copy = Harness(progress=progress.export(h.queue).progress, log=h.log)
    assert sorted((offsets([grant]), grant.attempt) for grant in copy.take()) == [([1], 2), ([3], 1)]
    copy.wait(5)
    assert copy.drain() == [6]


def test_a_late_dead_letter_of_a_deleted_queue_leaves_its_successor_alone():
    h = Harness()
    h.log.append(batch([None]))
    h.settle(*h.take(), REJECT)
    old, (letters,) = h.queue, h.shard.advance(h.now, None).letters
    h.shard.delete("q")
    h.shard.create(pb.CreateQueueRequest(name="q", settings={"topics": ["t"]}), {}, {}, {})
    h.stored += h.shard.take().records
    h.shard.touch(old).letters_written(letters)
    h.run()
    h.fail_over()
    assert list(h.shard.queues) == ["q"]


def test_a_redrive_leaves_out_the_letters_of_a_topic_that_the_queue_no_longer_has():
    h = Harness()
    h.log.append(batch([None]))
    h.settle(*h.take(), REJECT)
    h.run()
    h.shard.alter(pb.AlterQueueRequest(name="q", add_topics=["other"], remove_topics=["t"]), {}, {})
    h.queue.redrive("id-dead", [h.dead.end], 1)
    assert (h.dead.end, h.take()) == (1, [])
