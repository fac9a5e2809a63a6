"""Leases, verdicts, backoff and poison."""

import pytest

from skidway.coordinator.queues import Demand
from skidway.v1 import queue_pb2 as pb
from tests.unit.queues.harness import REJECT, RELEASE, RETRY, Harness, batch, offsets


def filled(count, **settings):
    h = Harness(**settings)
    h.log.append(batch([None] * count))
    return h


def test_a_repeated_or_late_verdict_changes_nothing_and_says_why():
    h = filled(3, backoff_ms=0)
    (first,) = h.take()
    assert h.settle(first, only=[0]) == ([], [])
    assert h.settle(first, REJECT, only=[0]) == ([0], [])
    h.wait(30)
    (second,) = h.take(1)
    assert h.settle(first) == ([0], [1, 2])
    assert (offsets([second]), second.attempt, h.settle(second), h.drain(), h.letters()) == ([1], 2, ([], []), [2], [])


def test_the_wait_doubles_up_to_its_limit_and_outlasts_the_dispatcher():
    h = filled(1, backoff_ms=1000, max_backoff_ms=5000)
    (grant,) = h.take()
    for attempt, seconds in enumerate((1, 2, 4, 5), 2):
        h.settle(grant, RETRY)
        h.wait(seconds - 0.01)
        h.fail_over()
        assert not h.take()
        h.wait(0.02 + (0.2 * seconds if seconds < 5 else 0))
        (grant,) = h.take()
        assert grant.attempt == attempt
    h.settle(grant, RETRY, error="é" * 1000)
    h.run()
    assert [(letter["count"], letter["message"]) for letter in h.letters()] == [("5", "é" * 512)]


def test_a_retry_may_name_its_own_wait():
    h = filled(1)
    h.settle(*h.take(), RETRY, delay_ms=600_000)
    h.wait(599)
    assert not h.take()
    h.wait(1)
    assert h.drain() == [0]


def test_a_release_refunds_the_attempt():
    h = filled(1, backoff_ms=0)
    attempts = []
    for outcome in (RELEASE, RETRY, RELEASE, RELEASE):
        (grant,) = h.take()
        attempts.append(grant.attempt)
        h.settle(grant, outcome)
    assert attempts == [1, 1, 2, 2]


def test_extensions_keep_a_lease_up_to_the_total_limit():
    h = filled(1, lease_ms=1000, max_lease_ms=2500)
    (grant,) = h.take()
    ended = []
    for _ in range(3):
        h.wait(0.9)
        ended.append(h.queue.extend([grant.lease_id], h.seconds))
    assert ended == [[], [], [grant.lease_id]]


def test_a_new_dispatcher_honours_a_lease_for_a_whole_duration_and_uses_higher_ids():
    h = filled(2, backoff_ms=0)
    (first,) = h.take()
    h.wait(29)
    h.fail_over()
    h.wait(29)
    assert (h.take(), h.settle(first, only=[0])) == ([], ([], []))
    h.wait(1)
    (second,) = h.take()
    assert (offsets([second]), second.attempt, second.lease_id > first.lease_id) == ([1], 2, True)


def test_of_500_records_only_the_one_that_kills_its_worker_dies():
    h, done = filled(500), []
    for life in range(200):
        grants = h.take(500, f"worker {life}")
        if 123 in offsets(grants) or not grants:
            h.wait(30)
        else:
            done += [offset for grant in grants if h.settle(grant) == ([], []) for offset in grant.offsets]
    assert sorted(done) == [offset for offset in range(500) if offset != 123]
    assert [(letter["offset"], letter["count"]) for letter in h.letters()] == [("123", "5")]


def test_waiting_workers_share_what_comes():
    h = Harness()
    for worker in range(10):
        h.queue.open(Demand(str(worker), records=1000))
    h.log.append(batch([None] * 20))
    assert [len(grant.offsets) for grant in h.run()] == [2] * 10


def test_retries_get_half_of_a_grant_while_new_records_wait():
    h = filled(200, backoff_ms=0)
    h.settle(*h.take(100), RETRY)
    assert sorted((grant.attempt, len(grant.offsets)) for grant in h.take(20)) == [(1, 10), (2, 10)]


@pytest.mark.parametrize(("credit", "count"), [(1, 1), (3500, 3)])
def test_bytes_are_credit_too_and_the_first_record_may_overdraw_it(credit, count):
    h = Harness()
    h.log.append(batch([None] * 10, value=b"v" * 1000))
    h.queue.open(Demand("w", records=10, bytes=credit))
    assert len(offsets(h.run())) == count


def test_a_paused_queue_leases_nothing_and_still_takes_verdicts():
    h = filled(2)
    (grant,) = h.take(1)
    h.shard.alter(pb.AlterQueueRequest(name="q", paused=True), {}, {})
    h.run()
    h.fail_over()
    assert (h.take(), h.settle(grant)) == ([], ([], []))
    h.shard.alter(pb.AlterQueueRequest(name="q", paused=False), {}, {})
    assert h.drain() == [1]


@pytest.mark.parametrize("attempts", [1, 3])
def test_a_last_attempt_that_meets_a_crash_in_company_is_made_again_alone(attempts):
    h = filled(3, attempts=attempts, backoff_ms=0)
    for _ in range(attempts - 1):
        h.settle(*h.take(), RETRY)
    h.take()
    h.wait(30)
    h.fail_over()
    (poison,) = h.take(worker="second")
    assert (offsets([poison]), poison.attempt) == ([0], attempts)
    h.wait(30)
    assert (h.drain(), [letter["offset"] for letter in h.letters()]) == ([1, 2], ["0"])


def test_last_attempts_take_turns_with_new_records():
    h = filled(10, attempts=2, backoff_ms=0)
    h.take()
    h.wait(30)
    h.log.append(batch([None] * 5))
    h.settle(*h.take())
    assert offsets(h.take()) == [10, 11, 12, 13, 14]


def test_an_acknowledgement_that_comes_after_the_record_died_is_not_taken_for_a_repeat():
    h = filled(1, attempts=1)
    (grant,) = h.take()
    h.takes_letters = False
    h.wait(30)
    assert h.settle(grant) == ([], [0])
    h.takes_letters = True
    h.wait(1)
    assert (len(h.letters()), h.settle(grant)) == (1, ([], [0]))


def test_a_lease_keeps_its_duration_when_the_setting_is_lowered():
    h = filled(1)
    (grant,) = h.take()
    h.shard.alter(pb.AlterQueueRequest(name="q", settings={"lease_ms": 1000}), {}, {})
    h.queue.extend([grant.lease_id], h.seconds)
    h.wait(29)
    h.fail_over()
    h.wait(29)
    assert h.settle(grant) == ([], [])
