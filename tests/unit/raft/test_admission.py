"""Founding a cluster, and coming back to one with an empty or damaged store."""

import itertools

import pytest
from structlog.testing import capture_logs

from skidway.coordinator.raft.api import RaftStoreError
from tests.unit.raft.cluster import Cluster


def test_a_majority_of_empty_voters_waits_for_the_last():
    cluster = Cluster()
    cluster.start(1, 2)
    cluster.run(5)
    assert cluster.leaders == {}
    assert [(cluster[n].status.voting, cluster[n].status.waiting_for) for n in (1, 2)] == [(False, (3,))] * 2
    cluster.start(3)
    cluster.converge_on()
    assert cluster[1].status.waiting_for == ()


def test_one_voter_that_may_not_found_keeps_the_others_from_founding():
    cluster = Cluster()
    cluster.start(1, 2)
    cluster.start(3, may_found=False)
    cluster.run(5)
    assert not any(voter.status.voting for voter in cluster.voters.values())
    assert cluster[1].status.waiting_for == (3,)


@pytest.mark.parametrize("victims", [(1,), (3,), (1, 2), (2, 3), (1, 2, 3)])
@pytest.mark.parametrize("empty", [False, True])
def test_a_crash_at_any_point_of_founding_does_not_wedge_the_cluster(victims, empty):
    for deliveries in itertools.count():
        cluster = Cluster()
        cluster.start(1, 2, 3)
        for _ in range(deliveries):
            if not cluster.in_flight:
                assert deliveries > 12
                return
            cluster.deliver(cluster.in_flight.pop(0))
        cluster.kill(*victims)
        cluster.in_flight.clear()
        if empty:
            cluster.stores[victims[0]].wipe()
        cluster.start(*victims)
        cluster.converge_on()


def test_reports_from_before_a_store_was_lost_found_no_second_cluster():
    cluster = Cluster()
    reports = []
    cluster.hold = lambda packet: packet.kind == "report" and reports.append(packet)
    cluster.start(1, 2, 3)
    cluster.elect(1)
    cluster.commit(b"x")
    cluster.split()
    cluster.wipe(1)
    assert {packet.sender for packet in reports if packet.to == 1 and packet.message.report.ready_to_found} == {2, 3}
    cluster.deliver(*reports)
    assert not cluster[1].status.voting
    cluster.converge_on(b"x")


@pytest.mark.parametrize("compact_after_entries", [2, 500])
@pytest.mark.parametrize("victim", [1, 2])
def test_an_empty_voter_catches_up_and_votes_again(victim, compact_after_entries):
    cluster = Cluster.led_by_1(compact_after_entries=compact_after_entries)
    cluster.commit(b"a", b"b", b"c")
    cluster.wipe(victim)
    cluster.run_until(lambda: cluster[victim].status.voting)
    assert cluster[victim].applied == [b"a", b"b", b"c"]
    cluster.kill(3)
    cluster.run_until(cluster.leader)
    cluster.commit(b"d")
    cluster.converge_on(b"a", b"b", b"c", b"d")


def test_a_damaged_store_is_set_aside_and_recovered():
    cluster = Cluster.led_by_1()
    cluster.commit(b"x")
    cluster.stores[2].damaged = True
    with capture_logs() as logs:
        cluster.restart(2)
    assert any(line["log_level"] == "error" and "damaged" in line["reason"] for line in logs)
    assert not cluster[2].status.voting
    cluster.converge_on(b"x")


def test_voters_whose_stores_are_all_damaged_found_nothing():
    cluster = Cluster.led_by_1()
    for store in cluster.stores.values():
        store.damaged = True
    cluster.restart(1, 2, 3)
    cluster.restart(1, 2, 3)
    cluster.run(5)
    assert not any(voter.status.voting for voter in cluster.voters.values())


def test_an_empty_voter_elects_no_peer_that_lacks_a_commit_even_after_a_restart():
    cluster = Cluster.led_by_1()
    cluster.split({1, 2})
    cluster.commit(b"x")
    cluster.split({2, 3})
    cluster.wipe(2)
    for _ in range(2):
        cluster.run(5)
        assert cluster.leaders == {1: 1}
        assert not cluster[2].status.voting
        assert 1 in cluster[2].status.waiting_for
        cluster.restart(2)
    assert not cluster.grants_vote(2, candidate=3, term=7)
    cluster.converge_on(b"x")


def test_an_empty_voter_does_not_count_for_a_leader_that_the_others_have_left():
    cluster = Cluster.led_by_1(quorum_timeout=60)
    cluster.split({2, 3})
    cluster.elect(3)
    cluster.commit(b"x")
    cluster.split({1, 2})
    cluster.wipe(2)
    cluster.propose(1, b"ghost")
    cluster.run(5)
    assert cluster.stored(2) == [b"ghost"]
    assert (cluster[1].applied, cluster[2].status.voting, cluster[2].status.waiting_for) == ([], False, (3,))
    cluster.converge_on(b"x")


def test_an_empty_voter_waits_while_another_answers_but_does_not_name_the_leader():
    cluster = Cluster.led_by_1(quorum_timeout=60)
    cluster.commit(b"x")
    cluster.split({1, 2}, {2, 3})
    cluster.run(2)
    cluster.wipe(2)
    cluster.run(3)
    assert (cluster[2].applied, cluster[2].status.voting, cluster[2].status.waiting_for) == ([b"x"], False, (3,))
    cluster.converge_on(b"x")


def test_an_empty_voter_does_not_keep_a_leader_in_office():
    cluster = Cluster.led_by_1()
    cluster.kill(3)
    cluster.wipe(2)
    cluster.run_until(lambda: cluster.leader() is None, within=2.1)


def test_a_confirmed_voter_still_waits_until_it_holds_what_the_leader_held():
    cluster = Cluster.led_by_1()
    cluster.commit(b"x")
    cluster.lose = lambda packet: packet.to == 2 and len(packet.message.append.entries) > 0
    cluster.wipe(2)
    for _ in range(20):
        cluster.deliver(cluster.compose(1, 2, append={"previous_index": 1, "commit_index": 3}))
        cluster.step()
    assert (cluster[2].status.leader, cluster[2].status.waiting_for, cluster[2].status.voting) == (1, (), False)
    cluster.converge_on(b"x")


def test_what_a_lost_store_acknowledged_no_longer_counts():
    cluster = Cluster.led_by_1(5)
    cluster.split({1, 2})
    cluster.propose(1, b"x")
    cluster.wipe(2)
    cluster.settle()
    cluster.split({1, 3})
    cluster.run(0.5)
    assert cluster.stored(3) == [b"x"]
    assert cluster.history == []
    cluster.converge_on(b"x")


def test_a_recovered_voter_does_not_vote_twice_in_the_current_term():
    cluster = Cluster.led_by_1()
    cluster.wipe(2)
    cluster.converge_on()
    cluster.restart(2)
    assert not cluster.grants_vote(2, candidate=3, term=1)
    assert cluster.grants_vote(2, candidate=3, term=2)


def test_a_recovered_voter_does_not_vote_twice_in_a_term_that_only_a_silent_candidate_knows():
    cluster = Cluster.led_by_1(5)
    assert cluster.grants_vote(2, candidate=5, term=2)
    cluster.kill(5)
    cluster.wipe(2)
    cluster.run_until(lambda: cluster[2].status.voting, within=2.5)
    assert cluster[2].status.term == 2
    assert not cluster.grants_vote(2, candidate=3, term=2)


def test_two_of_five_voters_recover_together_without_an_election():
    cluster = Cluster.led_by_1(5)
    cluster.commit(b"x")
    cluster.wipe(2)
    cluster.wipe(3)
    cluster.converge_on(b"x")
    assert cluster.leaders == {1: 1}


def test_a_vote_for_a_lost_store_does_not_elect_its_successor():
    cluster = Cluster.led_by_1()
    old = cluster.stores[2].load().state.incarnation
    cluster.wipe(2)
    cluster.converge_on()
    cluster.split()
    cluster.deliver(cluster.compose(1, 2, hand_over={}))
    cluster.deliver(cluster.compose(3, 2, term=2, vote={"candidate": old}))
    assert (cluster[2].status.term, cluster[2].status.leader) == (2, None)


def test_a_sole_voter_refuses_a_damaged_or_missing_store():
    cluster = Cluster.led_by_1(1)
    store = cluster.stores[1]
    store.damaged = True
    with pytest.raises(RaftStoreError, match=r"damaged.*backup"):
        cluster.restart(1)
    assert store.damaged
    store.wipe()
    with pytest.raises(RaftStoreError, match=r"empty.*backup"):
        cluster.start(1, may_found=False)
    assert store.load() is None


def test_a_store_is_refused_under_another_id_or_voter_list():
    cluster = Cluster.led_by_1()
    with pytest.raises(RaftStoreError, match=r"node 1 of the voters \[1, 2, 3\], not to node 1 of \[1\]"):
        cluster.start(1, voters=[1])
    cluster.stores[2] = cluster.stores[3]
    with pytest.raises(RaftStoreError, match="belongs to node 3"):
        cluster.start(2)


def test_a_mistyped_voter_list_is_reported_seldom_and_can_be_put_right():
    cluster = Cluster()
    with capture_logs() as logs:
        cluster.start(1, 2)
        cluster.start(3, voters=[1, 2, 3, 4, 5])
        cluster.run(5)
    assert cluster.leaders == {}
    assert sorted((line["node"], line["sender"]) for line in logs) == [(1, 3), (2, 3), (3, 1), (3, 2)]
    assert all(line["log_level"] == "error" and "--voters" in line["reason"] for line in logs)
    cluster.restart(3)
    cluster.converge_on()


def test_a_store_from_another_cluster_disturbs_nothing():
    cluster, other = Cluster.led_by_1(), Cluster.led_by_1(seed=1)
    assert other.grants_vote(3, candidate=1, term=9)
    cluster.stores[3] = other.stores[3]
    with capture_logs() as logs:
        cluster.restart(3)
        cluster.commit(b"x")
        cluster.run(3)
    assert (cluster.leaders, cluster[3].applied) == ({1: 1}, [])
    assert any("another cluster" in line["reason"] for line in logs if line["node"] == 3)
