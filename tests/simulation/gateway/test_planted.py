"""Each bug planted in the gateway must be caught, and by the checker that is there for it."""

import pytest

from tests.simulation.gateway import planted, test_forwarding, test_lag_and_seek, test_subscribe
from tests.simulation.loop import Violation
from tests.simulation.seeds import Run

SEEDS = range(50)
STORIES = {
    planted.forward_again_when_the_outcome_is_unknown: (
        test_forwarding.test_a_write_whose_answer_dies_with_the_leader_is_in_doubt_and_is_not_sent_again,
        "duplicate",
    ),
    planted.forward_with_acks_1: (
        test_forwarding.test_a_forwarded_write_is_not_acknowledged_until_the_followers_have_it,
        "early acknowledgement",
    ),
    planted.commit_on_delivery: (
        test_subscribe.test_what_was_not_acknowledged_comes_again_after_the_broker_dies,
        "unacknowledged commit",
    ),
    planted.drop_the_rest_of_a_fetch_that_is_split: (
        test_subscribe.test_a_fetch_that_is_split_into_deliveries_loses_no_record,
        "skipped record",
    ),
    planted.count_lag_from_the_current_offset: (
        test_lag_and_seek.test_lag_counts_from_the_commit_and_not_from_what_a_member_has_in_hand,
        "wrong lag",
    ),
    planted.give_an_unknown_lag_as_zero: (
        test_lag_and_seek.test_lag_is_unknown_and_nothing_is_moved_while_a_partition_has_no_leader,
        "wrong lag",
    ),
    planted.seek_to_the_log_end_offset: (test_lag_and_seek.test_a_seek_lands_on_committed_records_only, "wrong seek"),
    planted.seek_past_the_record_found_by_time: (
        test_lag_and_seek.test_a_seek_lands_on_committed_records_only,
        "wrong seek",
    ),
}


@pytest.mark.parametrize("plant", STORIES)
def test_a_story_catches(monkeypatch, plant):
    tell, rule = STORIES[plant]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        tell()
    assert caught.value.rule == rule


@pytest.mark.parametrize(
    "plant", [planted.forward_with_acks_1, planted.commit_on_delivery, planted.seek_past_the_record_found_by_time]
)
@pytest.mark.slow
def test_some_seed_catches(monkeypatch, plant):
    """So the seeded workload does reach the gateway."""
    plant(monkeypatch)
    for seed in SEEDS:
        try:
            Run(seed).play()
        except Violation as violation:
            if violation.rule == STORIES[plant][1]:
                return
    pytest.fail(f"no seed in {SEEDS} ends with {STORIES[plant][1]!r}")
