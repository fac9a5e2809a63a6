from dataclasses import replace

from skidway.broker.replication.leadership import MAX_LAG_SECONDS, Leadership
from skidway.coordinator.metadata.image import Partition

LIVE = {1: 11, 2: 12, 3: 13}


class Leader:
    def __init__(self, isr=(1, 2, 3), end=0, watermark=0):
        self.now, self.end, self.watermark = 0.0, end, watermark
        self.rules = Leadership(Partition(0, (1, 2, 3), isr, 1), 2, LIVE, end, self.now)

    def append(self, count=1):
        self.rules.on_append(self.end, self.now)
        self.end += count
        return self.step()

    def fetch(self, node, offset, epoch=None):
        self.rules.on_fetch(node, epoch or LIVE[node], offset, self.end, self.now)
        return self.step()

    def commit(self, isr):
        before = self.rules.partition
        self.rules.on_metadata(replace(before, isr=isr, partition_epoch=before.partition_epoch + 1), 2, LIVE)
        return self.step()

    def step(self, seconds=0.0):
        self.now += seconds
        self.watermark = self.rules.watermark(self.watermark, self.end, self.end, self.now)
        self.rules.review(self.watermark, self.end, self.now)
        return self.watermark

    @property
    def proposed(self):
        return self.rules.proposal and sorted(self.rules.proposal.isr)


def test_the_watermark_is_the_lowest_log_end_in_sync_and_never_falls():
    leader = Leader()
    assert [leader.append(5), leader.fetch(2, 5), leader.fetch(3, 3), leader.fetch(3, 1)] == [0, 0, 3, 3]


def test_a_removal_counts_only_once_it_is_committed():
    leader = Leader()
    leader.append(5)
    leader.fetch(2, 5)
    assert (leader.step(MAX_LAG_SECONDS + 1), leader.proposed) == (0, [1, 2])
    assert leader.commit((1, 2)) == 5


def test_an_addition_counts_from_the_proposal_until_the_controller_has_answered():
    leader = Leader(isr=(1, 2))
    leader.fetch(3, 0)
    assert leader.proposed == [1, 2, 3]
    leader.append()
    leader.fetch(2, 1)
    assert leader.step(MAX_LAG_SECONDS + 1) == 0
    assert leader.commit((1, 2)) == 1


def test_joining_takes_the_start_of_the_epoch_and_the_registered_process():
    leader = Leader(isr=(1, 2), end=10, watermark=5)
    leader.fetch(3, 7)
    leader.fetch(3, 10, epoch=3)
    assert leader.proposed is None
    leader.fetch(3, 10)
    assert leader.proposed == [1, 2, 3]


def test_a_follower_that_is_always_one_batch_behind_joins_and_stays():
    leader = Leader(isr=(1, 2))
    leader.append()
    for _ in range(100):
        behind = leader.end
        leader.append()
        leader.fetch(3, behind)
        leader.fetch(2, leader.end)
        if leader.proposed:
            assert leader.proposed == [1, 2, 3]
            leader.commit((1, 2, 3))
        leader.step(1)
    assert leader.rules.partition.isr == (1, 2, 3)


def test_a_write_after_a_long_quiet_does_not_drop_the_followers():
    leader = Leader()
    leader.fetch(2, 0)
    leader.fetch(3, 0)
    leader.step(1000)
    leader.append()
    assert leader.proposed is None


def test_below_min_insync_replicas_the_watermark_stands():
    leader = Leader(isr=(1,))
    assert [leader.append(3), leader.fetch(2, 3), leader.commit((1, 2))] == [0, 0, 3]


def test_a_replica_of_a_move_that_was_retargeted_unseen_may_fetch():
    leader = Leader()
    moved = replace(leader.rules.partition, replicas=(1, 2, 3, 4, 5), origin=(1, 2, 3), target=(1, 2, 5))
    leader.rules.on_metadata(moved, 2, LIVE)
    leader.fetch(4, 0, epoch=14)
    assert leader.rules.follower_ends() == {4: 0}


def test_a_partition_is_at_rest_only_while_no_follower_can_lag_or_join():
    leader = Leader(isr=(1, 2))
    leader.append(5)
    leader.fetch(2, 5)
    leader.fetch(3, 5)
    assert not leader.rules.all_hold(leader.end)
    leader.commit((1, 2, 3))
    assert leader.rules.all_hold(leader.end)
    leader.append()
    leader.fetch(2, 6)
    assert not leader.rules.all_hold(leader.end)
