"""The leader's test and the client's record of epochs together find the first record that a reader has lost."""

from itertools import groupby
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skidway.broker.node.truncation import LogTruncated, check_not_truncated
from skidway.broker.storage.epochs import Epochs
from skidway.client._consumer.epochs import FetchedEpochs
from skidway.wire.errors import Code, Fault

LEADER_EPOCH = 100


def starts(epochs):
    """A log is given as the epoch of each record."""
    return [(epoch, epochs.index(epoch)) for epoch, _ in groupby(epochs)]


def leader_of(records, start=0):
    epochs, end = Epochs(starts(records)), len(records)
    if records[-1:] != [LEADER_EPOCH]:
        epochs.begin(LEADER_EPOCH, end)
    log = SimpleNamespace(start_offset=start, end_offset=end, end_of_epoch=lambda e: epochs.end_of(e, start, end))
    return SimpleNamespace(name="partition 0", epoch=LEADER_EPOCH, log=log)


def first_lost(read, log):
    fetched = FetchedEpochs()
    fetched.extend(0, starts(read), len(read))
    try:
        check_not_truncated(leader_of(log), len(read), fetched.last(len(read)))
    except LogTruncated as truncated:
        return fetched.divergence(truncated.epoch, truncated.offset)
    return None


lengths = st.integers(0, 3)


@given(lengths, lengths, lengths, lengths, lengths)
def test_the_reader_is_told_exactly_where_the_two_part(shared, read_tail, kept_tail, read_later, written_later):
    read = [0] + [2] * (shared + read_tail) + [3] * read_later
    log = [0] + [2] * (shared + kept_tail) + [LEADER_EPOCH] * written_later
    differing = [offset for offset, epoch in enumerate(read) if log[offset : offset + 1] != [epoch]]
    assert first_lost(read, log) == min(differing, default=None)


def test_a_reader_at_the_start_of_a_replica_that_was_copied_late_has_lost_nothing():
    leader = leader_of([7] * 5, start=3)
    check_not_truncated(leader, 3, last_epoch=2)


@pytest.mark.parametrize(("epoch", "code"), [(LEADER_EPOCH + 1, Code.NOT_LEADER), (-1, Code.INVALID_ARGUMENT)])
def test_an_epoch_that_the_leader_cannot_judge_is_no_truncation(epoch, code):
    with pytest.raises(Fault) as caught:
        check_not_truncated(leader_of([0]), 1, epoch)
    assert caught.value.code is code


def test_a_skip_forgets_the_epochs():
    fetched = FetchedEpochs()
    fetched.extend(0, [(4, 0)], 10)
    assert [fetched.last(10), fetched.last(20)] == [4, None]
    fetched.extend(20, [(6, 18)], 25)
    assert (fetched.last(25), fetched.divergence(2, 99)) == (6, 19)


def test_dropping_unread_records_keeps_the_epochs_of_those_that_were_read():
    fetched = FetchedEpochs()
    fetched.extend(5, [(2, 4), (3, 5), (4, 8)], 10)
    assert [fetched.before(offset).last(offset) for offset in (4, 5, 8, 9, 10, 11)] == [None, 2, 3, 4, 4, None]
