"""The rules for sending batches again, against a model of a broker's producer state."""

import random

import pytest

from skidway.client._producer.batch import Batch
from skidway.client._producer.partition_queue import WINDOW, PartitionQueue
from skidway.wire.errors import Code, Fault

REFUSED, LOST, FATAL = Fault(Code.NOT_LEADER, "no"), Fault(Code.OUTCOME_UNKNOWN, "?"), Fault(Code.INVALID_RECORD, "bad")


class Story:
    def __init__(self, batches, idempotent=True):
        self.outcomes, self.now = {}, 0.0
        self.queue = PartitionQueue(
            idempotent, lambda batch, offset, fault: self.outcomes.update({batch: fault or offset})
        )
        self.queue.producer_id = 7 if idempotent else None
        self.batches = [Batch("t", 0) for _ in range(batches)]
        for batch in self.batches:
            batch.begin(b"record", 0, 0)
        self.queue.batches.extend(self.batches)

    def send(self, leader_epoch=0, after=1.0):
        self.now += after
        sent = []
        while batch := self.queue.next_batch(self.now, leader_epoch):
            self.queue.sending(batch, 0, leader_epoch)
            sent.append(self.batches.index(batch))
        return sent

    def answer(self, number, result=0):
        report = self.queue.failed if isinstance(result, Fault) else self.queue.acknowledged
        report(self.batches[number], result, self.now)


def test_batches_go_singly_until_the_present_leader_has_lately_acknowledged_one():
    story = Story(20)
    assert (story.send(), story.send()) == ([0], [])
    story.answer(0)
    assert story.send() == [1, 2, 3, 4, 5]
    for number in range(1, 6):
        story.answer(number)
    assert story.send(leader_epoch=1) == [6]
    story.answer(6)
    assert story.send(leader_epoch=1, after=3600) == [7]


def test_without_idempotence_a_batch_is_neither_repeated_nor_reordered():
    story = Story(4, idempotent=False)
    story.send(), story.answer(0), story.send()
    story.answer(1, REFUSED), story.answer(2), story.answer(3, LOST)
    assert story.send() == []
    assert [batch.maybe_written for batch in story.batches] == [False, False, False, True]
    assert [isinstance(story.outcomes[batch], Fault) for batch in story.batches] == [False, True, False, True]


def test_a_lane_that_runs_out_of_epochs_asks_for_another_id():
    story = Story(2**15 + 1)
    for batch in story.batches[:-1]:
        assert story.queue.next_batch(story.now, 0) is batch
        story.queue.sending(batch, 0, 0)
        story.queue.failed(batch, FATAL, -1)
    assert story.batches[-2].identity == (7, 2**15 - 1, 0)
    assert story.send() == []
    assert (story.queue.needs_producer_id, story.queue.spent_producer_id) == (True, 7)


class Partition:
    def __init__(self):
        self.log, self.epoch, self.recent = [], None, {}

    def append(self, number, identity):
        _, epoch, sequence = identity
        if epoch == self.epoch and sequence in self.recent:
            return self.recent[sequence]
        if self.epoch is not None:
            if epoch < self.epoch:
                return Fault(Code.STALE_PRODUCER_EPOCH, "stale")
            if sequence != (max(self.recent) + 1 if epoch == self.epoch else 0):
                return Fault(Code.OUT_OF_ORDER_SEQUENCE, "gap")
        kept = list(self.recent.items())[1 - WINDOW :] if epoch == self.epoch else []
        self.epoch, self.recent = epoch, dict([*kept, (sequence, len(self.log))])
        self.log.append(number)
        return len(self.log) - 1


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_refusals_lost_replies_late_copies_and_timeouts_never_make_a_false_outcome(first_seed):
    for seed in range(first_seed, first_seed + 250):
        rng, story, partition = random.Random(seed), Story(30), Partition()
        replies, delayed = [], []
        while story.queue.batches:
            for number in story.send():
                identity, luck = story.batches[number].identity, rng.random()
                if luck < 0.1:
                    delayed.append((number, identity))
                result = LOST if luck < 0.1 else REFUSED if luck < 0.2 else FATAL if luck < 0.23 else None
                result = result or partition.append(number, identity)
                replies.append((number, LOST if rng.random() < 0.1 else result))
            if delayed and rng.random() < 0.3:
                partition.append(*delayed.pop(0))
            if story.queue.batches and rng.random() < 0.05:
                story.queue.give_up_first(Fault(Code.TIMED_OUT, "late"))
            if replies:
                number, result = replies.pop(rng.randrange(len(replies)))
                if story.queue.awaits(story.batches[number], 0):
                    story.answer(number, result)

        assert partition.log == sorted(set(partition.log)), seed
        for number, batch in enumerate(story.batches):
            if isinstance(outcome := story.outcomes[batch], Fault):
                assert batch.maybe_written or number not in partition.log, seed
            else:
                assert partition.log[outcome] == number, seed
