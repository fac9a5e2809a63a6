"""Real bugs, each patched into the production code for the length of one test, to show that the checkers can fail."""

import math
from copy import copy
from dataclasses import replace

from skidway.broker.node import fetcher, follower_sessions
from skidway.broker.node.clock import Clock
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.lease import Lease
from skidway.broker.node.membership import Membership
from skidway.broker.node.replicas import Replicas
from skidway.broker.node.runtime import ActiveShard
from skidway.broker.node.writes import WaitingWrites
from skidway.broker.replication.following import cut
from skidway.broker.replication.leadership import Leadership
from skidway.broker.replication.recent_batches import RecentBatches
from skidway.broker.storage import retention, store
from skidway.broker.storage.log import Log
from skidway.broker.storage.producers import Producers
from skidway.broker.storage.store import LogStore
from skidway.coordinator.controller import elections
from skidway.wire.errors import Fault


def wrap(patch, owner, name: str, replacement) -> None:
    """The replacement gets the original as its first argument."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments, **options: replacement(original, *arguments, **options))


def cut_to_the_watermark_on_a_change_of_leader(patch):
    def begin_epoch(original, self, image, topic, partition, log):
        if log.high_watermark < log.end_offset:
            cut(log, log.high_watermark)
        original(self, image, topic, partition, log)

    wrap(patch, Replicas, "_begin_epoch", begin_epoch)


def ignore_a_pending_addition_to_the_in_sync_set(patch):
    def watermark(original, self, *arguments):
        proposal, self.proposal = self.proposal, None
        try:
            return original(self, *arguments)
        finally:
            self.proposal = proposal

    wrap(patch, Leadership, "watermark", watermark)


def acknowledge_before_replication(patch):
    patch.setattr(WaitingWrites, "add", lambda self, write: write.finish())


def acknowledge_a_retry_at_once(patch):
    def append(original, self, *arguments):
        end = self.log.end_offset
        write = original(self, *arguments)
        if self.log.end_offset == end:
            write.finish()
        return write

    wrap(patch, LeaderReplica, "append", append)


def count_what_was_sent_as_replicated(patch):
    def check_position(original, self, session, key):
        if (position := session.positions.known.get(key)) is not None:
            position.offset = position.send_from
        original(self, session, key)

    wrap(patch, follower_sessions.FollowerSessions, "_check_position", check_position)


def serve_recent_batches_past_the_watermark(patch):
    def read(original, self, offset, max_bytes, limit_offset, at_least_one):
        return original(self, offset, max_bytes, math.inf, at_least_one)

    wrap(patch, RecentBatches, "read", read)


def skip_deduplication(patch):
    wrap(patch, Producers, "check", lambda original, *arguments, **options: original(*arguments, **options) and None)


def accept_a_gap_in_a_producers_sequence(patch):
    def check(original, *arguments, **options):
        try:
            return original(*arguments, **options)
        except Fault:
            return None

    wrap(patch, Producers, "check", check)


def compare_logs_by_length_alone(patch):
    def find_divergence(original, log, offset, last_epoch):
        return original(log, offset, last_epoch) if offset > log.end_offset else None

    wrap(patch, follower_sessions, "find_divergence", find_divergence)


def move_the_watermark_below_the_minimum(patch):
    patch.setattr(Leadership, "has_min_isr", True)


def trust_a_replica_that_has_crashed(patch):
    patch.setattr(elections, "after_crash", lambda partition, node: partition)


def elect_a_replica_that_is_out_of_sync(patch):
    def elect(original, partition, live, ends, min_isr):
        partition = original(partition, live, ends, min_isr)
        return elections.force(partition, ends) if partition.leader is None and ends else partition

    wrap(patch, elections, "elect", elect)


def change_leader_within_an_epoch(patch):
    patch.setattr(elections, "with_leader", lambda partition, leader: replace(partition, leader=leader))

    def apply(original, self, image):
        leaders = {(topic.id, partition.index): partition.leader for topic, partition in image.partitions()}
        self._held = {key: held for key, held in self._held.items() if held.leader == leaders.get(key)}
        original(self, image)

    wrap(patch, Replicas, "apply", apply)


def never_let_a_follower_back_in(patch):
    def review(original, self, *arguments, **options):
        opened = original(self, *arguments, **options)
        if opened and self.proposal.joiner_epochs:
            self.proposal, opened = None, False
        return opened

    wrap(patch, Leadership, "review", review)


def report_a_new_leaders_old_watermark(patch):
    patch.setattr(LeaderReplica, "watermark_is_current", True)


def ignore_flush_messages(patch):
    patch.setattr(Log, "needs_flush", False)


def ignore_flush_ms(patch):
    async def flush_due(self, now_ms):
        pass

    patch.setattr(LogStore, "flush_due", flush_due)


def expire_records_early(patch):
    def apply_retention(original, log, config, now_ms, expiry_ms):
        original(log, config, now_ms + 10**9, expiry_ms + 10**9)

    wrap(patch, store, "apply_retention", apply_retention)


def confirm_a_commit_before_replication(patch):
    async def await_replication(self, deadline):
        pass

    patch.setattr(ActiveShard, "await_replication", await_replication)


def rejoin_after_missing_a_tombstone(patch):
    def follow(original, log, update, batches, now_ms):
        blind = copy(update)
        blind.purged_below = 0
        return original(log, blind, batches, now_ms)

    wrap(patch, fetcher, "follow", follow)


def go_by_the_own_clock(patch):
    patch.setattr(Clock, "expiry_ms", lambda self: self.own_ms())


def let_a_follower_delete_by_its_own_clock(patch):
    go_by_the_own_clock(patch)
    patch.setattr(Log, "is_follower", property(lambda self: False, lambda self, value: None), raising=False)


def age_records_by_their_timestamps_alone(patch):
    def is_too_old(segment, config, expiry_ms):
        return 0 <= config.retention_ms < expiry_ms - segment.max_timestamp

    patch.setattr(retention, "_is_too_old", is_too_old)


def take_refusals_as_proof_of_death(patch):
    def renew(original, self, *arguments):
        original(self, *arguments)
        if sum(not self._sessions.is_refusing(node) for node in self._config.voters) < self._config.majority:
            self.expires_at = self.confirmed_at = math.inf

    wrap(patch, Lease, "renew", renew)


def give_the_end_on_a_lease_alone(patch):
    async def confirm_lease(self, since):
        pass

    patch.setattr(Membership, "confirm_lease", confirm_lease)


def confirm_a_deletion_before_replication(patch):
    patch.setattr(Leadership, "start_is_replicated", lambda self, offset: True)


def let_a_replica_join_with_an_old_start(patch):
    wrap(
        patch,
        Leadership,
        "awaits_start",
        lambda original, self, node: original(self, node) and node in self.partition.isr,
    )
