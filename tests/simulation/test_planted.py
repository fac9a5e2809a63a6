"""Each planted bug must be caught, and by the checker that is there for it.

A bug that seeds meet often is searched for among them, so that no change of timing unpins it. One that needs a rare
schedule is shown a story.
"""

from functools import partial

import pytest

from tests.simulation import (
    planted,
    test_clocks,
    test_deleting,
    test_disks,
    test_firewalls,
    test_in_sync,
    test_pipelining,
    test_replication,
    test_retries,
)
from tests.simulation.loop import Violation
from tests.simulation.seeds import Run

SEEDS = range(50)


@pytest.mark.parametrize(
    ("plant", "rule"),
    [
        (planted.cut_to_the_watermark_on_a_change_of_leader, "incomplete replica"),
        (planted.move_the_watermark_below_the_minimum, "incomplete replica"),
        (planted.acknowledge_before_replication, "early acknowledgement"),
        (planted.skip_deduplication, "duplicate"),
        (planted.expire_records_early, "lost record"),
    ],
)
def test_some_seed_catches(monkeypatch, plant, rule):
    plant(monkeypatch)
    for seed in SEEDS:
        try:
            Run(seed).play()
        except Violation as violation:
            if violation.rule == rule:
                return
    pytest.fail(f"no seed in {SEEDS} ends with {rule!r}")


STORIES = {
    planted.count_what_was_sent_as_replicated: (
        test_pipelining.test_only_what_a_follower_has_confirmed_is_acknowledged_or_read,
        "incomplete replica",
    ),
    planted.serve_recent_batches_past_the_watermark: (
        test_pipelining.test_only_what_a_follower_has_confirmed_is_acknowledged_or_read,
        "offset reused",
    ),
    planted.ignore_a_pending_addition_to_the_in_sync_set: (
        test_in_sync.test_a_replica_counts_from_the_moment_that_it_is_proposed,
        "incomplete replica",
    ),
    planted.trust_a_replica_that_has_crashed: (
        test_in_sync.test_the_last_replica_standing_loses_its_tail_and_the_partition_waits_for_the_one_before,
        "incomplete replica",
    ),
    planted.elect_a_replica_that_is_out_of_sync: (
        test_in_sync.test_the_last_replica_standing_loses_its_tail_and_the_partition_waits_for_the_one_before,
        "incomplete replica",
    ),
    planted.compare_logs_by_length_alone: (
        test_replication.test_a_returning_leader_replaces_a_record_although_the_logs_are_equally_long,
        "offset reused",
    ),
    planted.report_a_new_leaders_old_watermark: (
        test_replication.test_the_latest_offset_never_goes_back_and_a_consumer_keeps_its_place,
        "offset went back",
    ),
    planted.acknowledge_a_retry_at_once: (
        test_retries.test_a_retry_waits_for_the_followers_like_its_original,
        "early acknowledgement",
    ),
    planted.accept_a_gap_in_a_producers_sequence: (
        test_retries.test_a_batch_that_overtakes_one_that_died_with_the_leader_is_refused,
        "reordered",
    ),
    planted.change_leader_within_an_epoch: (
        test_replication.test_a_restart_keeps_records_above_the_saved_watermark,
        "two leaders",
    ),
    planted.never_let_a_follower_back_in: (
        test_replication.test_a_reply_from_a_deposed_leader_is_not_appended,
        "no recovery",
    ),
    planted.confirm_a_commit_before_replication: (
        test_retries.test_a_commit_is_not_confirmed_until_the_followers_have_it,
        "lost commit",
    ),
    planted.ignore_flush_messages: (
        test_disks.test_with_flush_messages_1_a_power_cut_of_every_node_loses_nothing,
        "incomplete replica",
    ),
    planted.ignore_flush_ms: (
        test_disks.test_by_default_a_power_cut_of_every_node_loses_only_the_last_second,
        "incomplete replica",
    ),
    planted.let_a_follower_delete_by_its_own_clock: (
        test_clocks.test_a_follower_whose_clock_is_ahead_keeps_its_log_and_later_leads_with_it,
        "lost record",
    ),
    planted.go_by_the_own_clock: (
        partial(test_clocks.test_a_leader_with_a_wrong_clock_serves_on_and_loses_nothing, days=8, restart=False),
        "lost record",
    ),
    planted.age_records_by_their_timestamps_alone: (
        test_clocks.test_an_import_is_kept_for_its_retention_through_a_restart_a_failover_and_a_fresh_copy,
        "lost record",
    ),
    planted.take_refusals_as_proof_of_death: (
        test_firewalls.test_a_leader_behind_a_rejecting_firewall_is_replaced_at_once_and_knows_its_lease_is_over,
        "early end",
    ),
    planted.give_the_end_on_a_lease_alone: (
        test_firewalls.test_a_leader_whose_port_alone_is_blocked_asks_the_voters_before_it_gives_the_end,
        "early end",
    ),
    planted.confirm_a_deletion_before_replication: (
        test_deleting.test_a_deletion_waits_for_every_follower_and_then_survives_a_power_cut_of_all,
        "deleted record",
    ),
    planted.let_a_replica_join_with_an_old_start: (
        test_deleting.test_a_replica_that_missed_a_deletion_rejoins_only_once_it_has_stored_the_start,
        "deleted record",
    ),
    planted.rejoin_after_missing_a_tombstone: (
        test_disks.test_a_key_deleted_while_a_replica_was_away_stays_deleted_when_that_replica_leads,
        "deleted key",
    ),
}


@pytest.mark.parametrize("plant", STORIES)
def test_a_story_catches(monkeypatch, plant):
    tell, rule = STORIES[plant]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        tell()
    assert caught.value.rule == rule
