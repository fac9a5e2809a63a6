"""What a record may hold up, and what a backlog costs."""

import random

import pytest

from skidway.coordinator.queues import Budgets
from skidway.v1 import queue_pb2 as pb
from skidway.wire.compression import Codec
from skidway.wire.records import decode_records
from tests.unit.queues.harness import ACK, REJECT, RELEASE, RETRY, Harness, batch, offsets

TINY = {"page_offsets": 8, "read_ahead": 4, "followers_per_key": 2, "due_times": 4, "cache_bytes": 4000}


def test_a_stuck_record_costs_one_page_while_a_million_finish():
    h = Harness()
    h.log.append(batch([None] * 1000), times=1000)
    h.take(1)
    assert len(h.drain()) == 999_999
    assert (h.usage.pages.used, len(h.state())) == (1, 5)  # With the ids, the queue and its two cursors.


def test_a_backlog_is_read_only_a_little_ahead():
    h = Harness()
    h.log.append(batch([None] * 1000, value=b"v" * 100), times=100)
    assert h.view().partitions[0].message.cursor <= 20_000


def test_a_failing_record_holds_up_its_own_key_alone():
    h = Harness(key_order=True, backoff_ms=0, attempts=4)
    h.log.append(batch([b"a", b"b", b"a", b"b", None, None]))
    seen = []
    while grants := h.take():
        seen.append(sorted(offsets(grants)))
        for grant in grants:
            for offset in grant.offsets:
                h.settle(grant, RETRY if offset == 0 else ACK, [offset])
    assert seen == [[0, 1, 4, 5], [0, 3], [0], [0], [2]]


def test_a_dead_record_holds_up_its_key_until_its_letter_is_written():
    h = Harness(key_order=True)
    h.log.append(batch([b"a", b"a", b"b"]))
    h.takes_letters = False
    h.settle(*h.take(1), REJECT)
    assert (h.drain(), "it has no leader" in h.view().summary.dead_letter_trouble) == ([2], True)
    h.takes_letters = True
    h.wait(1)
    assert (h.drain(), h.view().summary.dead_letter_trouble) == ([1], "")


def test_another_key_is_delivered_behind_a_million_records_of_one_that_fails():
    h = Harness(key_order=True)
    h.log.append(batch([b"hot"] * 1000), times=1000)
    h.log.append(batch([b"b"]))
    h.settle(*h.take(1), RETRY)
    assert offsets(h.take()) == [1_000_000]
    assert (h.usage.keys.used, h.usage.followers.used) == (2, 1024)


def test_blocked_records_are_read_far_ahead_only_for_a_worker_that_waits_and_slowly_while_others_finish():
    h = Harness(Budgets(cache_bytes=100_000), key_order=True)
    h.log.append(batch([b"hot"] * 1000, value=b"v" * 100), times=50)
    h.log.append(batch([b"b"]))
    assert h.view().partitions[0].message.cursor == 1000
    h.settle(*h.take(1))
    (second,) = h.take(1)
    assert h.view().partitions[0].message.cursor <= 2000
    h.settle(second)
    h.wait(0.25)
    assert offsets(h.take()) == [2, 50_000]


@pytest.mark.slow
def test_a_record_that_is_due_is_delivered_behind_a_million_that_are_not():
    h = Harness()
    h.log.append(batch([None] * 1000, not_before=86_400), times=1000)
    h.log.append(batch([None] * 2))
    assert offsets(h.take(1)) == [1_000_000]
    h.fail_over()
    assert (offsets(h.take()), h.usage.pages.used) == ([1_000_001], 977)
    assert h.view().partitions[0].message.counts.delayed == 1_000_000


@pytest.mark.parametrize("due_times", [0, 100])
def test_delays_end_each_at_its_own_time_whether_or_not_the_times_are_kept(due_times):
    h = Harness(Budgets(due_times=due_times))
    for not_before in (30, 10, None, 20):
        h.log.append(batch([None], not_before))
    seen = [h.drain()]
    for _ in range(3):
        h.wait(9.99)
        assert h.drain() == []
        h.wait(0.011)
        seen.append(h.drain())
        h.fail_over()
    assert seen == [[2], [1], [3], [0]]


@pytest.mark.parametrize(("header", "says"), [(b"soon", "is not a time"), (b"", "not a time"), (61, "retention ends")])
def test_a_delay_that_cannot_be_kept_makes_the_record_dead(header, says):
    h = Harness(retention_ms=60_000)
    h.log.append(batch([None], header))
    assert h.drain() == []
    assert [(letter["count"], says in letter["message"]) for letter in h.letters()] == [("0", True)]


def test_an_old_timestamp_does_not_make_a_delay_too_long():
    h = Harness(retention_ms=60_000)
    h.wait(1000)
    h.log.append(batch([None], 1030))
    assert h.drain() == []
    h.wait(30)
    assert h.drain() == [0]


@pytest.mark.parametrize(
    ("budget", "reason"), [("pages", pb.STOP_REASON_PAGES), ("keys", pb.STOP_REASON_KEYS)], ids=["pages", "keys"]
)
def test_at_a_budget_the_cursor_stops_says_why_and_loses_nothing(budget, reason):
    h = Harness(Budgets(page_offsets=4, **{budget: 3}), key_order=True)
    for n in range(40):
        h.log.append(batch([b"%d" % n], not_before=10))
    stopped = h.view().partitions[0].message
    assert (stopped.stop_reason, "the limit of 3 for a queue" in stopped.stop_message) == (reason, True)
    assert getattr(h.usage, budget).used == 3
    h.wait(10)
    assert sorted(h.drain()) == list(range(40))


@pytest.mark.parametrize("seed", range(8))
def test_keys_keep_their_order_under_tiny_budgets_and_failovers(seed):
    rng = random.Random(seed)
    h, keys = Harness(Budgets(**TINY, pages=12, tried=10), key_order=True, attempts=1000, max_backoff_ms=1000), []
    for _ in range(40):
        some = [rng.choice((b"a", b"a", b"b", b"c" * 40, b"c" * 41, None)) for _ in range(rng.randint(1, 12))]
        h.log.append(batch(some, rng.choice((None, None, 20 * rng.random())), codec=rng.choice(list(Codec))))
        keys += some
    unfinished = dict(enumerate(keys))
    for _ in range(3000):
        for grant in h.take(rng.randint(1, 8)):
            assert [(r.offset, r.key) for r in decode_records(grant.batches)] == [(o, keys[o]) for o in grant.offsets]
            for offset in grant.offsets:
                assert keys[offset] is None or offset == min(o for o, key in unfinished.items() if key == keys[offset])
                outcome = rng.choice((ACK, ACK, ACK, RETRY, RELEASE, REJECT))
                assert h.settle(grant, outcome, [offset]) == ([], [])
                if outcome in (ACK, REJECT):
                    del unfinished[offset]
        h.wait(0.3)
        if not unfinished:
            break
        if rng.random() < 0.1:
            h.fail_over()
    h.wait(1)
    assert unfinished == {}
    gauges = ("pages", "tried", "keys", "followers", "due_times", "cache_bytes")
    assert {name: getattr(h.usage, name).used for name in gauges} == dict.fromkeys(gauges, 0)
