from tests.unit.controller.office import Office


def test_a_refused_connection_fences_at_once_and_silence_after_the_session():
    office = Office()
    office.kill(1)
    assert office.live == [2, 3]
    del office.running[2]
    office.wait(3)
    assert office.live == [2, 3]
    office.wait(0.25)
    assert office.live == [3]


def test_a_stall_of_the_controller_itself_fences_nobody():
    office = Office()
    running, office.running = office.running, {}
    office.now += 10
    office.settle()
    assert office.live == [1, 2, 3]
    office.running = running
    office.wait(5)
    assert office.live == [1, 2, 3]


def test_a_broker_that_cannot_hear_the_controller_is_fenced():
    office = Office()
    office.report(2, hears=[])
    office.wait(4)
    assert office.live == [1, 3]


def test_a_broker_goes_live_only_once_it_has_seen_its_own_registration():
    office = Office()
    office.kill(2)
    office.sessions.connected(2)
    office.beat(2, "new")
    office.settle()
    assert (office.image.brokers[2].incarnation, office.live) == ("new", [1, 3])
    office.beat(2, "new")
    office.settle()
    assert office.live == [1, 2, 3]


def test_a_dead_process_does_not_go_live_when_its_successor_opens_the_port():
    office = Office()
    office.kill(2)
    office.sessions.connected(2)
    office.settle()
    assert office.live == [1, 3]


def test_a_dead_process_cannot_take_its_node_id_back_with_a_late_heartbeat():
    office = Office()
    old = office.running[2]["incarnation"], office.image.brokers[2].epoch
    office.kill(2)
    office.start(2)
    new = office.running.pop(2)["incarnation"]
    office.wait(4)
    office.beat(2, old[0], known_epoch=old[1])
    office.settle()
    assert office.image.brokers[2].incarnation == new


def test_a_second_process_with_a_live_node_id_is_found_out():
    office = Office()
    before = office.image
    office.beat(2, "twin")
    assert not office.sessions.is_duplicate(2, "twin")
    office.wait(4)
    assert office.sessions.is_duplicate(2, "twin")
    assert office.image is before


def test_a_restart_too_quick_to_be_fenced_still_ends_the_leader_epoch():
    office = Office()
    office.create()
    office.sessions.refused(1)
    office.start(1)
    assert (office.partition.leader, office.partition.isr) == (2, (2, 3))
    assert office.partition.leader_epoch > 0


def test_a_stopping_broker_hands_over_what_it_can_and_leads_the_rest():
    office = Office()
    office.create()
    office.create("alone", partitions=3, replicas=1)
    office.report(1, stopping=True)
    assert (office.partition.leader, office.partition.isr, office.live) == (2, (2, 3), [2, 3])
    assert sorted(p.leader for p in office.image.topics["alone"].partitions) == [1, 2, 3]
