"""Who leads, and how soon. All times are virtual."""

import itertools

import pytest

from tests.unit.raft.cluster import Cluster


def test_a_sole_voter_leads_at_its_first_tick():
    cluster = Cluster(1)
    cluster.start(1)
    assert cluster[1].status.leading


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 3])))
def test_fresh_voters_elect_soon_after_the_last_appears(order):
    cluster = Cluster()
    for node_id in order[:-1]:
        cluster.start(node_id)
        cluster.run(1)
    cluster.start(order[-1])
    cluster.run_until(cluster.leader, within=0.2)


@pytest.mark.parametrize("size", [3, 5])
def test_a_restarted_cluster_elects_without_waiting_out_a_silence(size):
    cluster = Cluster.led_by_1(size)
    cluster.restart(*cluster.ids)
    cluster.run_until(cluster.leader, within=0.1)


def test_a_new_leader_is_leading_only_once_it_has_applied_all_earlier_commits():
    cluster = Cluster.led_by_1()
    cluster.commit(b"x")
    cluster.hold = lambda packet: packet.kind == "ack"
    cluster.restart(*cluster.ids)
    cluster.run_until(lambda: cluster[1].status.leader == 1)
    assert not cluster[1].status.leading
    cluster.deliver(*cluster.release())
    assert cluster[1].status.leading
    assert cluster[1].applied == [b"x"]


@pytest.mark.parametrize("behind", [None, 2, 3])
@pytest.mark.parametrize("first_to_know", [2, 3])
def test_a_refused_connection_replaces_the_leader_at_once(first_to_know, behind):
    cluster = Cluster.led_by_1()
    cluster.split({1, 2, 3} - {behind})
    cluster.commit(b"x")
    cluster.heal()
    cluster.kill(1)
    cluster[first_to_know].member.peer_refused(1)
    cluster.step()
    cluster[5 - first_to_know].member.peer_refused(1)
    cluster.run_until(cluster.leader, within=0.15)
    assert cluster[2].status.term == 2


def test_a_refusal_seen_by_one_voter_alone_deposes_nobody():
    cluster = Cluster.led_by_1()
    for _ in range(40):
        cluster[2].member.peer_refused(1)
        cluster.step()
    assert (cluster.leader(), cluster[1].status.term) == (1, 1)


def test_a_leader_that_restarts_at_once_is_not_waited_for():
    cluster = Cluster.led_by_1()
    cluster.restart(1)
    cluster.run_until(cluster.leader, within=0.1)


def test_a_silent_leader_is_replaced_and_resigns():
    cluster = Cluster.led_by_1()
    cluster.split({2, 3})
    assert cluster.run_until(lambda: cluster.leader() != 1, within=1.7) >= 0.9
    cluster.run_until(lambda: cluster[1].status.leader is None, within=1.1)


@pytest.mark.parametrize(("size", "away"), [(3, {3}), (5, {4, 5})])
def test_a_minority_that_returns_disturbs_nothing(size, away):
    cluster = Cluster.led_by_1(size)
    cluster.split(away, set(cluster.ids) - away)
    cluster.run(10)
    cluster.converge_on()
    assert cluster.leaders == {1: 1}


def test_a_voter_that_cannot_hear_the_leader_does_not_depose_it():
    cluster = Cluster.led_by_1()
    cluster.lose = lambda packet: (packet.sender, packet.to) == (1, 3)
    cluster.run(10)
    assert cluster.leaders == {1: 1}


def test_a_voter_that_can_send_but_not_hear_holds_up_no_election():
    cluster = Cluster.led_by_1()
    cluster.lose = lambda packet: packet.to == 1
    cluster.restart(*cluster.ids)
    cluster.run_until(cluster.leader, within=2)


def test_a_pause_of_the_whole_machine_causes_no_election():
    cluster = Cluster.led_by_1()
    cluster.now += 30
    cluster.run(3)
    assert cluster.leaders == {1: 1}
    assert cluster.leader() == 1


def test_voters_elect_and_keep_a_leader_when_every_message_is_slow():
    cluster = Cluster.led_by_1()
    cluster.hold = lambda packet: True
    cluster.restart(*cluster.ids)
    leaders = []
    for _ in range(60):
        cluster.run(0.4)
        held, cluster.held = cluster.held, []
        cluster.deliver(*held)
        leaders.append((cluster.leader(), cluster[1].status.term))
    assert leaders[-1][0] is not None
    assert len(set(leaders[30:])) == 1


def test_a_deposed_leader_learns_the_term_from_any_follower():
    cluster = Cluster.led_by_1()
    cluster.split({2, 3})
    cluster.elect(2)
    cluster.split({1, 3})
    cluster.run_until(lambda: cluster[1].status.term == 2, within=0.15)
    assert not cluster[1].status.leading


def test_stepping_down_hands_over_to_the_most_current_peer_at_once():
    cluster = Cluster.led_by_1()
    cluster.split({1, 3})
    cluster[1].member.propose(b"x")
    cluster[1].member.step_down()
    cluster.tick(1)
    cluster.settle()
    assert cluster.leader() == 3
    assert cluster[3].applied == [b"x"]


@pytest.mark.parametrize("leaving_too", [2, 3])
def test_stepping_down_passes_over_a_peer_that_is_leaving_too(leaving_too):
    cluster = Cluster.led_by_1()
    cluster[leaving_too].member.step_down()
    cluster.step()
    cluster[1].member.step_down()
    cluster.run_until(lambda: cluster.leader() == 5 - leaving_too, within=0.2)


def test_a_voter_that_stepped_down_votes_but_never_stands():
    cluster = Cluster.led_by_1()
    cluster[1].member.step_down()
    cluster.run_until(lambda: cluster.leader() != 1)
    successor = cluster.leader()
    cluster.kill(successor)
    cluster.run_until(cluster.leader)
    assert cluster.leader() == 5 - successor


def test_a_sole_voter_leads_on_while_it_shuts_down():
    cluster = Cluster.led_by_1(1)
    cluster[1].member.step_down()
    cluster.run(3)
    cluster.commit(b"x")
    assert cluster.history == [b"x"]
