"""What the transaction coordinator does that no story reaches: its limits, expiry, and what it stores."""

import tracemalloc

import pytest

from skidway.coordinator.state_machine import StateRecord
from skidway.coordinator.transactions import Busy, Participant, Protocol, Shard, TransactionState, limits
from skidway.wire.errors import Code
from tests.unit.groups.harness import refused

ONE = frozenset([Participant("topic", 0)])


def loaded(records=(), now=0.0, wall_ms=1_000_000):
    shard = Shard()
    for record in {record.key: record for record in records}.values():
        shard.replay(record)
    shard.start(now, wall_ms)
    return shard


def finish(shard, now=0.0):
    for ending in shard.take_endings():
        shard.note_told(ending, ending.participants, now)


def test_the_next_transaction_waits_until_every_participant_knows_the_last():
    shard = loaded()
    first = shard.init("p", 1000, 0, fresh_id=7)
    shard.enlist(first, ONE | {Participant(group="g")}, 0)
    second = shard.end(first, True, Protocol.V2, 0)
    shard = loaded(shard.take().records)
    (ending,) = shard.take_endings()
    shard.note_told(ending, ONE, 0)
    with pytest.raises(Busy):
        shard.enlist(second, ONE, 0)
    shard.note_told(ending, [Participant(group="g")], 0)
    assert shard.enlist(second, ONE, 0).number > ending.outcome.number


@pytest.mark.parametrize("protocol", Protocol)
def test_an_id_whose_latest_records_were_lost_goes_on_after_all_that_its_partitions_have_seen(protocol):
    shard = loaded()
    transaction = shard.init("p", 1000, 0, fresh_id=7)
    survivors = shard.take().records
    for _ in range(1000):
        number = shard.enlist(transaction, ONE, 0).number
        transaction = shard.end(transaction, True, protocol, 0)
        finish(shard)
    shard = loaded(survivors)
    restarted = shard.init("p", 1000, 0)
    assert restarted.epoch > transaction.epoch and shard.enlist(restarted, ONE, 0).number > number


@pytest.mark.parametrize(("clock_moves_ms", "left"), [(400, 0.6), (-(10**9), 1.0), (10**9, 0.0)])
def test_a_new_coordinator_allows_what_is_left_of_the_timeout_whatever_its_clock_says(clock_moves_ms, left):
    shard = loaded()
    shard.enlist(shard.init("p", 1000, 0, fresh_id=7), ONE, 0)
    assert loaded(shard.take().records, 50, 1_000_000 + clock_moves_ms).next_deadline() == 50 + left


def test_an_idle_id_is_forgotten_and_one_whose_transaction_cannot_end_is_not():
    shard = loaded()
    idle, stuck = (shard.init(name, 1000, 0, fresh_id=n) for n, name in enumerate(["idle", "stuck"]))
    shard.enlist(stuck, ONE, 0)
    shard.end(stuck, True, Protocol.V2, 0)
    shard.expire(limits.IDLE_SECONDS)
    shard = loaded(shard.take().records)
    assert shard.describe("stuck", 0).state is TransactionState.COMMITTING
    with refused(Code.UNKNOWN_TRANSACTIONAL_ID):
        shard.enlist(idle, ONE, 0)


def test_past_a_limit_nothing_is_added():
    shard = loaded()
    first, *_ = (shard.init(f"p{n}", 1000, 0, fresh_id=n) for n in range(limits.MAX_IDS_PER_SHARD))
    with refused(Code.LIMIT_EXCEEDED, "10,000 ids"):
        shard.init("another", 1000, 0, fresh_id=10**6)
    most = frozenset(Participant(f"{n:032}", 0) for n in range(limits.MAX_PARTITIONS))
    shard.enlist(first, most, 0)
    assert len(shard.take().records[-1].value) < 500_000
    with refused(Code.LIMIT_EXCEEDED, "5,001 partitions"):
        shard.enlist(first, ONE, 0)
    assert shard.describe("p0", 0).participants == most


def test_a_record_of_a_later_format_is_refused():
    with refused(Code.INTERNAL, "upgrade this broker"):
        Shard().replay(StateRecord(b"\x01p", b"\x02"))


def test_memory_does_not_grow_with_finished_transactions():
    def run(transaction):
        for _ in range(1000):
            shard.enlist(transaction, ONE, 0)
            transaction = shard.end(transaction, True, Protocol.V2, 0)
            finish(shard)
            shard.take()
        return transaction

    shard = loaded()
    transaction = run(shard.init("p", 1000, 0, fresh_id=7))
    tracemalloc.start()
    try:
        run(transaction)
        assert tracemalloc.get_traced_memory()[0] < 10_000
    finally:
        tracemalloc.stop()


def test_an_id_whose_skip_was_lost_too_goes_on_under_the_next_coordinator():
    shard = loaded()
    shard.init("p", 1000, 0, fresh_id=7)
    survivors = shard.take().records

    def transact(shard, times):
        finish(shard)
        transaction = shard.init("p", 1000, 0)
        for _ in range(times):
            seen = transaction.epoch, shard.enlist(transaction, ONE, 0).number
            transaction = shard.end(transaction, True, Protocol.V2, 0)
            finish(shard)
        return seen

    epoch, number = transact(loaded(survivors), 100)
    transact(shard := loaded(survivors), 1)
    later_epoch, later_number = transact(loaded(survivors + shard.take().records), 1)
    assert later_epoch > epoch and later_number > number
