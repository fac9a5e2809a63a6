"""Offsets inside transactions: when they take effect, and what waits for them."""

import pytest

from skidway.coordinator.groups import Offset, TopicShape, Verification, pending
from skidway.wire.errors import Code
from tests.unit.groups.harness import GROUP, Client, Coordinator, refused

FIRST, NEXT, OTHER = Verification(7, 0, 1), Verification(7, 1, 2), Verification(8, 0, 1)


def stage(coordinator, transaction, offset, partitions=(0,), metadata=""):
    offsets = [Offset("t", partition, offset, metadata=metadata) for partition in partitions]
    coordinator.shard.stage(transaction, GROUP, "", 0, offsets, 1000)
    coordinator.flush()


def end(coordinator, transaction, commit):
    coordinator.shard.end_transaction(GROUP, transaction, commit, coordinator.now)
    coordinator.flush()


@pytest.mark.parametrize("commit", [True, False])
def test_offsets_wait_for_the_outcome_through_a_failover(commit):
    coordinator = Coordinator(t=1)
    stage(coordinator, FIRST, 5)
    coordinator.fail_over(compacted=True)
    assert (coordinator.commits(), coordinator.shard.unstable(GROUP)) == ({}, {("t", 0)})
    end(coordinator, FIRST, commit)
    coordinator.fail_over(compacted=True)
    assert (coordinator.commits(), coordinator.shard.unstable(GROUP)) == ({("t", 0): 5} if commit else {}, set())


def test_a_commit_that_a_crash_cut_short_is_finished_by_its_repeat():
    coordinator = Coordinator(t=3)
    stage(coordinator, OTHER, 4, range(3))
    stage(coordinator, FIRST, 5, range(3))
    before = len(coordinator.log)
    end(coordinator, FIRST, True)
    whole = coordinator.log
    for length in range(before, len(whole) + 1):
        coordinator.log = whole[:length]
        coordinator.fail_over()
        end(coordinator, FIRST, True)
        end(coordinator, OTHER, True)
        assert coordinator.commits() == {("t", partition): 5 for partition in range(3)}


def test_of_a_plain_and_a_pending_commit_the_later_written_wins():
    coordinator = Coordinator(t=2)
    coordinator.commit(("t", 0, 1))
    stage(coordinator, FIRST, 5, (0, 1))
    coordinator.commit(("t", 1, 2))
    coordinator.fail_over(compacted=True)
    end(coordinator, FIRST, True)
    assert coordinator.commits() == {("t", 0): 5, ("t", 1): 2}


def test_late_offsets_are_refused_and_a_late_outcome_leaves_the_next_transaction_alone():
    coordinator = Coordinator(t=1)
    end(coordinator, FIRST, False)
    coordinator.fail_over(compacted=True)
    with refused(Code.TRANSACTION_BUSY):
        stage(coordinator, FIRST, 5)
    stage(coordinator, NEXT, 6)
    end(coordinator, FIRST, False)
    end(coordinator, NEXT, True)
    assert coordinator.commits() == {("t", 0): 6}


@pytest.mark.parametrize("instance_id", ["", "box"])
def test_a_partition_goes_to_its_next_owner_only_with_its_final_commit(instance_id):
    coordinator = Coordinator(t=2)
    first, second = (Client(coordinator, name, instance_id=instance_id) for name in "ab")
    first.beat()
    stage(coordinator, FIRST, 5)
    assert len(first.beat().partitions) == 2
    first.leave()
    reply = second.beat()
    assert ([p.partition for p in reply.partitions], reply.more_coming) == ([1], True)
    coordinator.fail_over()
    assert len(second.beat().partitions) == 1
    end(coordinator, FIRST, True)
    assert [p.committed_offset for p in second.beat().partitions] == [5, None]


def test_pending_offsets_hold_off_expiry_and_an_ended_transaction_is_forgotten():
    coordinator = Coordinator(retention=10, t=2)
    coordinator.commit(("t", 1, 1))
    stage(coordinator, FIRST, 5)
    for _ in range(30):
        coordinator.advance(1)
    assert coordinator.commits() == {("t", 1): 1}
    end(coordinator, FIRST, False)
    for _ in range(2):
        coordinator.advance(pending.ENDED_SECONDS)
    assert not any({record.key: record.value for record in coordinator.log}.values())


def test_offsets_of_a_topic_that_was_made_again_are_dropped():
    coordinator = Coordinator(t=1)
    stage(coordinator, FIRST, 5)
    coordinator.set_topic("t", TopicShape("another id", 1))
    assert not coordinator.shard.unstable(GROUP)
    end(coordinator, FIRST, True)
    assert coordinator.commits() == {}


def test_offsets_that_no_record_could_hold_are_refused_whole():
    coordinator = Coordinator(t=200)
    with refused(Code.LIMIT_EXCEEDED, "700,000"):
        stage(coordinator, FIRST, 5, range(200), "m" * 4096)
    assert not coordinator.shard.unstable(GROUP)
