"""Each bug planted in transactions must be caught by the checker that is there for it."""

from functools import partial
from types import SimpleNamespace

import pytest

from skidway.broker.node import fetching
from skidway.broker.node.transactions import participants, verification
from skidway.broker.node.transactions.coordinator import TransactionCoordinator
from skidway.broker.node.transactions.markers import MarkerSender
from skidway.broker.storage.abort_index import AbortedBatches
from skidway.broker.storage.compaction import Compaction
from skidway.broker.storage.transaction_reader import TransactionReader
from skidway.broker.storage.transactions import Transactions
from skidway.coordinator.groups.pending import PendingCommits
from skidway.coordinator.transactions import Protocol, Shard
from skidway.wire.errors import Code, Fault
from tests.simulation.loop import Violation
from tests.simulation.planted import wrap
from tests.simulation.seeds import TRANSACTIONS_EVERY, Run
from tests.simulation.transactions import test_coordinator, test_partitions
from tests.simulation.transactions.producers import V1Producer

SEEDS = range(TRANSACTIONS_EVERY - 1, 150, TRANSACTIONS_EVERY)


def search_the_index_of_one_segment(patch):
    wrap(patch, TransactionReader, "_segments_from", lambda original, *arguments: original(*arguments)[:1])


def let_aborted_keys_compact_others(patch):
    def map_keys(original, self):
        self._aborted_in = lambda segment: AbortedBatches(())
        yield from original(self)
        del self._aborted_in

    wrap(patch, Compaction, "_map_keys", map_keys)


def send_markers_before_the_decision_is_replicated(patch):
    async def at_once(deadline):
        pass

    def finish(original, self, ending):
        hasty = SimpleNamespace(await_replication=at_once, apply=self._active.apply)
        return original(MarkerSender(self._node, self._peers, hasty), ending)

    wrap(patch, MarkerSender, "_finish", finish)


def write_a_late_marker(patch):
    patch.setattr(participants, "is_later", lambda number, than: True)


def keep_the_epoch_from_one_transaction_to_the_next(patch):
    def decide(original, self, name, entry, commit, protocol, now):
        original(self, name, entry, commit, Protocol.V1, now)

    wrap(patch, Shard, "_decide", decide)


def report_a_timeout_as_an_abort(patch):
    async def end(original, *arguments, **options):
        try:
            return await original(*arguments, **options)
        except Fault as fault:
            raise Fault(Code.TRANSACTION_ABORTED, fault.message) if fault.code is Code.TIMED_OUT else fault from None

    wrap(patch, TransactionCoordinator, "end", end)


def assign_a_partition_whose_offsets_are_pending(patch):
    patch.setattr(PendingCommits, "is_unstable", lambda self, group, partition: False)


def skip_verification(patch):
    patch.setattr(verification, "_objection", lambda leader, transaction, answer: None)


def trust_a_verification_that_a_marker_has_overtaken(patch):
    patch.setattr(verification, "is_later", lambda number, than: True)


def leave_a_transaction_closed_when_its_marker_is_cut(patch):
    def cut_from(original, self, offset):
        self.ending = [e._replace(opened=None) if e.marker.offset >= offset else e for e in self.ending]
        original(self, offset)

    wrap(patch, Transactions, "cut_from", cut_from)


def send_markers_in_the_place_of_fillers(patch):
    patch.setattr(fetching, "without_transactions", lambda batches, aborted: (batches, 0))


_ACROSS_SEGMENTS = test_partitions.test_one_batch_is_read_from_every_offset_of_an_abort_and_a_commit_across_segments
STORIES = {
    search_the_index_of_one_segment: (partial(_ACROSS_SEGMENTS, as_kafka=True), "aborted read"),
    let_aborted_keys_compact_others: (
        test_partitions.test_compaction_keeps_a_committed_value_that_an_aborted_one_follows,
        "lost write",
    ),
    send_markers_before_the_decision_is_replicated: (
        test_coordinator.test_no_partition_hears_of_a_decision_that_dies_with_its_coordinator,
        "torn transaction",
    ),
    write_a_late_marker: (
        partial(test_partitions.test_a_late_abort_marker_leaves_the_next_transaction_whole, model=V1Producer),
        "torn transaction",
    ),
    keep_the_epoch_from_one_transaction_to_the_next: (
        test_coordinator.test_a_late_abort_cannot_end_the_next_transaction,
        "torn transaction",
    ),
    report_a_timeout_as_an_abort: (
        test_coordinator.test_a_commit_that_times_out_is_in_doubt_and_its_repeat_succeeds,
        "false verdict",
    ),
    assign_a_partition_whose_offsets_are_pending: (
        test_coordinator.test_a_partition_waits_for_its_pending_offsets_before_it_goes_to_its_next_owner,
        "repeated input",
    ),
    skip_verification: (test_partitions.test_under_v1_a_partition_that_was_not_added_takes_no_batch, "hanging"),
    trust_a_verification_that_a_marker_has_overtaken: (
        partial(test_partitions.test_a_batch_that_was_verified_before_the_abort_is_refused_after_it, model=V1Producer),
        "hanging",
    ),
    leave_a_transaction_closed_when_its_marker_is_cut: (
        partial(test_partitions.test_a_replica_that_cuts_an_abort_marker_has_the_transaction_open_again, elect=False),
        "replicas differ",
    ),
    send_markers_in_the_place_of_fillers: (
        test_coordinator.test_both_partitions_commit_when_the_coordinator_dies_between_their_markers,
        "visible marker",
    ),
}


@pytest.mark.parametrize("plant", STORIES)
def test_a_story_catches(monkeypatch, plant):
    tell, rule = STORIES[plant]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        tell()
    assert caught.value.rule == rule


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [search_the_index_of_one_segment, let_aborted_keys_compact_others, send_markers_in_the_place_of_fillers]
)
def test_some_seed_catches(monkeypatch, plant):
    """So the seeded workload does reach transactions."""
    plant(monkeypatch)
    for seed in SEEDS:
        try:
            Run(seed).play()
        except Violation as violation:
            if violation.rule == STORIES[plant][1]:
                return
    pytest.fail(f"no seed in {SEEDS} ends with {STORIES[plant][1]!r}")
