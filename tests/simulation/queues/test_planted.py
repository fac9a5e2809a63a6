"""Each bug planted in queues must be caught, and by the rule that is there for it."""

import inspect

import pytest

from tests.simulation.loop import Violation
from tests.simulation.queues import planted
from tests.simulation.queues import test_stories as stories
from tests.simulation.seeds import Run, has_queue

SEEDS = [seed for seed in range(200) if has_queue(seed)]
STORIES = {
    planted.store_the_cursor_before_its_pages: (
        stories.test_a_crash_between_two_batches_of_state_loses_no_record,
        "lost task",
    ),
    planted.confirm_a_verdict_before_replication: (
        stories.test_a_verdict_is_not_confirmed_until_the_followers_have_it,
        "resurrected",
    ),
    planted.forget_leases_on_failover: (
        stories.test_a_task_that_spans_a_failover_is_acknowledged_and_is_not_handed_out_again,
        "two holders",
    ),
    planted.let_a_retry_unblock_its_key: (
        stories.test_a_key_waits_for_its_failing_record_also_after_a_failover,
        "out of order",
    ),
    planted.deliver_before_replication: (stories.test_a_lease_is_not_sent_until_the_followers_have_it, "miscounted"),
    planted.do_not_store_the_time_of_a_retry: (
        stories.test_a_key_waits_for_its_failing_record_also_after_a_failover,
        "early",
    ),
    planted.finish_before_the_dead_letter_is_appended: (
        stories.test_a_dead_letter_outlasts_the_outage_of_its_topic_and_of_its_dispatcher,
        "bad dead letter",
    ),
    planted.read_to_the_high_watermark: (
        stories.test_a_queue_waits_for_an_open_transaction_and_passes_over_one_that_is_aborted,
        "aborted task",
    ),
    planted.let_the_cursor_wait_for_a_delay: (
        stories.test_a_record_that_is_due_passes_those_that_are_not_also_after_a_failover,
        "starved",
    ),
    planted.store_an_empty_page_in_place_of_a_tombstone: (
        stories.test_a_task_that_spans_a_failover_is_acknowledged_and_is_not_handed_out_again,
        "unbounded",
    ),
}


@pytest.mark.parametrize("plant", STORIES)
def test_a_story_catches(monkeypatch, plant):
    tell, rule = STORIES[plant]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        tell(**dict.fromkeys(inspect.signature(tell).parameters, monkeypatch))
    assert caught.value.rule == rule


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (planted.read_to_the_high_watermark, "aborted task"),
        (planted.ignore_the_budget_for_pages, "unbounded"),
    ],
)
@pytest.mark.slow
def test_some_seed_catches(monkeypatch, plant, rule):
    """So the seeded workload does reach the rules."""
    plant(monkeypatch)
    for seed in SEEDS:
        try:
            Run(seed).play()
        except Violation as violation:
            if violation.rule == rule:
                return
    pytest.fail(f"no seed with a queue ends with {rule!r}")
