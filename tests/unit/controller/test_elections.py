import pytest

from skidway.internal.v1 import peer_pb2 as pb
from tests.unit.controller.office import Office


@pytest.fixture
def office():
    office = Office()
    office.create()
    assert (office.partition.replicas, office.partition.leader) == ((1, 2, 3), 1)
    return office


def test_only_the_leader_changes_the_isr_and_only_at_the_current_epoch(office):
    office.propose([2], node=2)
    assert office.partition.isr == (1, 2, 3)
    office.propose([1, 2])
    assert office.partition.isr == (1, 2)
    office.propose([1], epoch=0)
    office.propose([2])
    assert office.partition.isr == (1, 2)


def test_a_replica_that_restarted_since_it_caught_up_is_refused_and_the_proposal_is_dead_for_good(office):
    office.propose([1, 2])
    epoch, caught_up_in = office.partition.partition_epoch, office.image.brokers[3].epoch
    office.kill(3)
    office.start(3)
    office.propose([1, 2, 3], joiners={3: caught_up_in})
    assert office.partition.isr == (1, 2)
    office.propose([1, 2, 3], epoch=epoch)
    assert office.partition.isr == (1, 2)


def test_the_last_replica_standing_is_not_trusted_after_a_crash(office):
    office.propose([1, 2])
    frozen = office.running.pop(2)
    office.wait(4)
    office.kill(1)
    office.start(1)
    office.report_end(1, 0, 5)
    office.report_end(3, 0, 99)
    assert (office.partition.leader, office.partition.eligible, office.partition.crashed) == (None, (2,), (1,))
    office.running[2] = frozen
    office.settle()
    assert (office.partition.leader, office.partition.isr) == (2, (2,))


def test_a_clean_stop_keeps_a_replica_eligible(office):
    office.kill(1, 2, 3)
    office.start(1, clean=True)
    assert office.partition.leader is None
    office.start(3, clean=True)
    assert office.partition.leader == 3


def test_when_all_have_crashed_the_longest_of_the_last_members_leads(office):
    office.kill(1, 2, 3)
    for node in (1, 2, 3):
        office.start(node)
    office.report_end(1, 7, 50)
    office.report_end(2, 0, 10)
    assert office.partition.leader is None
    office.report_end(3, 1, 8)
    assert office.partition.leader == 3


def test_when_the_last_members_were_wiped_any_replica_with_records_leads(office):
    office.kill(1, 2, 3)
    for node in (1, 2, 3):
        office.start(node)
    office.report_end(2, -1, 0)
    office.report_end(3, -1, 0)
    assert office.partition.leader is None
    office.report_end(1, 0, 4)
    assert office.partition.leader == 1


def test_lowering_min_insync_replicas_ends_eligibility(office):
    office.propose([1])
    assert office.partition.eligible == (2, 3)
    office.ask(alter_topic=pb.AlterTopic(name="t", settings={"min.insync.replicas": "1"}))
    office.kill(1)
    assert (office.partition.leader, office.partition.eligible) == (None, (1,))


def test_the_preferred_replica_leads_again_only_once_it_is_in_sync(office):
    office.kill(1)
    office.start(1)
    office.wait(6)
    assert office.partition.leader == 2
    office.propose([1, 2, 3])
    office.wait(6)
    assert office.partition.leader == 1


def test_a_damaged_replica_is_released_only_while_a_sound_one_is_in_sync(office):
    def damaged(node):
        office.report(
            node, damage=[pb.DamageReport(topic_id=office.topic.id, leader_epoch=office.partition.leader_epoch)]
        )

    for node in (1, 2, 3):
        damaged(node)
    assert (office.partition.leader, office.partition.isr, office.partition.eligible) == (3, (3,), ())
